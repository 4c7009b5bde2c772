"""The audit's truths against closed forms and brute force, its texts against its densities, and its judge."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import sccnf
from benchmarks.audit import gaussian, generator, scoring, terms, truth
from benchmarks.audit.priors import Units, positive_prior, real_prior
from benchmarks.audit.regression import Regression

TERMS = {term.name: term for term in terms.SINGLE + terms.DOUBLE}
LEVELS = {"q5": 0.05, "q50": 0.5, "q95": 0.95}
T = np.array([0.2, 0.5, 0.9])


def normal(loc, scale, unit=1.0, shift=0.0):
    return real_prior("Normal", loc, scale, Units(unit, shift))


def solve(model, y):
    table = truth.compute(model.problem("test", np.array([y])), truth.Settings())
    assert table["converged"].all()
    return table.iloc[0]


def assert_marginal(row, name, distribution):
    """Moments come from the quadrature's weights; quantiles from a few thousand points, so they are coarser."""
    sd = distribution.std()
    assert row[f"exact {name}.mean"] == pytest.approx(distribution.mean(), abs=1e-3 * sd)
    assert row[f"exact {name}.sd"] == pytest.approx(sd, rel=1e-3)
    for statistic, level in LEVELS.items():
        assert row[f"exact {name}.{statistic}"] == pytest.approx(distribution.ppf(level), abs=0.02 * sd)


def assert_linear_gaussian(row, names, design, means, sds, noise, y):
    design, means, sds = np.array(design).T, np.array(means), np.array(sds)
    covariance = np.linalg.inv(np.diag(sds**-2.0) + design.T @ design / noise**2)
    centre = covariance @ (means / sds**2 + design.T @ y / noise**2)
    # Bayes' rule, at the posterior mean.
    log_joint = stats.norm(design @ centre, noise).logpdf(y).sum() + stats.norm(means, sds).logpdf(centre).sum()
    log_evidence = log_joint + np.linalg.slogdet(2 * np.pi * covariance).logabsdet / 2
    assert row["exact log_evidence"] == pytest.approx(log_evidence, abs=1e-3)
    for name, mean, variance in zip(names, centre, np.diag(covariance), strict=True):
        assert_marginal(row, name, stats.norm(mean, np.sqrt(variance)))


def test_a_needle_seven_sds_out_in_odd_units_is_conjugate():
    model = Regression(TERMS["line"], {"x": normal(0.0, 30.0, unit=1e-6)}, T, noise=1e-4, units=Units(1e9))
    y = 1e9 * (210.123 * T + [1e-4, 0, -2e-4])
    assert_linear_gaussian(solve(model, y), "x", [1e15 * T], [0], [30e-6], 1e5, y)


def test_the_bands_of_a_normal_posterior():
    row = solve(Regression(TERMS["line"], {"x": normal(0.0, 2**0.5)}, np.ones(1), noise=2**0.5), [0.0])
    edge = stats.norm.ppf
    expected = {
        "mean": [-0.25, 0.25],
        "sd": [0.75 * stats.truncnorm(edge(0.001), edge(0.999)).std(), 1.25],
        "q5": edge([0.008, 0.105]),
        "q95": edge([0.895, 0.992]),
    }
    for statistic, band in expected.items():
        assert [row[f"low x.{statistic}"], row[f"high x.{statistic}"]] == pytest.approx(band, abs=0.02)


def test_a_ridge_ten_thousand_times_longer_than_wide():
    model = Regression(TERMS["plane"], {"x": normal(1.0, 10.0), "z": normal(0.0, 20.0)}, T[:1], noise=1e-3)
    y = np.array([7.0])
    assert_linear_gaussian(solve(model, y), "xz", [[1], [1.02]], [1, 0], [10, 20], 1e-3, y)


@pytest.mark.parametrize("root", [0.85, 2.0, 3.3])
def test_a_narrow_mirror_mode_has_the_mass_that_the_prior_gives_it(root):
    row = solve(Regression(TERMS["square"], {"x": normal(2.0, 1.0)}, np.ones(1), noise=1e-4), [root**2])
    masses = stats.norm(2, 1).pdf([-root, root]) / (2 * root)
    mirror = masses[0] / masses.sum()
    assert row["exact log_evidence"] == pytest.approx(np.log(masses.sum()), abs=1e-4)
    assert row["exact x.sd"] == pytest.approx(2 * root * np.sqrt(mirror * (1 - mirror)), rel=1e-3)


def test_a_thin_ring_is_uniform_in_angle():
    model = Regression(TERMS["ring"], {"x": normal(0.0, 1.0), "z": normal(0.0, 1.0)}, np.ones(1), noise=1e-3)
    row = solve(model, [4.0])
    assert row["exact log_evidence"] == pytest.approx(stats.chi2(2).logpdf(4), abs=1e-3)
    for name in "xz":
        assert_marginal(row, name, stats.arcsine(-2, 4))


def test_latents_integrated_in_closed_form_are_those_of_a_regression():
    priors = {"x": normal(2.0, 1e-7), "a": normal(1.0, 3.0), "b": normal(-2.0, 0.5)}
    y = np.array([0.3, -1.0, 2.5])
    row = solve(Regression(TERMS["line"], priors, T, noise=0.4), y)
    assert_linear_gaussian(row, "ab", [2 * T, np.ones(3)], [1, -2], [3, 0.5], 0.4, y)


def test_a_discrete_latent_and_an_unknown_scale_against_a_dense_grid():
    priors = {"x": normal(0.5, 1.0), "sigma": positive_prior("LogNormal", 0.5, 1.0)}
    y = np.array([0.3, -0.2, 0.6])
    row = solve(Regression(TERMS["tanh"], priors, T, "StudentT", switch=terms.SWITCHES[0]), y)
    x, log_sigma, k = np.meshgrid(np.arange(-7, 8, 0.05), np.arange(-8, 6, 0.05), [0, 1], sparse=True)
    noise = stats.t(4, ((2 * k - 1)[..., None] * np.tanh(x[..., None] * T)), np.exp(log_sigma)[..., None])
    mass = noise.pdf(y).prod(-1) * stats.norm(0.5).pdf(x) * stats.norm(np.log(0.5)).pdf(log_sigma) * [0.2, 0.8]
    assert row["exact log_evidence"] == pytest.approx(np.log(mass.sum() * 0.05**2), abs=1e-4)
    for name, value in {"x": x, "sigma": np.exp(log_sigma), "k": k}.items():
        assert row[f"exact {name}.mean"] == pytest.approx((mass * value).sum() / mass.sum(), abs=1e-4)


def test_a_variance_that_does_not_exist_is_not_judged():
    row = solve(Regression(TERMS["tanh"], {"x": real_prior("Cauchy", 0.0, 1.0, Units())}, T, noise=0.3), [1.0] * 3)
    assert row[["exact x.mean", "low x.sd", "high x.sd"]].isna().all()
    assert row[["low x.q5", "exact x.q95"]].notna().all()


def test_a_chain_given_its_scale_is_the_kalman_filter():
    y = np.random.default_rng(0).normal(size=(1, 20))
    problem = gaussian.chain(positive_prior("HalfNormal", 1.0, 1.0), 20, 0.9, 0.5).problem("test", y)
    mean, variance, log_likelihood = 0.0, 1.0, 0.0
    for step, value in enumerate(y[0]):
        if step:
            mean, variance = 0.9 * mean, 0.81 * variance + 0.09
        log_likelihood += stats.norm(mean, np.sqrt(variance + 0.25)).logpdf(value)
        gain = variance / (variance + 0.25)
        mean, variance = mean + gain * (value - mean), (1 - gain) * variance
    at = np.zeros((1, 1), int), {"tau": np.full((1, 1), 0.3)}
    assert problem.log_likelihood(*at).item() == pytest.approx(log_likelihood)
    assert np.ravel(problem.conditionals(*at)["x[19]"]) == pytest.approx([mean, variance])


def test_a_hierarchy_given_its_scale_pools_by_precision():
    errors, y = np.array([1.0, 2.0, 3.0]), np.array([[4.0, -1.0, 2.0]])
    problem = gaussian.hierarchy(positive_prior("HalfNormal", 1.0, 1.0), errors, 5.0, True).problem("test", y)
    precisions = 1 / (errors**2 + 4)
    variance = 1 / (1 / 25 + precisions.sum())
    mean = variance * precisions @ y[0]
    normals = problem.conditionals(np.zeros((1, 1), int), {"tau": np.full((1, 1), 2.0)})
    assert np.ravel(normals["mu"]) == pytest.approx([mean, variance])
    assert np.ravel(normals["theta[0]"]) == pytest.approx([0.8 * 4 + 0.2 * mean, 0.8 + 0.04 * variance])


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_text_has_the_density_that_is_integrated(seed):
    rng = np.random.default_rng(seed)
    structure = ["x", "x z", "x sigma", "x k", "x a b", "x a sigma", "x z k", "x"][seed % 8]
    model = generator.draw_regression(rng, structure.split())
    natural = {name: x[None] for name, x in generator.draw_latents(rng, model.priors, "prior", 3).items()}
    expected = 0.0
    if model.switch:
        natural["k"] = np.array([[0, 1, len(model.switch.probabilities) - 1]])
        expected = np.log(model.switch.probabilities)[natural["k"]]
    y = model.units.apply(model.simulate(natural, rng)[:, 0].T)
    problem, rows = model.problem("test", y), np.arange(3)[None]
    expected = expected + problem.log_likelihood(rows, natural) + problem.log_jacobian
    for axis in problem.axes:
        expected = expected + axis.prior.distribution.logpdf(natural[axis.name])
    normals = problem.conditionals(rows, natural)
    if "b" in normals and "a" in normals:  # b given a, by the formulas of a model in which a is known
        known = {**model.priors}
        del known["a"]
        residual = (y - model.units.shift).T[:, None] / model.units.unit - (natural["a"] - 1) * model.curve(natural)
        normals["b"] = Regression(model.term, known, model.t, noise=model.noise).linear_gaussian(residual, natural)[1][
            "b"
        ]
    for name, (mean, variance) in normals.items():
        expected = expected + stats.norm(mean, np.sqrt(variance)).logpdf(natural[name])
    expected = expected - sum(np.log(units.unit) for units in problem.units.values())

    values = {name: units.apply(natural[name][0]) for name, units in problem.units.items()} | {"y": y}
    found = sccnf.compile_source(problem.text).log_prob({name: torch.tensor(x) for name, x in values.items()})
    np.testing.assert_allclose(found, expected[0], atol=1e-3)  # a large offset rounds the latents


def test_the_judge_counts_wrong_blank_withheld_and_unconverged_rows():
    model = Regression(TERMS["line"], {"x": normal(0.0, 2**0.5)}, np.ones(1), noise=2**0.5)
    exact = truth.compute(model.problem("test", np.zeros((6, 1))), truth.Settings())
    exact.loc[5, "converged"] = False
    right = {"x.mean": 0.2, "x.sd": 1.1, "log_evidence": stats.norm(0, 2).logpdf(0)}
    right |= {f"x.{name}": special.ndtri(level) for name, level in LEVELS.items()}
    summary = pd.DataFrame(right | {"verdict": "ok", "reason": "", "method": "flow"}, index=range(6))
    summary.loc[[1, 4, 5], "x.sd"] = 0.7
    summary.loc[2, "log_evidence"] += 0.2
    summary.loc[3, "x.q5"] = np.nan
    summary.loc[4, "verdict"] = "unreliable"
    score = scoring.judge(summary, exact)
    assert score.wrong.set_index("row")["column"].to_dict() == {1: "x.sd", 2: "log_evidence", 3: "x.q5"}
    assert (list(score.withheld.index), score.unconverged) == ([4], 1)
    assert scoring.totals([score])["answered"] == "80.000%"
    assert scoring.totals([score])["rms error of means, in sds"].startswith("0.2000")
