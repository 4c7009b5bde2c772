"""One extent's wiring, on the device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from sccnf.cnf.masked import Families
from sccnf.compiler.plates import Layout
from sccnf.compiler.program import Ints
from sccnf.runtime.curvature import Curvature
from sccnf.runtime.instance import Instance

MESSAGE_HOPS = 3


@dataclass(frozen=True)
class Gathering:
    """Sums of items over each node's subtree.

    Items go to ``slots``, which are in depth-first order, so that a subtree is the range from ``first`` to
    ``last`` and its sum a difference of two running sums. ``own`` is the slot of the node itself, or a spare.
    """

    slots: Tensor
    count: int
    first: Tensor
    last: Tensor
    own: Tensor


class Board:
    def __init__(self, instance: Instance, layout: Layout) -> None:
        self.instance, self.mask, self._wiring = instance, instance.mask, layout.wire(instance.mask)
        wiring, tensor = self._wiring, instance.store.tensor
        self.families, self.parents = tensor(wiring.families), tensor(wiring.parents)
        self.neighbours = tensor(wiring.neighbours)
        self.direct, self.direct_slots = tensor(wiring.direct), tensor(wiring.direct_slots)
        self.rows = [tensor(rows.data) for rows in wiring.rows.values()]
        self.row_gatherings = [self._gathering(rows.nodes) for rows in wiring.rows.values()]
        self.all_families = self._families(slice(None))
        self.levels = [(nodes, self._families(nodes)) for nodes in self.mask.levels]

    def __len__(self) -> int:
        return len(self.mask)

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature(self.instance)

    @cached_property
    def node_gathering(self) -> Gathering:
        return self._gathering(np.arange(len(self)))

    @cached_property
    def ancestors(self) -> list[Tensor]:
        """Each node's ancestor one, two and more steps up the tree; the spare node where there is none."""
        tree = np.append(np.where(self.mask.tree < 0, len(self), self.mask.tree), len(self))
        hops = [tree[:-1]]
        while len(hops) < MESSAGE_HOPS:
            hops.append(tree[hops[-1]])
        return [self.instance.store.tensor(hop) for hop in hops]

    def _families(self, nodes: slice) -> Families:
        """A slice where possible, which takes weights without copying them."""
        chosen = self._wiring.families[nodes]
        if len(chosen) and (np.diff(chosen) == 1).all():
            return slice(int(chosen[0]), int(chosen[-1]) + 1)
        return self.families[nodes]

    def _gathering(self, nodes: Ints) -> Gathering:
        starts, ends = self.mask.subtrees
        used, slots = np.unique(starts[nodes], return_inverse=True)
        first, last = np.searchsorted(used, starts), np.searchsorted(used, ends)
        own = np.where(np.isin(starts, used), first, len(used))
        tensor = self.instance.store.tensor
        return Gathering(tensor(slots), len(used), tensor(first), tensor(last), tensor(own))
