"""Continuous priors, each as model text in its own units and as a SciPy distribution in natural units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

from benchmarks.audit.quadrature import Array


@dataclass(frozen=True)
class Units:
    """A value in the model's text is `shift + unit * natural value`."""

    unit: float = 1.0
    shift: float = 0.0

    def apply(self, natural: Any) -> Any:
        return self.shift + self.unit * natural

    def to_natural(self, text: str) -> str:
        if self.shift:
            text = f"({text} - {self.shift!r})"
        return text if self.unit == 1 else f"({text} / {self.unit!r})"

    def from_natural(self, text: str) -> str:
        if self.unit != 1:
            text = f"{self.unit!r} * ({text})"
        return f"{self.shift!r} + {text}" if self.shift else text


@dataclass(frozen=True)
class Prior:
    text: str
    distribution: Any
    units: Units
    is_heavy_tailed: bool = False

    def at_score(self, score: Array) -> Array:
        """The quantiles that lie as far out as these standard Normal scores."""
        tail = special.ndtr(-np.abs(score))
        return np.where(score < 0, self.distribution.ppf(tail), self.distribution.isf(tail))

    def constrain(self, u: Array) -> tuple[Array, Array]:
        """The value at an unbounded coordinate, and the log of its derivative. In it, heavy tails are short."""
        low, high = self.distribution.support()
        if np.isinf(low):
            return np.sinh(u), np.log(np.cosh(u))
        if np.isinf(high):
            return np.exp(u), u
        share = special.expit(u)
        return low + (high - low) * share, np.log((high - low) * share**2) - u

    def unconstrain(self, x: Array) -> Array:
        """The inverse of `constrain`, kept to where float64 can tell a value from a bound."""
        low, high = self.distribution.support()
        if np.isinf(low):
            return np.arcsinh(x)
        if np.isinf(high):
            return np.log(np.maximum(x, 1e-30))
        return np.clip(special.logit(np.clip((x - low) / (high - low), 0, 1)), -32, 32)


def real_prior(family: str, loc: float, scale: float, units: Units) -> Prior:
    """A prior that is centred on `loc` and about `scale` wide."""
    if family in ("Normal", "Laplace", "Cauchy"):
        distribution = {"Normal": stats.norm, "Laplace": stats.laplace, "Cauchy": stats.cauchy}[family](loc, scale)
        text = f"{family}({units.apply(loc)!r}, {units.unit * scale!r})"
        return Prior(text, distribution, units, is_heavy_tailed=family == "Cauchy")
    if family == "StudentT":
        text = f"StudentT(3, {units.apply(loc)!r}, {units.unit * scale!r})"
        return Prior(text, stats.t(3, loc, scale), units, is_heavy_tailed=True)
    text = f"Uniform({units.apply(loc - 2 * scale)!r}, {units.apply(loc + 2 * scale)!r})"
    return Prior(text, stats.uniform(loc - 2 * scale, 4 * scale), units)


def positive_prior(family: str, scale: float, unit: float) -> Prior:
    """A prior on positive values of about the size `scale`."""
    if family == "Beta":
        return Prior("Beta(0.7, 2)", stats.beta(0.7, 2), Units())
    size = scale * unit
    text, distribution = {
        "HalfNormal": (f"HalfNormal({size!r})", stats.halfnorm(0, scale)),
        "HalfCauchy": (f"HalfCauchy({size!r})", stats.halfcauchy(0, scale)),
        "Exponential": (f"Exponential(1 / {size!r})", stats.expon(0, scale)),
        "LogNormal": (f"LogNormal(log({size!r}), 1)", stats.lognorm(1, 0, scale)),
        "Gamma": (f"Gamma(3, 3 / {size!r})", stats.gamma(3, 0, scale / 3)),
        "Uniform": (f"Uniform(0, 2 * {size!r})", stats.uniform(0, 2 * scale)),
    }[family]
    return Prior(text, distribution, Units(unit), is_heavy_tailed=family == "HalfCauchy")
