"""The verdicts, estimates and draws of one piece of a table, in its order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.data.binding import DataSets
from sccnf.data.signatures import Labels
from sccnf.errors import SccnfError
from sccnf.files.output import element_columns
from sccnf.files.table import Array
from sccnf.results.shapes import Shapes
from sccnf.results.store import MOST_IN_MEMORY, pack, unpack

STATISTICS = ("mean", "sd", "q5", "q50", "q95")
_LEVELS = (0.05, 0.5, 0.95)
_NUMBERS = ("ess", "k_hat", "log_evidence", "atypical")
_PARTS = ("estimates", "draws", "predictive", "data")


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


def bytes_for_each(shapes: Shapes, draws: int, predictive: bool) -> int:
    predicted = shapes.elements(shapes.observed) * draws * predictive
    return 8 * (shapes.elements(shapes.results) * (len(STATISTICS) + draws) + predicted)


@dataclass
class Answers:
    """``is_searched`` says that an audit found a lost mode, and so every data set here was searched."""

    shapes: Shapes
    ids: list[str]
    text: dict[str, Array]
    numbers: dict[str, Array]
    estimates: dict[str, Array]
    draws: dict[str, Array]
    predictive: dict[str, Array]
    data: dict[str, Array]
    kept_draws: int
    is_searched: bool = False

    @classmethod
    def blank(cls, shapes: Shapes, table: DataSets, draws: int, predictive: bool) -> "Answers":
        """With only the invalid data sets filled in."""
        rows = len(table.ids)
        if (size := rows * bytes_for_each(shapes, draws, predictive)) > MOST_IN_MEMORY:
            raise SccnfError(
                f"the results of {rows:,} data sets would take {size / 2**30:.0f} GiB, past the limit of 8: "
                "answer data sets with other sizes or labels apart" + ", or do without draws" * bool(draws)
            )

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

    def to_parcel(self) -> bytes:
        header = {name: getattr(self, name) for name in ("ids", "kept_draws", "is_searched")}
        header["text"] = {name: x.tolist() for name, x in self.text.items()}
        return pack(header, {f"{k} {name}": x for k in ("numbers", *_PARTS) for name, x in getattr(self, k).items()})

    @classmethod
    def from_parcel(cls, parcel: bytes | Path, shapes: Shapes, *wanted: str) -> "Answers":
        """Of the larger parts, only the ``wanted`` ones are read."""
        header, arrays = unpack(parcel, "numbers", *wanted)
        parts: dict[str, Any] = {part: {} for part in ("numbers", *_PARTS)}
        for key, x in arrays.items():
            parts[key.partition(" ")[0]][key.partition(" ")[2]] = x
        text = {name: np.array(x, object) for name, x in header.pop("text").items()}
        return cls(shapes, text=text, **header, **parts)

    def note(self, rows: Array, **columns: Any) -> None:
        for name, values in columns.items():
            (self.text | self.numbers)[name][rows] = values.cpu().numpy() if isinstance(values, Tensor) else values

    def withhold(self, rows: Array, reasons: Sequence[str]) -> None:
        self.note(rows, verdict="unreliable")
        self.explain(rows, reasons)

    def explain(self, rows: Array, reasons: Sequence[str]) -> None:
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
            places = self.shapes.places(name, shape, labels)
            estimates = summarise(flat, shares).view(len(rows), *shape, -1)
            self.estimates[name][np.ix_(rows, *places)] = estimates.cpu().numpy()
            undefined = rows[~estimates.flatten(1).isfinite().all(1).cpu().numpy()]
            self.explain(undefined, [f"{name} reads a blank, or is not finite for some draws"] * len(undefined))
            if chosen is not None:
                draws = flat.take_along_dim(chosen[None], 1).permute(2, 1, 0).reshape(len(rows), -1, *shape)
                self.draws[name][np.ix_(rows, np.arange(len(chosen)), *places)] = draws.cpu().numpy()

    def columns(self) -> dict[str, Array]:
        """The summary."""
        atypical = self.numbers["atypical"]
        columns = {"id": np.array(self.ids, object), **self.text, **self.numbers}
        columns["atypical"] = np.ma.array(atypical == 1, mask=np.isnan(atypical))
        for name, estimates in self.estimates.items():
            by_element = element_columns(name, estimates, [axis.ticks for axis in self.shapes.axes[name]])
            for element, values in by_element.items():
                columns |= {f"{element}.{statistic}": x for statistic, x in zip(STATISTICS, values.T, strict=True)}
        return columns
