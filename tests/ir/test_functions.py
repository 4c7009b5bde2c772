"""Every function against NumPy, SciPy or torch, both folded at compile time and run on latents."""

import numpy as np
import pytest
import torch
from scipy import integrate
from torch.nn import functional

import sccnf
from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.ir.lowering import call
from tests.ir.running import BACKENDS, run

X = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name != "choose"])
def test_primitive_matches_its_definition(name, backend):
    primitive, rng = PRIMITIVES[name], np.random.default_rng(1)
    operands = rng.normal(size=(primitive.arity, 5, 6, 3, 3)) * rng.choice([0.3, 3, 30], (5, 6, 1, 1))
    if primitive.pattern == "elementwise":
        operands[:, 0, 0] = rng.choice([0, 1, -1, 2], (primitive.arity, 3, 3))
    elif primitive.pattern in ("cholesky", "matrix", "determinant"):
        operands = np.tanh(operands @ operands.swapaxes(-1, -2)) + 4 * np.eye(3)
    with np.errstate(all="ignore"):
        expected = np.asarray(primitive.reference(*operands), float)
    inputs = {k: x.reshape(30, 3, 3) for k, x in enumerate(operands)}
    found = run(lambda a, algebra: {"y": call(name, list(a.values()), algebra)}, inputs, backend)["y"].reshape(
        expected.shape
    )
    is_finite = np.isfinite(expected)
    np.testing.assert_allclose(
        found[is_finite], expected[is_finite], rtol=1e-7, atol=1e-300 if name == "ndtr" else 1e-12
    )
    assert not np.isfinite(found[~is_finite]).any()


def value_of(expression, x=X, prelude=""):
    """The expression of a constant, of an input, and of an input within a loop, which must all agree."""
    shape = ", ".join(map(str, x.shape))
    source = f"""{prelude}
    const c
    input d[{shape}]
    z ~ Normal(0, 1)
    def f(x) = {expression}
    report folded = f(c)
    report run = f(d)
    for i in range(2) {{ report looped[i] = f(d * (1 if i else 0.5)) }}"""
    values = sccnf.compile_source(source, {"c": x}).simulate(2, data={"d": x})
    for found in (values["run"][1], values["looped"][0, 1]):
        torch.testing.assert_close(found, values["folded"][0])
    return values["folded"][0].numpy()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x[1]", X[1]),
        ("x[-1, :, -2]", X[-1, :, -2]),
        ("x[:, ::-1, 1:3]", X[:, ::-1, 1:3]),
        ("x[0][1][:-1]", X[0][1][:-1]),
        ("x[[1, 0], :, [3, 2]]", X[[1, 0], :, [3, 2]]),
        ("x[:, [[0], [2]], [1, 3]]", X[:, [[0], [2]], [1, 3]]),
        ("x[1, :, [0, 1]]", X[1, :, [0, 1]]),
        ("x[:, None, 0, None]", X[:, None, 0, None]),
        ("(2 * x)[0, 1:]", 2 * X[0, 1:]),
        ("x[floor(2 * x[0, 0]), 1, floor(4 * x[1, 1])]", X[(2 * X[0, 0]).astype(int), 1, (4 * X[1, 1]).astype(int)]),
        ("-x ** 2 + 2 ** -x - 1 - 2 - 3", -(X**2) + 2**-X - 6),
        ("x / 2 / 4 * 2 ** 3 ** 2 % 7", X / 8 * 512 % 7),
        ("0.3 < x <= 0.6", (X > 0.3) & (X <= 0.6)),
        ("not x > 0.5 and x > 0.2 or x > 0.8", ((X <= 0.5) & (X > 0.2)) | (X > 0.8)),
        ("x if x > 0.5 else pi", np.where(X > 0.5, X, np.pi)),
        ("sum(x)", X.sum()),
        ("mean(x, axis=1)", X.mean(1)),
        ("std(x, axis=-1)", X.std(-1)),
        ("cumsum(x)", X.cumsum()),
        ("cumsum(x, axis=1)", X.cumsum(1)),
        ("sort(x)", np.sort(X)),
        ("softmax(x)", np.exp(X) / np.exp(X).sum()),
        ("norm(x, axis=0)", np.linalg.norm(X, axis=0)),
        ("clip(x, 0.3, 0.6)", X.clip(0.3, 0.6)),
        ("diff(x, axis=1)", np.diff(X, axis=1)),
        ("reshape(x, (4, -1))", X.reshape(4, -1)),
        ("transpose(x, [1, 0, 2])", X.transpose(1, 0, 2)),
        ("concatenate([x, x[:, :1]], axis=1)", np.concatenate([X, X[:, :1]], 1)),
        ("stack([x[0], 2 * x[1]], axis=-1)", np.stack([X[0], 2 * X[1]], -1)),
        ("tile(x[0], [2, 1])", np.tile(X[0], [2, 1])),
        ("repeat(x[0], 2, axis=0)", np.repeat(X[0], 2, 0)),
        ("tril(x[0], k=1)", np.tril(X[0], 1)),
        ("diag(diag(x[0]))", np.diag(np.diag(X[0]))),
        ("trace(x[0])", np.trace(X[0])),
        ("linspace(x[0, 0, 0], 1, 3)", np.linspace(X[0, 0, 0], 1, 3)),
        ("full([2, 4], x[0, 0]) + arange(1, 9, 2) + len(x)", np.full((2, 4), X[0, 0]) + np.arange(1, 9, 2) + 2),
        ("x @ x[0, 0]", X @ X[0, 0]),
        ("x[0, :, 0] @ x", X[0, :, 0] @ X),
        ("x @ transpose(x[0])", X @ X[0].T),
        ("solve(x[0, :, :3], x[1, :, 0])", np.linalg.solve(X[0, :, :3], X[1, :, 0])),
        ("convolve(x[0, 0], x[1, :, 0])", np.convolve(X[0, 0], X[1, :, 0])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_expression_means_what_it_does_in_numpy(expression, expected):
    found = value_of(expression)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("function", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(("stride", "padding"), [(1, 0), (2, 1), ([2, 1], [0, 1])])
def test_convolutions_mean_what_they_do_in_torch(function, stride, padding):
    weight = torch.randn(*((3, 2) if function == "conv2d" else (2, 3)), 2, 3).double()
    expected = getattr(functional, function)(
        torch.tensor(X), weight, torch.tensor([1.0, 2, 3]).double(), stride, padding
    )
    found = value_of(f"{function}(x, {weight.tolist()}, [1, 2, 3], stride={stride}, padding={padding})")
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_loops_run_as_a_plain_interpreter_would():
    prelude = """def g(x) {
      for j in range(3) {
        s[j, 0] = x[0, j, 0]
        for t in range(1, 4) {
          carried = s[j, t - 1] * h[j, t - 1] if t > 1 else 1
          s[j, t] = carried + x[0, j, t] + (s[j - 1, 3] if j else 0)
          h[j, t] = sum(s[j, 0:t + 1]) + (h[j, t - 1] if t > 1 else 0)
        }
        h[j, 0] = j
        for k in range(j + 1) { triangle[j * (j + 1) // 2 + k] = s[j, k] }
      }
      return concatenate([ravel(h), triangle])
    }"""
    s, h = np.zeros((2, 3, 4))
    for j in range(3):
        s[j, 0], h[j, 0] = X[0, j, 0], j
        for t in range(1, 4):
            s[j, t] = (s[j, t - 1] * h[j, t - 1] if t > 1 else 1) + X[0, j, t] + (s[j - 1, 3] if j else 0)
            h[j, t] = s[j, : t + 1].sum() + (h[j, t - 1] if t > 1 else 0)
    shape = "input d[2, 3, 4]\nz ~ Normal(0, 1)\nfor i in range(2) { report r[i] = g(d * i) }"
    found = sccnf.compile_source(f"{prelude}\n{shape}").simulate(1, data={"d": X})["r"][0, 1]
    np.testing.assert_allclose(found, np.concatenate([h.ravel(), s[np.tril_indices(3)]]))


PREDATORS = """def f(t, y, a) = [a - y[1], y[0] - 1 + 0.1 * sin(t)] * y
a ~ Uniform(0, 100)
observe y ~ Normal(ode(f, [2, 0.5], [0, 1, 1, 4.5], a), 1)"""


def test_ode_matches_scipy_with_its_gradient():
    def log_likelihood(a):
        def slope(t, y):
            return np.array([a - y[1], y[0] - 1 + 0.1 * np.sin(t)]) * y

        path = integrate.solve_ivp(slope, (0, 4.5), [2, 0.5], t_eval=[0, 1, 4.5], rtol=1e-11, atol=1e-12).y[
            :, [0, 1, 1, 2]
        ]
        return -0.5 * (path**2).sum() - 4 * np.log(2 * np.pi) - np.log(100)

    a = torch.tensor([0.7, 1.9], dtype=torch.float64, requires_grad=True)
    found = sccnf.compile_source(PREDATORS).log_prob({"a": a, "y": np.zeros((4, 2))})
    found.sum().backward()
    for value, log_prob, gradient in zip(a.tolist(), found.tolist(), a.grad.tolist(), strict=True):
        assert log_prob == pytest.approx(log_likelihood(value), rel=1e-5)
        assert gradient == pytest.approx((log_likelihood(value + 1e-5) - log_likelihood(value - 1e-5)) / 2e-5, rel=1e-3)


def test_a_stiff_or_exploding_row_spoils_no_other():
    model = sccnf.compile_source(
        "def f(t, y, a) = a * (y * y - 1)\na ~ Normal(0, 1)\nobserve y ~ Normal(ode(f, 2, 1, a), 1)"
    )
    together = model.log_prob({"a": [-0.5, 5.0, -1e9], "y": 1.0})
    assert together[0] == model.log_prob({"a": -0.5, "y": 1.0})[0] and together[0].isfinite()
    assert not together[1:].isfinite().any()


@pytest.mark.parametrize("start", [0, 100])
def test_a_short_dose_is_not_stepped_over(start):
    source = f"""def f(t, y, k, lag) = -k * y + 1000 * sum([3, 12] < t - lag < [3.001, 12.1])
    k ~ Uniform(0.05, 0.3); lag ~ Uniform(0, 2)
    report y = ode(f, {start}, 24, k, lag)"""
    k, lag, y = (x.numpy() for x in sccnf.compile_source(source).simulate(200, seed=0).values())
    doses = sum(np.exp(-k * (24 - lag - end)) - np.exp(-k * (24 - lag - on)) for on, end in ((3, 3.001), (12, 12.1)))
    np.testing.assert_allclose(y, start * np.exp(-24 * k) + 1000 / k * doses, rtol=1e-4)


def test_an_ode_can_leave_zero_with_any_power():
    source = "def f(t, y, b) = t**b\nb ~ Uniform(0.1, 8)\nreport y = ode(f, 0, 2, b)"
    b, y = (x.numpy() for x in sccnf.compile_source(source).simulate(200, seed=0).values())
    np.testing.assert_allclose(y, 2 ** (b + 1) / (b + 1), rtol=1e-4)
