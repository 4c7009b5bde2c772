"""The verdicts, estimates and draws of one shard of a table, in its order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from sccnf.backends.native.reductions import by_draws
from sccnf.data.binding import DataSets
from sccnf.data.signatures import Labels
from sccnf.files.output import element_columns
from sccnf.files.table import Array
from sccnf.results.shapes import Shapes
from sccnf.results.store import Entry
from sccnf.results.summaries import STATISTICS, summarise

_NUMBERS = ("ess", "k_hat", "log_evidence", "atypical")
_PARTS = ("numbers", "estimates", "draws", "predictive", "data")


def bytes_for_each(shapes: Shapes, draws: int, predictive: bool) -> int:
    """The bytes that the estimates, draws and predictions of one data set take."""
    numbers = shapes.elements(shapes.results) * (len(STATISTICS) + draws)
    if predictive:
        numbers += shapes.elements(shapes.observed) * draws
    return 8 * numbers


@dataclass
class Answers:
    """What is known of each data set of a shard. Every array has the data set on its first axis.

    Attributes:
        text: The columns `verdict`, `reason` and `method`.
        numbers: The columns `ess`, `k_hat`, `log_evidence` and `atypical`.
        estimates: The ``STATISTICS`` of each latent and report, (sets, *shape, statistics).
        draws: Their equally weighted draws, (sets, kept draws, *shape).
        predictive: A simulation of each observed array from each of those draws.
        data: The observations and inputs, (sets, *shape), which files of draws include.
    """

    shapes: Shapes
    ids: list[str]
    text: dict[str, Array]
    numbers: dict[str, Array]
    estimates: dict[str, Array]
    draws: dict[str, Array]
    predictive: dict[str, Array]
    data: dict[str, Array]
    kept_draws: int

    @classmethod
    def blank(cls, shapes: Shapes, table: DataSets, draws: int, predictive: bool) -> "Answers":
        """Answers in which only the invalid data sets are filled in, with room for ``draws`` of each other one."""
        rows = len(table.ids)

        def arrays(names: Sequence[str], before: tuple[int, ...] = (), after: tuple[int, ...] = ()) -> dict[str, Array]:
            return {name: np.full((rows, *before, *shapes.shape(name), *after), np.nan) for name in names}

        text = {name: np.full(rows, "", object) for name in ("verdict", "reason", "method")}
        for row, reason in table.faults.items():
            text["verdict"][row], text["reason"][row] = "invalid", reason
        return cls(
            shapes,
            table.ids,
            text,
            {name: np.full(rows, np.nan) for name in _NUMBERS},
            estimates=arrays(shapes.results, after=(len(STATISTICS),)),
            draws=arrays(shapes.results if draws else (), (draws,)),
            predictive=arrays(shapes.observed if predictive else (), (draws,)),
            data=arrays(shapes.data if draws else ()),
            kept_draws=draws,
        )

    def to_entry(self) -> Entry:
        """These answers as a checkpoint store keeps them."""
        text = {name: column.tolist() for name, column in self.text.items()}
        arrays = {f"{part} {name}": x for part in _PARTS for name, x in getattr(self, part).items()}
        return Entry({"ids": self.ids, "kept_draws": self.kept_draws, "text": text}, arrays)

    @classmethod
    def from_entry(cls, entry: Entry, shapes: Shapes) -> "Answers":
        """The inverse of ``to_entry``. A part whose arrays were not read is empty."""
        parts: dict[str, Any] = {part: {} for part in _PARTS}
        for key, array in entry.arrays.items():
            part, _, name = key.partition(" ")
            parts[part][name] = array
        text = {name: np.array(column, object) for name, column in entry.header["text"].items()}
        return cls(shapes, entry.header["ids"], text, kept_draws=entry.header["kept_draws"], **parts)

    def note(self, rows: Array, **columns: Any) -> None:
        """Set columns of ``text`` or ``numbers`` in some rows."""
        for name, values in columns.items():
            (self.text | self.numbers)[name][rows] = values.cpu().numpy() if isinstance(values, Tensor) else values

    def withhold(self, rows: Array, reasons: Sequence[str]) -> None:
        """Mark some rows as unreliable, each for its reason."""
        self.note(rows, verdict="unreliable")
        self.explain(rows, reasons)

    def explain(self, rows: Array, reasons: Sequence[str]) -> None:
        """Put a reason before any that each row already has."""
        noted = zip(reasons, self.text["reason"][rows], strict=True)
        self.note(rows, reason=["; ".join(filter(None, pair)) for pair in noted])

    def fill(
        self, rows: Array, labels: Labels, values: Mapping[str, Tensor], weights: Tensor, chosen: Tensor | None
    ) -> None:
        """Summarise weighted draws into some rows, and keep the ``chosen`` ones as their equally weighted draws.

        ``values`` are (*shape, draws, sets), the normalised ``weights`` (draws, sets), and ``chosen`` holds
        indices of draws, (kept draws, sets).
        """
        weights = by_draws(weights)
        for name, value in values.items():
            shape, flat = value.shape[:-2], value.reshape(math.prod(value.shape[:-2]), *weights.shape)
            if not len(flat):
                continue
            places = self.shapes.places(name, shape, labels)
            estimates = summarise(flat, weights).reshape(len(rows), *shape, -1)
            self.estimates[name][np.ix_(rows, *places)] = estimates.cpu().numpy()
            undefined = rows[~estimates.flatten(1).isfinite().all(1).cpu().numpy()]
            self.explain(undefined, [f"{name} reads a blank, or is not finite for some draws"] * len(undefined))
            if chosen is not None:
                draws = flat.take_along_dim(chosen[None], 1).permute(2, 1, 0).reshape(len(rows), -1, *shape)
                self.draws[name][np.ix_(rows, np.arange(len(chosen)), *places)] = draws.cpu().numpy()

    def refine(self, rows: Array, labels: Labels, name: str, values: Tensor, weights: Tensor) -> None:
        """Summarise one array again, from draws in which each element has its own weights, shaped like them."""
        shape, flat = values.shape[:-2], values.reshape(-1, *values.shape[-2:])
        estimates = summarise(flat, weights.view_as(flat)).reshape(len(rows), *shape, -1)
        self.estimates[name][np.ix_(rows, *self.shapes.places(name, shape, labels))] = estimates.cpu().numpy()

    def columns(self) -> dict[str, Array]:
        """The columns of the summary, by heading."""
        atypical = self.numbers["atypical"]
        columns = {"id": np.array(self.ids, object), **self.text, **self.numbers}
        columns["atypical"] = np.ma.array(atypical == 1, mask=np.isnan(atypical))
        for name, estimates in self.estimates.items():
            by_element = element_columns(name, estimates, [axis.ticks for axis in self.shapes.axes[name]])
            for element, values in by_element.items():
                columns |= {f"{element}.{statistic}": x for statistic, x in zip(STATISTICS, values.T, strict=True)}
        return columns
