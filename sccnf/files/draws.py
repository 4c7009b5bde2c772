"""Writing draws chunk by chunk, as npz, Parquet or netCDF."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, from_texts
from sccnf.files.atomic import blaming, is_stream, replacing
from sccnf.files.dimensions import Arrays, Dimension, DrawsChunk, DrawsSchema
from sccnf.files.output import check_format, element_columns, npz_member, to_column, writing_parquet

__all__ = ["Dimension", "DrawsSchema", "check_draws_format", "writing_draws"]

Write = Callable[[Sequence[str], Arrays, Arrays, Arrays, Arrays], None]
Add = Callable[[DrawsChunk], None]

_COPIED_AT_ONCE = 2**20  # bytes
_ROW_GROUP = 2**22  # numbers


def check_draws_format(path: str | Path | None) -> None:
    """Refuse a path that `writing_draws` cannot write."""
    check_format(path, "draws", ".npz", ".parquet", ".nc", text=False)
    if path is not None and Path(path).suffix.lower() != ".parquet" and is_stream(path):
        raise SccnfError(f"cannot write {path}: this format needs a file, not a pipe or a device")


@contextmanager
def writing_draws(path: str | Path, schema: DrawsSchema) -> Iterator[Write]:
    """Yields ``write(ids, draws, predictive, observed, checks)``, to call for each chunk with the same names.

    Only netCDF has a place for ``observed`` and ``checks``, whose columns are as `writing_table` takes them.
    """
    check_draws_format(path)
    suffix, written = Path(path).suffix.lower(), 0
    with replacing(path) as stream, ExitStack() as stack:
        if suffix == ".npz":
            add = stack.enter_context(_npz(stream, schema, Path(path).resolve().parent))
        elif suffix == ".parquet":
            add = stack.enter_context(_parquet(stream, schema))
        else:
            from sccnf.files.netcdf import writing_netcdf

            add = stack.enter_context(writing_netcdf(stream, schema))

        def write(ids: Sequence[str], draws: Arrays, predictive: Arrays, observed: Arrays, checks: Arrays) -> None:
            nonlocal written
            written += len(ids)
            if written <= schema.sets:
                with blaming(path):
                    add(DrawsChunk(ids, draws, predictive, observed, checks))

        yield write
        if written != schema.sets:
            raise SccnfError(f"cannot write {path}: {written:,} data sets came, not {schema.sets:,}: the data changed")


def _members(chunk: DrawsChunk, schema: DrawsSchema, reserved: Sequence[str]) -> Iterator[tuple[str, str, np.ndarray]]:
    """The name in the file, the name in the model, and the draws."""
    yield from ((schema.stored_name(name, reserved), name, x) for name, x in chunk.draws.items())
    yield from ((f"predictive.{name}", name, x) for name, x in chunk.predictive.items())


@contextmanager
def _npz(stream: BinaryIO, schema: DrawsSchema, folder: Path) -> Iterator[Add]:
    """A zip file takes its members one after another, so each waits in a nameless file beside it."""
    spills: dict[str, IO[bytes]] = {}
    longest = 1

    def spill(name: str, dtype: np.dtype | None = None, shape: tuple[int, ...] = ()) -> IO[bytes]:
        if name not in spills:
            spills[name] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            if dtype is not None:
                _write_header(spills[name], dtype, shape)
        return spills[name]

    def add(chunk: DrawsChunk) -> None:
        nonlocal longest
        longest = max(longest, max(map(len, chunk.ids), default=0))
        spill("id").write(json.dumps(list(chunk.ids)).encode() + b"\n")
        for stored, _, x in _members(chunk, schema, ["id"]):
            spill(stored, x.dtype, (schema.sets, *x.shape[1:])).write(x.ravel().data)

    try:
        yield add
        with zipfile.ZipFile(stream, "w") as archive:
            for name, file in spills.items():
                with file, npz_member(archive, name) as member:
                    file.seek(0)
                    if name == "id":
                        text = np.dtype(f"U{longest}")
                        _write_header(member, text, (schema.sets,))
                        member.writelines(np.array(json.loads(line), text).tobytes() for line in file)
                    else:
                        shutil.copyfileobj(file, member, _COPIED_AT_ONCE)
            groups = {x.size: x.labels for axes in schema.axes.values() for x in axes if not isinstance(x.labels, int)}
            for size in filter(None, groups):
                with npz_member(archive, f"labels.{size}") as member:
                    np.lib.format.write_array(member, np.array(groups[size], str))
    finally:
        for file in spills.values():
            with suppress(OSError):
                file.close()


def _write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


@contextmanager
def _parquet(stream: BinaryIO, schema: DrawsSchema) -> Iterator[Add]:
    with writing_parquet(stream) as add_table:

        def add(chunk: DrawsChunk) -> None:
            members, count = list(_members(chunk, schema, ["id", "draw"])), len(chunk.ids)
            step = max(1, _ROW_GROUP * count // max(1, sum(x.size for _, _, x in members)))
            for rows in (slice(start, start + step) for start in range(0, count, step)):
                ids = chunk.ids[rows]
                owners, draws = np.indices((len(ids), schema.draws)).reshape(2, -1)
                columns = {"id": from_texts(ids).take(from_numpy(owners)), "draw": from_numpy(draws)}
                for stored, name, x in members:
                    flat, axes = x[rows].reshape(len(owners), *x.shape[2:]), [axis.ticks for axis in schema.axes[name]]
                    columns |= {key: to_column(own) for key, own in element_columns(stored, flat, axes).items()}
                add_table(pa.Table.from_arrays(list(columns.values()), list(columns)))

        yield add
