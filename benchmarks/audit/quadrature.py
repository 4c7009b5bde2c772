"""Adaptive Gauss-Legendre quadrature of many one-dimensional densities at once, each given by its logarithm.

A peak far narrower than the nodes' spacing is invisible in a density but not in its logarithm, whose second
difference bounds how far it can rise between nodes. A panel is halved until its logarithm is resolved or that bound
is negligible. So the first panels need only resolve the model's functions, and not the posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

Array = NDArray[Any]
LogDensity = Callable[[Array, Array], Array]  # problem numbers (panel,) and positions (ORDER, panel) to (ORDER, panel)

ORDER = 8
NODES, WEIGHTS = legendre.leggauss(ORDER)
LOG_ZERO = -1e200  # finite, so that differences are defined

# Each node has a cell as wide as its weight. These matrices map the values at the nodes to the interpolating
# polynomial's Legendre coefficients, its integral over each cell, and its slope at each node.
CELL_EDGES = np.concatenate([[-1], np.cumsum(WEIGHTS) - 1])
TO_COEFFICIENTS = np.linalg.inv(legendre.legvander(NODES, ORDER - 1))
TO_CELLS = np.diff(legendre.legval(CELL_EDGES, legendre.legint(TO_COEFFICIENTS))).T
TO_SLOPES = legendre.legval(NODES, legendre.legder(TO_COEFFICIENTS)).T


@dataclass(frozen=True)
class Accuracy:
    tolerance: float = 3e-3  # of the last Legendre coefficients; the integral's error is about its square
    negligible: float = 1e-12  # the share of the mass below which a panel is left as it is
    safety: float = 4.0  # a logarithm may rise by this many second differences; a parabola rises by an eighth of one
    halvings: int = 48
    panels: int = 1000  # a problem with more unresolved panels than this is given up


@dataclass(frozen=True)
class Rule:
    """Panels sorted by problem and position, with the log density at their nodes, of shape (panel, ORDER)."""

    problem: Array
    centre: Array
    radius: Array
    values: Array
    log_integral: Array  # (problem,)
    is_resolved: Array  # (problem,)

    @cached_property
    def positions(self) -> Array:
        return self.centre[:, None] + self.radius[:, None] * NODES

    @cached_property
    def weights(self) -> Array:
        """The nodes' weights, shaped (panel, ORDER), which sum to one for each problem."""
        weights = np.exp(self.values - self.log_integral[self.problem, None]) * self.radius[:, None] * WEIGHTS
        return weights / np.bincount(self.problem, weights.sum(1))[self.problem, None]

    def invert(self, problem: Array, level: Array) -> tuple[Array, Array]:
        """Each problem's quantile at a level, and the flat index of the node in whose cell it lies."""
        cells = np.maximum((self.weights / WEIGHTS) @ TO_CELLS.T, 0)
        cells = (cells / np.bincount(self.problem, cells.sum(1))[self.problem, None]).ravel()
        ends = np.cumsum(cells)  # that of problem p runs from p to p + 1
        target = problem + level
        node = np.searchsorted(ends, target)
        fraction = np.clip(1 - (ends[node] - target) / cells[node], 0, 1)

        # Within a cell the density is taken as exponential.
        rise = np.clip((self.values @ TO_SLOPES.T) * WEIGHTS, -20, 20).ravel()
        rise[np.abs(rise) < 1e-6] = 1e-6
        start = (self.centre[:, None] + self.radius[:, None] * CELL_EDGES[:-1]).ravel()
        stretch = (self.radius[:, None] * WEIGHTS).ravel() / rise
        return start[node] + stretch[node] * np.log1p(fraction * np.expm1(rise)[node]), node


def log_sum_by(group: Array, log_terms: Array, count: int) -> Array:
    """The log of the sum of the terms of each of `count` groups."""
    top = np.full(count, 2 * LOG_ZERO)
    np.maximum.at(top, group, log_terms)
    return top + np.log(np.maximum(np.bincount(group, np.exp(log_terms - top[group]), count), 1))


def bend_at_peaks(values: Array) -> Array:
    """The largest second difference at each panel's local maxima, for values of shape (ORDER, panel)."""
    gaps = np.diff(NODES)[:, None]
    slopes = np.diff(values, axis=0) / gaps
    bends = np.abs(np.diff(slopes, axis=0)) * gaps.max()
    rises = slopes > 0
    inside = (bends * (rises[:-1] & ~rises[1:])).max(0)
    # An end takes two differences, since one may lie on an inflection.
    ends = np.maximum(bends[:2].max(0) * ~rises[0], bends[-2:].max(0) * rises[-1])
    return np.maximum(inside, ends)


def ceiling(values: Array, bend: Array, safety: float) -> Array:
    """The most that the log density may reach within each panel."""
    top = values.max(0)
    bound = top + safety * bend
    # A tail like -exp(u) bends sharply and yet hides nothing. Its own logarithm is straight, which shows that.
    deep = np.flatnonzero(top < -100)
    log_bend = bend_at_peaks(-np.log(-values[:, deep]))
    straight = deep[log_bend < 0.5]
    bound[straight] = np.minimum(bound[straight], top[straight] * np.exp(-safety * log_bend[log_bend < 0.5]))
    return bound


def integrate(log_density: LogDensity, count: int, edges: Array, accuracy: Accuracy, floor: float = -np.inf) -> Rule:
    """Integrate `count` densities, starting from the panels between `edges`.

    A panel whose log mass is surely below `floor` is not refined, even if it is all that its problem has.
    """
    problem = np.repeat(np.arange(count), len(edges) - 1)
    centre = np.tile((edges[1:] + edges[:-1]) / 2, count)
    radius = np.tile(np.diff(edges) / 2, count)
    log_integral = np.full(count, 2 * LOG_ZERO)
    is_resolved = np.ones(count, bool)
    finished = []
    for halving in range(accuracy.halvings + 1):
        with np.errstate(all="ignore"):
            values = np.fmax(log_density(problem, centre + radius * NODES[:, None]), LOG_ZERO)
        top = values.max(0)
        density = np.exp(np.maximum(values - top, -100))
        mass = WEIGHTS @ density
        log_mass = top + np.log(radius * mass)
        bend = bend_at_peaks(values)

        # A node on an unresolved peak overstates its mass, by about the nodes' spacing over the peak's width.
        log_total = np.logaddexp(log_integral, log_sum_by(problem, log_mass - np.log1p(bend) / 2, count))[problem]
        log_bound = np.log(2 * radius) + ceiling(values, bend, accuracy.safety)
        matters = log_bound > np.maximum(log_total + np.log(accuracy.negligible), floor)
        error = np.abs(TO_COEFFICIENTS[-2:] @ density).sum(0) / mass
        root_share = np.exp(np.minimum(log_mass - log_total, 0) / 2)
        splits = matters & ((bend > 1) | (error * root_share > accuracy.tolerance))

        unresolved = np.bincount(problem[splits], minlength=count)
        is_resolved &= unresolved <= (accuracy.panels if halving < accuracy.halvings else 0)
        splits &= is_resolved[problem]
        stays = ~splits
        finished.append((problem[stays], centre[stays], radius[stays], values.T[stays]))
        log_integral = np.logaddexp(log_integral, log_sum_by(problem[stays], log_mass[stays], count))
        if not splits.any():
            break
        problem = np.repeat(problem[splits], 2)
        centre = (centre[splits, None] + radius[splits, None] * [-0.5, 0.5]).ravel()
        radius = np.repeat(radius[splits] / 2, 2)

    problem, centre, radius, values = (np.concatenate(parts) for parts in zip(*finished, strict=True))
    order = np.lexsort((centre, problem))
    return Rule(problem[order], centre[order], radius[order], values[order], log_integral, is_resolved)
