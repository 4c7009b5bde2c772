"""The statistics of `sccnf check`, against brute force."""

import numpy as np
import pytest
from scipy import stats

from sccnf.diagnostics import calibration
from sccnf.diagnostics.quantities import describe_quantities
from sccnf.diagnostics.trials import Trials


@pytest.mark.parametrize("count", [30, 400])
def test_uniform_ranks_leave_the_band_as_often_as_it_says(count):
    samples = np.random.default_rng(0).random((4000, count))
    below = (samples[..., None] <= calibration.LEVELS).sum(1)
    low, high = calibration.band(count, 0.1)
    has_left = ((below < low) | (below > high)).any(1)
    assert 0.075 < has_left.mean() < 0.115  # three standard errors, and counts are discrete
    p_values = [calibration.chance_of(calibration.extremity(x), count) for x in samples[:200]]
    assert np.array_equal(np.less_equal(p_values, 0.1), has_left[:200])


def test_ties_are_broken_so_that_discrete_ranks_are_uniform():
    rng = np.random.default_rng(0)
    values = rng.binomial(1, 0.2, (5000, 21)) * (1 + 1e-15 * rng.integers(3, size=(5000, 21)))
    assert stats.kstest(calibration.ranks(values[:, 0], values[:, 1:], rng), "uniform").pvalue > 0.01


def described(shift=0.0, scale=1.0, seed=0):
    """Standard normal truths for 150 elements, of which the answers for x[7] are shifted or scaled."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(300, 150))
    shifts, scales = np.zeros(150), np.ones(150)
    shifts[7], scales[7] = shift, scale
    quantiles = np.broadcast_to(stats.norm.ppf([0.05, 0.5, 0.95]), (300, 150, 3))
    trials = Trials({}, {"x": quantiles}, {}, {"x": stats.norm.cdf(truth, shifts, scales)})
    return describe_quantities({"x": truth}, {"flow": trials})


def test_many_exact_elements_raise_no_alarm():
    assert [described(seed=seed)["calibration"]["flow"]["failed"] for seed in range(3)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("shift", "scale", "curve", "side"), [(0.7, 1, "ranks", 1), (0, 0.5, "coverage", -1), (0, 2, "coverage", 1)]
)
def test_one_wrong_element_among_many_is_named_and_bends_as_the_page_says(shift, scale, curve, side):
    found = described(shift, scale)
    assert found["calibration"]["flow"]["worst"] == ["x[7]"] and len(found["quantities"]) == 12
    own = next(x["flow"] for x in found["quantities"] if x["name"] == "x[7]")
    assert (side * (own[curve] - own["high" if side > 0 else "low"]) > 0).any()
