"""Paths, objectives and samplers on Gaussian data, where everything has a closed form."""

import math

import numpy as np
import pytest
import scipy.stats
import torch

from sccnf.cnf.solve import Solver, integrate
from sccnf.errors import SccnfError
from sccnf.fields.denoising import OBJECTIVES, DenoisingFlow, Split, preconditioned
from sccnf.fields.flow import Batch
from sccnf.fields.kernel import Kernel
from sccnf.fields.latents import between, encode, log_density
from sccnf.fields.methods import GAUSSIAN_PATHS
from sccnf.fields.paths import LogSigma
from sccnf.fields.quantise import quantise
from sccnf.fields.sampling import SAMPLERS, Sampler, decode, draw_latents
from tests.fields.exact import ONE, point_set_denoiser, silent_network

PATHS = {"edm": LogSigma(), **GAUSSIAN_PATHS}
MEAN, SD = 0.7, 0.3
each_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


def gaussian_denoiser(x, at, condition):
    standard = (x - at.alpha * MEAN) / ((at.alpha * SD) ** 2 + at.sigma**2)
    return Split(MEAN + at.alpha * SD**2 * standard, at.sigma * standard)


def centred(path=PATHS["edm"], network=silent_network):
    return DenoisingFlow(path, Kernel(), "denoiser", preconditioned(network))


@pytest.mark.parametrize(
    ("name", "alpha", "sigma"),
    [
        ("ve", 1, 0.01 * 5000**0.5),
        ("vp", math.exp(-2.5375 / 2), math.sqrt(1 - math.exp(-2.5375))),
        ("subvp", math.exp(-2.5375 / 2), 1 - math.exp(-2.5375)),
        ("linear", 0.5, 0.5),
    ],
)
def test_paths_have_their_published_values_halfway(name, alpha, sigma):
    assert [value.item() for value in PATHS[name].at(ONE / 2)[:2]] == pytest.approx([alpha, sigma])


@each_path
def test_rates_are_derivatives_and_time_of_inverts_the_level(path):
    t = torch.tensor([1e-5, 0.01, 0.5, 0.99], dtype=torch.float64)
    at, (alpha_rate, sigma_rate) = (
        path.at(t),
        torch.autograd.functional.jvp(lambda t: path.at(t)[:2], t, 1 + 0 * t)[1],
    )
    torch.testing.assert_close((at.alpha_rate, at.sigma_rate), (alpha_rate, sigma_rate))
    torch.testing.assert_close(path.time_of(at.sigma / at.alpha), t, rtol=1e-9, atol=0)


@each_path
def test_gaussian_data_has_its_closed_form_score_and_velocity(path):
    """A network that knows the answer is put through the preconditioning and both objectives."""
    at, x = path.at(0.3 * ONE), torch.randn(5, 2, dtype=torch.float64)
    alpha, sigma, alpha_rate, sigma_rate = at
    variance, prior_variance = (alpha * SD) ** 2 + sigma**2, (alpha * 0.5) ** 2 + sigma**2

    def network(unit, noise_code, condition):
        torch.testing.assert_close(noise_code, (sigma / alpha).log().expand(5) / 4)
        clean = gaussian_denoiser(unit * prior_variance.sqrt(), at, None).clean
        return (clean - alpha * 0.25 / prior_variance * x) / (sigma * 0.5 / prior_variance.sqrt())

    split = preconditioned(network)(x, at, None)
    score, velocity = OBJECTIVES["score"](split, at) / sigma, OBJECTIVES["flow"](split, at)
    torch.testing.assert_close(score, -(x - alpha * MEAN) / variance)
    growth = (alpha * alpha_rate * SD**2 + sigma * sigma_rate) / variance
    torch.testing.assert_close(velocity, alpha_rate * MEAN + growth * (x - alpha * MEAN))
    from_score = alpha_rate / alpha * x - sigma * (sigma_rate - sigma * alpha_rate / alpha) * score
    torch.testing.assert_close(velocity, from_score)


@each_path
def test_the_standardised_point_is_constant_along_a_trajectory(path):
    def standardised(x, t):
        at = path.at(t * ONE)
        return (x - at.alpha * MEAN) / ((at.alpha * SD) ** 2 + at.sigma**2).sqrt()

    x = torch.randn(5, 2, dtype=torch.float64)
    end = encode(DenoisingFlow(path, Kernel(), "score", gaussian_denoiser), x, None, 1e-9).z
    torch.testing.assert_close(standardised(end, path.end), standardised(x, path.start), rtol=1e-6, atol=1e-6)


@each_path
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_exact_denoiser_minimises_every_objective(path, objective):
    def loss(gain):
        torch.manual_seed(0)
        flow = DenoisingFlow(path, Kernel(), objective, preconditioned(lambda x, *_: gain * x))
        return flow.loss(Batch(0.5 * torch.randn(20_000, 4), torch.empty(20_000, 0)))

    assert loss(0) < min(loss(-0.1), loss(0.1))
    assert objective != "denoiser" or loss(0) == pytest.approx(1, abs=0.02)


@each_path
@torch.no_grad()
def test_the_likelihood_of_gaussian_data_is_gaussian(path):
    x, flow = 0.5 * torch.randn(5, 3, dtype=torch.float64), centred(path)
    expected = scipy.stats.norm(0, 0.5).logpdf(x).sum(1)
    np.testing.assert_allclose(log_density(flow, encode(flow, x, None, 1e-8, "exact")), expected, atol=3e-3)


def end_from_80(sampler):
    end, evaluations = decode(centred(), 80 * ONE.view(1, 1), None, sampler)
    return end.item(), evaluations


def test_heun_has_its_known_value_and_second_order():
    exact = 80 * 0.5 / math.hypot(80, 0.5)
    assert exact == pytest.approx(0.49999, abs=1e-5)
    assert end_from_80(Sampler("heun")) == (pytest.approx(0.527625, abs=1e-6), 35)
    coarse, fine = (end_from_80(Sampler("heun", steps))[0] - exact for steps in (36, 72))
    assert coarse / fine == pytest.approx(4, abs=0.4)
    assert end_from_80(Sampler("rk45", tolerance=1e-8))[0] == pytest.approx(exact, abs=1e-5)


def test_ipndm_has_its_known_values_with_and_without_the_analytic_first_step():
    assert end_from_80(Sampler(published_grid=True)) == (pytest.approx(0.510389, abs=1e-6), 17)
    flow = centred()
    solution = integrate(flow.slope, 80 * ONE.view(1, 1), flow.grid(17), [None], solver=Solver("ipndm"))
    assert flow.denoise(solution.z, [None]).item() == pytest.approx(0.511781, abs=1e-6)


@pytest.mark.parametrize("D", [8, 128])
def test_gaussian_data_comes_back_gaussian_at_finite_d(D):
    """The denoiser averages the Gaussian one over the kernel's mixing variable, by quadrature."""
    log_mixing = torch.linspace(-12, 3, 600, dtype=torch.float64)
    prior = torch.from_numpy(scipy.stats.gamma(D / 2, scale=2 / D).logpdf(log_mixing.exp())) + log_mixing

    def denoiser(x, at, condition):
        variance = 0.25 + at.sigma**2 / log_mixing.exp()
        weights = (prior - variance.log() - x.square().sum(1, keepdim=True) / (2 * variance)).softmax(1)
        clean = x * (weights * 0.25 / variance).sum(1, keepdim=True)
        return Split(clean, (x - clean) / at.sigma)

    flow, x = DenoisingFlow(LogSigma(), Kernel(D), "denoiser", denoiser), 0.5 * torch.randn(5, 2).double()
    with torch.no_grad():
        density = log_density(flow, encode(flow, x, None, 1e-7, "exact"))
    np.testing.assert_allclose(density, scipy.stats.norm(0, 0.5).logpdf(x).sum(1), atol=1e-3)
    samples = decode(flow, draw_latents(flow, x.new_empty(1000, 2), Sampler()), None, Sampler())[0]
    assert scipy.stats.kstest(samples.square().sum(1) / 0.25, scipy.stats.chi2(2).cdf).pvalue > 0.001


@each_path
@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_draws_the_data_and_counts_its_evaluations(path, name):
    calls = []
    flow = centred(path, lambda x, *_: calls.append(1) or torch.zeros_like(x))
    samples, evaluations = decode(flow, draw_latents(flow, torch.empty(4000, 2), Sampler()), None, Sampler(name))
    assert samples.std() == pytest.approx(0.5, rel=0.08)  # Heun's 18 levels alone cost 6%
    assert evaluations == len(calls)
    assert name == "rk45" or evaluations == {"ipndm": 17, "heun": 35, "euler": 100, "langevin": 200}[name]


def test_the_corrector_pulls_a_wrong_start_back_to_the_data():
    flow = centred()
    latents = draw_latents(flow, torch.empty(4000, 2), Sampler(temperature=2))
    assert decode(flow, latents, None, Sampler("euler"))[0].std() == pytest.approx(1, rel=0.06)
    assert decode(flow, latents, None, Sampler("langevin"))[0].std() == pytest.approx(0.5, rel=0.06)


def test_each_injection_adds_its_variance():
    flow = DenoisingFlow(LogSigma(), Kernel(), "denoiser", point_set_denoiser(Kernel(), torch.zeros(1, 2)))
    latents, variances = draw_latents(flow, ONE.expand(40_000, 2), Sampler()), []
    decode(flow, latents, None, Sampler("heun", noise=0.2), lambda level, x: variances.append((x / level).var()))
    np.testing.assert_allclose(variances, 1 + 0.04 * np.arange(1, 19), rtol=0.02)


def test_a_corrector_is_refused_where_there_is_no_score():
    flow = DenoisingFlow(LogSigma(), Kernel(128), "denoiser", preconditioned(silent_network))
    with pytest.raises(SccnfError, match="needs a score"):
        decode(flow, torch.ones(1, 1), None, Sampler("langevin"))


def test_interpolation_turns_evenly_with_a_geometric_radius():
    shares, first = torch.tensor([0, 1 / 3, 1]), torch.tensor([1.0, 0.0])
    expected = torch.tensor([[1, 0], [math.sqrt(3), 1], [0, 8]])
    torch.testing.assert_close(between(first, torch.tensor([0.0, 8.0]), shares), expected)
    for last in (4.0, -2.0, 0.0):
        assert between(first, last * first, shares)[1].tolist() == pytest.approx([1 + (last - 1) / 3, 0], abs=1e-6)


def test_quantisation_has_its_known_value_and_leaves_a_constant_alone():
    assert quantise(torch.tensor([-1, -0.2, 0.3, 0.9, 2]), 2).tolist() == [-1, 0, 0, 1, 2]
    assert quantise(torch.full((2,), 0.75), 2).tolist() == [0.75, 0.75]


@pytest.mark.parametrize("bits", range(5, 10))
@pytest.mark.parametrize("shift", [0, 10, -10])
def test_quantisation_keeps_few_values_within_a_step(bits, shift):
    weight = torch.randn(5000) + shift
    spacing = (weight.max().clamp(min=0) - weight.min().clamp(max=0)) / (2**bits - 1)
    assert len(quantise(weight, bits).unique()) <= 2**bits
    assert (quantise(weight, bits) - weight).abs().max() < spacing
