"""The mask H: which latents and data each of the flow's nodes may read."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.analysis.inverse import Inverse, RandomEdges
from sccnf.compiler.analysis.keys import element_keys
from sccnf.compiler.frontend.program import Ints, Site
from sccnf.errors import SccnfError

MASKS = ("faithful", "dense", "random", "none")


@dataclass(frozen=True, eq=False)
class Mask:
    """A *node* is a place in ``latents``. Nodes come level by level, and read only earlier levels.

    Attributes:
        parents: Each node's parent nodes, the last drawn first.
        listed_data: What each node reads of the data; ``None`` for the faithful mask, whose nodes
            read their subtrees of the elimination tree.
    """

    inverse: Inverse
    latents: Ints
    levels: tuple[slice, ...]
    parents: tuple[tuple[int, ...], ...]
    listed_data: tuple[Ints, ...] | None = None

    def __len__(self) -> int:
        return len(self.latents)

    @cached_property
    def node_of(self) -> Ints:
        """Each latent's node, or -1; one entry more, so that -1 maps to -1."""
        nodes = np.full(len(self.inverse.graph.latents) + 1, -1)
        nodes[self.latents] = np.arange(len(self))
        return nodes

    @cached_property
    def tree(self) -> Ints:
        """Each node's parent in the elimination tree, or -1."""
        return self.node_of[[self.inverse.tree[latent] for latent in self.latents.tolist()]]

    @cached_property
    def buckets(self) -> dict[Site, Ints]:
        """For each factor, the first node that its data reach, or -1."""
        nodes = self.node_of.copy()
        for latent in self.inverse.hidden:
            nodes[latent] = nodes[self.inverse.tree[latent]]
        return {site: nodes[buckets] for site, buckets in self.inverse.buckets.items()}

    def data(self) -> tuple[Ints, ...]:
        """What each node reads of the data, in full."""
        if self.listed_data is not None:
            return self.listed_data
        found = self.inverse.data_parents()
        return tuple(found[latent] for latent in self.latents.tolist())

    def matrix(self) -> np.ndarray:
        """H in full: a row for each node; a column for each node, then for each element of the data."""
        allowed = np.eye(len(self), len(self) + len(self.inverse.graph.data), dtype=bool)
        for node, (parents, data) in enumerate(zip(self.parents, self.data(), strict=True)):
            allowed[node, [*parents, *(len(self) + data)]] = True
        return allowed

    def random_edges(self, seed: int) -> RandomEdges:
        """The edges of this mask, which was drawn with ``seed``, in the form that a saved guide keeps."""
        nodes = self.node_of[list(self.inverse.continuous)]
        allowed = self.matrix()[nodes]
        data_columns = len(self) + _data_in_key_order(self.inverse)
        return RandomEdges(seed, np.tril(allowed[:, nodes], -1), allowed[:, data_columns])


def _data_in_key_order(inverse: Inverse) -> Ints:
    keys = element_keys(inverse.graph.data)
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)


def build_mask(inverse: Inverse, kind: str = "faithful", seed: int = 0) -> Mask:
    """The mask of a ``kind`` for an inverse, with its nodes sorted into levels that can be drawn at once.

    ``faithful`` has the inverse's edges.
    ``dense`` reads all that is drawn or known before; ``random`` has as many edges as ``faithful``.
    ``none`` is for a flow that ignores the graph; its start and its order of nodes are those of ``dense``.
    """
    order = inverse.continuous
    parents = [[inverse.rank[parent] for parent in inverse.parents[latent]] for latent in order]
    data = None
    if kind != "faithful":
        earlier = np.tri(len(order), k=-1, dtype=bool)
        known = np.ones((len(order), len(inverse.graph.data)), bool)
        if earlier.sum() + known.size > limits.INVERSE_EDGES:
            raise SccnfError(f"a {kind} mask is limited to {limits.INVERSE_EDGES:,} possible edges")
        stored = inverse.random_edges
        if kind == "random" and stored is not None and stored.seed == seed:
            earlier = stored.parents
            known[:, _data_in_key_order(inverse)] = stored.data
        elif kind == "random":
            rng = np.random.default_rng(seed)
            faithful_data = inverse.data_parents()
            earlier[earlier] = rng.permutation(earlier.sum()) < sum(map(len, parents))
            known[known] = rng.permutation(known.size) < sum(len(faithful_data[latent]) for latent in order)
        parents = [np.flatnonzero(row).tolist() for row in earlier]
        data = [np.flatnonzero(row) for row in known]

    depths: list[int] = []
    for found in parents:
        depths.append(1 + max((depths[parent] for parent in found), default=-1))
    ranks = sorted(range(len(order)), key=depths.__getitem__)
    node_of = {rank: node for node, rank in enumerate(ranks)}
    return Mask(
        inverse,
        np.array([order[rank] for rank in ranks], np.int64),
        tuple(slice(*ends) for ends in pairwise(np.cumsum([0, *np.bincount(depths)]).tolist())),
        tuple(tuple(node_of[parent] for parent in sorted(parents[rank], reverse=True)) for rank in ranks),
        None if data is None else tuple(data[rank] for rank in ranks),
    )


def colour(parents: tuple[tuple[int, ...], ...]) -> Ints:
    """The fewest colours such that no clique repeats one. Each node's parents must form a clique before it."""
    colours: list[int] = []
    for found in parents:
        taken = {colours[parent] for parent in found}
        colours.append(next(k for k in range(len(taken) + 1) if k not in taken))
    return np.array(colours, np.int64)


def padded(rows: "list[list[int]] | tuple[tuple[int, ...], ...]", filler: int) -> Ints:
    """Rows of unequal length as a table, with ``filler`` after the end of each."""
    table = np.full((len(rows), max(map(len, rows), default=0)), filler, np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table
