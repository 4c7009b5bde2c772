"""Cutting work to size: on a CPU to fit its caches, on a GPU to hide the cost of launching kernels."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from sccnf.devices import HOST

_ON_A_CPU, _MOST_ON_A_GPU, _GPU_BYTES_FOR_EACH = 1 << 20, 1 << 25, 1024
_MOST_GPU_BLOCKS = 4096  # several times what a large GPU runs at once, so that little of it idles at the end

# glibc returns freed memory to the system, and then faults it in again for the next piece, until it has
# once seen a block this large freed. The block is never touched, so it costs nothing.
torch.empty(32_000_000, dtype=torch.uint8, device=HOST)


@cache
def _elements(device: torch.device) -> int:
    """By a GPU's whole memory and not what is free, so that results do not depend on its other users."""
    if device.type == "cpu":
        return _ON_A_CPU
    return min(_MOST_ON_A_GPU, torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_FOR_EACH)


def most_gpu_blocks(scratch_bytes: int, device: torch.device) -> int:
    """How many blocks of threads a kernel may have, if each keeps this many bytes to itself."""
    return max(1, min(_MOST_GPU_BLOCKS, 128 * _elements(device) // max(1, scratch_bytes)))


def in_pieces(function: Callable[[Tensor], Sequence[Tensor]], u: Tensor, elements: int) -> list[Tensor]:
    """Apply a function to a few draws at a time, given the ``elements`` that it touches for each."""
    draws = max(1, _elements(u.device) // (max(1, elements) * u.shape[-1]))
    results = [function(piece) for piece in u.tensor_split(max(1, -(-u.shape[-2] // draws)), -2)]
    return [parts[0] if len(parts) == 1 else torch.cat(parts, -2) for parts in zip(*results, strict=True)]


def select(x: Tensor, chosen: Tensor) -> Tensor:
    """``x[..., chosen]``, for which ``gather`` is several times as fast as indexing or ``index_select``."""
    flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return flat.gather(1, chosen.expand(len(flat), -1)).view(*x.shape[:-1], len(chosen))


def slices(count: int, most: int) -> list[slice]:
    """Cut ``range(count)`` into equal parts of at most ``most``."""
    parts = max(1, -(-count // most))
    return [slice(count * k // parts, count * (k + 1) // parts) for k in range(parts)]


def sets_at_once(numbers_per_set: int, device: torch.device) -> int:
    """How many data sets to hold together, if each keeps this many numbers alive."""
    return max(1, 4 * _elements(device) // max(1, numbers_per_set))
