"""Trained fields against the distributions that made their data."""

import math

import numpy as np
import pytest
import scipy.stats

from benchmarks.fields.mixture import CASES, SPREAD, WEIGHTS, draw, log_density, weights_and_spreads
from sccnf.fields import train_field


@pytest.mark.parametrize(
    "options",
    [*({"method": method, "objective": objective} for method, objective in CASES), {"D": math.inf, "references": 256}],
    ids=lambda options: " ".join(str(value) for value in options.values() if value),
)
def test_every_method_recovers_a_mixture(options):
    field = train_field(draw(20_000, seed=0), steps=1500, progress=False, **options)
    exact = field.sample(5000, sampler="rk45").values
    weights, spreads = weights_and_spreads(exact)
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.04)  # sampling alone has a standard error of 0.007
    np.testing.assert_allclose(spreads, SPREAD, rtol=0.12)
    fresh = draw(500, seed=1)
    assert -0.04 < (log_density(fresh) - field.log_prob(fresh)).mean() < 0.1

    default, heun = (field.sample(5000, sampler=name) for name in ("ipndm", "heun"))
    assert (default.evaluations, heun.evaluations) == (17, 35)
    assert np.abs(default.values - exact).mean() < np.abs(heun.values - exact).mean()


def test_bits_per_dim_of_whole_numbers_approach_their_entropy():
    law = scipy.stats.binom(255, 0.3)
    images = law.rvs((3000, 2, 2), random_state=0).astype(np.uint8)
    field = train_field(images[:2000], preset="tiny", steps=60, progress=False)
    bits = field.likelihood(images[2000:2200]).bits_per_dim
    assert bits.mean() == pytest.approx(-law.logpmf(images[2000:2200]).mean() / math.log(2), abs=0.05)


def test_digits_come_out_as_the_class_that_was_asked_for(reference):
    images, labels = (reference / "mnist" / f"t10k-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    field = train_field(images, labels, preset="tiny", steps=900, progress=False)
    assert field.evaluate(images, labels, n=200).label_agreement > 0.5  # chance is 0.1
