"""Sets of Gaussians with the sparsity of the inverse graph, several for each data set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import select, sets_at_once
from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.sparse import Sparsity
from sccnf.devices import add_at
from sccnf.laplace.curvature import sparsity_of

MODE, STATE = -1, -2  # in place of a traced node


@dataclass(frozen=True)
class Gaussians:
    """Each as its centre, each node's variance given its parents, and the slopes of the node's mean on them.

    ``centre`` and ``variances`` start with the nodes, and ``slopes`` with (nodes, parents). The other axes are
    the same for all fields: (components, sets), or one flat list.
    """

    centre: Tensor
    variances: Tensor
    slopes: Tensor

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{x.name: function(getattr(self, x.name)) for x in fields(self)})

    def __getitem__(self, last: Tensor | slice) -> Self:
        """Along the last axis, by places or by a mask."""
        if isinstance(last, slice):
            return self.mapped(lambda x: x[..., last])
        places = last.nonzero()[:, 0] if last.dtype == torch.bool else last
        return self.mapped(lambda x: select(x, places))

    @classmethod
    def joined(cls, parts: Sequence[Self], axis: int = -1) -> Self:
        return cls(**{x.name: torch.cat([getattr(part, x.name) for part in parts], axis) for x in fields(cls)})

    def arrays(self) -> dict[str, Tensor]:
        return {"centre": self.centre, "variances": self.variances, "slopes": self.slopes}

    def squared_distances(self, target: Target, u: Tensor) -> Tensor:
        """Mahalanobis's, from each component to each draw: shaped (components, draws, sets)."""
        return target.instance.run(_distances, {"u": u}, self.arrays(), sparsity_of(target.instance))["distances"]


@dataclass(frozen=True)
class Landmarks(Gaussians):
    """Places where a search has found mass, as one flat list, each with the Gaussian that describes it.

    Attributes:
        bend: Each Gaussian follows its ridge: it is sheared by this times the square of the traced node's offset.
        owner: The data set of each.
        log_prob: The log joint density at its centre.
        log_mass: The log of the evidence that it stands for, by Laplace's approximation.
        traced: The node on whose profile it lies, or ``MODE``, or ``STATE`` for the mode in one state of the discrete
            latents. Each node's profiles cover the posterior once, and so do the states.
        is_held_out: It tests proposals, but is no part of them: its mode's Gaussian already covers it, or it was
            found by a search's last round, which so shows whether the others were enough.
    """

    bend: Tensor
    owner: Tensor
    log_prob: Tensor
    log_mass: Tensor
    traced: Tensor
    is_held_out: Tensor

    @staticmethod
    def none(target: Target) -> "Landmarks":
        empty, width = target.keys[:0], sparsity_of(target.instance).width
        points, slopes = empty.expand(target.nodes, 0), empty.expand(target.nodes, width, 0)
        return Landmarks(points, points, slopes, points, empty.long(), empty, empty, empty.long(), empty.bool())

    def arrays(self) -> dict[str, Tensor]:
        return super().arrays() | {"bend": self.bend, "traced": self.traced}

    def __len__(self) -> int:
        return len(self.owner)

    def of_sets(self, sets: Tensor, count: int) -> "Landmarks":
        """Those of some of ``count`` data sets, which are numbered anew."""
        numbers = torch.full((count,), -1, device=sets.device)
        numbers[sets] = torch.arange(len(sets), device=sets.device)
        return replace(self, owner=numbers[self.owner])[numbers[self.owner] >= 0]

    def highest(self, values: Tensor, sets: int) -> Tensor:
        """Each data set's largest value, or -inf."""
        return values.new_full((sets,), -torch.inf).scatter_reduce(0, self.owner, values, "amax")

    def log_total(self, sets: int) -> Tensor:
        """The log of the mass of each data set's modes."""
        masses = self.log_mass.masked_fill(self.traced != MODE, -torch.inf)
        top = self.highest(masses, sets).nan_to_num(neginf=0)
        return top + add_at(torch.zeros_like(top), self.owner, (masses - top[self.owner]).exp()).log()

    def ranks(self, merit: Tensor, sets: int) -> Tensor:
        """Each one's place within its data set, the highest ``merit`` first."""
        order = merit.argsort(descending=True, stable=True)
        order = order[self.owner[order].argsort(stable=True)]
        counts = self.owner.bincount(minlength=sets)
        ranks = torch.empty_like(order)
        ranks[order] = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[self.owner[order]]
        return ranks

    def tables(
        self, sets: int, merit: Tensor, most: int, numbers_for_each: int, fewest: int = 2
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Data sets that have about equally many, with a (slots, sets) table of them by ``merit``; -1 is empty.

        The slots are a power of two that depends on the data set alone, from ``fewest`` to ``most``. Each table
        has few enough data sets to keep this many numbers for each slot.
        """
        ranks = self.ranks(merit, sets)
        slots = 2 ** self.owner.bincount(minlength=sets).clamp(min(fewest, most), most).double().log2().ceil().long()
        for count in slots.unique().tolist():
            for chosen in (slots == count).nonzero()[:, 0].split(sets_at_once(count * numbers_for_each, ranks.device)):
                columns = torch.full_like(slots, -1).index_copy(
                    0, chosen, torch.arange(len(chosen), device=ranks.device)
                )
                kept = ((columns[self.owner] >= 0) & (ranks < count)).nonzero()[:, 0]
                table = ranks.new_full((count, len(chosen)), -1)
                table[ranks[kept], columns[self.owner[kept]]] = kept
                yield chosen, table

    def at(self, table: Tensor) -> "Landmarks":
        """Laid out as in a table. An empty slot has no mass, and repeats its data set's first if there is one."""
        spare = self.mapped(lambda x: x.new_zeros(*x.shape[:-1], 1))
        source = (
            self
            if bool((table[0] >= 0).all())
            else Landmarks.joined([self, replace(spare, variances=spare.variances + 1)])
        )
        places = torch.where(table >= 0, table, table[:1]) % len(source)
        found = source.mapped(lambda x: select(x, places.flatten()).unflatten(-1, table.shape))
        nothing = {name: getattr(found, name).masked_fill(table < 0, -torch.inf) for name in ("log_prob", "log_mass")}
        return replace(found, **nothing)


def shear(offsets: Array, bend: Array, traced: Array) -> Array:
    """In the IR: how far a landmark's bend moves a point that has these offsets from its centre."""
    is_traced = traced.equals(np.arange(len(bend), dtype=float).reshape(-1, *[1] * traced.ndim))
    return bend * fn.square(fn.where(is_traced, offsets, 0).sum(0)).stored()


def squared_distances(sparsity: Sparsity, u: Array, given: Arrays) -> Array:
    """In the IR: from a point to each component, whose axis is the last of the ``Gaussians.arrays``."""
    offsets, variances, slopes = (u[:, None] - given["centre"]).stored(), given["variances"], given["slopes"]
    if "bend" in given:
        offsets = (offsets - shear(offsets, given["bend"], given["traced"])).stored()
    residuals, (nodes, places) = offsets.in_buffer(), np.nonzero(sparsity.parents < sparsity.size)
    residuals[nodes].add(-slopes[nodes, places] * offsets[sparsity.parents[nodes, places]])
    return (fn.square(residuals) * (1 / variances)).sum(0)


def _distances(_: Density, given: Arrays, sparsity: Sparsity) -> Arrays:
    return {"distances": squared_distances(sparsity, given["u"], given)}
