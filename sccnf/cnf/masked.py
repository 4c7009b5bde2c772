"""The one layer that structured flows are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Families = slice | Tensor
_GATE_WIDTH = 16


def read(values: Tensor, slots: Tensor) -> Tensor:
    """Apply a mask: lay side by side the channels of the nodes in each row of ``slots``.

    ``values`` is (nodes + 1, channels, ...), and its last node is zero, for empty slots. What the mask
    forbids is never fetched, so a sparse mask saves time and memory rather than multiplying by zero.
    """
    return values.index_select(0, slots.flatten()).unflatten(0, tuple(slots.shape)).flatten(1, 2)


def with_spare(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])


class MaskedLayer(nn.Module):
    """h(ẑ, t) = σ{(W ⊙ H) ẑ ⊙ η₁(t)} + b ⊙ η₂(t), with several channels for each node.

    Input and output are (nodes, channels, ...), and the input has been through ``read``. Each node uses
    the weights of its family. The part of ẑ that stays fixed during a solve, the data and a constant,
    arrives already multiplied out as ``drive``. A layer that is not ``gated`` has step gates, which are 1
    whenever it is evaluated; its b then serves as the drive's constant.
    """

    def __init__(
        self,
        families: int,
        inputs: int,
        outputs: int,
        activation: Callable[[Tensor], Tensor] | None,
        *,
        gain: float = 1.0,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.weight = nn.Parameter(torch.randn(families, outputs, inputs) * gain / max(1, inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(families, outputs))
        self.gates = None
        if gated:
            self.gates = nn.Sequential(nn.Linear(1, _GATE_WIDTH), nn.Tanh(), nn.Linear(_GATE_WIDTH, 2 * outputs))

    def forward(self, x: Tensor, families: Families, drive: Tensor | None = None, t: Tensor | None = None) -> Tensor:
        return self.with_tangent(x, None, families, drive, t)[0]

    def with_tangent(
        self, x: Tensor, tangent: Tensor | None, families: Families, drive: Tensor | None, t: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Also carry a ``tangent`` of the first input channels through a gated layer with tanh or no σ.

        It is shaped like ``x`` with one more axis, for directions, after the channels.
        """
        weight, bias = self.weight[families], self.bias[families]
        spread = (*bias.shape, *[1] * (x.ndim - 2))
        if self.gates is None and drive is None:
            h = torch.baddbmm(bias[..., None], weight, x.flatten(2)).unflatten(2, x.shape[2:])
        else:
            h = torch.bmm(weight, x.flatten(2)).unflatten(2, x.shape[2:])
            h = h if drive is None else h + (drive + bias.view(spread) if self.gates is None else drive)
        if self.gates is None:
            return h if self.activation is None else self.activation(h), None

        assert t is not None
        inner, outer = (1 + self.gates(t.to(x.dtype).view(1))).view(2, 1, *spread[1:])
        h = h * inner if self.activation is None else self.activation(h * inner)
        if tangent is not None:
            slope = inner if self.activation is None else inner * (1 - h * h)
            moved = torch.bmm(weight[..., : tangent.shape[1]], tangent.flatten(2)).unflatten(2, tangent.shape[2:])
            tangent = moved * slope.unsqueeze(2)
        return h + bias.view(spread) * outer, tangent
