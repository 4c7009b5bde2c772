"""The posteriors of some rows of a problem, by one pass of quadrature; iterated where there are two axes."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from benchmarks.audit.problem import Axis, Problem, Values
from benchmarks.audit.quadrature import ORDER, Accuracy, Array, Rule, integrate

# An inner integral below this is only roughed out. A row whose own evidence comes near it is not resolved.
LOG_FLOOR = -300.0


@dataclass(frozen=True)
class Marginal:
    """One latent, in natural units. Moments have shape (row,), and are NaN where the variance does not exist."""

    mean: Array
    sd: Array
    kurtosis: Array
    points: Array  # (row, point): sorted, equally weighted and quasi-random


@dataclass(frozen=True)
class Posterior:
    log_evidence: Array
    is_resolved: Array
    marginals: dict[str, Marginal]


@dataclass(frozen=True)
class Grid:
    """One pass's choices: the order of the axes, outermost first, and how its first panels are placed."""

    axes: tuple[Axis, ...]
    scores: Array  # the prior's quantiles at these Normal scores are edges, and the outermost end the range
    offset: float  # the knots are moved by this share of their spacing
    parts: int  # into which each of the resulting panels is cut

    def edges(self, axis: Axis) -> Array:
        scores = self.scores * 0.7 if axis.prior.is_heavy_tailed else self.scores
        quantiles = axis.prior.unconstrain(axis.prior.at_score(scores))
        knots = axis.prior.unconstrain(axis.knots[:-1] + self.offset * np.diff(axis.knots))
        edges = np.unique(np.concatenate([quantiles, knots[(knots > quantiles[0]) & (knots < quantiles[-1])]]))
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-9]
        return np.interp(np.arange((len(edges) - 1) * self.parts + 1) / self.parts, np.arange(len(edges)), edges)


def integrate_out(problem: Problem, grid: Grid, depth: int, rows: Array, given: Values, accuracy: Accuracy) -> Rule:
    """The rule for axis number `depth`, with those inside it integrated out, for each row and its given values."""
    axis = grid.axes[depth]

    def log_density(index: Array, u: Array) -> Array:
        x, log_derivative = axis.prior.constrain(u)
        log_prior = axis.prior.distribution.logpdf(x) + log_derivative
        if depth == len(grid.axes) - 1:
            values = {name: value[None, index] for name, value in given.items()} | {axis.name: x}
            return log_prior + problem.log_likelihood(rows[None, index], values)
        index = np.tile(index, ORDER)
        values = {name: value[index] for name, value in given.items()} | {axis.name: x.ravel()}
        inner = integrate_out(problem, grid, depth + 1, rows[index], values, accuracy)
        return log_prior + inner.log_integral.reshape(u.shape)

    return integrate(log_density, len(rows), grid.edges(axis), accuracy, LOG_FLOOR if depth else -np.inf)


def mixture_moments(row: Array, weight: Array, mean: Array, variance: Array, is_far: Array) -> list[Array]:
    """The mean, sd and kurtosis of each row's mixture of Normals; NaN if the far nodes add much to the variance."""
    weight = weight / np.bincount(row, weight)[row]
    centre = np.bincount(row, weight * mean)
    square = (mean - centre[row]) ** 2
    second = np.maximum(np.bincount(row, weight * (square + variance)), 1e-100)
    fourth = np.bincount(row, weight * (square**2 + 6 * square * variance + 3 * variance**2))
    exists = np.bincount(row, weight * square * is_far) <= 1e-3 * second
    return [np.where(exists, moment, np.nan) for moment in (centre, np.sqrt(second), fourth / second**2)]


def solve(problem: Problem, rows: Array, grid: Grid, accuracy: Accuracy, levels: Array) -> Posterior:
    """Integrate these rows. `levels` are points in the unit cube, shaped (3, point) and sorted by the first axis."""
    count, states = len(rows), len(problem.probabilities)

    # Each value of the discrete latent is a problem of its own, so that none hides the peak of another.
    row = np.repeat(np.arange(count), states)
    nodes = {"k": np.tile(np.arange(states, dtype=float), count)}
    rule = integrate_out(problem, grid, 0, rows[row], nodes, accuracy)
    log_joint = rule.log_integral.reshape(count, states) + np.log(problem.probabilities)
    log_evidence = special.logsumexp(log_joint, axis=1)
    shares = np.exp(log_joint - log_evidence[:, None])
    is_resolved = (rule.is_resolved.reshape(count, states) | (shares < accuracy.negligible)).all(1)
    if len(grid.axes) > 1:
        is_resolved &= log_evidence > LOG_FLOOR + 50

    # The first level picks the discrete value, and what is left of it the outer latent.
    ends = np.cumsum(shares)
    target = np.arange(count)[:, None] + levels[0]
    chosen = np.searchsorted(ends, target)
    level = np.clip(1 - (ends[chosen] - target) / shares.ravel()[chosen], 1e-9, 1 - 1e-9)
    points = {"k": nodes["k"][chosen]}

    weight = shares.ravel()
    is_far: dict[str, Array] = {}
    for depth, axis in enumerate(grid.axes):
        if depth:
            rule = integrate_out(problem, grid, depth, rows[row], nodes, accuracy)
        u, chosen = rule.invert(chosen, levels[depth] if depth else level)
        points[axis.name] = axis.prior.constrain(u)[0]

        # Replace each node by those of its rule, less the ones without any weight.
        parent = np.repeat(rule.problem, ORDER)
        weight = weight[parent] * rule.weights.ravel()
        keeps = weight > 1e-40
        keeps[chosen] = True
        chosen = (np.cumsum(keeps) - 1)[chosen]
        parent, weight, u = parent[keeps], weight[keeps], rule.positions.ravel()[keeps]
        row = row[parent]
        nodes = {name: value[parent] for name, value in nodes.items()} | {axis.name: axis.prior.constrain(u)[0]}
        far = 6.0 if axis.prior.is_heavy_tailed else 9.5
        low, high = axis.prior.unconstrain(axis.prior.at_score(np.array([-far, far])))
        is_far = {name: value[parent] for name, value in is_far.items()} | {axis.name: (u < low) | (u > high)}
        is_resolved &= np.bincount(row, weight * is_far[axis.name]) < 1e-2  # else the range may cut off mass

    components = {name: (value, np.zeros(1)) for name, value in nodes.items()}
    normals = problem.conditionals(rows[None, row], {name: value[None] for name, value in nodes.items()})
    components |= {name: (mean[0], variance[0]) for name, (mean, variance) in normals.items()}
    for name, (mean, variance) in problem.conditionals(rows[:, None], points).items():
        points[name] = mean + np.sqrt(variance) * special.ndtri(levels[len(grid.axes)])

    marginals = {}
    for name in problem.units:
        mean, sd, kurtosis = mixture_moments(row, weight, *components[name], is_far.get(name, np.zeros(1)))
        marginals[name] = Marginal(mean, sd, kurtosis, np.sort(points[name], axis=1))
    return Posterior(log_evidence + problem.log_jacobian, is_resolved, marginals)
