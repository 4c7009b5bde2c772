"""Whether the model itself finds a data set surprising.

Under the model, a posterior draw together with the data is a draw from the joint distribution, so each factor is as
probable as a fresh draw from it given the same parents. The test adds up how much less probable the real values
are, latents and observations alike, which shows both a prior far from the data and a poor fit.
"""

from torch import Tensor, special

from sccnf.backends.batching import select
from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.random import Random

DRAWS, _FIRST_DRAWS = 32, 8
_LEVEL, _FIRST_LEVEL = 1e-3, 0.1


def is_atypical(target: Target, u: Tensor) -> Tensor:
    """``u`` holds equally weighted posterior draws. A few of them are enough to clear most data sets."""
    is_found = _tail_chance(target, u[:, :: DRAWS // _FIRST_DRAWS]) < _FIRST_LEVEL
    if len(suspects := is_found.nonzero()[:, 0]):
        is_found[suspects] = _tail_chance(target[suspects], select(u, suspects)) < _LEVEL
    return is_found


def _tail_chance(target: Target, u: Tensor) -> Tensor:
    found = target.run(_replicate, {"u": u, "seed": target.fork("replicate").uniforms(1, u.shape[1])[0]}, {})
    # A sum of Gaussian log densities falls short by a Gamma variable whose shape is its variance.
    variance = found["variance"].mean(0).clamp(min=0.5)
    return special.gammaincc(variance, (variance + found["shortfall"].mean(0)).clamp(min=0))


def _replicate(density: Density, given: Arrays) -> Arrays:
    """By how much the log density falls short of that of fresh draws, and the variance of the latter."""
    random = Random(given["seed"])
    joint = density.given_discrete(given["u"], given["data"], density.draw_discrete(given["u"], given["data"], random))
    shortfalls, variances = [], []
    for site, term in joint.terms.items():
        formulas, fresh = density.bind(site, joint.evaluation, for_sampling=True)[0], []
        for _ in range(2):
            if term.coordinates is None:
                log_prob = formulas.masked_log_prob(formulas.sample(random, (1, *site.shape)).stored())
            else:
                u = formulas.sample_unconstrained(random, (1, *site.shape)).stored()
                log_prob = formulas.log_prob_unconstrained(u, formulas.constraint.constrain(u))
            fresh.append(fn.where(term.counted, log_prob, 0).stored())
        shortfalls.append(fn.finite_or(0.5 * (fresh[0] + fresh[1]) - term.log_prob, 0))
        variances.append(fn.finite_or(0.5 * fn.square(fresh[0] - fresh[1]), 0))
    return {"shortfall": fn.total(shortfalls), "variance": fn.total(variances)}
