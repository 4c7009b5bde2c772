"""Modes that a climb from the prior seldom meets. Each table repeats one data set, so every row has other starts."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import sccnf
from sccnf.laplace.components import MODE
from sccnf.samplers.coverage import Losses

ROWS = 60
T = np.array([0.1, 0.35, 0.55, 0.8, 0.95])


def log_evidences(source, y):
    summary = sccnf.infer(
        sccnf.compile_source(f"const t = {T.tolist()}\n{source}"), {"y": np.tile(y, (ROWS, 1))}
    ).summary
    assert (summary["verdict"] == "ok").all()
    return summary["log_evidence"].to_numpy()


def log_given_x(features, y, mean, sd, noise):
    """log p(y) with a ~ Normal(mean, sd) integrated out of y ~ Normal(a × feature × T, noise), for each feature."""
    slope, error = T @ y / (T @ T), noise / np.sqrt(T @ T)
    rest = stats.norm.logpdf(y, slope * T, np.expand_dims(noise, -1)).sum(-1) - stats.norm.logpdf(0, 0, error)
    return rest + stats.norm.logpdf(slope, mean * features, np.hypot(sd * features, error))


def test_each_state_of_a_discrete_latent_has_its_mode():
    source = "x ~ Normal(0, 300)\nk ~ Binomial(2, 0.3)\nobserve y ~ Normal((1 + k) * x * t, 0.05)"
    by_state = log_given_x(np.arange(1, 4), 23 * T, 0, 300, 0.05) + stats.binom.logpmf(range(3), 2, 0.3)
    assert log_evidences(source, 23 * T) == pytest.approx(special.logsumexp(by_state), abs=0.03)


def test_each_mirror_image_has_a_mode_in_every_state():
    source = "x ~ Cauchy(2, 1)\nk ~ Binomial(2, 0.3)\nobserve y ~ Normal((1 + k) * x**2 * t, 0.5)"
    slopes, states = np.linspace(3e5, 8e5, 100), np.arange(3)[:, None]
    # The likelihood is Gaussian in the slope, and so narrow that the slope's prior density is constant across it.
    roots = np.sqrt(slopes / (1 + states))
    priors = (stats.cauchy.pdf(roots, 2) + stats.cauchy.pdf(-roots, 2)) / (2 * (1 + states) * roots)
    exact = np.log((stats.binom.pmf(states, 2, 0.3) * priors).sum(0) / np.linalg.norm(T))
    exact += (len(T) - 1) * stats.norm.logpdf(0, 0, 0.5)
    model = sccnf.compile_source(f"const t = {T.tolist()}\n{source}")
    summary = sccnf.infer(model, {"y": slopes[:, None] * T}, draws=False).summary
    assert (summary["verdict"] == "ok").all()
    assert summary["log_evidence"].to_numpy() == pytest.approx(exact, abs=0.1)


def test_a_mirror_image_that_is_close_beside_a_vague_prior_is_found():
    x = np.linspace(6.9, 7.1, 2001)
    terms = stats.norm.logpdf(49 * T, x[:, None] ** 2 * T, 0.05).sum(1) + np.log(x[1] - x[0])
    exact = special.logsumexp(terms + np.logaddexp(*(stats.norm.logpdf(s * x, 900, 1000) for s in (1, -1))))
    source = "x ~ Normal(900, 1000)\nobserve y ~ Normal(x**2 * t, 0.05)"
    assert log_evidences(source, 49 * T) == pytest.approx(exact, abs=0.1)


def test_a_branch_behind_a_narrow_valley_is_found():
    x = np.concatenate([-np.geomspace(8, 1e-6, 20_000), np.geomspace(1e-6, 10, 20_000)])
    exact = np.log(np.trapezoid(np.exp(log_given_x(x, 3.6 * T, 0, 1000, 0.5)) * stats.norm.pdf(x, 2, 1), x))
    source = "x ~ Normal(2, 1)\na ~ Normal(0, 1000)\nobserve y ~ Normal(a * x * t, 0.5)"
    assert log_evidences(source, 3.6 * T) == pytest.approx(exact, abs=0.12)


def test_a_noise_scale_does_not_hide_a_branch_of_the_other_sign():
    y = 2.2 * T + np.array([0.2, -0.3, 0.25, -0.2, 0.1])
    x, log_sigma = np.linspace(-15, 15, 6001)[:, None], np.linspace(-3.5, 1.5, 101)
    log_prior = stats.t.logpdf(x, 3, scale=3) + stats.norm.logpdf(log_sigma, np.log(0.05), 1)
    exact = special.logsumexp(log_given_x(x**3 - 3 * x, y, 1, 1, np.exp(log_sigma)) + log_prior) + np.log(0.005 * 0.05)
    source = "x ~ StudentT(3, 0, 3)\na ~ Normal(1, 1)\nsigma ~ LogNormal(log(0.05), 1)\n"
    source += "observe y ~ Normal(a * (x**3 - 3 * x) * t, sigma)"
    found = log_evidences(source, y)
    assert found == pytest.approx(exact, abs=0.15) and found.mean() == pytest.approx(exact, abs=0.04)


def test_a_flow_on_a_mode_that_is_a_million_nats_too_low_does_not_pass():
    model = sccnf.compile_source("x ~ Normal(0.5, 1)\nobserve y ~ Normal([x**2, x], 0.001)")
    guide = sccnf.train(model, steps=0, start="anchor")
    summary = guide.infer({"y": np.column_stack([np.linspace(1, 9, ROWS), -np.sqrt(np.linspace(1, 9, ROWS))])}).summary
    assert (summary["verdict"] == "ok").all()
    assert summary["x.mean"].to_numpy() == pytest.approx(-np.sqrt(np.linspace(1, 9, ROWS)), abs=1e-3)


def test_a_loss_that_overflows_still_matters():
    huge, none = torch.tensor([torch.inf, torch.inf]).double(), torch.zeros(2, dtype=torch.long)
    assert Losses(1, none, torch.tensor([MODE, 0]), huge, huge, huge[None]).matter(512).all()
