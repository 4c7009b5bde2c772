"""Reading a user's data sets and constants."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.arrays import read_numpy, stored_arrays
from sccnf.files.headings import with_headings
from sccnf.files.objects import by_model_name, from_arrays, from_objects, shape_of
from sccnf.files.paths import InputFile, format_of, input_file, is_compressed, split_name, split_sheet
from sccnf.files.table import DEFAULT_LIMITS, Headings, Limits, Schema, Table

if TYPE_CHECKING:
    import pandas as pd

    from sccnf.files.rows import RowSource

Data: TypeAlias = "str | Path | pd.DataFrame | Mapping[str, Any] | Sequence[Mapping[str, Any]]"
Constants = dict[str, NDArray[np.float64]]

_JSON_LINES = (".jsonl", ".ndjson")
_BINARY = (".npz", ".npy", ".xlsx", ".xlsm", ".parquet", ".pq")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".tar", ".zst", ".nc", ".h5", ".mat", ".rds", ".sccnf", ".ppl")


def read_chunks(
    data: Data, schema: Schema, size: int, columns: Headings | None = None, limits: Limits = DEFAULT_LIMITS
) -> Iterator[Table]:
    """Read consecutive chunks of ``size`` data sets, the last fewer, each with its data sets numbered from 0.

    An error about the whole table may come in place of any chunk. Each reader is imported only for its own format.
    """
    schema = with_headings(schema, columns or {})
    if isinstance(data, str | Path):
        path, sheet = split_sheet(data)
        with input_file(path, limits) as file:
            yield from _checked(lambda: _from_file(file, sheet, schema, size), schema, file.name)
    else:
        yield from _checked(lambda: _from_memory(data, schema, size, "the data", limits), schema, "the data")


def read_constants(source: str | Path) -> Constants:
    """Read the constants in a JSON, npz or safetensors file, or the array in an npy or plain text file.

    A lone array takes the name that ``source`` gives it, as in `b=dwi.bval`. Without one it is `bval` or `bvec` if
    that is its suffix, and else has the file's own name. A text table with a header gives a vector for each column.
    """
    name, path = split_name(str(source))
    suffix = format_of(path)
    lone_name = name or (suffix[1:] if suffix in (".bval", ".bvec") else Path(path).name.partition(".")[0])
    with input_file(path) as file:
        if suffix == ".npy":
            values: Any = {lone_name: read_numpy(file.path)["values"]}
        elif suffix == ".npz":
            values = read_numpy(file.path)
        elif suffix == ".safetensors":
            values = _read_safetensors(file)
        elif suffix == ".json" or _starts_as_json(file):
            values = _read_json(file)
        else:
            values = _read_matrix(file, lone_name, as_one=name is not None)
    if name is not None and not isinstance(values, dict):
        values = {name: values}
    if not isinstance(values, dict):
        raise SccnfError(f'{path} must hold one object, such as {{"limit": 0.5}}')
    if name is not None and len(values) != 1:
        raise SccnfError(f"{path} holds {len(values)} named constants: leave out `{name}=`")
    return as_constants({name or key: value for key, value in values.items()}, path)


def as_constants(values: Mapping[str, Any], place: str) -> Constants:
    """Return numbers, nested lists, arrays and tensors as float64 arrays."""
    constants = {}
    for name, value in values.items():
        try:
            constants[name] = np.array(value.tolist() if hasattr(value, "detach") else value, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise SccnfError(f"{place}: `{name}` is not a number or a rectangular array of numbers") from None
    return constants


def _checked(read: Callable[[], Iterator[Table]], schema: Schema, place: str) -> Iterator[Table]:
    """Refuse a table without data sets, and a long one whose rows the model would take for data sets."""
    hashes, is_first = [np.zeros(0, np.int64)], True
    for table in read():
        if is_first:
            _check_repeats(table.ids, schema, place)
        if table.has_ids and not schema.array_names:
            hashes.append(np.fromiter(map(hash, filter(None, table.ids)), np.int64))
        is_first = False
        yield table
    if is_first:
        raise SccnfError(f"{place} holds no data sets")
    ordered = np.sort(np.concatenate(hashes))
    if suspects := set(ordered[1:][ordered[1:] == ordered[:-1]][:8].tolist()):
        _check_repeats([name for table in read() for name in table.ids if hash(name) in suspects], schema, place)


def _check_repeats(ids: list[str], schema: Schema, place: str) -> None:
    repeated = [name for name, count in Counter(ids).items() if name and count > 1]
    if not repeated:
        return
    found = f"{place} has the id `{repeated[0]}` on several rows"
    if not schema.array_names:
        raise SccnfError(
            f"{found}, but the model reads one row for each data set. If they are one data set, give the model "
            "a plate: `size N` and `for i in range(N) { ... }`. If not, give each row its own id"
        )
    advice = "if they are one data set, the model needs a plate over them"
    warnings.warn(f"{found}, which are answered apart; {advice}", SccnfWarning, stacklevel=1)


def _from_file(file: InputFile, sheet: str | None, schema: Schema, size: int) -> Iterator[Table]:
    suffix, limits = format_of(file.path), file.limits
    if suffix == ".nii":
        raise SccnfError(f"{file.name} is a NIfTI image: save its voxels as npz, in an array of voxels × volumes")
    if suffix in _UNREAD:
        raise SccnfError(f"cannot read data from {file.name}: give CSV, TSV, Parquet, xlsx, JSON or npz")
    if suffix in _BINARY and is_compressed(file.path):
        raise SccnfError(f"cannot read data from {file.name}: only text is read compressed, so unpack it first")
    if suffix == ".json" or suffix in _JSON_LINES:
        yield from _from_json(_read_json(file), schema, size, file.name, limits)
    elif suffix in (".npz", ".npy"):
        if suffix == ".npy" and len(schema.required) != 1:
            raise SccnfError(f"{file.name} holds one array, but the model reads {', '.join(schema.required)}: use npz")
        with stored_arrays(file.path, "".join(schema.required)) as arrays:
            yield from _from_memory(arrays, schema, size, file.name, limits)
    elif suffix in (".xlsx", ".xlsm"):
        from sccnf.files.workbook import read_workbook

        yield from _from_rows(read_workbook(file, sheet, schema), schema, size, limits)
    elif suffix in (".parquet", ".pq"):
        from sccnf.files.frames import read_parquet

        yield from _from_rows(read_parquet(file.path, limits), schema, size, limits)
    else:
        from sccnf.files.delimited import read_delimited

        yield from _from_rows(read_delimited(file, schema)[0], schema, size, limits)


def _from_json(content: Any, schema: Schema, size: int, place: str, limits: Limits) -> Iterator[Table]:
    """One object is one data set, unless it holds a table or has a list of ids."""
    from sccnf.files.records import column_source, pandas_records

    if isinstance(content, dict):
        ids = by_model_name(content, replace(schema, uninformed=frozenset()), place).get("id")
        has_many_ids = "id" not in schema.axes and shape_of(ids) > (1,)
        if has_many_ids or pandas_records(content, place) or column_source(content, schema, place, limits):
            return _from_memory(content, schema, size, place, limits)
    return _from_memory(content if isinstance(content, list) else [content], schema, size, place, limits)


def _from_memory(data: Any, schema: Schema, size: int, place: str, limits: Limits) -> Iterator[Table]:
    from sccnf.files.records import column_source, pandas_records, record_source

    if isinstance(data, Mapping):
        data = pandas_records(data, place) or data
    if isinstance(data, Mapping):
        source = column_source(data, schema, place, limits)
        if source is None:
            return from_arrays(data, schema, place, size)
    elif isinstance(data, list | tuple):
        source = record_source(data, schema, place, limits)
        if source is None:
            return from_objects(data, schema, place, size)
    else:
        from sccnf.files.frames import read_frame

        source = read_frame(data, limits)
    return _from_rows(source, schema, size, limits)


def _from_rows(source: "RowSource", schema: Schema, size: int, limits: Limits) -> Iterator[Table]:
    from sccnf.files.columns import TableReader

    return TableReader(source, schema, limits).chunks(size)


def _read_json(file: InputFile) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        named = dict(pairs)
        if len(named) < len(pairs):
            key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise SccnfError(f"{file.name} gives `{key}` twice in one object")
        return named

    most = file.limits.whole_bytes
    with file.text() as stream:
        text = stream.read(most + 1)
    if len(text) > most:
        raise SccnfError(f"{file.name} is over {most >> 20} MiB, and JSON is read whole: use CSV, Parquet or npz")
    if format_of(file.path) in _JSON_LINES:
        lines = text.rstrip().split("\n")
        text = "[" + "\n".join(f"{line}," if line.strip() else "" for line in lines).removesuffix(",") + "]"
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        where = f"{file.name}, line {error.lineno}, column {error.colno}"
        raise SccnfError(f"{where}: this is not JSON: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise SccnfError(f"{file.name} is nested too deeply or holds an absurd number") from error


def _starts_as_json(file: InputFile) -> bool:
    with file.text() as stream:
        return stream.read(file.limits.characters).lstrip().startswith(("{", "["))


def _read_safetensors(file: InputFile) -> Mapping[str, Any]:
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(file.path)
    except (safetensors.SafetensorError, TypeError) as error:
        raise SccnfError(f"cannot read {file.name}: {error}") from error


def _read_matrix(file: InputFile, name: str, as_one: bool) -> Mapping[str, Any]:
    """A single row or column is a vector, and a single cell a number."""
    from sccnf.files.numeric import NumericTable

    table = NumericTable(file, numbered=False)
    values, _ = table.read(range(len(table.headings)), finite=False)
    if as_one or not table.is_named:
        return {name: values.squeeze()}
    if len(set(table.headings)) < len(table.headings):
        raise SccnfError(f"{file.name} has two columns `{Counter(table.headings).most_common(1)[0][0]}`")
    return {heading: column.squeeze() for heading, column in zip(table.headings, values.T, strict=True)}
