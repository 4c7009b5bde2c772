"""Which columns of a table hold which of the model's names."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sccnf.compiler.frontend.program import element_name
from sccnf.errors import SccnfError
from sccnf.files.cells import as_text
from sccnf.files.table import ByColumn, Headings, Schema

_HEADING = re.compile(r"(.*?)\s*((?:\[\s*\d{1,9}(?:\s*[,;]\s*\d{1,9})*\s*\])*)", re.DOTALL)
_SHOWN = 8  # headings in a message

Index = tuple[int, ...]
Found = dict[str, dict[Index, int]]  # for each name, the column of each element


def split_heading(heading: str) -> tuple[str, Index]:
    """Return `y` and (0, 1) for `y[0,1]`."""
    found = _HEADING.fullmatch(heading.strip())
    assert found is not None
    return found[1], tuple(map(int, re.findall(r"\d+", found[2])))


def with_headings(schema: Schema, columns: Headings) -> Schema:
    """Return the schema with a table's own headings, which are checked against the model's names."""
    if not isinstance(columns, Mapping):
        raise SccnfError('columns must map names to headings, such as {"x": "log dose"}')
    by_column = tuple(key for key, wanted in columns.items() if isinstance(wanted, ByColumn))
    plain = {key: wanted.headings if isinstance(wanted, ByColumn) else wanted for key, wanted in columns.items()}
    vectors = [name for name in schema.data_names if schema.axes[name] == 1]
    for key, wanted in plain.items():
        if key in by_column and key not in vectors:
            names = ", ".join(vectors) or "none"
            raise SccnfError(f"--by-column needs a vector that the model reads, not `{key}`: it has {names}")
        if split_heading(str(key))[0] not in (*schema.axes, "id"):
            names = ", ".join([*schema.axes, "id"])
            raise SccnfError(f"columns: the model reads no `{key}` from data; put one of {names} before the `=`")
        if not isinstance(wanted, Sequence) or not wanted or not all(isinstance(x, str) for x in wanted):
            raise SccnfError(f"columns: `{key}` needs a heading as text, or a list of them")
    return replace(schema, columns=plain, by_column=by_column)


def names_among(headings: Sequence[str], schema: Schema) -> list[str]:
    """Return the names of data and `id` in lower case, once for each heading that may hold one."""
    known = {name.casefold() for name in (*schema.data_names, "id")}
    names = [name for heading in headings if (name := split_heading(heading)[0].casefold()) in known]
    for key, wanted in schema.columns.items():
        with suppress(SccnfError):
            names += [split_heading(key)[0].casefold()] * len(_locate(wanted, headings, ""))
    return names


def find_columns(headings: Sequence[str], schema: Schema, place: str) -> Found:
    """Return the column of each element of each name that the table gives."""
    found: Found = defaultdict(dict)
    for key, wanted in schema.columns.items():
        name, start = split_heading(key)
        found[name] |= {start + index: k for index, k in _locate(wanted, headings, place).items()}
    if "id" not in schema.axes and found.get("id", {(): 0}).keys() != {()}:
        raise SccnfError(f"{place}: the id must be one column, named by its whole heading")
    used, mapped = {k for indexed in found.values() for k in indexed.values()}, set(found)
    free = {k: split_heading(heading) for k, heading in enumerate(headings) if k not in used}
    names = schema.match((name for name, _ in free.values()), place)
    for k, (name, index) in free.items():
        if name in names and names[name] not in mapped and found[names[name]].setdefault(index, k) != k:
            raise SccnfError(f"{place} has two columns `{headings[k]}`")
    for name in schema.required:
        if name not in found:
            wanted = f"`{name}`"
            if schema.axes[name]:
                wanted += f", nor `{element_name(name, (0,) * schema.axes[name])}`, ..."
            raise SccnfError(f"{_lacks(wanted, headings, place)}. If one holds it, use --columns {name}=HEADING")
    return dict(found)


def filled_shape(name: str, indexed: Mapping[Index, int], schema: Schema, place: str) -> Index:
    """Return the shape that a name's columns fill in one row."""
    counts = {len(index) for index in indexed}
    if len(counts) > 1 or not counts <= {schema.axes[name], schema.axes[name] - 1}:
        problem = f"{place}: `{name}` has {schema.axes[name]} axes in the model, which its columns do not fit"
        if schema.axes[name] > 1:
            problem += "; does its statement use a whole array where one element is meant?"
        raise SccnfError(problem)
    shape = tuple(max(axis) + 1 for axis in zip(*indexed, strict=True))
    if math.prod(shape) != len(indexed):
        searched = (np.unravel_index(k, shape) for k in range(len(indexed) + 1))
        absent = next(index for index in searched if index not in indexed)
        hint = "" if any(absent) else ": indices start at 0"
        if hint and len(shape) == 1:
            hint += f". If yours start at 1, use --columns {name}={name}"
        raise SccnfError(f"{place} has no column `{element_name(name, absent)}`{hint}")
    return shape


def find_heading(wanted: str, headings: Sequence[str], place: str) -> int | None:
    """Return the column with a heading, if any. Exact spelling wins over other letter case and spacing."""
    found = [k for k, heading in enumerate(headings) if heading == wanted]
    key = folded(wanted)
    found = found or [k for k, heading in enumerate(headings) if folded(heading) == key]
    if len(found) > 1:
        raise SccnfError(f"{place} has two columns `{wanted}`")
    return found[0] if found else None


def _locate(wanted: str | Sequence[str], headings: Sequence[str], place: str) -> dict[Index, int]:
    """Text is tried as a whole heading, then as a stem, then as a list."""
    if isinstance(wanted, str):
        if (k := find_heading(wanted, headings, place)) is not None:
            return {(): k}
        if indexed := _with_stem(wanted, headings, place):
            return indexed
    listed = [k for text in ([wanted] if isinstance(wanted, str) else wanted) for k in _listed(text, headings, place)]
    return {(position,): k for position, k in enumerate(listed)}


def _with_stem(stem: str, headings: Sequence[str], place: str) -> dict[Index, int]:
    """Such as `y1`, `y_1`, `y.1` or `y[1]`, counted from 0 or 1; and `y[0,1]`."""
    pattern = re.compile(re.escape(folded(stem)) + r"[\s._\-\[(]*(\d{1,9})[\])]?")
    numbered = sorted((int(found[1]), k) for k, x in enumerate(headings) if (found := pattern.fullmatch(folded(x))))
    for position, (number, k) in enumerate(numbered):
        if number != position + min(numbered[0][0], 1):
            raise SccnfError(
                f"{place}: the columns `{stem}` are not numbered in steps of one, at `{headings[k]}`: "
                f"list them, or give a range such as `{headings[numbered[0][1]]}..{headings[numbered[-1][1]]}`"
            )
    split = map(split_heading, headings)
    indexed = {index: k for k, (name, index) in enumerate(split) if folded(name) == folded(stem)}
    return {(position,): k for position, (_, k) in enumerate(numbered)} or indexed


def _listed(text: str, headings: Sequence[str], place: str) -> list[int]:
    """One heading, `A,B,C`, or the neighbours `A..C`."""
    if (k := find_heading(text, headings, place)) is not None:
        return [k]
    if "," in text:
        return [k for part in text.split(",") for k in _listed(part, headings, place)]
    if ".." not in text:
        raise SccnfError(_lacks(f"`{text.strip()}`", headings, place))
    first, last = (_listed(end, headings, place)[0] for end in text.split("..", 1))
    return list(range(first, last + 1) if first <= last else range(first, last - 1, -1))


def folded(heading: str) -> str:
    """Return a heading without its letter case and extra spaces."""
    return " ".join(as_text(heading).casefold().split())


def _lacks(wanted: str, headings: Sequence[str], place: str) -> str:
    shown = ", ".join(heading[:30] for heading in headings[:_SHOWN])
    if len(headings) > _SHOWN:
        shown += ", ..."
    return f"{place} has no column {wanted}; its columns are {shown}"
