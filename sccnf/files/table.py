"""Data sets as named arrays, whatever file they came from."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError, SccnfWarning

Array = NDArray[Any]
Headings = Mapping[str, str | Sequence[str]]  # for a name of the model, or `id`, what the user's table calls it
UNLIMITED = sys.maxsize  # as the size of a piece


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
        informed, uninformed: The latents that some observation depends on, and the others.
    """

    axes: Mapping[str, int]
    required: tuple[str, ...]
    labels: frozenset[str] = frozenset()
    taken: frozenset[str] = frozenset()
    expected: tuple[str, ...] = ()
    columns: Headings = field(default_factory=dict)
    informed: frozenset[str] = frozenset()
    uninformed: frozenset[str] = frozenset()

    def match(self, given: Iterable[str], place: object) -> dict[str, str]:
        """The model's name for each given one that it uses, and `id` for the id. Exact letter case wins."""
        given, known = list(dict.fromkeys(given)), [*self.axes, "id"]
        # Only a simulation comes with the values of other latents.
        if (unread := self.uninformed.intersection(given)) and self.informed.isdisjoint(given):
            message = (
                f"{place} has `{min(unread)}`, which the model takes for a latent and ignores: is `observe` missing?"
            )
            warnings.warn(message, SccnfWarning, stacklevel=1)
        matched = {name: name for name in given if name in known}
        for name in (name for name in known if name not in matched and len(matched) < len(given)):
            similar = [x for x in given if x.casefold() == name.casefold() and x not in matched and x not in self.taken]
            rivals = [x for x in known if x.casefold() == name.casefold() and x not in matched.values()]
            if similar:
                if len(similar) > 1 or len(rivals) > 1:
                    options = " and ".join(f"`{x}`" for x in (similar if len(similar) > 1 else rivals))
                    raise SccnfError(f"{place}: {options} differ only in letter case: spell names as the model does")
                matched[similar[0]] = name
        return matched


@dataclass(frozen=True)
class Block:
    """Data sets whose arrays have the same shapes. Each array has the data set on its first axis.

    ``censored`` is -1 where a cell read `<value`, 1 for `>value` and otherwise 0.
    """

    rows: NDArray[np.int64]
    arrays: Mapping[str, Array]
    censored: Mapping[str, Array] = field(default_factory=dict)

    def take(self, chosen: Array) -> "Block":
        arrays, censored = ({name: x[chosen] for name, x in part.items()} for part in (self.arrays, self.censored))
        return Block(self.rows[chosen], arrays, censored)


@dataclass(frozen=True)
class Table:
    """``faults`` says, by row, why a data set could not be read. In a ``wide`` table blanks pad short arrays."""

    ids: list[str]
    blocks: list[Block]
    faults: dict[int, str]
    is_wide: bool = False
    by_line: frozenset[str] = frozenset()  # in a long table, the arrays with an element for each line
