"""Signatures of the distributions. Each has formulas of the same name in `ir/distributions/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class Domain:
    """The values that a parameter may take. ``contains`` works on NumPy's arrays and the IR's alike."""

    description: str
    contains: Callable[[Any], Any]
    axes: int = 0


REAL = Domain("finite", lambda x: abs(x) < np.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("finite and not negative", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
COUNT = Domain("a whole number, 0 or more", lambda x: (x >= 0) & (x % 1 <= 0))
EXTENDED = Domain("a number", lambda x: x <= np.inf)
VECTOR = Domain("finite", REAL.contains, axes=1)
POSITIVE_VECTOR = Domain("positive and finite", POSITIVE.contains, axes=1)
WEIGHTS = Domain("finite and not negative", NON_NEGATIVE.contains, axes=1)
LOG_WEIGHTS = Domain("below infinity", lambda x: x < np.inf, axes=1)
MATRIX = Domain("finite", REAL.contains, axes=2)

Bound = float | str | None  # a number, the name of a parameter, or no bound


@dataclass(frozen=True, slots=True)
class Family:
    """Parameters in Pyro's order, and the support.

    Attributes:
        one_of: Alternative parameters, of which exactly one is given.
        event_axes: 1 for a distribution over vectors, 2 for one over matrices.
        has_tails: Whether its tail probabilities are known, so that it can be truncated and censored.
        is_open: Whether the bounds themselves are impossible.
    """

    parameters: Mapping[str, Domain]
    low: Bound = None
    high: Bound = None
    kind: Literal["real", "integer", "simplex", "correlation", "correlation_factor"] = "real"
    one_of: tuple[str, ...] = ()
    defaults: Mapping[str, float] = field(default_factory=dict)
    event_axes: int = 0
    has_tails: bool = True
    is_open: bool = False


_LOCATION_SCALE = {"loc": REAL, "scale": POSITIVE}
_SHAPE_RATE = {"concentration": POSITIVE, "rate": POSITIVE}
_TWO_SHAPES = {"concentration1": POSITIVE, "concentration0": POSITIVE}
_CHANCE = {"probs": PROBABILITY, "logits": EXTENDED}
_CHANCES = {"probs": WEIGHTS, "logits": LOG_WEIGHTS}
_EITHER = ("probs", "logits")
_MATRICES = ("covariance_matrix", "precision_matrix", "scale_tril")


def _lkj(kind: Literal["correlation", "correlation_factor"]) -> Family:
    parameters = {"dim": COUNT, "concentration": POSITIVE}
    return Family(parameters, kind=kind, defaults={"concentration": 1}, event_axes=2, has_tails=False)


FAMILIES: dict[str, Family] = {
    "Normal": Family(_LOCATION_SCALE),
    "Cauchy": Family(_LOCATION_SCALE),
    "Laplace": Family(_LOCATION_SCALE),
    "Logistic": Family(_LOCATION_SCALE),
    "Gumbel": Family(_LOCATION_SCALE),
    "StudentT": Family({"df": POSITIVE, **_LOCATION_SCALE}, defaults={"loc": 0, "scale": 1}),
    "LogNormal": Family(_LOCATION_SCALE, low=0, is_open=True),
    "HalfNormal": Family({"scale": POSITIVE}, low=0),
    "HalfCauchy": Family({"scale": POSITIVE}, low=0),
    "Exponential": Family({"rate": POSITIVE}, low=0),
    "Gamma": Family(_SHAPE_RATE, low=0, is_open=True),
    "InverseGamma": Family(_SHAPE_RATE, low=0, is_open=True),
    "Chi2": Family({"df": POSITIVE}, low=0, is_open=True),
    "Weibull": Family({"scale": POSITIVE, "concentration": POSITIVE}, low=0, is_open=True),
    "Rician": Family({"loc": NON_NEGATIVE, "scale": POSITIVE}, low=0, has_tails=False, is_open=True),
    "Pareto": Family({"scale": POSITIVE, "alpha": POSITIVE}, low="scale"),
    "Uniform": Family({"low": REAL, "high": REAL}, low="low", high="high"),
    "Beta": Family(_TWO_SHAPES, low=0, high=1, is_open=True),
    "VonMises": Family({"loc": REAL, "concentration": POSITIVE}, low=-np.pi, high=np.pi, has_tails=False),
    "Bernoulli": Family(_CHANCE, 0, 1, "integer", _EITHER, has_tails=False),
    "Binomial": Family({"total_count": COUNT, **_CHANCE}, 0, "total_count", "integer", _EITHER),
    "BetaBinomial": Family({**_TWO_SHAPES, "total_count": COUNT}, 0, "total_count", "integer", has_tails=False),
    "Poisson": Family({"rate": NON_NEGATIVE}, 0, None, "integer"),
    "Geometric": Family(_CHANCE, 0, None, "integer", _EITHER),
    "NegativeBinomial": Family({"total_count": POSITIVE, **_CHANCE}, 0, None, "integer", _EITHER),
    "GammaPoisson": Family(_SHAPE_RATE, 0, None, "integer"),
    "Categorical": Family(_CHANCES, 0, None, "integer", _EITHER, has_tails=False),
    "Multinomial": Family(
        {"total_count": COUNT, **_CHANCES}, 0, "total_count", "integer", _EITHER, event_axes=1, has_tails=False
    ),
    "Dirichlet": Family(
        {"concentration": POSITIVE_VECTOR}, 0, 1, "simplex", event_axes=1, has_tails=False, is_open=True
    ),
    "MultivariateNormal": Family(
        {"loc": VECTOR, **dict.fromkeys(_MATRICES, MATRIX)}, one_of=_MATRICES, event_axes=1, has_tails=False
    ),
    "LKJ": _lkj("correlation"),
    "LKJCholesky": _lkj("correlation_factor"),
}

# Distributions that wrap another, which is their parameter `base`.
WRAPPERS = {
    "Truncated": ("base", "low", "high"),
    "Censored": ("base", "low", "high"),
    "Ordered": ("base",),
    "Mixture": ("weights", "base"),
}
