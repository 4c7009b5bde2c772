"""From the columns of a wide or long table to data sets."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sccnf.compiler.program import element_name
from sccnf.errors import SccnfError
from sccnf.files.cells import Cells, as_text, not_a_number, to_labels, to_numbers
from sccnf.files.delimited import has_decimal_commas
from sccnf.files.table import Array, Block, Schema, Table

_HEADING = re.compile(r"(.*?)\s*((?:\[\s*\d{1,9}(?:\s*[,;]\s*\d{1,9})*\s*\])*)", re.DOTALL)
Index = tuple[int, ...]


@dataclass(frozen=True)
class Columns:
    """A table's cells. ``where`` names a row for a message; ``faults`` marks rows that are malformed."""

    place: str
    headings: Sequence[str]
    cells: Sequence[Sequence[object] | Array]
    where: Callable[[int], str]
    separator: str = ","
    faults: Mapping[int, str] = field(default_factory=dict)


def split_heading(heading: str) -> tuple[str, Index]:
    found = _HEADING.fullmatch(heading.strip())
    assert found is not None
    return found[1], tuple(map(int, re.findall(r"\d+", found[2])))


def from_columns(columns: Columns, schema: Schema) -> Table:
    found = _find(columns, schema)
    id_column = None if "id" in schema.axes else found.pop("id", {}).get(())
    shapes = {name: _shape(name, indexed, schema, columns.place) for name, indexed in found.items()}
    used = [k for name, indexed in found.items() if name not in schema.labels for k in indexed.values()]
    texts = (map(str, columns.cells[k]) for k in used)
    decimal_comma = has_decimal_commas(map(list, texts), columns.separator, columns.place)

    arrays, censored, faults = {}, {}, dict(columns.faults)
    for name, indexed in found.items():
        parsed: list[Cells] = []
        for _, k in sorted(indexed.items()):
            parsed.append(
                to_labels(columns.cells[k]) if name in schema.labels else to_numbers(columns.cells[k], decimal_comma)
            )
            for row, text in parsed[-1].faults.items():
                faults.setdefault(row, f"{columns.where(row)}: {not_a_number(columns.headings[k], text)}")
        arrays[name] = np.stack([cells.values for cells in parsed], 1).reshape(-1, *shapes[name])
        if any(cells.censored.any() for cells in parsed):
            censored[name] = np.stack([cells.censored for cells in parsed], 1).reshape(-1, *shapes[name])

    lines = Block(np.arange(len(columns.cells[0])), arrays, censored)
    ids = None if id_column is None else [as_text(cell) for cell in columns.cells[id_column]]
    by_line = {name for name, shape in shapes.items() if len(shape) < schema.axes[name]}
    if not by_line.intersection(schema.required):
        if by_line:
            name = min(by_line)
            raise SccnfError(
                f"{columns.place}: `{name}` is an array, so a wide table names its columns `{name}[0]`, ..."
            )
        return Table(ids or [str(row) for row in lines.rows], [lines], faults, is_wide=True)
    if ids is not None and "" in ids:
        raise SccnfError(f"{columns.place}, {columns.where(ids.index(''))}: the id is blank: repeat it on every row")
    return _gather_lines(lines, ids or ["0"] * len(lines.rows), by_line, faults, columns.where)


def _find(columns: Columns, schema: Schema) -> dict[str, dict[Index, int]]:
    headings = [split_heading(heading) for heading in columns.headings]
    names = schema.match((name for name, _ in headings), columns.place)
    found: dict[str, dict[Index, int]] = defaultdict(dict)
    for k, (name, index) in enumerate(headings):
        if name in names and found[names[name]].setdefault(index, k) != k:
            raise SccnfError(f"{columns.place} has two columns `{columns.headings[k]}`")
    for name in schema.required:
        if name not in found:
            wanted = f"`{name}`" + f", nor `{name}[{','.join('0' * schema.axes[name])}]`, ..." * bool(schema.axes[name])
            shown = ", ".join(heading[:20] for heading in columns.headings[:8]) + ", ..." * (len(headings) > 8)
            raise SccnfError(f"{columns.place} has no column {wanted}; its columns are {shown}")
    return dict(found)


def _shape(name: str, indexed: Mapping[Index, int], schema: Schema, place: str) -> Index:
    """The shape that a name's columns fill in one row."""
    counts = {len(index) for index in indexed}
    if len(counts) > 1 or not counts <= {schema.axes[name], schema.axes[name] - 1}:
        raise SccnfError(f"{place}: `{name}` has {schema.axes[name]} axes in the model, which its columns do not fit")
    shape = tuple(max(axis) + 1 for axis in zip(*indexed, strict=True))
    if math.prod(shape) != len(indexed):
        searched = (np.unravel_index(k, shape) for k in range(len(indexed) + 1))
        absent = next(index for index in searched if index not in indexed)
        hint = ": indices start at 0" if not any(absent) else ""
        raise SccnfError(f"{place} has no column `{element_name(name, absent)}`{hint}")
    return shape


def _gather_lines(
    lines: Block, ids: Sequence[str], by_line: set[str], line_faults: Mapping[int, str], where: Callable[[int], str]
) -> Table:
    """A long table: the lines of one id, wherever they stand, are one data set."""
    numbers = {name: k for k, name in enumerate(dict.fromkeys(ids))}
    owners = np.array([numbers[name] for name in ids])
    faults = {int(owners[line]): fault for line, fault in sorted(line_faults.items(), reverse=True)}
    counts, order = np.bincount(owners), np.argsort(owners, kind="stable")
    starts, blocks = np.cumsum(counts) - counts, []
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count)
        chosen = order[starts[rows, None] + np.arange(count)]
        block = lines.take(chosen)
        arrays, censored = dict(block.arrays), dict(block.censored)
        for name in arrays.keys() - by_line:  # it repeats, or appears once
            values = arrays[name]
            first = (values == values).argmax(1)[:, None]
            arrays[name] = np.take_along_axis(values, first, 1)[:, 0]
            if name in censored:
                censored[name] = np.take_along_axis(censored[name], first, 1)[:, 0]
            for k, line, *_ in np.argwhere((values == values) & (values != arrays[name][:, None])):
                faults.setdefault(int(rows[k]), f"{where(chosen[k, line])}: {name} changes within one data set")
        blocks.append(Block(rows, arrays, censored))
    return Table(list(numbers), blocks, faults, by_line=frozenset(by_line))
