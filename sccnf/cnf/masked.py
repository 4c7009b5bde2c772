"""The one layer that structured flows are made of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_NODES_WORTH_A_PRODUCT = 8  # in an average family; with fewer, copying its weights for each node is the faster


@dataclass(frozen=True)
class Families:
    """Whose weights each of some nodes uses.

    Attributes:
        of_nodes: Indexes a stack of weights, to give one for each node.
        counts: If families are large, how many nodes each has, in the ``order``.
        order, inverse: The permutation that brings each family's nodes together, unless they are so, and its inverse.
    """

    of_nodes: slice | Tensor
    counts: dict[int, int] | None = None
    order: Tensor | None = None
    inverse: Tensor | None = None

    @staticmethod
    def of(families: list[int], device: torch.device) -> "Families":
        """From the family of each node."""
        if families and families == list(range(families[0], families[-1] + 1)):
            return Families(slice(families[0], families[-1] + 1))  # which takes weights without copying them
        of_nodes, members = torch.tensor(families, dtype=torch.int64, device=device), dict[int, list[int]]()
        for node, family in enumerate(families):
            members.setdefault(family, []).append(node)
        if len(families) <= _NODES_WORTH_A_PRODUCT * len(members):
            return Families(of_nodes)
        counts = {family: len(nodes) for family, nodes in members.items()}
        order = [node for nodes in members.values() for node in nodes]
        if order == sorted(order):
            return Families(of_nodes, counts)
        permutation = of_nodes.new_tensor(order)
        return Families(of_nodes, counts, permutation, permutation.argsort())


def read(values: Tensor, slots: Tensor) -> Tensor:
    """Apply a mask: lay side by side the channels of the nodes in each row of ``slots``.

    ``values`` is (nodes + 1, channels, ...), and its last node is zero, for empty slots. What the mask
    forbids is never fetched, so a sparse mask saves time and memory rather than multiplying by zero.
    """
    return values.index_select(0, slots.flatten()).unflatten(0, tuple(slots.shape)).flatten(1, 2)


def with_spare(values: Tensor) -> Tensor:
    """Append a node of zeros along the first axis, which empty slots point to."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])


class MaskedLayer(nn.Module):
    """h(ẑ, t) = σ{(W ⊙ H) ẑ ⊙ η₁(t)} + b ⊙ η₂(t), with several channels for each node.

    Input and output are (nodes, channels, ...), and the input has been through ``read``. Each node uses
    the weights of its family. The part of ẑ that stays fixed during a solve, the data and a constant,
    arrives already multiplied out as ``conditioning``. Here the gates are steps, which are 1 whenever the layer
    is evaluated, and b serves as the conditioning's constant. ``GatedLayer`` has smooth ones.
    """

    def __init__(
        self,
        families: int,
        inputs: int,
        outputs: int,
        activation: Callable[[Tensor], Tensor] | None,
        *,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.weight = nn.Parameter(torch.randn(families, outputs, inputs) * gain / max(1, inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(families, outputs))

    def forward(self, x: Tensor, families: Families, conditioning: Tensor | None = None) -> Tensor:
        multiply = self._by_node if families.counts is None else self._by_family
        h = multiply(x.flatten(2), families).unflatten(2, x.shape[2:])
        if conditioning is not None:
            h = h + conditioning
        return h if self.activation is None else self.activation(h)

    def _by_node(self, x: Tensor, families: Families) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        chosen = families.of_nodes
        if isinstance(chosen, Tensor) or chosen != slice(0, len(weight)):  # autograd would record even a full slice
            weight, bias = weight[chosen], bias[chosen]
        return torch.baddbmm(bias[..., None], weight, x)

    def _by_family(self, x: Tensor, families: Families) -> Tensor:
        """One matrix product for all the nodes of a family. The result has its channels outermost in memory."""
        assert families.counts is not None
        x = x.transpose(0, 1)
        if families.order is not None:
            x = x.index_select(1, families.order)
        weights, biases, products = self.weight.unbind(), self.bias.unbind(), []
        for family, own in zip(families.counts, x.split(list(families.counts.values()), 1), strict=True):
            product = torch.addmm(biases[family][:, None], weights[family], own.flatten(1))
            products.append(product.unflatten(1, own.shape[1:]))
        h = products[0] if len(products) == 1 else torch.cat(products, 1)
        if families.inverse is not None:
            h = h.index_select(1, families.inverse)
        return h.transpose(0, 1)
