"""The rejection samplers: their bounds on grids of parameters, and their draws at extreme ones."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import lift
from sccnf.compiler.ir.constraints import Constraint
from sccnf.compiler.ir.distributions.continuous import VonMises
from sccnf.compiler.ir.random import Random
from tests.ir.running import run
from tests.ir.test_distributions import assert_distributed

DRAWS = 20_000
SAMPLERS = {
    "log_gamma": lambda random, p, _: random.log_gamma(p[0], ()),
    "poisson": lambda random, p, _: random.poisson(p[0], ()),
    "binomial": lambda random, p, _: random.binomial(p[0], p[1], 1 - p[1], ()),
    "von_mises": lambda random, p, algebra: VonMises(
        {"loc": lift(0), "concentration": p[0]}, Constraint(algebra), 0, None
    ).sample(random, ()),
}
GRIDS = {
    "log_gamma": np.geomspace(1e-8, 1e12, 200)[:, None],
    "poisson": np.concatenate([np.geomspace(1e-12, 9e8, 200), np.arange(0, 12, 0.05)])[:, None],
    "binomial": np.array(
        [(n, p) for n in (*range(13), 30, 1e3, 1e6, 1e9) for p in (0, 1e-9, *np.linspace(0.01, 1, 34))]
        + [(1e15, p) for p in np.geomspace(1e-18, 1e-7, 40)]
    ),
    "von_mises": np.geomspace(1e-8, 1e8, 200)[:, None],
}


class Envelope(Random):
    """Instead of drawing, looks along a fine grid for the sides of the region that proposals must cover."""

    def ratio_of_uniforms(self, log_ratio, centre, width, parameters, shape):
        side = lift(np.sinh(np.linspace(-4, 4, 4001)))  # in widths from the centre
        root = fn.exp(0.5 * log_ratio(centre + width * side, *parameters))
        self.found = {"height": fn.amax(root), "side": fn.amax(abs(side) * root)}
        return lift(0)


@pytest.mark.parametrize("name", SAMPLERS)
def test_proposals_cover_the_region_under_the_density_without_much_waste(name):
    def envelope(given, algebra):
        random = Envelope(lift(0))
        SAMPLERS[name](random, given["p"], algebra)
        return random.found

    found = run(envelope, {"p": GRIDS[name]}, "native")
    # The log density of a count near 1e9 is good to about 1e-5.
    assert (abs(found["height"] - 1) < 1e-4).all()
    assert (found["side"] < 1 + 1e-4).all() and (found["side"] > 0.45).all()


def draws_of(name, *parameters):
    given = {"seed": np.arange(DRAWS), "p": np.tile(parameters, (DRAWS, 1))}
    return run(lambda a, algebra: {"x": SAMPLERS[name](Random(a["seed"]), a["p"], algebra)}, given, "native")["x"]


@pytest.mark.parametrize("shape", [1e-300, 1e-8, 1e-3, 0.3, 1, 40, 1e8, 1e15])
def test_logarithms_of_gamma_draws(shape):
    def cdf(y):
        if shape < 1:  # the draws themselves underflow
            return np.array(
                [
                    float(mpmath.gammainc(shape, 0, mpmath.exp(max(x, -1e3)), regularized=True))
                    * np.exp(shape * min(x + 1e3, 0))
                    for x in y
                ]
            )
        return special.gammainc(shape, np.exp(y))

    assert_distributed(draws_of("log_gamma", shape), cdf)


@pytest.mark.parametrize("rate", [0, 1e-300, 1e-3, 0.7, 1, 9.99, 1e4, 9e8, 2e9, 1e15])
def test_poisson_draws(rate):
    draws = draws_of("poisson", rate)
    assert (draws == draws.round()).all() and draws.min() >= 0
    assert_distributed(draws, stats.poisson(rate).cdf if rate < 1e12 else stats.norm(rate, rate**0.5).cdf)


@pytest.mark.parametrize(
    ("n", "p"), [(0, 0.3), (1, 0.5), (5, 0), (5, 1), (7, 0.99), (1e15, 3e-15), (1e15, 1e-9), (1e9, 0.5), (1e12, 0.9)]
)
def test_binomial_draws(n, p):
    draws = draws_of("binomial", n, p)
    assert (draws == draws.round()).all() and draws.min() >= 0 and draws.max() <= n
    assert_distributed(draws, stats.binom(int(n), p).cdf)


@pytest.mark.parametrize("concentration", [1e-8, 1e-2, 0.18, 1, 30, 1e4, 1e8])
def test_von_mises_draws(concentration):
    assert_distributed(draws_of("von_mises", concentration), stats.vonmises(concentration).cdf)


def test_neighbouring_seeds_and_counters_give_independent_uniform_numbers():
    seeds = {"seed": np.arange(DRAWS)}
    found = run(lambda a, _: {"x": Random(a["seed"]).uniform((8,))}, seeds, "native")["x"]
    assert stats.kstest(found.ravel(), "uniform").pvalue > 1e-4
    correlations = np.corrcoef(np.hstack([found[1:], found[:-1]]).T) - np.eye(16)
    assert abs(correlations).max() < 4.5 / DRAWS**0.5
