import math

import numpy as np
import pytest
import scipy.stats
import torch

from sccnf.fields.kernel import row_norm
from sccnf.fields.latents import encode, log_density
from sccnf.fields.poisson import PoissonFlow, Reach, empirical_force, normalised, substitute
from sccnf.fields.sampling import Sampler, decode, draw_latents
from tests.fields.exact import ONE, POINTS, X

SCALE, Z_MIN = 0.5, 1e-3
CIFAR = Reach(291, 3072, 0.01)


def cauchy_flow(dims, substitute_below=5.0, spoil=1.0):
    """Cauchy data stays Cauchy, so that dx/dz = x / (SCALE + z). `spoil` scales f_z below z = 5."""

    def force(x, z, condition):
        along, across = normalised(x * z / (SCALE + z), z)
        return along, across * (spoil if z < 4.999 else 1)

    return PoissonFlow(Reach(291, dims, 0.01), substitute_below, force)


@pytest.mark.parametrize("dims", [1, 2, 9])
@pytest.mark.parametrize("anchor", ["time", "level"])
@torch.no_grad()
def test_cauchy_data_is_encoded_scored_and_decoded_exactly(dims, anchor):
    flow, x = cauchy_flow(dims), torch.randn(4, dims, dtype=torch.float64)
    encoded = encode(flow, x, None, 1e-9, "exact")
    torch.testing.assert_close(encoded.z / (SCALE + CIFAR.z_max), x / (SCALE + Z_MIN), rtol=1e-6, atol=0)

    def cauchy(scale, x):
        return scipy.stats.multivariate_t(shape=scale**2 * np.eye(dims), df=1).logpdf(x)

    # The prior leaves out the data's own scale; apart from that the density is exact.
    prior_error = cauchy(CIFAR.z_max, encoded.z) - cauchy(CIFAR.z_max + SCALE, encoded.z)
    np.testing.assert_allclose(log_density(flow, encoded).numpy() - prior_error, cauchy(SCALE + Z_MIN, x), atol=1e-5)
    back = decode(flow, encoded.z, None, Sampler("rk45", tolerance=1e-9, anchor=anchor))[0]
    torch.testing.assert_close(back, x * SCALE / (SCALE + Z_MIN), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "sampler", [Sampler(), Sampler("heun"), Sampler("euler"), Sampler("rk45"), Sampler("rk45", anchor="level")]
)
def test_every_sampler_draws_cauchy_data(sampler):
    flow = cauchy_flow(3)
    samples = decode(flow, draw_latents(flow, ONE.expand(3000, 3), sampler), None, sampler)[0]
    assert scipy.stats.kstest(samples.square().mean(1) / SCALE**2, scipy.stats.f(3, 1).cdf).pvalue > 0.001


def test_the_empirical_field_has_its_known_value_and_is_coulombs():
    along, across = empirical_force(X, ONE, POINTS)
    force = torch.cat([along[0], across[0]])
    assert force.tolist() == pytest.approx([-0.0092, -0.0331, -0.2353], abs=5e-5)
    offsets = torch.cat([X - POINTS, ONE.expand(3, 1)], 1)
    coulomb = (offsets / offsets.norm(dim=1, keepdim=True) ** 3).sum(0)
    torch.testing.assert_close(force / force.norm(), -coulomb / coulomb.norm())
    torch.testing.assert_close(substitute(along, ONE), across, rtol=1e-12, atol=0)


def test_substitution_mends_a_wrong_last_component():
    def end(**settings):
        return decode(cauchy_flow(2, **settings), 40 * X, None, Sampler("rk45", tolerance=1e-8))[0]

    torch.testing.assert_close(end(spoil=2.0), end(substitute_below=0.0), rtol=1e-5, atol=0)
    assert (end(spoil=2.0, substitute_below=0.0) > 2 * end()).all()


def test_the_rules_of_thumb_give_the_published_settings():
    reach = Reach.by_rule_of_thumb(30, 3072, 0.01)
    assert (reach.exponent, round(reach.z_max, 2), round(reach.clip_radius)) == (287, 38.57, 2679)
    assert (round(CIFAR.z_max, 2), round(CIFAR.clip_radius)) == (43.41, 3015)


def test_the_perturbation_restricts_the_exponent_of_low_draws():
    x, z = CIFAR.perturb(torch.zeros(4000, 3072))
    stretch = row_norm(x) / (0.01 * math.sqrt(3072))  # good to 1.3%, which is half a unit of m
    exponent, height = (stretch.log() / math.log(1.03)).flatten(), (z / stretch).flatten()
    assert scipy.stats.kstest(height, scipy.stats.halfnorm(scale=0.01).cdf).pvalue > 0.001
    for chosen, limit in [(height < 0.0047, 203), (height > 0.0053, 291)]:
        assert scipy.stats.kstest(exponent[chosen], scipy.stats.uniform(0, limit).cdf).pvalue > 0.001


def test_the_prior_is_clipped_only_on_request():
    flow, like = cauchy_flow(3072), torch.empty(2000, 3072)
    beyond = (draw_latents(flow, like, Sampler()).norm(dim=1) > CIFAR.clip_radius).float().mean()
    assert beyond == pytest.approx(2 * scipy.stats.norm.cdf(math.sqrt(2 / math.pi)) - 1, abs=0.04)
    radii = draw_latents(flow, like, Sampler(clip_prior=True)).norm(dim=1)
    assert radii.max() == pytest.approx(CIFAR.clip_radius, rel=1e-5)
