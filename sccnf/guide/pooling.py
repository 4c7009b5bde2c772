"""Sums over the elimination tree, in a few batched steps however deep it is."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sccnf.devices import add_at
from sccnf.guide.indices import GraphIndices


def sums_at(items: Tensor, nodes: Tensor, indices: GraphIndices) -> Tensor:
    """For each node, the sum of the items that ``nodes`` sends to it. The spare node's are dropped."""
    return add_at(items.new_zeros(len(indices) + 1, *items.shape[1:]), nodes, items)[:-1]


def subtree_sums(own: Tensor, indices: GraphIndices) -> Tensor:
    """Each step doubles the depth that a node has heard from."""
    return _SubtreeSums.apply(own, indices.doubling)


class _SubtreeSums(torch.autograd.Function):
    """The sum is linear, so autograd need not record its steps. Its transpose sums along each path to the root."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, doubling: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.doubling = doubling
        total = own.clone(memory_format=torch.contiguous_format)
        for nodes, ancestors in doubling:
            add_at(total, ancestors, total.index_select(0, nodes))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        for nodes, ancestors in ctx.doubling:
            add_at(total, nodes, total.index_select(0, ancestors))
        return total, None


def pooled_sums(pieces: Iterable[Tensor], pool: int, data: Tensor, indices: GraphIndices) -> tuple[Tensor, Tensor]:
    """The sum of a pool's rows, which come in pieces, in each node's subtree and at the node itself."""
    if (reach := indices.single_reach[pool]) is not None:
        total = reduce(torch.add, (piece.sum(0) for piece in pieces))
        return reach[0] * total, reach[1] * total
    rows, nodes = torch.cat(list(pieces)), indices.row_nodes_of(data)[pool]
    if nodes.shape[1] == 1:
        own = sums_at(rows, nodes[:, 0], indices)
    else:  # each data set has a grouping of its own
        sets = nodes.shape[1]
        places = (nodes * sets + torch.arange(sets, device=nodes.device)).flatten()
        sums = add_at(rows.new_zeros(len(indices) * sets, rows.shape[1]), places, rows.mT.flatten(0, 1))
        own = sums.unflatten(0, (-1, sets)).mT
    return subtree_sums(own, indices), own
