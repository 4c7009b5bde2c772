"""Batched precision matrices with the sparsity of the inverse graph, which their factors share.

A matrix is a flat tensor (entries, sets): for each node its diagonal entry and one for each parent,
and last a spare entry that absorbs padding. Every operation takes a few steps for each level.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.analysis.masks import Mask, padded
from sccnf.compiler.frontend.program import Ints
from sccnf.devices import add_at
from sccnf.runtime.machine import Store


@dataclass(frozen=True)
class _Level:
    nodes: slice
    parents: Tensor  # (nodes, width), padded with a spare node
    pairs: Tensor  # (nodes, width, width): the entry of each two parents, with the upper triangle sent to the spare
    both_pairs: Tensor


@dataclass(frozen=True)
class Factor:
    """A Gaussian as each node's variance given its parents, and the slopes of its mean on them."""

    variances: Tensor
    slopes: Tensor


class Pattern:
    def __init__(self, mask: Mask, store: Store) -> None:
        parents = padded(mask.parents, len(mask))
        self.size, self.width = parents.shape
        self.parents = store.tensor(parents)
        self._spare = self.size * (1 + self.width)
        keys = (
            np.arange(self.size)[:, None] * (self.size + 1) + np.column_stack([np.arange(self.size), parents])
        ).ravel()
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        self._levels = []
        for nodes in mask.levels:
            own = parents[nodes, : max(map(len, mask.parents[nodes]))]
            pairs = self.entries(own)
            both = np.minimum(pairs, pairs.swapaxes(1, 2))
            self._levels.append(_Level(nodes, store.tensor(own), store.tensor(pairs), store.tensor(both)))
        self.levels = mask.levels
        self.parents_by_level = [level.parents for level in self._levels]

    def entries(self, cliques: Ints) -> Ints:
        """The entry of each ordered pair in each row; the spare one for padding and the upper triangle."""
        first, second = cliques[:, :, None], cliques[:, None, :]
        found = np.searchsorted(self._keys, first * (self.size + 1) + second).clip(max=len(self._keys) - 1)
        return np.where((first >= second) & (first < self.size), self._order[found], self._spare)

    def zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._spare + 1, like.shape[-1])

    def rows(self, matrix: Tensor) -> Tensor:
        """A view as (nodes, 1 + width, sets), the diagonal first."""
        return matrix[:-1].view(self.size, 1 + self.width, -1)

    def factorise(self, precision: Tensor) -> Factor:
        """Eliminate the nodes, the last drawn first. This overwrites ``precision``."""
        rows = self.rows(precision)
        floor = rows[:, 0] * 1e-12  # rounding must not make a pivot negative
        for level in reversed(self._levels[1:]):
            row = rows[level.nodes, 1 : 1 + level.parents.shape[1]]
            ratio = row / -torch.maximum(rows[level.nodes, 0], floor[level.nodes])[:, None]
            add_at(precision, level.pairs.flatten(), (ratio[:, :, None] * row[:, None]).flatten(0, 2))
        variances = 1 / torch.maximum(rows[:, 0], floor)
        return Factor(variances, rows[:, 1:] * -variances[:, None])

    def solve(self, factor: Factor, vector: Tensor) -> Tensor:
        """The inverse of the precision times a vector of shape (nodes, sets)."""
        x = torch.cat([vector, torch.zeros_like(vector[:1])])
        for level in reversed(self._levels[1:]):
            slopes = factor.slopes[level.nodes, : level.parents.shape[1]]
            add_at(x, level.parents.flatten(), (slopes * x[level.nodes, None]).flatten(0, 1))
        return self.propagate(factor, (x[:-1] * factor.variances)[:, None])[:, 0]

    def propagate(self, factor: Factor, innovations: Tensor) -> Tensor:
        """Add to each node what its parents pass on to it. Shapes are (nodes, draws, sets)."""
        x = torch.cat([innovations, torch.zeros_like(innovations[:1])])
        for level in self._levels[1:]:
            x[level.nodes] += (factor.slopes[level.nodes, : level.parents.shape[1], None] * x[level.parents]).sum(1)
        return x[:-1]

    def covariance(self, factor: Factor) -> Tensor:
        """The inverse of the precision on the pattern's own entries, by Takahashi's recursion."""
        covariance = self.zeros(factor.variances)
        rows = self.rows(covariance)
        for level in self._levels:
            width = level.parents.shape[1]
            slopes = factor.slopes[level.nodes, :width]
            with_parents = (covariance[level.both_pairs] * slopes[:, None]).sum(2)
            rows[level.nodes, 1 : 1 + width] = with_parents
            rows[level.nodes, 0] = factor.variances[level.nodes] + (with_parents * slopes).sum(1)
        return covariance
