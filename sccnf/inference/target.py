"""The posteriors of a batch of data sets, as the rungs of the ladder see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.guide.flow import Context
from sccnf.guide.posterior import Posterior
from sccnf.runtime.instance import Instance

# On a CPU, pieces that fit its caches; on a GPU, pieces that hide the cost of launching kernels.
_ROWS = {"cpu": 8192, "cuda": 1 << 20}
_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 27}


@dataclass(frozen=True)
class Target:
    """``keys`` holds a number for each data set, from its id, that selects its random numbers."""

    posterior: Posterior
    context: Context
    data: Tensor
    keys: Tensor

    def __len__(self) -> int:
        return self.data.shape[1]

    def __getitem__(self, sets: Tensor | slice) -> "Target":
        return Target(self.posterior, self.context[sets], self.data[:, sets], self.keys[sets])

    @property
    def instance(self) -> Instance:
        return self.context.board.instance

    @property
    def nodes(self) -> int:
        return len(self.context.board)

    def log_joint(self, u: Tensor) -> Tensor:
        return in_pieces(
            lambda piece: [self.instance.log_joint(piece, self.data)], u, self.instance.elements
        )[0]

    def from_noise(self, noise: Tensor) -> list[Tensor]:
        return self._through_flow(self.posterior.from_noise, noise)

    def to_noise(self, u: Tensor) -> list[Tensor]:
        return self._through_flow(self.posterior.to_noise, u, whole_graph=True)

    def _through_flow(
        self, function: Callable[[Tensor, Context], Sequence[Tensor]], x: Tensor, whole_graph: bool = False
    ) -> list[Tensor]:
        levels = self.context.board.mask.levels
        widest = self.nodes if whole_graph else max((level.stop - level.start for level in levels), default=1)
        rows = max(1, _ROWS[x.device.type] * 2 // max(2, widest))
        return _by_draws(lambda piece: function(piece, self.context), x, rows)


def in_pieces(function: Callable[[Tensor], Sequence[Tensor]], u: Tensor, elements: int) -> list[Tensor]:
    """Apply a function to a few draws at a time, given the ``elements`` that it touches for each."""
    return _by_draws(function, u, _ELEMENTS[u.device.type] // max(1, elements))


def _by_draws(function: Callable[[Tensor], Sequence[Tensor]], u: Tensor, rows: int) -> list[Tensor]:
    pieces = -(-u.shape[-2] // max(1, rows // u.shape[-1]))
    results = [function(piece) for piece in u.tensor_split(max(1, pieces), -2)]
    return [parts[0] if len(parts) == 1 else torch.cat(parts, -2) for parts in zip(*results, strict=True)]


def sets_at_once(numbers_per_set: int, device: torch.device) -> int:
    """How many data sets to hold together, if each keeps this many numbers alive."""
    return max(1, 4 * _ELEMENTS[device.type] // max(1, numbers_per_set))
