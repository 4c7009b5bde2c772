"""Reading a user's data sets and constants."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError
from sccnf.files.arrays import read_numpy
from sccnf.files.columns import Columns, from_columns, split_heading
from sccnf.files.delimited import read_text, split_rows
from sccnf.files.objects import from_arrays, from_objects
from sccnf.files.table import Schema, Table

if TYPE_CHECKING:
    import pandas as pd

Data: TypeAlias = "str | Path | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]"

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50  # lines


def read_table(data: Data, schema: Schema) -> Table:
    table = _read(data, schema)
    if not table.ids:
        raise SccnfError(f"{data if isinstance(data, str | Path) else 'the data'} holds no data sets")
    return table


def read_constants(path: str | Path) -> dict[str, NDArray[np.float64]]:
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        return as_constants(read_numpy(_existing(path)), str(path))
    if suffix == ".safetensors":
        import safetensors.numpy

        try:
            return as_constants(safetensors.numpy.load_file(_existing(path)), str(path))
        except (safetensors.SafetensorError, TypeError) as error:
            raise SccnfError(f"cannot read {path}: {error}") from error
    if not isinstance(values := _read_json(path), dict):
        raise SccnfError(f'{path} must hold one object, such as {{"limit": 0.5}}')
    return as_constants(values, str(path))


def as_constants(values: Mapping[str, Any], place: str) -> dict[str, NDArray[np.float64]]:
    constants = {}
    for name, value in values.items():
        try:
            constants[name] = np.array(value.tolist() if hasattr(value, "detach") else value, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise SccnfError(f"{place}: `{name}` is not a number or a rectangular array of numbers") from None
    return constants


def _read(data: Data, schema: Schema) -> Table:
    if isinstance(data, Mapping):
        return from_arrays(data, schema, "the data")
    if isinstance(data, list | tuple):
        return from_objects(data, schema, "the data")
    if not isinstance(data, str | Path):
        return from_columns(_frame_columns(data), schema)
    suffix = Path(data).suffix.lower()
    if suffix == ".json":
        objects = _read_json(data)
        return from_objects(objects if isinstance(objects, list) else [objects], schema, str(data))
    if suffix == ".npz":
        return from_arrays(read_numpy(_existing(data)), schema, str(data))
    if suffix in (".xlsx", ".xls", ".parquet", ".npy", ".sccnf", ".ppl"):
        raise SccnfError(f"cannot read data from {data}: give CSV, TSV, JSON or npz")
    return from_columns(_text_columns(data, schema), schema)


def _existing(path: str | Path) -> Path:
    if not Path(path).is_file():
        raise SccnfError(f"cannot read {path}: no such file")
    return Path(path)


def _read_json(path: str | Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise SccnfError(f"{path} gives `{next(k for k in named if keys.count(k) > 1)}` twice in one object")
        return named

    try:
        return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise SccnfError(f"{path}, line {error.lineno}, column {error.colno}: this is not JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise SccnfError(f"{path} is nested too deeply or holds an absurd number") from error


def _frame_columns(frame: Any) -> Columns:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise SccnfError(f"data must be a path, a DataFrame, a dict or a list of dicts, not a {type(frame).__name__}")
    if frame.empty:
        raise SccnfError("the DataFrame is empty")
    labels = frame.index
    if any(name is not None and name not in frame.columns for name in labels.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = []
    for _, column in frame.items():
        is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
        cells.append(column.to_numpy() if is_plain else column.astype(object).where(column.notna(), None).to_numpy())
    return Columns("the DataFrame", list(map(str, frame.columns)), cells, lambda row: f"row {labels[row]}")


def _text_columns(path: str | Path, schema: Schema) -> Columns:
    """The header is the row, and the separator the character, that yields the most of the model's names."""
    text = read_text(path)
    sample, known = "\n".join(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]), {*schema.required, "id"}
    known = {name.casefold() for name in known}

    def merit(cells: list[str], separator: str) -> tuple[int, int, bool]:
        cells = _rejoin_indices(cells)
        names = [name for cell in cells if (name := split_heading(cell)[0].casefold()) in known]
        return len(set(names)), len(names), separator != " "

    rows = [(merit(cells, s), line, s) for s in _SEPARATORS for line, cells in split_rows(sample, s, path)]
    if not rows:
        raise SccnfError(f"{path} is empty")
    best, header_line, separator = max(rows, key=lambda row: row[0])
    (_, header), *body = [row for row in split_rows(text, separator, path) if row[0] >= header_line]
    header = _rejoin_indices(header)
    if not body:
        raise SccnfError(f"{path} has a header but no rows" if best[0] else f"{path} has none of the model's columns")
    lines = [line for line, _ in body]
    if "id" not in map(str.casefold, header) and lines[-1] - header_line > len(lines):
        # Without ids, a row's place is all that says what it is.
        for line, raw in enumerate(text.split("\n")[header_line : lines[-1]], header_line + 1):
            if not raw.strip(f'{separator} "') and (len(header) == 1 or (separator != " " and separator in raw)):
                raise SccnfError(
                    f"{path}, line {line}: an empty row may be missing values or not: write NA, or delete it"
                )

    width, faults = len(header), {}
    while width > 1 and not header[width - 1]:
        width -= 1
    for row, (line, cells) in enumerate(body):
        if len(cells) < width or any(cells[len(header) :]):
            faults[row] = f"line {line} has {len(cells)} cells, but the header has {len(header)}"
            cells += [""] * (width - len(cells))
    columns = list(zip(*(cells for _, cells in body), strict=False))[:width]
    return Columns(str(path), header[:width], columns, lambda row: f"line {lines[row]}", separator, faults)


def _rejoin_indices(header: list[str]) -> list[str]:
    """People type `y[0,1]` without the quotes that its comma needs."""
    joined: list[str] = []
    for cell in header:
        if joined and joined[-1].count("[") > joined[-1].count("]") and cell.rstrip("]").isdecimal():
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined
