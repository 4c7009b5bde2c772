"""The kernel and the point-set oracle, against SciPy, autograd and values worked out independently."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from sccnf.cnf.solve import Solver, integrate
from sccnf.fields.denoising import DenoisingFlow
from sccnf.fields.flow import Batch
from sccnf.fields.kernel import Kernel
from sccnf.fields.methods import GAUSSIAN_PATHS
from sccnf.fields.paths import LogSigma
from tests.fields.exact import ONE, POINTS, X, log_marginal, point_set_denoiser


def oracle(path, D=math.inf):
    return DenoisingFlow(path, Kernel(D), "denoiser", point_set_denoiser(Kernel(D)))


@pytest.mark.parametrize(
    "flow", [*(oracle(LogSigma(), D) for D in (1, 128, math.inf)), *map(oracle, GAUSSIAN_PATHS.values())]
)
def test_the_oracle_obeys_the_continuity_equation(flow):
    t, x = (0.4 * ONE).requires_grad_(), X.clone().requires_grad_()
    at = flow.path.at(t)
    in_time, in_space = torch.autograd.grad(log_marginal(flow.kernel, x, at.sigma, at.alpha), [t, x])
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.velocity(t, x, [None]), x)
    residual = in_time + (flow.velocity(t, x, [None]) * in_space).sum() + jacobian[0, :, 0].trace()
    assert abs(residual) < 1e-12


@pytest.mark.parametrize("D", [1, 128, math.inf])
@torch.no_grad()
def test_integrating_the_oracle_gives_its_density(D):
    flow, x = oracle(LogSigma(), D), POINTS + 0.05 * torch.randn_like(POINTS)
    times = math.log(0.05), math.log(80)
    end = integrate(flow.velocity, x, times, [None], solver=Solver(tolerance=1e-8), divergence="exact")
    exact_end = log_marginal(flow.kernel, end.z, 80 * ONE)
    torch.testing.assert_close(exact_end + end.log_det, log_marginal(flow.kernel, x, 0.05 * ONE), rtol=0, atol=1e-5)


@pytest.mark.parametrize("D", [1, math.inf])
def test_references_are_unbiased_only_with_the_source_among_them(D):
    kernel, pairs = Kernel(D), [list(pair) for pair in itertools.product(range(3), repeat=2)]
    targets = torch.cat([kernel.posterior_mean(X, POINTS[pair], ONE) for pair in pairs])
    weights = torch.stack([kernel.log_density((X - POINTS[first]).square().sum(), ONE, 2) for first, _ in pairs])
    exact = kernel.posterior_mean(X, POINTS, ONE)[0]
    torch.testing.assert_close(weights.softmax(0) @ targets, exact, rtol=0, atol=1e-12)
    assert (targets.mean(0) - exact).norm() > 0.2


@pytest.mark.parametrize(
    ("D", "mean", "log_q"),
    [
        (1, [0.4608, 0.3594], -3.0993),
        (128, [0.3656, 0.4229], -2.6401),
        (math.inf, [0.3642, 0.4239], -2.6350),
        (3072000, [0.3642, 0.4239], -2.6350),
    ],
)
def test_the_oracle_has_its_known_values(D, mean, log_q):
    assert Kernel(D).posterior_mean(X, POINTS, ONE)[0].tolist() == pytest.approx(mean, abs=1e-4)
    assert log_marginal(Kernel(D), X, ONE).item() == pytest.approx(log_q, abs=1e-4)


@pytest.mark.parametrize(("N", "D"), [(2, 1), (2, 2048), (3072, 1), (3072, 3072000), (5, 2.5), (2, 1e9)])
def test_the_squared_radius_follows_fishers_f(N, D):
    ratio = Kernel(D).noise(torch.empty(2000, N)).double().square().mean(1)
    assert scipy.stats.kstest(ratio, scipy.stats.f(N, D).cdf).pvalue > 0.001


@pytest.mark.parametrize("D", [0.5, 1, 128, 3072000, math.inf])
def test_the_kernel_is_a_multivariate_t(D):
    x, shape = torch.randn(5, 3), 0.25 * np.eye(3)
    law = (
        scipy.stats.multivariate_t(shape=shape, df=D)
        if math.isfinite(D)
        else scipy.stats.multivariate_normal(cov=shape)
    )
    np.testing.assert_allclose(Kernel(D).log_density(x.square().sum(1), torch.tensor(0.5), 3), law.logpdf(x), atol=1e-5)


@pytest.mark.parametrize(("D", "known"), [(1, 1.111), (64, 0.090), (128, 0.064), (2048, 0.020), (math.inf, 0.013)])
def test_the_spread_of_the_log_radius_is_a_trigamma(D, known):
    expected = math.sqrt(scipy.special.polygamma(1, [3072 / 2, D / 2]).sum()) / 2
    assert expected == pytest.approx(known, abs=5e-4)
    # The standard error of 4,000 draws is below 2%.
    assert Kernel(D).noise(torch.empty(4000, 3072)).norm(dim=1).log().std() == pytest.approx(expected, rel=0.07)


def test_near_twins_are_told_apart_in_many_dimensions_at_the_lowest_noise():
    points = torch.rand(1, 3072) * 2 - 1 + 5e-5 * torch.randn(4, 3072)
    x = points + 0.002 * torch.randn_like(points)
    logits = (x.double()[:, None] - points.double()).square().sum(2) / (-2 * 0.002**2)
    mean = Kernel().posterior_mean(x, points, 0.002 * ONE)
    torch.testing.assert_close(mean, logits.softmax(1) @ points.double(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("path", [LogSigma(), *GAUSSIAN_PATHS.values()])
def test_a_reference_target_is_the_oracle_of_the_rows_own_class(path):
    flow, at = oracle(path, 8), path.at(torch.full((3, 1), 0.6, dtype=torch.float64))
    alike = (torch.arange(6) < 3).expand(3, 6)
    x, target = flow.perturb(Batch(torch.cat([POINTS, POINTS + 0.1]), torch.empty(3, 0), alike, True), at)
    weights = scipy.stats.multivariate_t(shape=at.sigma[0].item() ** 2 * np.eye(2), df=8).pdf(
        x[:, None] - at.alpha[0] * POINTS
    )
    np.testing.assert_allclose(target.clean, weights / weights.sum(1, keepdims=True) @ POINTS.numpy(), atol=1e-12)
    torch.testing.assert_close(at.alpha * target.clean + at.sigma * target.noise, x)
