"""Posteriors that branch or narrow because of linear latents. The truth is a grid over the others."""

import numpy as np
import pytest
from scipy import special, stats

import sccnf
from sccnf.samplers.settings import Settings
from tests.inference.support import infer_with

LEVEL = """size T
q ~ HalfNormal(1)
s ~ HalfNormal(1)
x[0] ~ Normal(0, 10)
for t in range(1, T) { x[t] ~ Normal(x[t - 1], q) }
observe y ~ Normal(x, s)"""
LOGISTIC = """size N
input x[N]
low ~ Normal(0, 100)
rise ~ Normal(0, 100)
m ~ Normal(-6, 3)
h ~ Normal(0, 3)
observe y ~ Normal(low + rise * sigmoid(h * (x - m)), 5)"""


def assert_matches(row, log_joint, values):
    """``log_joint`` holds the log mass of each point of a grid, and ``values`` some latents there."""
    assert row["verdict"] == "ok"
    assert row["log_evidence"] == pytest.approx(special.logsumexp(log_joint), abs=0.12)
    weights = special.softmax(log_joint)
    for name, x in values.items():
        mean = (weights * x).sum()
        sd = np.sqrt((weights * (x - mean) ** 2).sum())
        assert row[f"{name}.mean"] == pytest.approx(mean, abs=0.2 * sd)
        assert row[f"{name}.sd"] == pytest.approx(sd, rel=0.15)


def kalman(y):
    logs = np.linspace(-11, 2.5, 136)
    q, s = np.meshgrid(np.exp(logs), np.exp(logs))
    log_joint = sum(stats.halfnorm.logpdf(x) + np.log(0.1 * x) for x in (q, s))
    mean, variance = 0, 100
    for value in y:
        log_joint += stats.norm.logpdf(value, mean, np.sqrt(variance + s**2))
        gain = variance / (variance + s**2)
        mean, variance = mean + gain * (value - mean), gain * s**2 + q**2
    return log_joint, {"q": q, "s": s}


def walks(length, count):
    rng = np.random.default_rng(length)
    return 5 + np.cumsum(rng.normal(0, 1.5, (count, length)), 1) + rng.normal(0, 0.5, (count, length))


@pytest.mark.parametrize("length", [3, 15])
def test_a_local_level_keeps_the_neck_in_which_its_noise_vanishes(length):
    y = walks(length, 4)
    summary = sccnf.infer(sccnf.compile_source(LEVEL), {"y": y}).summary
    for (_, row), series in zip(summary.iterrows(), y, strict=True):
        assert_matches(row, *kalman(series))


def test_the_nested_proposals_alone_answer_a_long_chain():
    y = walks(80, 2)
    guide = sccnf.train(sccnf.compile_source(LEVEL), data={"y": y}, steps=0)
    summary = infer_with(Settings(flow_budget=0, mixture_budget=0, adapted_budget=0), guide, {"y": y}).summary
    assert (summary["method"] == "adapted").all()
    for (_, row), series in zip(summary.iterrows(), y, strict=True):
        assert_matches(row, *kalman(series))


def test_a_flat_dose_response_keeps_the_mass_that_has_no_mode():
    x, rng = np.linspace(-9, -4, 8), np.random.default_rng(0)
    y = rng.choice([0, 100], (12, 1)) + rng.normal(0, 5, (12, 8))
    summary = sccnf.infer(sccnf.compile_source(LOGISTIC), {"x": x, "y": y}).summary

    m, h = np.meshgrid(np.linspace(-24, 12, 181), np.linspace(-16, 16, 161))
    curve = special.expit(h[..., None] * (x - m[..., None]))
    covariance = 100**2 * (1 + curve[..., None] * curve[..., None, :]) + 25 * np.eye(8)
    precision, log_det = np.linalg.inv(covariance), np.linalg.slogdet(2 * np.pi * covariance)[1]
    log_prior = stats.norm.logpdf(m, -6, 3) + stats.norm.logpdf(h, 0, 3) + np.log(0.2 * 0.2)
    for (_, row), own in zip(summary.iterrows(), y, strict=True):
        assert_matches(row, log_prior - 0.5 * (precision @ own @ own + log_det), {"m": m, "h": h})


def test_groups_with_no_successes_keep_their_long_tails():
    source = "size N\ninput n[N]\nm ~ Beta(1, 1)\nk ~ LogNormal(3, 2)\n"
    source += "p ~ Beta(m * k * ones(N), (1 - m) * k)\nobserve y ~ Binomial(n, p)"
    n = np.array([150, 90, 40, 120, 60, 200, 30, 80, 110, 70])
    y = np.array([[0, 0, 0, 3, 0, 0, 0, 0, 1, 0], [0, 12, 0, 0, 0, 1, 0, 0, 30, 0]])
    summary = sccnf.infer(sccnf.compile_source(source), {"n": np.tile(n, (2, 1)), "y": y}).summary

    logit, log_k = np.meshgrid(np.linspace(-12, 6, 181), np.linspace(-6, 14, 201))
    m, k = special.expit(logit), np.exp(log_k)
    log_prior = np.log(m * (1 - m) * 0.1 * 0.1) + stats.norm.logpdf(log_k, 3, 2)
    for (_, row), own in zip(summary.iterrows(), y, strict=True):
        terms = stats.betabinom.logpmf(own, n, (m * k)[..., None], ((1 - m) * k)[..., None])
        assert_matches(row, log_prior + terms.sum(-1), {})
        weights = special.softmax(log_prior + terms.sum(-1))
        assert weights[m < row["m.q50"]].sum() == pytest.approx(0.5, abs=0.1)
        assert weights[k < row["k.q5"]].sum() == pytest.approx(0.05, abs=0.035)
