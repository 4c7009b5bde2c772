"""MNIST's test digits, or strokes that stand in for them."""

import torch
from torch import Tensor

from benchmarks.experiments.study import Study
from sccnf.errors import SccnfError
from sccnf.files.arrays import read_idx

SIDE = 28


def load_digits(study: Study) -> tuple[Tensor, Tensor]:
    """Pictures in [0, 1]: those to train on, and every tenth, which is held out."""
    if study.options.quick:
        pictures = strokes(200)
    elif study.options.reference is None:
        raise SccnfError("give --reference or set SCCNF_REFERENCE: a folder that holds mnist/t10k-images-idx3-ubyte.gz")
    else:
        pictures = torch.tensor(read_idx(study.options.reference / "mnist" / "t10k-images-idx3-ubyte.gz")) / 255
    is_held_out = torch.arange(len(pictures)) % 10 == 0
    return pictures[~is_held_out].double(), pictures[is_held_out].double()


def strokes(count: int) -> Tensor:
    """Each picture is two blurred lines through three random points."""
    corners = 5 + (SIDE - 10) * torch.rand(count, 3, 1, 2, generator=torch.Generator().manual_seed(0))
    points = torch.lerp(corners[:, :-1], corners[:, 1:], torch.linspace(0, 1, 12)[:, None]).flatten(1, 2)
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
    return (-torch.cdist(points, pixels).amin(1).square() / 3).exp().view(count, SIDE, SIDE)
