import math

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import torch
from torch import nn

from sccnf.cnf.solve import ADAPTIVE_METHODS, Solver, SolverError, integrate
from sccnf.errors import SccnfError

TIGHT = Solver(tolerance=1e-9)


class Network(nn.Module):
    """A smooth conditional velocity that owns the encoder of its own context."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        self.double()

    def forward(self, t, z, context):
        return self.layers(torch.cat([z, context[0], t.expand(len(z), 1)], 1))


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def riccati(t, z, context):
    """z(t) = 1 / (1 / z(0) + t²)."""
    return -2 * t * z**2


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("midpoint", 2), ("heun2", 2), ("rk4", 4)])
def test_fixed_methods_converge_at_their_order(method, order):
    z = torch.ones(1, 1, dtype=torch.float64)
    ends = [integrate(riccati, z, [0, 2], solver=Solver(method, steps=n)).z for n in (64, 128)]
    coarse, fine = (abs(end.item() - 0.2) for end in ends)
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


def test_ipndm_is_exact_for_cubic_slopes_once_it_has_four():
    def end(steps):
        z = torch.zeros(1, 1, dtype=torch.float64)
        return integrate(lambda t, z, _: 4 * t**3 + 0 * z, z, range(steps + 1), solver=Solver("ipndm")).z.item()

    assert end(7) - end(3) == pytest.approx(7**4 - 3**4, abs=1e-9)
    assert end(3) == pytest.approx(0 + 3 / 2 * 4 + (23 * 32 - 16 * 4) / 12)


@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
@pytest.mark.parametrize("times", [[0, 1], [1, 0.4, 0.4, 0]])
@torch.no_grad()
def test_adaptive_methods_give_the_matrix_exponential_and_its_determinant(method, times):
    matrix, z, span = randn(3, 3) / 2, randn(4, 3), times[-1] - times[0]
    solver = Solver(method, tolerance=1e-6)
    solution = integrate(lambda t, z, _: z @ matrix, z, times, solver=solver, divergence="exact")
    np.testing.assert_allclose(solution.z, z.numpy() @ scipy.linalg.expm(span * matrix.numpy()), atol=1e-4)
    np.testing.assert_allclose(solution.log_det, span * matrix.trace().item(), atol=1e-9)


@pytest.mark.parametrize("solver", [TIGHT, Solver("rk4", steps=20)])
def test_integrated_divergence_is_the_log_determinant(solver):
    network, z, context = Network(), randn(1, 3), [randn(1, 2)]
    jacobian = torch.autograd.functional.jacobian(lambda z: integrate(network, z, [0, 1], context, solver=solver).z, z)
    log_det = integrate(network, z, [0, 1], context, solver=solver, divergence="exact").log_det
    # The tolerance bounds the error of one step; leave room for it to accumulate.
    torch.testing.assert_close(log_det[0], jacobian[0, :, 0].slogdet().logabsdet, rtol=0, atol=1e-6)


@torch.no_grad()
def test_hutchinson_is_unbiased_with_one_probe_for_the_whole_solve():
    network, z, context = Network(), randn(1, 3), randn(1, 2)
    exact = integrate(network, z, [0, 1], [context], solver=TIGHT, divergence="exact").log_det
    copies = z.expand(4000, 3), [0, 0.5, 1], [context.expand(4000, 2)]
    estimates = integrate(network, *copies, solver=TIGHT, divergence="hutchinson").log_det
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / math.sqrt(4000)
    assert len(estimates.round(decimals=8).unique()) == 4  # the sign patterns of three coordinates, up to ±


def test_a_velocity_that_knows_its_divergence_is_asked_for_it():
    class Knowing:
        def __call__(self, t, z, context):
            return -z

        def with_divergence(self, t, z, context):
            return -z, torch.full_like(z[:, 0], 7.0)

    def log_det(divergence):
        return integrate(Knowing(), randn(2, 3), [0, 1], solver=TIGHT, divergence=divergence).log_det

    np.testing.assert_allclose(log_det("exact"), 7)
    np.testing.assert_allclose(log_det("hutchinson").detach(), -3)


def test_a_velocity_that_ignores_the_state_has_no_divergence():
    drift = randn(3).requires_grad_()
    solution = integrate(lambda t, z, _: drift.expand_as(z), randn(2, 3), [0, 1], solver=TIGHT, divergence="exact")
    assert solution.log_det.tolist() == [0, 0]


@pytest.mark.parametrize("divergence", [None, "exact", "hutchinson"])
@pytest.mark.parametrize("settings", [{"tolerance": 1e-9}, {"method": "rk4", "steps": 10}])
def test_adjoint_gradients_equal_backpropagation(settings, divergence):
    network, z, data = Network(), randn(4, 3).requires_grad_(), randn(4, 2).requires_grad_()

    def gradients(adjoint):
        torch.manual_seed(1)
        context = [network.encoder(data), torch.arange(4), data[:, :0]]
        solver = Solver(**settings, adjoint=adjoint)
        solution = integrate(network, z, [1, 0.5, 0], context, solver=solver, divergence=divergence)
        loss = solution.z.square().sum() + solution.log_det.sum()
        return torch.autograd.grad(loss, [z, data, *network.parameters()])

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "per_step"), [("euler", 1), ("ipndm", 1), ("midpoint", 2), ("heun2", 2), ("rk4", 4), ("dopri5", None)]
)
def test_evaluations_are_the_calls_of_the_velocity(method, per_step):
    calls = []
    solution = integrate(lambda t, z, _: calls.append(t) or -z, randn(2, 1), [0, 1, 3], solver=Solver(method, steps=5))
    assert solution.evaluations == len(calls)
    assert per_step is None or len(calls) == 10 * per_step


@pytest.mark.parametrize("adjoint", [False, True])
def test_adaptive_methods_see_a_jump_only_from_inside_each_interval(adjoint):
    seen = []

    def velocity(t, z, context):
        seen.append(t.item())
        return z * (1 if t < 0.5 else -3)

    z = torch.ones(1, 1, requires_grad=True)
    end = integrate(velocity, z, [0, 0.5, 1], solver=Solver(adjoint=adjoint)).z
    end.backward()
    assert all(0 < t < 1 and t != 0.5 for t in seen)
    assert [end.item(), z.grad.item()] == pytest.approx([math.exp(-1)] * 2, rel=1e-3)


def test_easy_rows_do_not_hide_a_hard_one():
    def error(rows):
        rates = torch.zeros(rows, 1, dtype=torch.float64)
        rates[0] = 30
        solver = Solver(tolerance=1e-4)
        end = integrate(lambda t, z, c: c[0] * torch.cos(c[0] * t) * z, 1 + 0 * rates, [0, 1], [rates], solver=solver).z
        return abs(end[0].item() - math.exp(math.sin(30)))

    assert error(4096) == pytest.approx(error(1), rel=1e-3)
    assert error(1) < 0.01


def test_a_nonlinear_flow_agrees_with_scipy():
    network, z, context = Network().requires_grad_(False), randn(1, 3), [randn(1, 2)]
    expected = scipy.integrate.solve_ivp(
        lambda t, z: network(torch.tensor(t).double(), torch.tensor(z)[None], context)[0].numpy(),
        (0, 2), z[0].numpy(), rtol=1e-10, atol=1e-10,
    )  # fmt: skip
    np.testing.assert_allclose(integrate(network, z, [0, 2], context, solver=TIGHT).z[0], expected.y[:, -1], atol=1e-7)


@pytest.mark.parametrize("method", ["euler", "ipndm"])
def test_before_step_replaces_the_state_at_the_start_of_each_step(method):
    solution = integrate(
        lambda t, z, _: 0 * z,
        torch.zeros(1, 1),
        [1, 3, 7],
        solver=Solver(method, steps=2),
        before_step=lambda t, z: z + t,
    )
    assert solution.z.item() == 1 + 2 + 3 + 5


@pytest.mark.parametrize(
    "velocity",
    [lambda t, z, _: z * math.nan, lambda t, z, _: z**2, lambda t, z, _: -1e7 * (z - t.cos())],
    ids=["NaN", "explodes", "stiff"],
)
def test_a_solve_that_cannot_finish_raises(velocity):
    with pytest.raises(SolverError, match="gave up"):
        integrate(velocity, torch.ones(2, 1), [0, 2], solver=Solver(max_steps=200))


def test_a_bug_in_the_velocity_is_not_blamed_on_the_solver():
    def velocity(t, z, context):
        raise AssertionError("a bug")

    with pytest.raises(AssertionError, match="a bug"):
        integrate(velocity, torch.ones(2, 1), [0, 1], solver=Solver())


@pytest.mark.parametrize(
    "settings", [{"method": "rk5"}, {"steps": 0}, {"tolerance": 0}, {"method": "ipndm", "adjoint": True}]
)
def test_unsound_settings_are_refused(settings):
    with pytest.raises(SccnfError):
        Solver(**settings)
