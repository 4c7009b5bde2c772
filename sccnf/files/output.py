"""Writing summaries and simulated tables."""

import json
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.compiler.frontend.program import element_name
from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, from_texts, is_text, matches, text_scalar, to_numpy
from sccnf.files.atomic import blaming, replacing
from sccnf.files.table import Array

Write = Callable[[Mapping[str, Array]], None]

_CELLS_AT_ONCE = 2**18
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
_FORMULA = r"^[=+\-@\t\r]"
_SIGNED_NUMBER = r"^[-+](\d+\.?\d*|\.\d+)$"


def check_format(path: str | Path | None, what: str, *others: str, text: bool = True) -> None:
    """Refuse a path whose suffix is not among the ``others`` or, with ``text``, the formats of `writing_table`."""
    listed, accepted = others, others
    if text:
        listed, accepted = (".csv", ".tsv", ".parquet", *others), (*_SEPARATORS, ".parquet", *others)
    if path is not None and Path(path).suffix.lower() not in accepted:
        raise SccnfError(f"cannot write {what} to {path}: name a {' or '.join(listed)} file")


def is_table(path: str | Path) -> bool:
    """Return whether `writing_table` knows the path's format."""
    return Path(path).suffix.lower() in (*_SEPARATORS, ".parquet")


@contextmanager
def writing_table(path: str | Path | None) -> Iterator[Write]:
    """Yields a function to call with each chunk's columns. Without a path, CSV goes to standard output.

    A column holds floats, with NaN for a blank; integers; text; or booleans, as a masked array if some are missing.
    """
    check_format(path, "a table")
    add: Callable[[pa.Table], None]
    with ExitStack() as stack:
        if path is None:
            add = _Delimited(_to_standard_output, ",").add
        elif (suffix := Path(path).suffix.lower()) == ".parquet":
            add = stack.enter_context(writing_parquet(stack.enter_context(replacing(path))))
        else:
            add = _Delimited(stack.enter_context(replacing(path)).write, _SEPARATORS[suffix]).add

        def write(columns: Mapping[str, Array]) -> None:
            with blaming(path or "the standard output"):
                add(pa.Table.from_arrays(list(map(to_column, columns.values())), list(columns)))

        yield write


@contextmanager
def writing_parquet(stream: BinaryIO) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function to call with each row group. The first one settles the columns."""
    import pyarrow.parquet as pq

    writer: Any = None

    def add(table: pa.Table) -> None:
        nonlocal writer
        if writer is None:
            repetitive = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            writer = pq.ParquetWriter(stream, table.schema, use_dictionary=repetitive, write_statistics=repetitive)
        writer.write_table(table)

    try:
        yield add
    except BaseException:
        if writer is not None:
            with suppress(OSError, pa.ArrowException):
                writer.close()
            writer.is_open = False  # or it tries again when it is collected
        raise
    if writer is None:
        add(pa.table({}))
    try:
        writer.close()
    finally:
        writer.is_open = False


def to_column(values: Array) -> pa.Array:
    """Return a vector as an Arrow column, with nulls for NaN and for what is masked."""
    if values.dtype.kind in "OU":
        return from_texts(values.tolist())
    missing = np.isnan(values) if values.dtype.kind == "f" else np.ma.getmaskarray(values)
    return from_numpy(np.ma.getdata(values), missing if missing.any() else None)


def write_columns(path: str | Path | None, columns: Mapping[str, Array]) -> None:
    """Write a whole table at once, as `writing_table` does in chunks."""
    with writing_table(path) as write:
        write(columns)


def write_arrays(
    path: str | Path | None, arrays: Mapping[str, Array], axes: Mapping[str, Sequence[Sequence[object]]] | None = None
) -> None:
    """Data sets as npz, a JSON list or a wide table, by the file's suffix. ``axes`` may label a table's elements."""
    if path is None or is_table(path):
        columns = {"id": np.arange(len(next(iter(arrays.values())))).astype(str)}
        for name, array in arrays.items():
            columns |= element_columns(name, array, (axes or {}).get(name, list(map(range, array.shape[1:]))))
        write_columns(path, columns)
    elif Path(path).suffix.lower() == ".npz":
        _write_npz(path, arrays)
    else:
        lists = {
            name: np.where(x == "" if x.dtype.kind == "U" else np.isnan(x), None, x).tolist()  # type: ignore[call-overload]
            for name, x in arrays.items()
        }
        objects = [json.dumps(dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]
        with replacing(path) as file:
            file.write(("[\n" + ",\n".join(objects) + "\n]\n").encode())


def element_columns(name: str, array: Array, axes: Sequence[Sequence[object]]) -> dict[str, Array]:
    """A column for each element of an array shaped (rows, *axes, ...)."""
    names = [element_name(name, index) for index in product(*axes)]
    return dict(
        zip(names, array.reshape(len(array), len(names), *array.shape[1 + len(axes) :]).swapaxes(0, 1), strict=True)
    )


def _write_npz(path: str | Path, arrays: Mapping[str, Array]) -> None:
    """Not by `np.savez`, which would take an array named `file` for its own parameter."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with npz_member(archive, name) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def npz_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open the array ``name`` of an npz file for writing. It may pass 4 GiB."""
    return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)


def _to_standard_output(data: bytes) -> None:
    """As UTF-8 whatever the locale. A notebook's stream takes only text."""
    sys.stdout.flush()
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(data)
    else:
        sys.stdout.write(data.decode())
    sys.stdout.flush()


class _Delimited:
    """Numbers keep every digit. Arrow's own writer would put quotes around all text, and not disarm formulas."""

    def __init__(self, write: Callable[[bytes], object], separator: str) -> None:
        self._write, self._separator, self._has_header = write, separator, False

    def add(self, table: pa.Table) -> None:
        if not self._has_header:
            self._has_header = True
            names = self._cells(from_texts(table.column_names))
            self._write(f"{self._separator.join(names.to_pylist())}\n".encode())
        batches = table.to_batches(max(1, _CELLS_AT_ONCE // table.num_columns))
        threads = pa.cpu_count()
        with ThreadPoolExecutor(threads) as pool:  # Arrow releases the GIL while it prints numbers
            for first in range(0, len(batches), threads):
                for text in pool.map(self._lines, batches[first : first + threads]):
                    self._write(text)

    def _lines(self, batch: pa.RecordBatch) -> bytes:
        columns = map(self._cells, batch.columns)
        lines = pc.binary_join_element_wise(*columns, text_scalar(self._separator), null_handling="replace")
        lines = pc.binary_join_element_wise(lines, text_scalar(""), text_scalar("\n"))
        _, ends, text = lines.buffers()
        return text[: np.frombuffer(ends, np.int32)[len(lines)]].to_pybytes()

    def _cells(self, column: pa.Array) -> pa.Array:
        if pa.types.is_boolean(column.type):
            return pc.ascii_capitalize(column.cast(pa.string()))
        if is_text(column):
            if (is_formula := matches(column, _FORMULA)).any():
                inert = pc.replace_substring_regex(column, "(?s)^.", r"'\0")
                column = pc.if_else(from_numpy(is_formula & ~matches(column, _SIGNED_NUMBER)), inert, column)
            if (needs_quotes := matches(column, f'["\r\n{self._separator}]')).any():
                quoted = pc.replace_substring_regex(pc.replace_substring(column, '"', '""'), "(?s).+", r'"\0"')
                column = pc.if_else(from_numpy(needs_quotes), quoted, column)
            return column
        values = to_numpy(column, np.float64)
        is_whole = (values == np.floor(values)).all() and (np.abs(values) < 2**53).all()
        return (column.cast(pa.int64()) if is_whole else column).cast(pa.string())
