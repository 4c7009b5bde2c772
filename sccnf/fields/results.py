"""What a field returns, and the files that it can be written to."""

import csv
import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sccnf.errors import SccnfError
from sccnf.fields.design import Design
from sccnf.files.arrays import Array
from sccnf.files.atomic import replacing
from sccnf.files.header import default_names
from sccnf.files.images import write_grid


@dataclass(frozen=True)
class Samples:
    """Rows in the shape, units and dtype of the training data. ``np.asarray(samples)`` gives the values.

    Attributes:
        labels: The class of each, if the field is conditional.
        evaluations: Of the network, for each row; the most that any batch took.
        per_line: How many pictures stand side by side in a grid; None makes it square.
    """

    values: Array = field(repr=False)
    labels: Array | None = field(repr=False)
    evaluations: int
    design: Design = field(repr=False)
    per_line: int | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)

    def save(self, path: str | Path) -> None:
        """Write `.npy`; `.npz` or `.csv`, which hold the labels too; or a `.png` grid of images."""
        suffix = check_sample_format(path, self.design)
        if suffix == ".png":
            per_line = self.per_line or math.ceil(math.sqrt(len(self)))
            write_grid(path, self.design.units.to_pictures(self.values), per_line)
        elif suffix == ".csv":
            write_csv(path, self._columns())
        elif suffix == ".npy":
            with replacing(path) as stream:
                np.save(stream, self.values)
        else:
            labels: dict[str, Any] = {} if self.labels is None else {"labels": self.labels}
            with replacing(path) as stream:
                np.savez(stream, values=self.values, **labels)

    def _columns(self) -> dict[str, Array]:
        table, reading = self.values.reshape(len(self), -1), self.design.reading
        names = reading.columns or default_names(table.shape[1])
        columns = {
            name: column.astype(np.int64) if whole and np.abs(column).max() < 2**53 else column
            for name, column, whole in zip(names, table.T, self.design.units.whole, strict=True)
        }
        if self.labels is not None:
            unused_heading = "label_" if "label" in columns else "label"
            columns[reading.label_column or unused_heading] = self.labels
        return columns


@dataclass(frozen=True)
class Likelihood:
    """The log density of each row in the data's own units, in nats.

    For whole numbers it is that of a random point in the unit cell around the row, whose mean is a lower
    bound on the row's log probability.

    Attributes:
        dims: The dimensions of a row, without constant columns or channels.
    """

    log_prob: Array = field(repr=False)
    dims: int
    evaluations: int

    @property
    def bits_per_dim(self) -> Array:
        return -self.log_prob / (self.dims * math.log(2))

    def __str__(self) -> str:
        possible = np.isfinite(self.log_prob)
        lines = [f"rows: {len(possible)}, at {self.evaluations} network evaluations each"]
        if not possible.all():
            lines.append(
                f"left out of the means: {(~possible).sum()} rows of density 0, which differ where "
                "the training data was constant, or have fractions where it had whole numbers"
            )
        for name, values in [("bits/dim", self.bits_per_dim[possible]), ("log density", self.log_prob[possible])]:
            error = f" ± {values.std(ddof=1) / math.sqrt(len(values)):.4f}" if len(values) > 1 else ""
            lines += [f"{name}: {values.mean():.4f}{error}"] if len(values) else []
        return "\n".join(lines)


def check_sample_format(path: str | Path, design: Design) -> str:
    """The suffix of ``path``, if this field's samples can be written in that format."""
    formats = [".npy", ".npz"]
    if not design.units.is_image:
        formats.append(".csv")
    elif len(design.units.low) <= 4:  # channels
        formats.append(".png")
    if (suffix := Path(path).suffix.lower()) not in formats:
        raise SccnfError(f"cannot write {path}: this field's samples can be saved as {', '.join(formats)}")
    return suffix


def write_csv(path: str | Path, columns: dict[str, Array]) -> None:
    """Write columns of equal length as CSV, whole or not at all."""
    with replacing(path) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
        text.detach()
