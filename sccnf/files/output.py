"""Writing summaries, simulated tables and draws."""

import csv
import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from sccnf.compiler.program import element_name
from sccnf.errors import SccnfError
from sccnf.files.atomic import replacing
from sccnf.files.table import Array

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_ONCE = 4096
_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r")
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}


def check_format(path: str | Path | None, what: str, *others: str, text: bool = True) -> None:
    known = [*([".csv", ".tsv"] if text else []), *others]
    if path is not None and Path(path).suffix.lower() not in [*(_SEPARATORS if text else []), *others]:
        raise SccnfError(f"cannot write {what} to {path}: name a {' or '.join(known)} file")


def write_rows(stream: TextIO, columns: Mapping[str, Array], separator: str = ",") -> None:
    """Numbers keep every digit and NaN is blank. Text that a spreadsheet would run gets a leading quote."""
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        writer.writerows(
            zip(*(_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns.values()), strict=True)
        )


def write_columns(path: str | Path, columns: Mapping[str, Array]) -> None:
    check_format(path, "a table")
    with replacing(path) as file:
        stream = io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="")
        write_rows(stream, columns, _SEPARATORS[Path(path).suffix.lower()])
        stream.detach()


def frame_columns(frame: "pd.DataFrame") -> dict[str, Array]:
    return {
        str(name): x.to_numpy() if x.dtype == np.float64 else x.to_numpy(object, na_value="")
        for name, x in frame.items()
    }


def wide_columns(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """One row for each data set, with an id and a column for each element."""
    columns = {"id": np.arange(len(next(iter(arrays.values()))))}
    for name, array in arrays.items():
        for index in np.ndindex(array.shape[1:]):
            columns[element_name(name, index)] = array[(slice(None), *index)]
    return columns


def write_arrays(path: str | Path, arrays: Mapping[str, Array]) -> None:
    """Data sets as npz, a JSON list or a wide table, by the file's suffix."""
    if Path(path).suffix.lower() == ".npz":
        write_npz(path, arrays)
    elif Path(path).suffix.lower() == ".json":
        lists = {name: np.where(np.isnan(x), None, x).tolist() for name, x in arrays.items()}  # type: ignore[call-overload]
        objects = [json.dumps(dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]
        with replacing(path) as file:
            file.write(("[\n" + ",\n".join(objects) + "\n]\n").encode())
    else:
        write_columns(path, wide_columns(arrays))


def write_npz(path: str | Path, arrays: Mapping[str, Array]) -> None:
    """Not by `np.savez`, which would take an array named `file` for its own parameter."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _cells(column: Array) -> Sequence[Any]:
    if column.dtype.kind != "f":
        return [_inert(cell) if isinstance(cell, str) else cell for cell in column.tolist()]
    if (is_whole := (column == np.floor(column)) & (np.abs(column) < 2**53)).any() and (
        is_whole | np.isnan(column)
    ).all():
        return ["" if math.isnan(x) else int(x) for x in column.tolist()]
    return ["" if math.isnan(x) else x for x in column.tolist()] if np.isnan(column).any() else column.tolist()


def _inert(text: str) -> str:
    is_number = text[1:].replace(".", "", 1).isdecimal() and text[0] in "+-"
    return f"'{text}" if text.startswith(_FORMULA_MARKS) and not is_number else text
