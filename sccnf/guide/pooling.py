"""Sums over the subtrees of the elimination tree, in time linear in its size."""

from torch import Tensor

from sccnf.devices import add_at
from sccnf.guide.board import Gathering


def subtree_sums(items: Tensor, gathering: Gathering) -> tuple[Tensor, Tensor]:
    """For each node, the sum of the items in its subtree, and of those at the node itself."""
    slots = items.new_zeros(gathering.count + 1, *items.shape[1:])
    if gathering.count == 1:
        slots[0] = items.sum(0)
    else:
        add_at(slots, gathering.slots, items)
    before = slots.roll(1, 0)  # the spare slot is zero
    before = before.cumsum(0) if gathering.count > 1 else before
    return before[gathering.last] - before[gathering.first], slots[gathering.own]
