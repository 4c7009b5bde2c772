"""Reading a user's data sets and constants."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError
from sccnf.files.arrays import read_numpy, stored_arrays
from sccnf.files.delimited import read_text
from sccnf.files.headings import check_columns
from sccnf.files.objects import from_arrays, from_objects
from sccnf.files.paths import readable, rereadable, split_sheet
from sccnf.files.table import Headings, Schema, Table

if TYPE_CHECKING:
    import pandas as pd

    from sccnf.files.rows import RowSource

Data: TypeAlias = "str | Path | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]"

MOST_JSON_BYTES = 2**28
_OTHER_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip", ".nc", ".h5", ".mat", ".rds", ".sccnf", ".ppl")


def read_chunks(data: Data, schema: Schema, size: int, columns: Headings | None = None) -> Iterator[Table]:
    """Consecutive pieces of ``size`` data sets, the last fewer, each with its rows numbered from 0.

    An error about the whole table may come in place of any piece.
    """
    schema, is_empty = replace(schema, columns=columns or {}), True
    check_columns(schema)
    with rereadable(data) if isinstance(data, str | Path) else nullcontext(data) as source:
        for table in _read(source, schema, size):
            is_empty = False
            yield table
    if is_empty:
        raise SccnfError(f"{data if isinstance(data, str | Path) else 'the data'} holds no data sets")


def read_constants(path: str | Path) -> dict[str, NDArray[np.float64]]:
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        return as_constants(read_numpy(readable(path)), str(path))
    if suffix == ".safetensors":
        import safetensors.numpy

        try:
            return as_constants(safetensors.numpy.load_file(readable(path)), str(path))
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


def _read(data: Data, schema: Schema, size: int) -> Iterator[Table]:
    if isinstance(data, Mapping):
        yield from from_arrays(data, schema, "the data", size)
    elif isinstance(data, list | tuple):
        yield from from_objects(data, schema, "the data", size)
    elif isinstance(data, str | Path) and Path(data).suffix.lower() == ".json":
        objects = _read_json(readable(data))
        yield from from_objects(objects if isinstance(objects, list) else [objects], schema, str(data), size)
    elif isinstance(data, str | Path) and Path(data).suffix.lower() in (".npz", ".npy"):
        if Path(data).suffix.lower() == ".npy" and len(schema.required) != 1:
            raise SccnfError(f"{data} holds one array, but the model reads {', '.join(schema.required)}: use npz")
        with stored_arrays(readable(data), "".join(schema.required)) as arrays:
            yield from from_arrays(arrays, schema, str(data), size)
    else:
        from sccnf.files.columns import Columns

        yield from Columns(_rows(data, schema), schema).pieces(size)


def _rows(data: Data, schema: Schema) -> "RowSource":
    """Each reader is imported only for its own format."""
    if not isinstance(data, str | Path):
        from sccnf.files.frames import frame_rows

        return frame_rows(data)
    path, sheet = split_sheet(data)
    if (suffix := path.suffix.lower()) in _OTHER_SUFFIXES:
        raise SccnfError(f"cannot read data from {data}: give CSV, TSV, Parquet, xlsx, JSON or npz")
    if suffix in (".xlsx", ".xlsm"):
        from sccnf.files.workbook import workbook_rows

        return workbook_rows(readable(path), sheet, schema)
    if suffix in (".parquet", ".pq"):
        from sccnf.files.frames import parquet_rows

        return parquet_rows(readable(path))
    from sccnf.files.text import text_rows

    return text_rows(readable(path), schema)


def _read_json(path: str | Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise SccnfError(f"{path} gives `{next(k for k in named if keys.count(k) > 1)}` twice in one object")
        return named

    if Path(path).is_file() and Path(path).stat().st_size > MOST_JSON_BYTES:
        raise SccnfError(f"{path} is over {MOST_JSON_BYTES >> 20} MiB, and JSON is read whole: use CSV, Parquet or npz")
    try:
        return json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise SccnfError(f"{path}, line {error.lineno}, column {error.colno}: this is not JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise SccnfError(f"{path} is nested too deeply or holds an absurd number") from error
