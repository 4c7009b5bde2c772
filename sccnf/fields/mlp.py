"""The network for vectors."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.functional import dropout, silu

from sccnf.fields.layers import Architecture, Embedding, zeroed

_EMBEDDING = 64


class MLP(nn.Module):
    """Residual blocks, each scaled and shifted by the embedding of noise level and condition."""

    def __init__(self, inputs: int, outputs: int, conditions: int, size: Architecture) -> None:
        super().__init__()
        self.embedding = Embedding(conditions, _EMBEDDING)
        self.first = nn.Linear(inputs, size.width)
        self.blocks = nn.ModuleList(_Block(size.width, size.dropout) for _ in range(size.blocks))
        self.last = zeroed(nn.Linear(size.width, outputs))
        # A path for each coordinate that bypasses the hidden layers, which may be narrower than the data.
        self.gain = zeroed(nn.Linear(_EMBEDDING, inputs))

    def forward(self, x: Tensor, noise_code: Tensor, condition: Tensor) -> Tensor:
        embedding, hidden = self.embedding(noise_code, condition), self.first(x)
        for block in self.blocks:
            hidden = block(hidden, embedding)
        output = self.last(silu(hidden))
        return output + nn.functional.pad(self.gain(embedding) * x, (0, output.shape[1] - x.shape[1]))

    def inner_weights(self) -> Iterator[Tensor]:
        """The weights to quantise: those between hidden units."""
        for block in self.modules():
            if isinstance(block, _Block):
                yield from (block.inner.weight, block.outer.weight)


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, width), nn.Linear(width, width)
        self.modulation = nn.Linear(_EMBEDDING, 2 * width)
        self.dropout = dropout

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding).chunk(2, 1)
        hidden = silu(shift.addcmul(self.inner(silu(x)), 1 + scale))
        return x + self.outer(dropout(hidden, self.dropout, self.training))
