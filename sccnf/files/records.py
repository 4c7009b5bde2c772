"""Wide and long tables that come as a list of records, or as a mapping of columns, as pandas saves them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.arrow import from_numpy, from_texts
from sccnf.files.cells import as_text
from sccnf.files.headings import split_heading
from sccnf.files.objects import as_array, by_model_name, shape_of, sliced, texts_of
from sccnf.files.rows import RowSource, Selection, as_batch
from sccnf.files.table import Limits, Schema


def pandas_records(data: Mapping[str, Any], place: str) -> list[Any] | None:
    """Return the rows of a DataFrame that `to_json` or `to_dict` has made into one object, and None for any other."""
    if data.keys() == {"schema", "data"} and isinstance(data["data"], list):
        return data["data"]
    if data.keys() - {"index"} == {"columns", "data"}:
        raise SccnfError(f'{place} is in the `split` form of pandas: save it with orient="records"')
    if not data or not all(isinstance(column, dict) for column in data.values()):
        return None
    index = dict.fromkeys(chain.from_iterable(data.values()))
    return [{heading: column.get(row) for heading, column in data.items()} for row in index]


def record_source(records: Sequence[Any], schema: Schema, place: str, limits: Limits) -> RowSource | None:
    """Return records as the rows of a table, if the model reads arrays and no record holds one.

    Otherwise each record is a data set, and the result is None.
    """
    if not schema.array_names or not records or not all(isinstance(record, Mapping) for record in records):
        return None
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    if not _needs_columns(keys, schema):
        own = {name.casefold() for name in schema.array_names}
        own |= {x.casefold() for name, x in schema.columns.items() if name != "id" and isinstance(x, str)}
        arrays = [key for key in keys if as_text(key).casefold() in own]
        if len(records) == 1 or any(shape_of(record.get(key)) for record in records for key in arrays):
            return None
    columns = [(as_text(key), [record.get(key) for record in records]) for key in keys]
    return _source(columns, len(records), place, limits)


def column_source(mapping: Mapping[str, Any], schema: Schema, place: str, limits: Limits) -> RowSource | None:
    """Return a mapping as the columns of a table, if its keys or its ids show that it is one.

    Otherwise it holds arrays that have the data set on their first axis, and the result is None.
    """
    shapes = {key: shape_of(value) for key, value in mapping.items()}
    if _needs_columns(list(mapping), schema):
        lengths = {shape[0] for shape in shapes.values() if shape}
        if len(lengths) > 1:
            raise SccnfError(f"{place}: the columns differ in length, from {min(lengths)} to {max(lengths)}")
        count = max(lengths, default=1)
    elif not (count := _long_rows(by_model_name(mapping, schema, place), schema, place)):
        return None
    columns: list[tuple[str, Any]] = []
    for key, value in mapping.items():
        if not shapes[key]:
            columns.append((as_text(key), texts_of(as_array(value).ravel()) * count))
        elif shapes[key] == (count,):
            columns.append((as_text(key), value))
        elif shapes[key][0] == count:
            array = as_array(value, as_text(key))
            for index in np.ndindex(array.shape[1:]):
                columns.append((f"{key}{list(index)}", array[(slice(None), *index)]))
    return _source(columns, count, place, limits)


def _needs_columns(keys: Sequence[object], schema: Schema) -> bool:
    """Whether an array is spread over several keys, such as `y[0]` and `y[1]`."""
    if schema.by_column or not all(isinstance(wanted, str) for wanted in schema.columns.values()):
        return True
    headings = [as_text(key) for key in keys]
    stems = {split_heading(heading)[0] for heading in headings} - set(headings)
    return not stems.isdisjoint(schema.array_names)


def _long_rows(named: Mapping[str, Any], schema: Schema, place: str) -> int:
    """The number of rows, if there is an id for each element of the model's arrays; and otherwise 0."""
    shapes = {name: shape_of(value) for name, value in named.items()}
    arrays = [name for name in schema.array_names if name in named]
    if "id" in schema.axes or len(shapes.get("id", ())) != 1 or shapes["id"][0] < 2 or not arrays:
        return 0
    (count,) = shapes["id"]
    if any(len(shapes[name]) != schema.axes[name] or shapes[name][0] != count for name in arrays):
        return 0
    has_own_values = any(len(shapes[name]) > schema.axes[name] for name in shapes if name != "id")
    if has_own_values and len(set(texts_of(sliced(named["id"], slice(0, count))))) == count:
        message = f"all {count} data sets share `{arrays[0]}`; if each has one of its values, give it a second axis"
        warnings.warn(f"{place}: {message}", SccnfWarning, stacklevel=1)
        return 0
    return count


def _source(columns: Sequence[tuple[str, Any]], count: int, place: str, limits: Limits) -> RowSource:
    def cells(values: Any) -> pa.Array:
        if not isinstance(values, list | tuple) and (array := as_array(values)).dtype.kind == "f":
            return from_numpy(array.astype(np.float64))
        return from_texts(texts_of(values))

    def batches(selection: Selection) -> Iterator[pa.Table]:
        step = max(64, limits.cells // len(selection.columns))
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            yield as_batch({k: cells(sliced(columns[k][1], rows)) for k in selection.columns}, np.r_[rows])

    return RowSource(place, [heading for heading, _ in columns], batches, "row {}".format, is_typed=True)
