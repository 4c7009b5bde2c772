"""Symmetric matrices with the sparsity of the inverse graph, which their Cholesky factors share.

A matrix is flat: for each node its diagonal entry, and then one for each of ``width`` places for its parents.
"""

from dataclasses import dataclass

import numpy as np

from sccnf.compiler.analysis.masks import colour, padded
from sccnf.compiler.frontend.program import Ints
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Read, zeros

_SMALLEST_PIVOT = 1e-12  # of its diagonal entry: rounding must not make a pivot negative


@dataclass(frozen=True)
class Factor:
    """A Gaussian as each node's variance given its parents, and the slopes of its mean on them, (nodes, width)."""

    variances: Array
    slopes: Array


class Sparsity:
    """``parents`` must form a clique before each node. An empty place holds the number of nodes.

    Attributes:
        colours: For each node, a number that no other node of any of its cliques has.
    """

    def __init__(self, parents: tuple[tuple[int, ...], ...]) -> None:
        self.parents, self.colours = padded(parents, len(parents)), colour(parents)
        self.size, self.width = self.parents.shape
        own = np.arange(self.size)
        keys = (own[:, None] * (self.size + 1) + np.column_stack([own, self.parents])).ravel()
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        self._edges = np.nonzero(self.parents < self.size)

    def entries(self, first: Ints, second: Ints) -> Ints:
        """Where each pair of nodes of one clique has its entry."""
        keys = np.maximum(first, second) * (self.size + 1) + np.minimum(first, second)
        return self._order[np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)]

    def zeros(self) -> Read:
        return zeros((self.size * (1 + self.width),))

    def rows(self, matrix: Array) -> Read:
        """A view as (nodes, 1 + width), the diagonal first."""
        return matrix.reshape(self.size, 1 + self.width).as_read()

    def factorise(self, precision: Array) -> Factor:
        """Eliminate the nodes, the last drawn first."""
        reduced = precision.in_buffer()
        rows = self.rows(reduced)
        variances = (1 / fn.maximum(rows[:, 0], _SMALLEST_PIVOT * self.rows(precision)[:, 0])).stored()
        slopes = (rows[:, 1:] * -variances[:, None]).stored()
        nodes, first, second = self._pairs_of_parents(both_ways=False)
        entries = self.entries(self.parents[nodes, first], self.parents[nodes, second])
        reduced[entries].add(slopes[nodes, first] * rows[nodes, 1 + second])
        return Factor(variances, slopes)

    def solve(self, factor: Factor, vector: Array) -> Array:
        """The inverse of the precision times a vector."""
        gathered, (nodes, places) = vector.in_buffer(), self._edges
        gathered[self.parents[nodes, places]].add(factor.slopes[nodes, places] * gathered[nodes])
        return self.propagate(factor, gathered * factor.variances)

    def propagate(self, factor: Factor, innovations: Array) -> Array:
        """Add to each node, along the last axis, what its parents pass on to it."""
        x, (nodes, places) = innovations.in_buffer(), self._edges
        x[..., nodes].add(factor.slopes[nodes, places] * x[..., self.parents[nodes, places]])
        return x

    def covariance(self, factor: Factor) -> Read:
        """The inverse of the precision on the pattern's own entries, by the recursion of Takahashi et al. (1973)."""
        covariance = self.zeros()
        rows = self.rows(covariance)
        nodes, first, second = self._pairs_of_parents(both_ways=True)
        entries = self.entries(self.parents[nodes, first], self.parents[nodes, second])
        rows[nodes, 1 + first].add(covariance[entries] * factor.slopes[nodes, second])
        nodes, places = self._edges
        rows[:, 0].add(factor.variances)
        rows[nodes, 0].add(rows[nodes, 1 + places] * factor.slopes[nodes, places])
        return covariance

    def _pairs_of_parents(self, both_ways: bool) -> tuple[Ints, ...]:
        """Each node with each two of its places, which may be the same."""
        nodes, places = self._edges
        counts = np.bincount(nodes, minlength=self.size)[nodes] if both_ways else places + 1
        second = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(nodes, counts), np.repeat(places, counts), second
