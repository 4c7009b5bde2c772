"""Collecting every data set's verdict, estimates and draws, in the order of the table."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.program import element_name
from sccnf.compiler.sizes import Length, largest_shape
from sccnf.errors import SccnfError
from sccnf.files.table import Array
from sccnf.runtime.binding import DataSets
from sccnf.runtime.extents import Labels
from sccnf.runtime.model import Runtime

if TYPE_CHECKING:
    import pandas as pd

STATISTICS = ("mean", "sd", "q5", "q50", "q95")
_LEVELS = (0.05, 0.5, 0.95)
_MOST_NUMBERS = 2**30  # numbers, which is 8 GiB


def summarise(values: Tensor, shares: Tensor) -> Tensor:
    """From (elements, draws, sets) and weights (draws, sets) to (sets, elements, statistics)."""
    shares = shares.T.contiguous()[:, None]
    values = values.permute(2, 0, 1).contiguous()
    values = torch.where(shares > 0, values, math.inf)  # a draw without weight may hold anything
    order = torch.from_numpy(np.argsort(values.numpy())) if values.is_cpu else values.argsort()  # NumPy's uses SIMD
    cumulative = shares.expand_as(values).gather(-1, order).cumsum_(-1)
    places = torch.searchsorted(cumulative, values.new_tensor(_LEVELS).repeat(*values.shape[:2], 1))
    quantiles = values.gather(-1, order.gather(-1, places.clamp(max=values.shape[-1] - 1)))
    median = quantiles[..., 1:2].nan_to_num(0, 0, 0)
    offsets = torch.where(shares > 0, values - median, 0.0)
    mean = offsets @ shares.mT
    variance = (offsets - mean).square_() @ shares.mT / (1 - shares.square().sum(-1, keepdim=True))
    quantiles = quantiles.masked_fill(offsets.isnan().any(-1, keepdim=True), math.nan)
    return torch.cat([median + mean, variance.sqrt(), quantiles], -1)


class Answers:
    """Arrays are as large as the largest data set needs; an axis of groups has a place for every label."""

    def __init__(self, runtime: Runtime, data: DataSets, lengths: Sequence[Length], draws: int) -> None:
        rows, example = len(data.ids), runtime.example
        self.ids, self.kept_draws = data.ids, draws
        self.text = {name: np.full(rows, "", object) for name in ("verdict", "reason", "method")}
        self.numbers = {name: np.full(rows, np.nan) for name in ("ess", "k_hat", "log_evidence", "atypical")}
        for row, reason in data.faults.items():
            self.text["verdict"][row], self.text["reason"][row] = "invalid", reason

        self.labels = {
            size: tuple(dict.fromkeys(label for group in data.groups for label in group.labels[size]))
            for size in (data.groups[0].labels if data.groups else ())
        }
        self._labelled = {
            (x.name, x.axis): x.size for x in lengths if x.size in self.labels and (x.factor, x.offset) == (1, 0)
        }
        programs = [runtime.at(extent).program for extent in {group.extent for group in data.groups}] or [example]
        self.axes: dict[str, list[Sequence[object]]] = {}
        for name in example.results:
            longest = largest_shape([program.variables[name].shape for program in programs])
            self.axes[name] = [
                self.labels.get(self._labelled.get((name, k), ""), range(n)) for k, n in enumerate(longest)
            ]
        shapes = {name: tuple(map(len, axes)) for name, axes in self.axes.items()}
        if (count := rows * (draws + len(STATISTICS)) * sum(map(math.prod, shapes.values()))) > _MOST_NUMBERS:
            raise SccnfError(
                f"the results would take {count * 8 / 2**30:.0f} GiB, past the limit of 8: split the table"
                + ", or do without draws" * bool(draws)
            )
        self.estimates = {name: np.full((rows, *shape, len(STATISTICS)), np.nan) for name, shape in shapes.items()}
        self.draws = {name: np.full((rows, draws, *shape), np.nan) for name, shape in shapes.items() if draws}

    def note(self, rows: Array, **columns: Any) -> None:
        for name, values in columns.items():
            (self.text | self.numbers)[name][rows] = values.cpu().numpy() if isinstance(values, Tensor) else values

    def withhold(self, rows: Array, reasons: Sequence[str]) -> None:
        self.note(rows, verdict="unreliable")
        self._explain(rows, reasons)

    def _explain(self, rows: Array, reasons: Sequence[str]) -> None:
        noted = zip(reasons, self.text["reason"][rows], strict=True)
        self.note(rows, reason=["; ".join(filter(None, pair)) for pair in noted])

    def fill(
        self, rows: Array, labels: Labels, values: Mapping[str, Tensor], shares: Tensor, chosen: Tensor | None
    ) -> None:
        """``values`` are (*shape, draws, sets); the ``chosen`` draws, (kept draws, sets), are equally weighted."""
        for name, value in values.items():
            shape, flat = value.shape[:-2], value.reshape(math.prod(value.shape[:-2]), *shares.shape)
            if not len(flat):
                continue
            places = [self._places(name, axis, length, labels) for axis, length in enumerate(shape)]
            estimates = summarise(flat, shares).view(len(rows), *shape, -1)
            self.estimates[name][np.ix_(rows, *places)] = estimates.cpu().numpy()
            undefined = rows[~estimates.flatten(1).isfinite().all(1).cpu().numpy()]
            self._explain(undefined, [f"{name} reads a blank, or is not finite for some draws"] * len(undefined))
            if chosen is not None:
                draws = flat.take_along_dim(chosen[None], 1).permute(2, 1, 0).reshape(len(rows), -1, *shape)
                self.draws[name][np.ix_(rows, np.arange(len(chosen)), *places)] = draws.cpu().numpy()

    def _places(self, name: str, axis: int, length: int, labels: Labels) -> Array:
        if (size := self._labelled.get((name, axis))) is None:
            return np.arange(length)
        place = {label: k for k, label in enumerate(self.labels[size])}
        return np.array([place[label] for label in labels[size]])

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns: dict[str, Any] = {"id": self.ids, **self.text, **self.numbers}
        columns["atypical"] = pd.array(self.numbers["atypical"], "boolean")
        for name, estimates in self.estimates.items():
            elements = [element_name(name, index) for index in product(*self.axes[name])]
            names = [f"{element}.{statistic}" for element in elements for statistic in STATISTICS]
            columns |= zip(names, estimates.reshape(len(estimates), len(names)).T, strict=True)
        return pd.DataFrame(columns)
