"""Tangents and gradients of the IR, against central differences of the sixth order."""

import numpy as np
import pytest

from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import ode, rules, tails
from sccnf.compiler.ir.arrays import apply, lift, zeros
from sccnf.compiler.ir.derivatives import Linearisation
from sccnf.compiler.ir.lowering import call
from sccnf.compiler.ir.repeat import repeat
from tests.ir.running import BACKENDS, run

_STENCIL = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
_WITHIN_ONE = ("arcsin", "arccos", "arctanh", "erfinv", "tan")
_FROM_ZERO_TO_ONE = ("logit", "ndtri")
_POSITIVE = ("sqrt", "log", "log2", "log10", "log1p", "power", "xlogy", "gammaln", "digamma")


def assert_derivatives(function, points, backend, step=1e-3, tolerance=1e-7):
    """``function(x, algebra)`` at each of the ``points``, along two random directions and with random weights."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(len(points), 2, *points.shape[1:]))
    shifts = np.array([sign * k for k in _STENCIL for sign in (1, -1)])
    shifted = points[:, None] + step * np.multiply.outer(shifts, directions)
    values = run(
        lambda a, algebra: {"y": function(a["x"], algebra)}, {"x": shifted.reshape(-1, *points.shape[1:])}, backend
    )
    y = values["y"].reshape(*shifted.shape[:3], *values["y"].shape[1:])
    expected = sum(weight * (y[2 * k] - y[2 * k + 1]) for k, weight in enumerate(_STENCIL.values())) / step
    weights = rng.normal(size=expected[:, 0].shape)
    assert np.isfinite(expected).all() and expected.any()

    def derivatives(given, algebra):
        y = function(given["x"], algebra)
        linear = Linearisation([y], [given["x"]])
        return {"tangent": linear.tangents([given["moves"]])[y], "gradient": linear.gradients({y: given["weights"]})[0]}

    found = run(derivatives, {"x": points, "moves": directions, "weights": weights}, backend)
    np.testing.assert_allclose(found["tangent"], expected, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(
        (found["gradient"][:, None] * directions).reshape(len(points), 2, -1).sum(-1),
        (expected * weights[:, None]).reshape(len(points), 2, -1).sum(-1),
        rtol=tolerance,
        atol=10 * tolerance,
    )


def test_every_scalar_function_has_a_rule_or_is_flat():
    assert {name for name, x in PRIMITIVES.items() if x.pattern == "elementwise"} <= rules.PARTIALS.keys() | rules.FLAT


@pytest.mark.parametrize("name", rules.PARTIALS)
def test_scalar_rules(name):
    x = np.array([[0.31, 0.83, 0.5], [1.7, 0.42, -1], [2.6, 3.9, 2], [-0.6, 1.3, 1], [-2.2, -0.7, 0.3]])
    x = x[:, : len(rules.PARTIALS[name])]
    if name in _WITHIN_ONE:
        x = x / 3
    elif name in _FROM_ZERO_TO_ONE:
        x = abs(x) / 3
    elif name in _POSITIVE:
        x = abs(x)
    elif name == "arccosh":
        x = 1 + abs(x)

    def function(x, _):
        return fn.where(x[0] > 0, x[1], x[2]) if name == "where" else apply(name, *x)

    assert_derivatives(function, x, "torch")


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("exprel", [0, 1e-9, -9e-5, 1.1e-4, -30]),
        ("sinc", [0, 1e-9, -9e-5, 1.1e-4]),
        ("i1", [0, 1e-9]),
        ("erfcx", [-3, 50, 9e3, 2e4]),
        ("log_ndtr", [-300, -30, 8]),
        ("gammaln", [-2.5, 1e3]),
        ("digamma", [-2.5, 1e3]),
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_scalar_rules_where_their_formulas_change(name, points, backend):
    assert_derivatives(lambda x, _: apply(name, x), np.array(points), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name, x in PRIMITIVES.items() if x.pattern not in ("elementwise", "choose")])
def test_functions_of_vectors_and_matrices(name, backend):
    def function(x, algebra):
        if name == "cholesky":
            return algebra.cholesky(x[0] + x[0].transposed() + 9 * np.eye(4))
        return call(name, [x[0], x[1, :1]][: PRIMITIVES[name].arity], algebra)

    points = np.random.default_rng(4).normal(size=(3, 2, 2, 4, 4))
    assert_derivatives(function, points, backend, step=1e-4, tolerance=1e-6)


def solve_lower(x, algebra):
    return algebra.solve_lower(x[:9].reshape(3, 3) + 4 * np.eye(3), x[6:].reshape(3, 2))


def recursion(x, _):
    """Two arrays that read each other, at lags of one and two."""
    a, b = zeros((10,)), zeros((10,))
    a[:2].add(x[:2])
    b.add(fn.tanh(a * x[2:]))
    a[2:].add(b[1:-1] * x[0] + apply("sin", a[:-2]))
    return a * b


def look_up(x, _):
    return fn.choose(fn.exp(x[:6]), fn.floor(abs(x[6:]) * 2) % 6) * x[6:]


def add_at_offsets(x, _):
    sums = zeros((4,))
    fn.at_offset(sums[None], fn.floor(abs(x[6:]) * 2) % 4).add(x[:6] * x[6:])
    return fn.square(sums)


def rounds_of_their_own(x, _):
    """Each of three items has its own number of rounds, and they share a fixed vector."""

    def update(state, fixed):
        left, y, z = state
        return [left - 1, apply("sin", y * fixed[0]) + z, (y * fixed[1]).sum() * 0.3]

    state = [lift(np.array([0, 2, 5])), x[:6].reshape(3, 2), 0.5]
    _, y, z = repeat(update, state, [x[6:9], x[None, 9:11]], smooth=2, items=(3,))
    return y * z[:, None]


def nested_rounds(x, _):
    def inner(state, fixed):
        return [state[0] - 1, fn.cos(state[1] * fixed[0])]

    def outer(state, fixed):
        return [state[0] - 1, state[1] + repeat(inner, [state[0], state[1]], fixed, smooth=1)[1]]

    return repeat(outer, [3.0, x[0]], [x[1]], smooth=1)[1]


def incomplete_gamma(x, _):
    return fn.stack([tails.log_incomplete_gamma(fn.exp(x[:6]), fn.exp(x[6:]), upper) for upper in (False, True)])


def incomplete_beta(x, _):
    return tails.log_incomplete_beta(fn.exp(x[:4]), fn.exp(x[4:8]), fn.expit(x[8:]), fn.expit(-x[8:]))


def differential_equation(x, algebra):
    """By its start, its parameters and its times, which are not in order."""

    def slope(t, y, extras):
        return fn.stack([-y[1], fn.tanh(y[0] * extras[0][0]) + extras[0][1] * fn.cos(t)])

    equation = ode.Equation(slope, lambda *_: lift(np.zeros(0)), reads_time=True)
    times = fn.exp(x[None, 2:5])
    return ode.solve(equation, x[None, :2], times, [x[None, 5:7]], ode.Effort(1e-11, 5000), algebra)[0]


CONSTRUCTS = [solve_lower, recursion, look_up, add_at_offsets, rounds_of_their_own, nested_rounds]
CONSTRUCTS += [incomplete_gamma, incomplete_beta]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("function", CONSTRUCTS)
def test_constructs(function, backend):
    assert_derivatives(function, np.random.default_rng(1).normal(size=(4, 12)), backend, step=1e-4, tolerance=1e-6)


@pytest.mark.parametrize("function", [solve_lower, recursion, look_up, rounds_of_their_own, nested_rounds])
def test_a_gradient_can_be_differentiated_again(function):
    def gradient(x, algebra):
        y = function(x, algebra)
        return Linearisation([y], [x]).gradients({y: 1.0})[0]

    assert_derivatives(gradient, np.random.default_rng(1).normal(size=(4, 12)), "native", step=1e-4, tolerance=1e-6)


def test_sensitivities_of_a_differential_equation():
    points = np.random.default_rng(1).normal(size=(4, 7))
    assert_derivatives(differential_equation, points, "native", tolerance=1e-6)


def test_an_ode_is_differentiated_by_the_time_of_a_jump():
    def dosed(x, algebra):
        equation = ode.Equation(
            lambda t, y, extras: (t > extras[0]) * 2.0 - y, lambda y, extras: extras[0], reads_time=True
        )
        times = lift(np.array([[0.2, 3.0]]))
        return ode.solve(equation, x[None, :1], times, [x[None, 1:]], ode.Effort(1e-10), algebra)[0]

    assert_derivatives(dosed, np.array([[1.0, 0.7], [0.3, 2.1]]), "native", tolerance=1e-5)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_unused_side_of_a_choice_leaves_no_nan(backend):
    def function(x, _):
        return fn.where(x > 0, fn.sqrt(x).stored() * fn.log(x), x * x)

    assert_derivatives(function, np.array([-2.0, 0.5, -0.3]), backend)
