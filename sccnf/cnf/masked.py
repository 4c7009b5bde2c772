"""The one layer that structured flows are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Families = slice | Tensor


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
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if isinstance(families, Tensor) or families != slice(0, len(weight)):  # autograd would record even a full slice
            weight, bias = weight[families], bias[families]
        if conditioning is None:
            h = torch.baddbmm(bias[..., None], weight, x.flatten(2)).unflatten(2, x.shape[2:])
        else:
            h = torch.bmm(weight, x.flatten(2)).unflatten(2, x.shape[2:])
            h = h + (conditioning + bias.view(*bias.shape, *[1] * (x.ndim - 2)))
        return h if self.activation is None else self.activation(h)
