"""Masked layers with smooth gates, stacked into a velocity that knows its own divergence."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sccnf.cnf.masked import Families, MaskedLayer, read, with_spare

_GATE_WIDTH = 16
_WORTH_FETCHING = 3  # with fewer nodes than this for each slot, multiplying by zeros is the faster


class GatedLayer(MaskedLayer):
    """A masked layer whose gates η₁ - 1 and η₂ - 1 are a small network of time. ``GatedVelocity`` runs it."""

    def __init__(self, families: int, inputs: int, outputs: int, *, gain: float = 1.0) -> None:
        super().__init__(families, inputs, outputs, None, gain=gain)
        self.gates = nn.Sequential(nn.Linear(1, _GATE_WIDTH), nn.Tanh(), nn.Linear(_GATE_WIDTH, 2 * outputs))


class GatedVelocity(nn.Module):
    """dz/dt for rows of (channels × nodes), through ``GatedLayer``s with tanh for σ in all but the last.

    It serves one solve: whatever depends on neither t nor z is worked out once, here. The context is the
    ``conditioning`` of each layer in turn, (nodes, outputs, rows).

    Args:
        slots: For each node, itself and then the nodes that it reads; an empty slot holds ``len(slots)``.
        is_triangular: No two nodes read each other, even through others. A node's velocity then depends on
            the node only through its own channels, so these alone give the divergence.
    """

    def __init__(self, layers: nn.ModuleList, families: Families, slots: Tensor, is_triangular: bool) -> None:
        super().__init__()
        self.layers, self._slots, self._nodes = layers, slots, len(slots)
        weights = [layer.get_parameter("weight")[families.of_nodes] for layer in layers]
        self._biases = [layer.get_parameter("bias")[families.of_nodes][..., None] for layer in layers]
        self._own = [weight[..., : weight.shape[2] // slots.shape[1]] for weight in weights]
        self._fetches = len(slots) > _WORTH_FETCHING * slots.shape[1]
        self._weights = weights if self._fetches else [_in_full(weight, slots) for weight in weights]
        self._is_triangular = is_triangular
        if not is_triangular:
            self._own = [weight[None] for weight in self._weights]

        def of_gates(name: str) -> list[Tensor]:
            return [layer.get_parameter(f"gates.{name}") for layer in layers]

        self._gate_slope, self._gate_offset = torch.cat(of_gates("0.weight"))[:, 0], torch.cat(of_gates("0.bias"))
        self._gate_weight, self._gate_bias = torch.block_diag(*of_gates("2.weight")), 1 + torch.cat(of_gates("2.bias"))
        self._gate_sizes = [bias.shape[1] for bias in self._biases for _ in range(2)]

    def forward(self, t: Tensor, z: Tensor, context: Sequence[Tensor]) -> Tensor:
        return self._run(t, z, context)[0]

    def with_divergence(self, t: Tensor, z: Tensor, context: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        velocity, sigmoids, gates = self._run(t, z, context)
        if not self._is_triangular:  # all nodes are as one
            sigmoids = [sigmoid.flatten(0, 1)[None] for sigmoid in sigmoids]
            gates = [gate.repeat(self._nodes, 1) for gate in gates]
        # The Jacobian is a product of these matrices and slopes in turn, times 2 for each hidden layer.
        matrices = [own * gate for own, gate in zip(self._own, gates, strict=True)]
        slopes = [torch.addcmul(sigmoid, sigmoid, sigmoid, value=-1) for sigmoid in sigmoids]
        return velocity, _trace(matrices, slopes) * 2 ** len(slopes)

    def _run(self, t: Tensor, z: Tensor, conditionings: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The velocity, each hidden layer's sigmoid and each layer's η₁. tanh x is 2 sigmoid 2x - 1."""
        hidden = torch.addcmul(self._gate_offset, self._gate_slope, t.to(z.dtype)).tanh()
        gates = torch.addmv(self._gate_bias, self._gate_weight, hidden)[:, None].split(self._gate_sizes)
        inner = [*(2 * gate for gate in gates[:-2:2]), gates[-2]]
        h, sigmoids = z.T.unflatten(0, (-1, self._nodes)).transpose(0, 1), []
        for layer, conditioning in enumerate(conditionings[:-1]):
            sigmoids.append((self._mix(layer, h, conditioning) * inner[layer]).sigmoid_())
            h = torch.add(self._biases[layer] * gates[2 * layer + 1] - 1, sigmoids[-1], alpha=2)
        h = torch.addcmul(self._biases[-1] * gates[-1], self._mix(-1, h, conditionings[-1]), inner[-1])
        return h.transpose(0, 1).flatten(0, 1).T, sigmoids, inner

    def _mix(self, layer: int, h: Tensor, conditioning: Tensor) -> Tensor:
        """(W ⊙ H) ẑ."""
        if self._fetches:
            return torch.baddbmm(conditioning, self._weights[layer], read(with_spare(h), self._slots))
        return torch.addmm(conditioning.flatten(0, 1), self._weights[layer], h.flatten(0, 1)).view(conditioning.shape)


def _in_full(weight: Tensor, slots: Tensor) -> Tensor:
    """W ⊙ H as one matrix, from (nodes × inputs) to (nodes × outputs)."""
    nodes, blocks = len(slots), weight.unflatten(2, (slots.shape[1], -1)).transpose(1, 2)
    full = blocks.new_zeros(nodes, nodes + 1, *blocks.shape[2:])
    full[torch.arange(nodes, device=slots.device)[:, None], slots] = blocks
    return full[:, :-1].transpose(1, 2).reshape(nodes * weight.shape[1], -1)


def _trace(matrices: Sequence[Tensor], slopes: Sequence[Tensor]) -> Tensor:
    """For each row, the trace of Mₖ diag(sₖ₋₁) … M₁ diag(s₀) M₀, summed over the nodes.

    Matrices are (nodes, outputs, inputs), and slopes (nodes, channels, rows).
    """
    first, *middle, last = matrices
    if len(middle) == 1:  # a bilinear form in the two slopes, whose cost does not grow with the directions
        return (torch.bmm(middle[0] * torch.bmm(first, last).mT, slopes[0]) * slopes[1]).sum((0, 1))
    tangent = first[..., None] * slopes[0][:, :, None]
    for matrix, slope in zip(middle, slopes[1:], strict=True):
        tangent = torch.bmm(matrix, tangent.flatten(2)).view_as(tangent) * slope[:, :, None]
    return last.mT.flatten() @ tangent.flatten(0, 2)
