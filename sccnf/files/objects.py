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
from sccnf.files.table import Block, Schema, Table


def from_objects(objects: Sequence[Any], schema: Schema, place: str, size: int) -> Iterator[Table]:
    """One mapping for each data set, as Stan users keep their data."""
    for start in range(0, len(objects), size):
        table = _objects_piece(objects[start : start + size], start, schema, place)
        if len(objects) == 1 and not table.blocks:
            raise SccnfError(f"{place}: {table.faults[0]}")
        yield table


def _objects_piece(objects: Sequence[Any], start: int, schema: Schema, place: str) -> Table:
    ids, faults = [], {}
    by_shape: dict[object, list[tuple[int, dict[str, Cells]]]] = defaultdict(list)
    for row, item in enumerate(objects):
        named = _named(item, schema, place) if isinstance(item, Mapping) else {}
        ids.append(as_text(named["id"]) if "id" in named else str(start + row))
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
    """Arrays with the data set on their first axis. One that lacks that axis is shared by all."""
    named = _named(mapping, schema, place)
    for name in (*schema.required, *schema.columns):
        if name not in named:
            wanted = schema.columns.get(name, name)
            raise SccnfError(f"{place} has no `{wanted}`; it has {', '.join(map(str, mapping)) or 'nothing'}")
    shapes = {name: _shape_of(named[name]) for name in schema.axes if name in named}
    count = count_sets(shapes, schema.axes, place)
    shared = {name: _parse(name, named[name], schema) for name in shapes if len(shapes[name]) == schema.axes[name]}
    ids = named.get("id")
    if ids is not None and len(_shape_of(ids)) != 1:
        ids = np.ravel(np.asarray(ids))
    if ids is not None and _shape_of(ids)[0] != count:
        raise SccnfError(f"{place} has {_shape_of(ids)[0]} ids for {count} data sets")

    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        arrays, censored, faults, sets = {}, {}, dict[int, str](), rows.stop - start
        for name, whole in shapes.items():
            cells = shared[name] if name in shared else _parse(name, _sliced(named[name], rows), schema)
            shape = whole[len(whole) - schema.axes[name] :]
            if name not in shared and cells.values.shape[1:] != shape:
                raise SccnfError(f"the rows of `{name}` differ in length")
            arrays[name] = np.broadcast_to(cells.values, (sets, *shape))
            if cells.censored.any():
                censored[name] = np.broadcast_to(cells.censored, (sets, *shape))
            for at in cells.faults:
                for row in range(sets) if name in shared else [at // math.prod(shape)]:
                    faults.setdefault(row, _first_fault(name, cells, at, shape))
        own = range(start, rows.stop) if ids is None else _sliced(ids, rows)
        texts = list(map(as_text, own.tolist() if hasattr(own, "tolist") else own))
        yield Table(texts, [Block(np.arange(sets), arrays, censored)], faults, is_wide=True)


def count_sets(shapes: Mapping[str, Sequence[int]], axes: Mapping[str, int], place: str) -> int:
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


def _named(mapping: Mapping[str, Any], schema: Schema, place: str) -> dict[str, Any]:
    keys, named = {str(key).strip(): key for key in mapping}, {}
    given, free = list(keys), dict(keys)
    for name, wanted in schema.columns.items():
        if not isinstance(wanted, str):
            raise SccnfError(f"{place} has arrays rather than columns, so `{name}` takes one name")
        if (k := find_heading(wanted, given, place)) is not None:
            named[name] = mapping[keys[given[k]]]
            free.pop(given[k], None)
    matched = schema.match(free, place).items()
    return named | {name: mapping[keys[key]] for key, name in matched if name not in schema.columns}


def _shape_of(value: Any) -> tuple[int, ...]:
    """Of nested lists, going by their first elements, so as not to copy them."""
    if isinstance(value, list | tuple | range):
        return (len(value), *(_shape_of(value[0]) if value else ()))
    return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)


def _sliced(value: Any, rows: slice) -> Any:
    return getattr(value, "iloc", value)[rows]


def _parse(name: str, value: Any, schema: Schema) -> Cells:
    try:
        value = np.ma.filled(value.astype(object), np.nan) if np.ma.is_masked(value) else value
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:
        raise SccnfError(f"the rows of `{name}` differ in length") from None
    cells = (to_labels if name in schema.labels else to_numbers)(array.ravel())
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
