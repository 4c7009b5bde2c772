"""Bringing numbers of any units and any tails to the range that a network likes."""

import torch
from torch import Tensor, nn

from sccnf.backends.native.flow import LARGEST_INPUT

FEWEST_TABLE_VALUES = 10  # statistics of fewer data sets, or of fewer distinct values, come too close to one of them
_MOST_SORTED = 16_384  # values; their quartiles are then good to 1% of the spread
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def arcsinh(x: Tensor) -> Tensor:
    """Exact to an absolute rounding error, for sizes up to 1e15. torch's own is not vectorised."""
    size = x.abs()
    return torch.copysign((size + (size * size + 1).sqrt()).log(), x)


def squash(x: Tensor) -> Tensor:
    """asinh, with 0 for a blank."""
    return arcsinh(x.nan_to_num(0.0).clamp(-LARGEST_INPUT, LARGEST_INPUT))


def thinned(samples: Tensor, most: int) -> Tensor:
    """At most so many entries of the last axis, none twice, spread over it in a way that follows no period."""
    count = samples.shape[-1]
    if count <= most:
        return samples
    places = torch.arange(most, dtype=torch.float64, device=samples.device) * _GOLDEN_RATIO % 1
    return samples.index_select(-1, (places * count).long().unique())


def robust_moments(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Centre and spread along the last axis, from quantiles: moments need not exist. Blanks are ignored."""
    samples = thinned(samples, _MOST_SORTED)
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


def coarsened(centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """The spread rounded to a power of 2, and the centre to a multiple of that.

    Quantiles are values of the sample itself. Rounded, they tell only its scale and about where it lies, and
    they still standardise it to within half a unit and a factor of √2.
    """
    spread = spread.log2().round().exp2()
    return (centre / spread).round() * spread, spread


def data_moments(typical: Tensor, simulated: Tensor, table: Tensor, is_input: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a spread for each column of data, from which no value of the user's table can be read.

    A column of which the table has enough values is scaled by the ``typical`` data, which are mostly the table's.
    With fewer, the spread among them would be a fine grid for the centre. Then an observation is scaled by its
    ``simulated`` values alone, and an input, which simulations merely copy, by its order of magnitude.

    Args:
        typical, simulated: (columns, rows, sets), with NaN for a blank.
        table: The same, with each data set of the table once.
        is_input: Whether each column holds inputs, (columns,).
    """
    ordered = table.flatten(1).sort(-1).values  # blanks go last, and equal nothing
    distinct = 1 + (ordered.diff() > 0).sum(-1)
    sets = table.isfinite().any(1).sum(-1)
    is_plentiful = (distinct > 1) & (torch.maximum(distinct, sets) >= FEWEST_TABLE_VALUES)

    centre, spread = robust_moments(typical.flatten(1))
    if not simulated.shape[-1]:  # none was finite
        simulated = torch.full_like(typical, torch.nan)
    simulated_centre, simulated_spread = robust_moments(simulated.flatten(1))
    magnitude = robust_moments(typical.flatten(1).abs())[0]
    magnitude = magnitude.masked_fill(magnitude == 0, 1)
    # An observation that never varies in simulations is a function of the inputs.
    by_magnitude = is_input | _is_constant(simulated.flatten(1))
    scarce_centre = simulated_centre.masked_fill(by_magnitude, 0)
    scarce_spread = torch.where(by_magnitude, magnitude, simulated_spread)
    return coarsened(torch.where(is_plentiful, centre, scarce_centre), torch.where(is_plentiful, spread, scarce_spread))


def _is_constant(samples: Tensor) -> Tensor:
    """Whether no two finite values along the last axis differ."""
    is_blank = samples.isnan()
    return samples.masked_fill(is_blank, -torch.inf).amax(-1) <= samples.masked_fill(is_blank, torch.inf).amin(-1)


class Scaler(nn.Module):
    """A centre and a spread for each of some quantities."""

    centre: Tensor
    spread: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(*shape, 1, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(*shape, 1, dtype=torch.float64))

    def fit(self, samples: Tensor, which: int | slice = slice(None)) -> None:
        """Set the ``robust_moments`` of ``samples``, (..., sets), for the quantities ``which``."""
        if samples.numel():
            self.centre[which, ..., 0], self.spread[which, ..., 0] = robust_moments(samples)

    def fit_families(self, samples: Tensor, families: Tensor) -> None:
        """``samples`` is (nodes, ..., sets). The nodes of a family are taken together."""
        for family in families.unique().tolist():
            self.fit(samples[families == family].movedim(0, -1).flatten(-2), family)

    def fit_data(self, typical: Tensor, simulated: Tensor, table: Tensor, is_input: Tensor) -> None:
        """Set the ``data_moments``."""
        if typical.numel():
            self.centre[:, 0], self.spread[:, 0] = data_moments(typical, simulated, table, is_input)

    def coarsen(self, least_spread: Tensor | float = 0.0) -> None:
        """Round what ``fit`` found, as ``coarsened`` does, for quantities that are functions of the user's data."""
        self.centre, self.spread = coarsened(self.centre, self.spread.maximum(self.spread.new_zeros(()) + least_spread))

    def forward(self, x: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        return (x - self.centre[which]) / self.spread[which]
