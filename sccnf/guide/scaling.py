"""Bringing numbers of any units and any tails to the range that a network likes."""

import torch
from torch import Tensor, nn

from sccnf.backends.native.flow import LARGEST_INPUT


def arcsinh(x: Tensor) -> Tensor:
    """Exact to an absolute rounding error, for sizes up to 1e15. torch's own is not vectorised."""
    size = x.abs()
    return torch.copysign((size + (size * size + 1).sqrt()).log(), x)


def squash(x: Tensor) -> Tensor:
    """asinh, with 0 for a blank."""
    return arcsinh(x.nan_to_num(0.0).clamp(-LARGEST_INPUT, LARGEST_INPUT))


def robust_moments(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Centre and spread along the last axis, from quantiles: moments need not exist. Blanks are ignored."""
    ordered = samples.masked_fill(~samples.isfinite(), torch.inf).sort(-1).values
    count = ordered.isfinite().sum(-1, keepdim=True)
    levels = samples.new_tensor([0, 0.02, 0.25, 0.5, 0.75, 0.98, 1])
    least, low, lower, centre, upper, high, most = ordered.gather(
        -1, (levels * (count - 1).clamp(min=0)).round().long()
    ).unbind(-1)
    spread = torch.ones_like(centre)
    for wider in ((most - least) / 2, (high - low) / 4.1, (upper - lower) / 1.349):  # the last that is not 0 wins
        spread = torch.where(wider > 1e-9 * centre.abs(), wider, spread)
    return centre.nan_to_num(0, 0, 0), spread.nan_to_num(1, 1, 1)


class Scaler(nn.Module):
    """A centre and a spread for each of some quantities."""

    centre: Tensor
    spread: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(*shape, 1, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(*shape, 1, dtype=torch.float64))

    def fit(self, samples: Tensor, which: int | slice = slice(None)) -> None:
        if samples.numel():
            self.centre[which, ..., 0], self.spread[which, ..., 0] = robust_moments(samples)

    def fit_families(self, samples: Tensor, families: Tensor) -> None:
        """``samples`` is (nodes, ..., sets). The nodes of a family are taken together."""
        for family in families.unique().tolist():
            self.fit(samples[families == family].movedim(0, -1).flatten(-2), family)

    def forward(self, x: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        return (x - self.centre[which]) / self.spread[which]
