"""What a reader is asked for, and what it gives: data sets as named arrays, whatever file they came from."""

import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError, SccnfWarning

Array = NDArray[Any]
UNLIMITED = sys.maxsize  # as the size of a chunk


@dataclass(frozen=True)
class ByColumn:
    """Marks headings whose columns each hold one data set's vector, as the wells of a plate reader do."""

    headings: str | Sequence[str]


Headings = Mapping[str, str | Sequence[str] | ByColumn]  # for a name of the model, or `id`, what the table calls it
PlainHeadings = Mapping[str, str | Sequence[str]]


def with_by_column(columns: Headings | None, by_column: PlainHeadings | None) -> Headings:
    """Join the options ``columns`` and ``by_column`` into the one mapping that the readers take."""
    for option, given in (("columns", columns), ("by_column", by_column)):
        if not isinstance(given, Mapping | None):
            raise SccnfError(f'{option} must map names to headings, such as {{"y": "A1..H12"}}')
    joined = dict(columns or {})
    for name, headings in (by_column or {}).items():
        if name in joined:
            raise SccnfError(f"`{name}` is named both by --columns and by --by-column: keep one")
        joined[name] = ByColumn(headings)
    return joined


@dataclass(frozen=True)
class Limits:
    """How much a reader holds in memory at once.

    Attributes:
        sample_bytes: The beginning of a text file, from which its encoding and its layout are judged.
        characters: Of delimited text, in one batch of rows.
        cells: Of any other table, in one batch of rows.
        sorted_rows: How many scattered rows of a long table are sorted by id at a time.
        spill_bytes: Sorted rows beyond this size wait on the disk.
        whole_bytes: The largest JSON file or unpacked workbook. These are read whole.
    """

    sample_bytes: int = 2**22
    characters: int = 2**20
    cells: int = 2**17
    sorted_rows: int = 2**16
    spill_bytes: int = 2**22
    whole_bytes: int = 2**28


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Schema:
    """The names that a model looks for.

    Attributes:
        axes: Each name's number of axes in one data set.
        required: The names that must be there. Sizes and constants only have to agree.
        labels: The names whose values are text.
        taken: The model's other names. A column spelled exactly so is never taken for another in other case.
        expected: Observations that are not required here, but still mark a table's header.
        columns: The table's own headings, where they are not the model's names.
        by_column: The names among ``columns`` for which each column is another data set.
        informed, uninformed: The latents that some observation depends on, and the others.
    """

    axes: Mapping[str, int]
    required: tuple[str, ...]
    labels: frozenset[str] = frozenset()
    taken: frozenset[str] = frozenset()
    expected: tuple[str, ...] = ()
    columns: PlainHeadings = field(default_factory=dict)
    by_column: tuple[str, ...] = ()
    informed: frozenset[str] = frozenset()
    uninformed: frozenset[str] = frozenset()

    @property
    def data_names(self) -> tuple[str, ...]:
        """The inputs and observations."""
        return (*self.required, *self.expected)

    @property
    def array_names(self) -> list[str]:
        """The inputs and observations that have several values in one data set."""
        return [name for name in self.data_names if self.axes[name]]

    def match(self, given: Iterable[str], place: object, scalars: Collection[str] = ()) -> dict[str, str]:
        """Return the model's name for each given one that it uses, and `id` for the id.

        Exact letter case wins, with one exception: an array that the model needs comes before a size or the id.
        So `N` is the input `n` if nothing else can be, unless it is among the ``scalars``, which hold one number.
        """
        given = list(dict.fromkeys(given))
        known = [name for name in dict.fromkeys([*self.axes, "id"]) if name not in self.columns]
        self._warn_of_latents(given, place)
        matched = {name: name for name in given if name in known}
        for name in known:
            if name in matched.values():
                continue
            similar = [x for x in given if x.casefold() == name.casefold() and x not in self.taken]
            candidates = [x for x in similar if x not in matched]
            if not candidates and name in self.required and self.axes[name]:
                candidates = [x for x in similar if matched[x] not in self.data_names and x not in scalars]
            if not candidates:
                continue
            rivals = [x for x in known if x.casefold() == name.casefold() and x not in matched.values()]
            rivals = [x for x in rivals if x in self.data_names] or rivals
            for clash in (candidates, rivals):
                if len(clash) > 1:
                    options = " and ".join(f"`{x}`" for x in clash)
                    raise SccnfError(f"{place}: {options} differ only in letter case: spell names as the model does")
            heading = candidates[0]
            if heading in self.axes:
                message = f"{place}: `{heading}` is read as the model's `{rivals[0]}`, not as its `{heading}`"
                warnings.warn(message, SccnfWarning, stacklevel=1)
            matched[heading] = rivals[0]
        return matched

    def _warn_of_latents(self, given: Sequence[str], place: object) -> None:
        """Only a simulation comes with the values of latents that the observations depend on."""
        ignored = self.uninformed.intersection(given)
        if ignored and self.informed.isdisjoint(given):
            problem = "which the model takes for a latent and ignores: is `observe` missing?"
            warnings.warn(f"{place} has `{min(ignored)}`, {problem}", SccnfWarning, stacklevel=1)


@dataclass(frozen=True)
class Block:
    """Data sets whose arrays have the same shapes. Each array has the data set on its first axis.

    ``censored`` is -1 where a cell read `<value`, 1 for `>value` and otherwise 0.
    """

    rows: NDArray[np.int64]
    arrays: Mapping[str, Array]
    censored: Mapping[str, Array] = field(default_factory=dict)

    def take(self, chosen: Array) -> "Block":
        """Return the data sets at the ``chosen`` places of this block."""
        arrays = {name: x[chosen] for name, x in self.arrays.items()}
        censored = {name: x[chosen] for name, x in self.censored.items()}
        return Block(self.rows[chosen], arrays, censored)


@dataclass(frozen=True)
class Table:
    """Consecutive data sets, numbered from 0.

    Attributes:
        faults: Why a data set could not be read, by its number.
        is_wide: Blanks pad the shorter arrays.
        by_line: In a long table, the arrays that have an element on each line.
        has_ids: The ids come from the data, and are not just row numbers.
    """

    ids: list[str]
    blocks: list[Block]
    faults: dict[int, str]
    is_wide: bool = False
    by_line: frozenset[str] = frozenset()
    has_ids: bool = True
