"""Tables whose columns have types, as rows: Parquet files and DataFrames."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, from_texts, is_text, list_depth
from sccnf.files.cells import as_text
from sccnf.files.rows import RowSource, Selection, as_batch
from sccnf.files.table import Limits

_BUFFER_BYTES = 2**16  # without one, a column of a row group is read whole
_LIST_LENGTH = 32  # a guess, to size the batches


def read_parquet(path: Path, limits: Limits) -> RowSource:
    """Return the rows of a Parquet file. A named pandas index counts as a column."""
    with _opened(path) as file:
        schema = file.schema_arrow
        names = schema.names
        if len(set(names)) < len(names):
            raise SccnfError(f"{path} has two columns `{next(x for x in names if names.count(x) > 1)}`")
        # pandas stores an index that counts in steps as a description only.
        indices = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = [x for x in indices if isinstance(x, dict) and x["name"] not in (None, *names)]
    depths = {k: depth for k, kind in enumerate(schema.types) if (depth := list_depth(kind))}

    def batches(selection: Selection) -> Iterator[pa.Table]:
        chosen = selection.columns
        stored, start = [k for k in chosen if k < len(schema)], 0
        step = max(64, limits.cells // max(1, sum(_LIST_LENGTH ** depths.get(k, 0) for k in stored)))
        with _opened(path) as file:
            for batch in file.iter_batches(step, columns=[names[k] for k in stored], use_threads=False):
                lines = np.arange(start, start + len(batch))
                start += len(batch)
                cells = {k: _plain(_as_pandas_shows(batch[names[k]], schema.field(k))) for k in stored}
                for k, index in enumerate(ranges, len(schema)):
                    cells[k] = from_numpy(index["start"] + index["step"] * lines)
                yield as_batch({k: cells[k] for k in chosen}, lines)

    headings = [*map(as_text, names), *(as_text(index["name"]) for index in ranges)]
    return RowSource(str(path), headings, batches, "row {}".format, depths=depths, is_typed=True)


def read_frame(frame: Any, limits: Limits) -> RowSource:
    """Return the rows of a DataFrame. Each named level of its index counts as a column."""
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise SccnfError(f"data must be a path, a DataFrame, a dict or a list of dicts, not a {type(frame).__name__}")
    if frame.empty:
        raise SccnfError("the DataFrame is empty")
    levels = [k for k, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
    headings = [as_text(name) for name in (*(frame.index.names[k] for k in levels), *frame.columns)]
    depths = {k: depth for k, (_, x) in enumerate(frame.items(), len(levels)) if (depth := _cell_depth(x))}

    def column(part: Any, k: int) -> pa.Array:
        values = part.index.get_level_values(levels[k]) if k < len(levels) else part.iloc[:, k - len(levels)]
        try:
            if k in depths:
                cells = [x.tolist() if isinstance(x, np.ndarray) and x.ndim > 1 else x for x in values]
                return pa.array(cells, from_pandas=True)
            if values.dtype == object:
                if pd.api.types.infer_dtype(values) == "string":
                    return _plain(pa.array(values, pa.string(), from_pandas=True))
            elif not isinstance(values.dtype, pd.PeriodDtype | pd.IntervalDtype | pd.CategoricalDtype):
                return _plain(pa.array(values, from_pandas=True))
        except (pa.ArrowException, TypeError, ValueError) as error:
            if k in depths:
                raise SccnfError(f"the DataFrame: `{headings[k]}` must hold lists of numbers: {error}") from error
        if not isinstance(values.dtype, pd.CategoricalDtype):
            values = pd.Series(np.asarray(values, object), dtype=object).map(as_text, na_action="ignore")
        codes, kinds = pd.factorize(values)
        return from_texts(["", *map(as_text, kinds)]).take(from_numpy(codes + 1))

    def batches(selection: Selection) -> Iterator[pa.Table]:
        chosen = selection.columns
        step = max(64, limits.cells // len(chosen))
        for start in range(0, len(frame), step):
            part = frame.iloc[start : start + step]
            yield as_batch({k: column(part, k) for k in chosen}, np.arange(start, start + len(part)))

    return RowSource(
        "the DataFrame", headings, batches, lambda line: f"row {frame.index[line]}", depths=depths, is_typed=True
    )


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SccnfError(f"{path} is not a Parquet file, or is damaged or cut short: {error}") from error


def _as_pandas_shows(column: pa.Array, field: pa.Field) -> pa.Array:
    """pandas stores a period as its number since 1970, and an interval as its ends, and notes what they stand for."""
    notes = field.metadata or {}
    if isinstance(column.type, pa.ExtensionType):  # once pandas has been imported
        name, details, column = column.type.extension_name, column.type.__arrow_ext_serialize__(), column.storage
    else:
        name, details = notes.get(b"ARROW:extension:name", b"").decode(), notes.get(b"ARROW:extension:metadata")
    if name not in ("pandas.period", "pandas.interval"):
        return column
    import pandas as pd

    stored, settings = column.to_pylist(), json.loads(details)
    if name == "pandas.period":
        values: list[Any] = [None if x is None else pd.Period(ordinal=x, freq=settings["freq"]) for x in stored]
    else:
        values = [None if x is None else pd.Interval(x["left"], x["right"], settings["closed"]) for x in stored]
    return from_texts(list(map(as_text, values)))


def _plain(column: Any) -> pa.Array:
    """Without dictionaries, which differ from batch to batch, and with text for what is no number, date or list."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    kind = column.type
    if list_depth(kind) or (pa.types.is_primitive(kind) and not pa.types.is_duration(kind)):
        return column.cast(pa.float64()) if pa.types.is_floating(kind) else column
    if is_text(column) or pa.types.is_decimal(kind):
        return column.cast(pa.string())
    return from_texts(list(map(as_text, column.to_pylist())))


def _cell_depth(column: Any) -> int:
    """How deeply the lists in a column nest, judged by its first cell that holds anything."""
    if (kind := getattr(column.dtype, "pyarrow_dtype", None)) is not None:
        return list_depth(kind)
    if column.dtype != object:
        return 0
    cell, depth = next((x for x in column if x is not None and not isinstance(x, float)), None), 0
    while isinstance(cell, list | tuple | np.ndarray) and np.iterable(cell):
        cell, depth = next(iter(cell), None), depth + 1
    return depth
