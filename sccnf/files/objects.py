"""From JSON objects and mappings of arrays to data sets."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sccnf.compiler.frontend.program import element_name
from sccnf.errors import SccnfError
from sccnf.files.cells import Cells, as_text, not_a_number, to_labels, to_numbers
from sccnf.files.headings import find_heading
from sccnf.files.table import Array, Block, Schema, Table


def from_objects(objects: Sequence[Any], schema: Schema, place: str, size: int) -> Iterator[Table]:
    """Read chunks of ``size`` data sets from one mapping for each, as Stan users keep their data."""
    for start in range(0, len(objects), size):
        table = _objects_chunk(objects[start : start + size], start, schema, place)
        if len(objects) == 1 and not table.blocks:
            raise SccnfError(f"{place}: {table.faults[0]}")
        yield table


def _objects_chunk(objects: Sequence[Any], start: int, schema: Schema, place: str) -> Table:
    ids, faults = [], {}
    by_shape: dict[object, list[tuple[int, dict[str, Cells]]]] = defaultdict(list)
    for row, item in enumerate(objects):
        named = by_model_name(item, schema, place) if isinstance(item, Mapping) else {}
        if "id" in named and "id" not in schema.axes:
            own = named["id"]
            ids.append(as_text(own[0] if isinstance(own, list) and len(own) == 1 else own))  # R writes a list of one
        else:
            ids.append(str(start + row))
        try:
            if absent := [name for name in (*schema.required, *schema.columns) if name not in named]:
                raise SccnfError(f"`{schema.columns.get(absent[0], absent[0])}` is not given")
            parsed = {name: _one_array(name, named[name], schema) for name in schema.axes if name in named}
        except SccnfError as error:
            faults[row] = str(error)
            continue
        for name, cells in parsed.items():
            if cells.faults:
                faults.setdefault(row, _first_fault(name, cells, min(cells.faults), cells.values.shape))
        by_shape[tuple((name, cells.values.shape) for name, cells in parsed.items())].append((row, parsed))

    blocks = []
    for members in by_shape.values():
        rows, parts = zip(*members, strict=True)
        arrays = {name: np.stack([part[name].values for part in parts]) for name in parts[0]}
        censored = {name: np.stack([part[name].censored for part in parts]) for name in parts[0]}
        blocks.append(Block(np.array(rows), arrays, {name: marks for name, marks in censored.items() if marks.any()}))
    return Table(ids, blocks, faults)


def from_arrays(mapping: Mapping[str, Any], schema: Schema, place: str, size: int) -> Iterator[Table]:
    """Read chunks of ``size`` data sets from arrays that have them on their first axis. Any other is shared by all."""
    named = by_model_name(mapping, schema, place)
    for name in (*schema.required, *schema.columns):
        if name not in named:
            wanted = schema.columns.get(name, name)
            raise SccnfError(f"{place} has no `{wanted}`; it has {', '.join(map(str, mapping)) or 'nothing'}")
    shapes = {name: shape_of(named[name]) for name in schema.axes if name in named}
    count = count_sets(shapes, schema.axes, place)
    shared = {name: _parse(name, named[name], schema) for name in shapes if len(shapes[name]) == schema.axes[name]}
    ids = None if "id" in schema.axes else named.get("id")
    if ids is not None and len(shape_of(ids)) != 1:
        ids = as_array(ids, "id").ravel()
    if ids is not None and shape_of(ids)[0] != count:
        raise SccnfError(f"{place} has {shape_of(ids)[0]} ids for {count} data sets")

    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        sets = rows.stop - start
        arrays, censored, faults = {}, {}, dict[int, str]()
        for name, whole in shapes.items():
            cells = shared[name] if name in shared else _parse(name, sliced(named[name], rows), schema)
            shape = whole[len(whole) - schema.axes[name] :]
            if name not in shared and cells.values.shape[1:] != shape:
                raise SccnfError(f"the rows of `{name}` differ in length")
            arrays[name] = np.broadcast_to(cells.values, (sets, *shape))
            if cells.censored.any():
                censored[name] = np.broadcast_to(cells.censored, (sets, *shape))
            for at in cells.faults:
                owners = range(sets) if name in shared else [at // math.prod(shape)]
                for row in owners:
                    faults.setdefault(row, _first_fault(name, cells, at, shape))
        texts = list(map(str, range(start, rows.stop))) if ids is None else texts_of(sliced(ids, rows))
        yield Table(texts, [Block(np.arange(sets), arrays, censored)], faults, is_wide=True, has_ids=ids is not None)


def count_sets(shapes: Mapping[str, Sequence[int]], axes: Mapping[str, int], place: str) -> int:
    """Return the number of data sets in arrays of these ``shapes``, each of which has so many ``axes`` in one."""
    counts = {}
    for name, shape in shapes.items():
        if len(shape) == axes[name] + 1:
            counts[name] = shape[0]
        elif len(shape) != axes[name]:
            raise SccnfError(
                f"{place}: `{name}` has shape {list(shape)}, but needs {axes[name]} axes, "
                "or one more in front for the data sets"
            )
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
        raise SccnfError(f"{place}: the arrays differ in their number of data sets: {listed}")
    return next(iter(counts.values()), 1)


def by_model_name(mapping: Mapping[str, Any], schema: Schema, place: str) -> dict[str, Any]:
    """Return the values that the model reads, and the id, under the model's names."""
    keys, named = {str(key).strip(): key for key in mapping}, {}
    given, free = list(keys), dict(keys)
    for name, wanted in schema.columns.items():
        if not isinstance(wanted, str):
            raise SccnfError(f"{place} has arrays rather than columns, so `{name}` takes one name")
        if (k := find_heading(wanted, given, place)) is not None:
            named[name] = mapping[keys[given[k]]]
            free.pop(given[k], None)
    scalars = [key for key in free if np.isscalar(mapping[keys[key]])]
    return named | {name: mapping[keys[key]] for key, name in schema.match(free, place, scalars).items()}


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of nested lists by their first elements, so as not to copy them."""
    shape: tuple[int, ...] = ()
    while isinstance(value, list | tuple | range):
        shape += (len(value),)
        value = value[0] if value else None
    return (*shape, *getattr(value, "shape", ()))


def sliced(value: Any, rows: slice) -> Any:
    """Return some rows of a list, an array or a pandas object, by position."""
    return getattr(value, "iloc", value)[rows]


def as_array(value: Any, name: str = "an array") -> Array:
    """Return lists, tensors and pandas objects as NumPy arrays, with NaN for what is masked."""
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(object), np.nan)
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        raise SccnfError(f"the rows of `{name}` differ in length") from None


def texts_of(values: Any) -> list[str]:
    """Return each element of a vector as text."""
    if not isinstance(values, list | tuple):
        values = as_array(values)
        if values.dtype.kind not in "mM":  # `tolist` would make integers of dates and durations
            values = values.tolist()
    return list(map(as_text, values))


def _parse(name: str, value: Any, schema: Schema) -> Cells:
    array = as_array(value, name)
    cells = to_labels(array.ravel()) if name in schema.labels else to_numbers(array.ravel())
    return Cells(cells.values.reshape(array.shape), cells.censored.reshape(array.shape), cells.faults)


def _one_array(name: str, value: Any, schema: Schema) -> Cells:
    """R writes a number as a list of one and a list of one as a number; a vector may come as a column."""
    cells, axes = _parse(name, value, schema), schema.axes[name]
    shape = cells.values.shape
    if len(shape) != axes:
        long = tuple(length for length in shape if length != 1)
        if len(long) > axes or (len(long) < axes and long):
            raise SccnfError(f"`{name}` has shape {list(shape)}, but has {axes} axes in the model")
        shape = long or (1,) * axes
    return Cells(cells.values.reshape(shape), cells.censored.reshape(shape), cells.faults)


def _first_fault(name: str, cells: Cells, at: int, shape: tuple[int, ...]) -> str:
    return not_a_number(element_name(name, np.unravel_index(at % int(np.prod(shape)), shape)), cells.faults[at])
