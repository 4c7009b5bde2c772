"""Index tensors of the inverse graph for one shape signature: each node's parents, level, family and data."""

from functools import cached_property

import numpy as np
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.cnf.masked import Families
from sccnf.compiler.analysis.plates import Layout
from sccnf.compiler.frontend.program import Ints
from sccnf.laplace.curvature import Curvature

MESSAGE_HOPS = 3


class GraphIndices:
    def __init__(self, instance: Instance, layout: Layout) -> None:
        self.instance, self.mask, self._wiring = instance, instance.mask, layout.wire(instance.mask)
        wiring, tensor = self._wiring, instance.tensor
        self.families, self.parents = tensor(wiring.families), tensor(wiring.parents)
        children = np.bincount(wiring.parents.ravel(), minlength=len(self) + 1)[:-1]
        self.roles = tensor(np.stack([(wiring.parents < len(self)).sum(1), children], 1))
        self.neighbours = tensor(wiring.neighbours)
        self.direct, self.direct_slots = tensor(wiring.direct), tensor(wiring.direct_slots)
        self.rows = [tensor(rows.data) for rows in wiring.rows.values()]
        self._tree = np.append(np.where(self.mask.tree < 0, len(self), self.mask.tree), len(self))
        self.row_nodes = [tensor(rows.nodes) for rows in wiring.rows.values()]
        self._labelled = [self._nodes_by_label(origin) for origin in wiring.rows]
        self.single_reach = [self._single_reach(rows.nodes) for rows in wiring.rows.values()]
        self.all_families = self._families(slice(None))
        self.parents_by_level = [self.parents[nodes] for nodes in self.mask.levels]
        self.widest_level = max((nodes.stop - nodes.start for nodes in self.mask.levels), default=0)

    def __len__(self) -> int:
        return len(self.mask)

    @cached_property
    def levels(self) -> list[tuple[slice, Families]]:
        """Consecutive nodes that read only earlier levels, with their families."""
        return [(nodes, self._families(nodes)) for nodes in self.mask.levels]

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature.of(self.instance)

    @cached_property
    def ancestors(self) -> list[Tensor]:
        """Each node's ancestor one, two and more steps up the tree; the spare node where there is none."""
        hops = [self._tree]
        while len(hops) < MESSAGE_HOPS:
            hops.append(self._tree[hops[-1]])
        return [self.instance.tensor(hop[:-1]) for hop in hops]

    @cached_property
    def doubling(self) -> list[tuple[Tensor, Tensor]]:
        """For 1, 2, 4 and more steps up the tree: the nodes that have such an ancestor, and that ancestor."""
        hops, hop = [], self._tree
        while (hop < len(self)).any():
            nodes = np.flatnonzero(hop < len(self))
            hops.append((self.instance.tensor(nodes), self.instance.tensor(hop[nodes])))
            hop = hop[hop]
        return hops

    def row_nodes_of(self, data: Tensor) -> tuple[Tensor, ...]:
        """For each pool, the node of each row: (rows, 1), or (rows, sets) where that follows the data's labels."""
        labels = data[len(self.instance.graph.data) :].long()
        return tuple(
            nodes[:, None] if by_label is None else by_label[1][labels[by_label[0]]]
            for nodes, by_label in zip(self.row_nodes, self._labelled, strict=True)
        )

    def _nodes_by_label(self, origin: int) -> tuple[Tensor, Tensor] | None:
        """If a pooled statement reads labels: the label of each of its rows, and the node of each group."""
        labelling = self.instance.density.labelling
        sites = [] if labelling is None else [site for site in labelling.rows if site.span.start == origin]
        if labelling is None or len(sites) != 1:
            return None
        nodes = self.mask.buckets[sites[0]]
        if (nodes < 0).any():
            return None
        return self.instance.tensor(labelling.rows[sites[0]]), self.instance.tensor(nodes[labelling.twins[sites[0]]])

    def _families(self, nodes: slice) -> Families:
        return Families.of(self._wiring.families[nodes].tolist(), self.instance.device)

    def _single_reach(self, nodes: Ints) -> Tensor | None:
        """If all rows go to one node, as is usual: marks on the path from it to the root, and on it alone."""
        if len(np.unique(nodes)) != 1:
            return None
        reach, node = np.zeros((2, len(self), 1, 1), np.float32), nodes[0]
        reach[1, node] = 1
        while node < len(self):
            reach[0, node], node = 1, self._tree[node]
        return self.instance.tensor(reach)
