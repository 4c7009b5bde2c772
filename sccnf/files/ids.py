"""Numbering millions of ids in a few bytes each."""

from collections.abc import Sequence

import numpy as np

from sccnf.files.table import Array

_LONGEST_RUN = 2**17


class IdIndex:
    """Numbers ids in their order of first appearance.

    It keeps only 64-bit hashes, in sorted runs. Two of a million ids share one with a chance of 3e-8.
    """

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[tuple[Array, Array]] = []

    def number(self, ids: Sequence[str]) -> Array:
        """Return each id's number. Those of one call must differ."""
        hashes = np.fromiter(map(hash, ids), np.int64, len(ids))
        order, numbers = hashes.argsort(), np.full(len(ids), -1)
        wanted = hashes[order]
        for known, own in self._runs:
            at = known.searchsorted(wanted).clip(max=len(known) - 1)
            is_known = known[at] == wanted
            numbers[order[is_known]] = own[at[is_known]]
        is_new = numbers < 0
        if added := int(is_new.sum()):
            numbers[is_new] = np.arange(self.count, self.count + added)
            self.count += added
            self._add(wanted[is_new[order]], numbers[order[is_new[order]]].astype(np.uint32))
        return numbers

    def _add(self, hashes: Array, numbers: Array) -> None:
        while self._runs and len(self._runs[-1][0]) <= min(2 * len(hashes), _LONGEST_RUN):
            known, own = self._runs.pop()
            at = known.searchsorted(hashes)
            hashes, numbers = np.insert(known, at, hashes), np.insert(own, at, numbers)
        self._runs.append((hashes, numbers))
