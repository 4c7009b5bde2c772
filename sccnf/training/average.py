"""An exponential moving average (EMA) of a model's weights."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


class Average(Generic[Model]):
    """A frozen copy of ``source`` that trails it.

    The half-life is ``ramp`` times the steps taken so far, up to ``max_half_life`` steps. Without the ramp
    a short run would return nearly its initial weights.
    """

    def __init__(self, source: Model, max_half_life: float, ramp: float = 0.05) -> None:
        self.model = copy.deepcopy(source).requires_grad_(False).eval()
        self.max_half_life, self.ramp = max_half_life, ramp
        self._weights = tuple(self.model.parameters()), tuple(source.parameters())
        self._buffers = list(self.model.buffers()), list(source.buffers())

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """Take in the source's weights, which have had ``steps`` steps."""
        decay = 0.5 ** (1 / min(self.max_half_life, self.ramp * steps))
        torch._foreach_lerp_(*self._weights, 1 - decay)
        for buffer, latest in zip(*self._buffers, strict=True):
            buffer.copy_(latest)
