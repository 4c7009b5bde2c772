"""Checked answers against closed forms and published references, stage by stage."""

import math
from importlib.resources import files

import numpy as np
import pytest
import torch
from scipy import special, stats

import sccnf
from benchmarks import posteriordb
from sccnf.backends.target import Target, keys_of
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.results.summaries import summarise
from sccnf.samplers.noise import noise_log_density, sobol_noise
from sccnf.samplers.weights import k_hat_limit, weigh
from tests.inference.support import BLIND_SMC, infer_with

EXAMPLES = files("sccnf.models")


def gaussian_posterior(mean, covariance, reads, noise, y):
    """For latents ~ Normal(mean, covariance) and y ~ Normal(reads @ latents, noise)."""
    marginal = reads @ covariance @ reads.T + noise**2 * np.eye(len(reads))
    gain = covariance @ reads.T @ np.linalg.inv(marginal)
    sd = np.sqrt(np.diag(covariance - gain @ reads @ covariance))
    return mean + (y - reads @ mean) @ gain.T, sd, stats.multivariate_normal(reads @ mean, marginal).logpdf(y)


def assert_matches(summary, mean, sd, log_evidence, tolerance=0.1):
    assert (summary["verdict"] == "ok").all()
    assert np.abs((summary.filter(like=".mean").to_numpy() - mean) / sd).max() < tolerance
    assert np.abs(summary.filter(like=".sd").to_numpy() / sd - 1).max() < tolerance
    assert np.abs((summary.filter(like=".q95").to_numpy() - mean) / sd - 1.6449).max() < 2.5 * tolerance
    np.testing.assert_allclose(summary["log_evidence"], log_evidence, atol=tolerance / 2)


def tree_posterior(y):
    ancestors = np.eye(7)
    ancestors[:, 0], ancestors[3:5, 1], ancestors[5:7, 2] = 1, 1, 1
    covariance = ancestors * np.array([100, 25, 25, 1, 1, 1, 1]) @ ancestors.T
    return gaussian_posterior(
        np.full(7, 20.0), covariance, np.eye(7)[np.repeat([3, 4, 5, 6], 2)], 1, y.reshape(len(y), -1)
    )


@pytest.mark.parametrize("settings", [{}, {"start": "least-squares"}], ids=["laplace", "least-squares"])
@pytest.mark.parametrize("flow", ["staged", "ffjord"])
def test_gaussian_tree_matches_its_closed_form(flow, settings):
    model = sccnf.compile(EXAMPLES / "gaussian_tree.ppl")
    values = model.simulate(4, seed=0)
    summary = sccnf.train(model, steps=30, flow=flow, **settings).infer(values, ess=4000).summary
    assert_matches(summary, *tree_posterior(values["y"].numpy()))
    assert (summary["method"] == "flow").all()


def test_augmenting_dimensions_keep_the_weights_exact():
    model = sccnf.compile(EXAMPLES / "gaussian_tree.ppl")
    values = model.simulate(2, seed=0)
    summary = sccnf.train(model, steps=10, flow="ffjord", augment=1).infer(values, ess=4000).summary
    assert_matches(summary, *tree_posterior(values["y"].numpy()))


@pytest.mark.parametrize("mask", ["faithful", "random"])
def test_an_untrained_guide_is_rescued_by_the_adapted_stage(mask):
    model = sccnf.compile(EXAMPLES / "gaussian_tree.ppl")
    values = model.simulate(3, seed=0)
    summary = sccnf.train(model, steps=0, start="prior", mask=mask).infer(values, ess=4000).summary
    assert_matches(summary, *tree_posterior(values["y"].numpy()))
    assert (summary["method"] == "adapted").all()


def test_smc_alone_finds_the_closed_form():
    model = sccnf.compile(EXAMPLES / "state_space.ppl")
    y = model.simulate(2, seed=0)["y"].numpy()
    summary = infer_with(BLIND_SMC, sccnf.train(model, steps=0, start="prior"), {"y": y}, ess=2000).summary
    covariance = 25 + 0.01 * np.minimum.outer(np.arange(4), np.arange(4))
    assert_matches(summary, *gaussian_posterior(np.zeros(4), covariance, np.eye(4), 0.1, y), tolerance=0.2)
    assert (summary["method"] == "smc").all()


def test_a_long_chain_and_a_wide_hierarchy_match_their_closed_forms():
    plate = "for t in range(T) {{ z[t] ~ Normal({}, 1); observe y[t] ~ Normal(z[t], 0.5) }}"
    chain = "size T in [20, 40]\n" + plate.format("z[t - 1] if t else 0")
    hierarchy = "size T in [20, 40]\nmu ~ Normal(0, 3)\n" + plate.format("mu")
    steps = np.arange(1, 201)
    cases = ((chain, 200, np.minimum.outer(steps, steps)), (hierarchy, 100, 9 + np.diag([0, *[1] * 100])))
    for source, size, covariance in cases:
        y = sccnf.compile_source(source, {"T": size}).simulate(2, seed=0)["y"].numpy()
        summary = sccnf.train(sccnf.compile_source(source), steps=10).infer({"y": y}, ess=4000).summary
        reads = np.eye(len(covariance))[-size:]
        assert_matches(summary, *gaussian_posterior(np.zeros(len(covariance)), covariance, reads, 0.5, y))
        assert (summary["method"] == "flow").all()


def test_ragged_groups_carry_their_labels(tmp_path):
    source = "size N\nfor i in range(N) { input g[i] in J }\na ~ Normal(zeros(J), 2)\nobserve y ~ Normal(a[g], 1)"
    table = tmp_path / "table.csv"
    table.write_text("id,g,y\nA,north,1\nA,south,-2\nA,north,2\nB,west,3\nB,south,0\nA,north,3\n")
    summary = sccnf.infer(sccnf.compile_source(source), table, ess=4000, steps=10).summary
    means = summary[[f"a[{label}].mean" for label in ("north", "south", "west")]].to_numpy()
    np.testing.assert_allclose(means, [[6 / 3.25, -1.6, np.nan], [np.nan, 0, 2.4]], atol=0.06)


def test_groups_are_in_numeric_order():
    source = "input g[3] in J\ninput u[J]\na ~ Normal(u, 0.01)\nobserve y ~ Normal(a[g], 100)"
    data = {"g": [10, -1, 0.5], "u": [1, 2, 3], "y": [0, 0, 0]}
    row = sccnf.infer(sccnf.compile_source(source), data, steps=0).summary.iloc[0]
    assert row[["a[-1].mean", "a[0.5].mean", "a[10].mean"]].tolist() == pytest.approx([1, 2, 3], abs=0.01)


def test_a_forecast_is_drawn_from_its_prior_given_the_rest():
    source = """for t in range(5) { z[t] ~ Normal(z[t - 1] if t else 0, 1) }
    observe y ~ Normal(z[0:2], 1)
    count ~ Poisson(exp(z[0]))"""
    result = sccnf.infer(sccnf.compile_source(source), {"y": [1.0, 2.0]}, ess=8000, steps=10)
    mean, sd, log_evidence = gaussian_posterior(
        np.zeros(5), np.minimum.outer(*[np.arange(1, 6)] * 2), np.eye(5)[:2], 1, np.array([1, 2])
    )
    assert_matches(result.summary.drop(columns=result.summary.filter(like="count")), mean, sd, log_evidence)
    assert result.summary["count.mean"][0] == pytest.approx(math.exp(mean[0] + sd[0] ** 2 / 2), rel=0.05)


def test_a_hasty_guide_does_not_cut_a_curved_ridge_short():
    """Half a dose-response curve. The sd is from 50,000 effective draws; the guide's own weights give 11.7."""
    y = [36.074, 26.148, 47.068, 45.733, 63.721, 64.127, 75.416, 76.663, 88.08, 90.575, 94.457, 96.571]
    y += [103.405, 97.525, 102.536, 102.056, 98.502, 99.427, 104.506, 107.674]
    x = np.repeat(np.log10(1e-5 / 3.0 ** np.arange(10)), 2)
    guide = sccnf.train(sccnf.compile(EXAMPLES / "dose_response.ppl"), data={"x": x}, steps=5)
    summary = guide.infer({"x": x, "y": np.tile(y, (30, 1))}, ess=1000).summary
    assert summary["bottom.sd"].to_numpy() == pytest.approx(13.63, rel=0.1)


def test_a_posterior_narrower_than_rounding_is_withheld():
    model = sccnf.compile_source("m ~ Normal(0, 400)\nobserve y ~ Normal(exp(m), 1)")
    with pytest.warns(sccnf.SccnfWarning, match="overflowed"):
        summary = sccnf.train(model, steps=0).infer({"y": [3e30, 6e5]}).summary
    assert summary["verdict"].tolist() == ["unreliable", "ok"]
    assert summary["log_evidence"][1] == pytest.approx(stats.lognorm(400).logpdf(6e5), abs=0.1)


def test_evenly_spaced_modes_beside_a_latent_scale_are_all_kept():
    source = "x ~ Normal(0, 40)\nt ~ LogNormal(0, 0.2)\nz ~ Normal(0, t)\nobserve w ~ Normal(z, 1)\n"
    source += "observe y ~ Normal([cos(x), sin(x)], 0.05)\nreport eighth = abs(abs(x) - 16 * pi) < 3"
    row = sccnf.infer(sccnf.compile_source(source), {"w": 0, "y": [1, 0]}, steps=0, ess=1000).summary.iloc[0]
    assert row["eighth.mean"] == pytest.approx(4 * np.pi * stats.norm(0, 40).pdf(16 * np.pi), abs=0.025)


def test_a_short_period_is_found_among_its_aliases():
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 1000, 38))
    y = 38 * np.cos(2 * np.pi * t / 2.25) + rng.normal(0, 4, (3, 38))
    model = sccnf.compile(EXAMPLES / "radial_velocity.ppl", {"eccentric": 0})
    summary = sccnf.infer(model, {"t": t, "d": np.full(38, 3.0), "y": y}, steps=0).summary
    assert np.exp(summary["log_P.mean"]).tolist() == pytest.approx([2.25] * 3, abs=1e-3)


def test_a_mode_at_which_two_latents_differ_is_found():
    """Climbs end on the plateau where tanh is 1. The data fit only with x three sds out, and a of the other sign."""
    source = "x ~ StudentT(3, 0, 1)\na ~ Normal(0, 1000)\nobserve y ~ Normal(a * tanh([0.672, 3.376] - x), 0.01)"
    y = 0.54 * np.tanh(np.array([0.672, 3.376]) - 3.8)
    summary = sccnf.infer(sccnf.compile_source(source), {"y": np.tile(y, (40, 1))}, steps=0).summary
    assert summary["x.mean"].to_numpy() == pytest.approx(3.8, abs=0.02)


def test_a_mirror_image_far_out_in_a_heavy_tailed_prior_is_weighed():
    source = "x ~ Cauchy(2, 0.2)\nobserve y ~ Normal(x**2, 0.02)\nreport is_negative = x < 0"
    summary = sccnf.infer(sccnf.compile_source(source), {"y": np.full(10, 2.4**2)}, steps=0).summary
    near, far = stats.cauchy(2, 0.2).pdf([2.4, -2.4])
    assert summary["is_negative.mean"].to_numpy() == pytest.approx(far / (near + far), rel=0.1)


def test_a_thin_hyperbola_is_followed_along_both_branches():
    source = "a ~ Normal(0, 1)\nb ~ Normal(0, 1)\nobserve y ~ Normal(a * b, 0.001)\nreport is_positive = a > 0"
    summary = sccnf.infer(sccnf.compile_source(source), {"y": [0.5, 2.0]}, steps=0).summary
    assert summary["log_evidence"].to_numpy() == pytest.approx(np.log(special.k0([0.5, 2.0]) / np.pi), abs=0.1)
    assert summary["is_positive.mean"].to_numpy() == pytest.approx(0.5, abs=0.05)


def test_a_ring_is_covered_all_the_way_round():
    result = sccnf.infer(sccnf.compile(EXAMPLES / "circle.ppl"), {"y": 2.0}, ess=4000, steps=20)
    assert result.summary["log_evidence"][0] == pytest.approx(stats.chi2(2).logpdf(2), abs=0.06)
    angles = np.arctan2(result.draws["a"][0], result.draws["b"][0])
    assert stats.kstest(angles, stats.uniform(-np.pi, 2 * np.pi).cdf).statistic < 0.04


@pytest.mark.parametrize("name", ["eight_schools", "gp_regression", "regression"])
def test_published_posterior(name, reference):
    folder = reference / "posteriordb" / name
    path = EXAMPLES / "eight_schools.ppl" if name == "eight_schools" else posteriordb.MODELS / f"{name}.ppl"
    summary = sccnf.infer(sccnf.compile(path), folder / "data.json", ess=4000).summary
    assert max(posteriordb.errors(summary, folder / "posterior.csv")) < 0.1


def test_eight_schools_matches_quadrature():
    y, sigma = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    mu, tau = np.meshgrid(np.arange(-20, 30, 0.1), np.arange(0.025, 80, 0.05))
    log_joint = stats.norm(mu[..., None], np.hypot(tau[..., None], sigma)).logpdf(y).sum(-1)
    log_joint += stats.norm(0, 5).logpdf(mu) + stats.halfcauchy(scale=5).logpdf(tau)
    row = sccnf.infer(
        sccnf.compile(EXAMPLES / "eight_schools.ppl"), EXAMPLES / "data/eight_schools.json", ess=4000, steps=50
    ).summary.iloc[0]
    assert row["log_evidence"] == pytest.approx(special.logsumexp(log_joint) + math.log(0.005), abs=0.05)
    for name, grid in (("mu", mu), ("tau", tau)):
        assert row[f"{name}.mean"] == pytest.approx((special.softmax(log_joint) * grid).sum(), abs=0.25)


def test_reported_ess_is_honest_and_atypical_is_rare():
    """The errors of many means, in standard errors that the ESS implies, have a variance of at most 1."""
    model = sccnf.compile_source("rate ~ Gamma(2, 2)\nobserve y ~ Exponential(rate * ones(3))")
    y = model.simulate(1500, seed=0)["y"].numpy()
    summary = sccnf.train(model, steps=0, start="prior").infer({"y": y}).summary
    rate = 2 + y.sum(1)
    errors = (summary["rate.mean"] - 5 / rate) / (math.sqrt(5) / rate) * np.sqrt(summary["ess"])
    assert (summary["verdict"] == "ok").all() and (summary["ess"] >= 400).all() and (summary["k_hat"] <= 0.7).all()
    assert errors.var() < 1 and abs(errors.mean()) < 0.15
    assert summary["atypical"].mean() < 0.005


def test_raw_draws_are_uncorrected_and_say_so():
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nobserve y ~ Normal(mu, 0.5)")
    row = sccnf.train(model, steps=0, start="prior").infer({"y": 2.0}, raw=True, ess=4000).summary.iloc[0]
    assert row["verdict"] == "unchecked" and abs(row["mu.mean"]) < 0.15 and row["ess"] < 1000


@pytest.mark.parametrize("shape", [0.1, 0.5, 0.9])
def test_k_hat_recovers_the_shape_of_a_pareto_tail(shape):
    weights = stats.genpareto(shape).rvs((20_000, 30), random_state=0)
    assert weigh(torch.tensor(weights).log()).k_hat.mean() == pytest.approx(shape, abs=0.05)


def test_awkward_weights():
    log_weights = torch.zeros(1000, 4, dtype=torch.float64)
    log_weights[:, 1], log_weights[250:, 2], log_weights[0, 3] = -math.inf, math.nan, math.log(999)
    weights = weigh(log_weights)
    assert weights.ess.tolist() == pytest.approx([1000, 0, 250, 4], rel=0.01)
    assert weights.log_evidence.tolist() == pytest.approx([0, -math.inf, math.log(0.25), math.log(1.998)])
    assert weights.k_hat[0] == 0


def test_the_limit_on_k_hat_is_the_published_one():
    """Vehtari et al. (2024), table 1."""
    assert [k_hat_limit(draws) for draws in (100, 320, 2200)] == pytest.approx([0.5, 0.6, 0.7], abs=0.005)


def test_stretched_noise_has_the_density_that_it_claims():
    instance = (
        sccnf.compile_source("a ~ Normal(0, 1)\nobserve y ~ Normal(a, 1)")._binder("cpu").runtime.at(ShapeSignature())
    )
    target = Target.of([(instance, torch.zeros(1, 1, dtype=torch.float64))], keys_of(0, ["a"], instance.device))
    drawn = sobol_noise(target, 2, 0, 2**16, stretch=0.4)
    noise, log_density = drawn["noise"], drawn["log_density"]
    np.testing.assert_allclose(noise_log_density(noise, 0.4), log_density)
    for truth in (stats.norm(), stats.norm(0, 1.5)):
        assert np.exp(truth.logpdf(noise).sum(0) - log_density.numpy()).mean() == pytest.approx(1, abs=0.002)


def test_weighted_summaries_match_numpy():
    values, shares = torch.randn(2, 999, 3).double() + 1e8, torch.rand(999, 3).double().softmax(0)
    found = summarise(values, shares)[2, 1].numpy()
    x, w = values[1, :, 2].numpy(), shares[:, 2].numpy()
    quantiles = np.quantile(x, [0.05, 0.5, 0.95], weights=w, method="inverted_cdf")
    np.testing.assert_allclose(
        found, [np.average(x, weights=w), np.cov(x, aweights=w) ** 0.5, *quantiles], rtol=0, atol=1e-6
    )


def test_a_far_draw_without_mass_does_not_decide_an_sd():
    values = torch.randn(1, 1024, 1, dtype=torch.float64)
    log_weights = torch.zeros(1024, 1, dtype=torch.float64)
    values[0, 0], log_weights[0] = 1e100, -300
    sd = summarise(values, weigh(log_weights).normalised)[0, 0, 1].item()
    assert sd == pytest.approx(values[0, 1:].std().item(), rel=1e-9)
