"""What the two networks share: their description, and how they read noise level and condition."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


@dataclass(frozen=True)
class Architecture:
    """The size of a network. The last three attributes concern only the U-Net.

    Attributes:
        width: Hidden units, or channels at full resolution.
        blocks: Residual blocks in all (MLP), or on the way down through each level (U-Net).
        multipliers: Each level's channels as a multiple of ``width``; each level halves the resolution.
        attention_size: Levels of at most this many pixels squared use self-attention, as does the middle.
        patch: Fold squares of this many pixels a side into channels first, which saves patch² of the work.
    """

    width: int
    blocks: int
    dropout: float = 0.0
    multipliers: tuple[int, ...] = ()
    attention_size: int = 0
    patch: int = 1


class Embedding(nn.Module):
    """Sinusoids of the noise code, plus a linear map of the condition, through a small MLP."""

    frequencies: Tensor

    def __init__(self, conditions: int, width: int) -> None:
        super().__init__()
        # The code spans about ±2. Higher frequencies would make the ODE rough in time.
        self.register_buffer("frequencies", torch.logspace(-1, 4, 16, base=2), persistent=False)
        self.noise = nn.Linear(2 * len(self.frequencies), width)
        self.condition = nn.Parameter(torch.randn(conditions, width) / math.sqrt(2))
        self.mix = nn.Linear(width, width)

    def forward(self, noise_code: Tensor, condition: Tensor) -> Tensor:
        angles = noise_code[:, None] * self.frequencies
        hidden = self.noise(torch.cat([angles.sin(), angles.cos()], 1)) + condition @ self.condition
        return silu(self.mix(silu(hidden)))


def zeroed(layer: Layer) -> Layer:
    """Start a layer at 0, so that its block starts as the identity."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
