"""The random numbers behind the flow's draws.

Each data set reads its own stretch of a long seeded sequence, chosen by its id. So its draws do not depend
on the rest of the table, and the sequence's density is worked out once rather than for every draw.
"""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from sccnf.devices import seeded
from sccnf.guide.network import log_normal

_WIDE_SHARE, _WIDE_SCALE = (0.04, 2.5)  # of the draws have one coordinate from a Student-t of 2 degrees, this wide
# All noise is a little wider than the flow was trained on. Thin tails make more data sets fall short than
# anything else does, and this costs a perfect flow at most an eighth of its ESS in any dimension.
_WIDENING = 0.25
_PAGE_ELEMENTS, _LONGEST_PAGE = 1 << 22, 1 << 17
_KEPT_PAGES = 4


def keys_of(ids: Sequence[str], device: torch.device) -> Tensor:
    keys = torch.tensor([zlib.crc32(text.encode(errors="replace")) for text in ids], dtype=torch.int64, device=device)
    return (keys * 0x2C1B3C6D) >> 24  # similar ids have similar checksums


class Noise:
    def __init__(self, seed: int, is_defensive: bool) -> None:
        self.seed, self.is_defensive = seed, is_defensive
        self._pages: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def read(self, keys: Tensor, dimensions: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Draws ``start`` to ``stop`` of each data set, (dimensions, draws, sets), and their log density."""
        length, parts = min(_LONGEST_PAGE, max(1024, _PAGE_ELEMENTS // max(1, dimensions))), []
        for page in range(start // length, -(-stop // length)):
            noise, log_density = self._page(page, dimensions, length, keys.device)
            draws = torch.arange(max(start, page * length), min(stop, (page + 1) * length), device=keys.device)
            places = (draws[:, None] + keys) % length
            parts.append((noise[:, places], log_density[places]))
        return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts])

    def _page(self, page: int, dimensions: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if (page, dimensions) not in self._pages:
            if len(self._pages) >= _KEPT_PAGES:
                self._pages.popitem()
            with seeded(zlib.crc32(f"{self.seed} {page}".encode()), device):
                self._pages[page, dimensions] = self._draw(dimensions, length, device)
        return self._pages[page, dimensions]

    def _draw(self, dimensions: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        noise = torch.randn(dimensions, length, device=device).double()
        if not self.is_defensive or not dimensions:
            return noise, log_normal(noise)
        share = _WIDE_SHARE / dimensions
        is_wide = torch.rand(dimensions, length, device=device) < share
        spreads = noise.new_empty(int(is_wide.sum())).exponential_().rsqrt() * _WIDE_SCALE
        noise[is_wide] *= spreads
        wide = -1.5 * (2 + (noise / _WIDE_SCALE).square()).log() + math.log(share / _WIDE_SCALE)
        log_density = torch.logaddexp(log_normal(noise[None]) + math.log1p(-share), wide).sum(0)
        return noise * self._width(dimensions), log_density - dimensions * math.log(self._width(dimensions))

    def log_bulk_density(self, noise: Tensor) -> Tensor:
        """Without the heavy-tailed draws, which are too few to count as covering a place.

        In many dimensions widening lowers the density at the centre, where hardly a draw falls anyway.
        """
        width = self._width(len(noise))
        return torch.maximum(log_normal(noise), log_normal(noise / width) - len(noise) * math.log(width))

    def _width(self, dimensions: int) -> float:
        return 1 + self.is_defensive * _WIDENING / math.sqrt(max(1, dimensions))
