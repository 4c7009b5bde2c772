"""Cutting work to size: on a CPU to fit its caches, on a GPU to hide the cost of launching kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}


def in_pieces(function: Callable[[Tensor], Sequence[Tensor]], u: Tensor, elements: int) -> list[Tensor]:
    """Apply a function to a few draws at a time, given the ``elements`` that it touches for each."""
    draws = max(1, _ELEMENTS[u.device.type] // (max(1, elements) * u.shape[-1]))
    results = [function(piece) for piece in u.tensor_split(max(1, -(-u.shape[-2] // draws)), -2)]
    return [parts[0] if len(parts) == 1 else torch.cat(parts, -2) for parts in zip(*results, strict=True)]


def sets_at_once(numbers_per_set: int, device: torch.device) -> int:
    """How many data sets to hold together, if each keeps this many numbers alive."""
    return max(1, 4 * _ELEMENTS[device.type] // max(1, numbers_per_set))
