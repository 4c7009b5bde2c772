"""Draws as the netCDF file that ArviZ opens."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import h5netcdf
import h5py
import numpy as np

from sccnf.files.dimensions import Arrays, DrawsChunk, DrawsSchema
from sccnf.files.ids import IdIndex
from sccnf.files.table import Array

_RESERVED = ("chain", "draw", "id", "sample")  # ArviZ stacks the first two as the last


@contextmanager
def writing_netcdf(stream: BinaryIO, schema: DrawsSchema) -> Iterator[Callable[[DrawsChunk], None]]:
    """Yields a function to call with each chunk. The groups and dimensions are those of ArviZ's InferenceData."""
    deferred = _DeferredErrors(stream)
    with deferred.raising():
        file = h5netcdf.File(deferred, "w")
    try:
        groups = _Groups(file, schema)

        def add(chunk: DrawsChunk) -> None:
            with deferred.raising():
                groups.add(chunk)

        yield add
    except BaseException:
        with suppress(Exception):
            file.close()
        raise
    with deferred.raising():
        file.close()


class _Groups:
    def __init__(self, file: h5netcdf.File, schema: DrawsSchema) -> None:
        self._file, self._schema = file, schema
        self._start, self._seen = 0, IdIndex()
        self._variables: dict[tuple[str, str], Any] = {}

    def add(self, chunk: DrawsChunk) -> None:
        rows, ids = slice(self._start, self._start + len(chunk.ids)), self._unique(chunk.ids)
        self._add("posterior", chunk.draws, rows, ids, has_draws=True)
        self._add("posterior_predictive", chunk.predictive, rows, ids, has_draws=True)
        for title, is_input in (("observed_data", False), ("constant_data", True)):
            data = {name: x for name, x in chunk.observed.items() if (name in self._schema.inputs) == is_input}
            self._add(title, data, rows, ids, has_draws=False)
        self._add("sample_stats", chunk.checks, rows, ids, has_draws=False)
        self._start = rows.stop

    def _unique(self, ids: Sequence[str]) -> Array:
        """ArviZ selects by coordinate, so an id that came before gets its row number: `A#7`."""
        known, first = self._seen.count, {name: k for k, name in reversed(list(enumerate(ids)))}
        new = {k for k, number in zip(first.values(), self._seen.number(list(first)), strict=True) if number >= known}
        unique = [name if k in new else f"{name}#{self._start + k}" for k, name in enumerate(ids)]
        return _storable(unique)

    def _add(self, title: str, arrays: Arrays, rows: slice, ids: Array, has_draws: bool) -> None:
        if not arrays:
            return
        if title not in self._file.groups:
            self._create(title, arrays, has_draws)
        self._variables[title, ""][rows] = ids
        for name, x in arrays.items():
            if x.size and has_draws:
                self._variables[title, name][0, :, rows] = x.swapaxes(0, 1)
            elif x.size:
                self._variables[title, name][rows] = _storable(x.tolist()) if x.dtype.kind in "OU" else x

    def _create(self, title: str, arrays: Arrays, has_draws: bool) -> None:
        schema, group = self._schema, self._file.create_group(title)
        group.attrs["inference_library"] = "sccnf"
        coordinates: dict[str, Sequence[str] | range] = {"chain": range(1), "draw": range(schema.draws)}
        leading = (*coordinates, "id") if has_draws else ("id",)
        if not has_draws and title != "sample_stats":
            coordinates = {}
        dimensions = {name: list(leading) for name in arrays}
        for name in arrays:
            if title == "sample_stats":
                continue
            for k, axis in enumerate(schema.axes[name]):
                own = schema.stored_name(axis.size, _RESERVED) if axis.size else None
                if own is None or own in dimensions[name] or coordinates.get(own, axis.ticks) != axis.ticks:
                    own = schema.stored_name(f"{name}_dim_{k}", schema.axes)
                coordinates[own] = axis.ticks
                dimensions[name].append(own)

        group.dimensions = {"id": schema.sets} | {name: len(ticks) for name, ticks in coordinates.items()}
        self._variables[title, ""] = group.create_variable("id", ("id",), h5py.string_dtype())
        for name, ticks in coordinates.items():
            values = np.arange(len(ticks)) if isinstance(ticks, range) else _storable(ticks)
            group.create_variable(name, (name,), values.dtype, values)
        for name, x in arrays.items():
            dtype = h5py.string_dtype() if x.dtype.kind in "OU" else x.dtype
            stored = schema.stored_name(name, _RESERVED)
            self._variables[title, name] = group.create_variable(stored, tuple(dimensions[name]), dtype)


def _storable(texts: Sequence[str]) -> Array:
    """HDF5's text is UTF-8 without NUL."""
    return np.array([text.replace("\0", "").encode(errors="replace") for text in texts], h5py.string_dtype())


class _DeferredErrors(io.RawIOBase):
    """Holds back the error of a full disk. HDF5 cannot close a file after a failed write, and may crash at exit."""

    def __init__(self, stream: BinaryIO) -> None:
        self._file = io.FileIO(stream.fileno(), "r+", closefd=False)
        self._error: OSError | None = None

    @contextmanager
    def raising(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._error is not None:
                raise self._error

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        """What lies past the end reads as zeros, as HDF5 expects."""
        view = memoryview(buffer).cast("B")
        count = self._file.readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        return len(view)

    def write(self, data: Any) -> int:
        rest = view = memoryview(data).cast("B")
        with self._holding_back():
            while len(rest):
                rest = rest[self._file.write(rest) :]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        with self._holding_back():
            self._file.truncate(size)
        return size or 0

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error
