"""Geometric augmentation that does not leak into samples (Karras et al. 2022).

The network is told how each image was changed, and is told "not at all" when it samples.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

PARAMETERS = 9


def augment(images: Tensor, chance: float) -> tuple[Tensor, Tensor]:
    """Flip, zoom, turn, stretch and shift, each with ``chance``; also return each row's parameters."""
    rows, _, height, width = images.shape
    chosen = (torch.rand(6, rows, device=images.device) < chance).to(images.dtype)
    uniform = torch.rand(4, rows, device=images.device, dtype=images.dtype)
    normal = torch.randn_like(uniform)
    mirror, flip = chosen[:2] * (uniform[:2] < 0.5)
    zoom, stretch = chosen[2] * normal[0], chosen[3] * normal[1]
    turn, axis = chosen[4] * math.pi * (2 * uniform[2] - 1), math.pi * (2 * uniform[3] - 1)
    shift = chosen[5] * normal[2:]

    scale = 2 ** (0.2 * torch.stack([zoom + stretch, zoom - stretch], 1))
    signs = 1 - 2 * torch.stack([mirror, flip], 1)
    linear = signs[:, :, None] * (_rotation(turn + axis) * scale[:, None]) @ _rotation(-axis)
    # The grid spans [-1, 1] on both axes whatever their lengths; undo that, so that a turn does not shear.
    linear[:, 0, 1] *= height / width
    linear[:, 1, 0] *= width / height
    grid = F.affine_grid(torch.cat([linear, shift.T[:, :, None] / 4], 2), list(images.shape), align_corners=False)
    changed = F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    numbers = [mirror, flip, zoom, turn.cos() - 1, turn.sin(), stretch * axis.cos(), stretch * axis.sin(), *shift]
    parameters = torch.stack(numbers, 1)
    return torch.where(parameters.any(1)[:, None, None, None], changed, images), parameters


def _rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
