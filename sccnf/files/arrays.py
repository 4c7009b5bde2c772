"""Arrays in NumPy's formats and in IDX, the format of MNIST."""

import gzip
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError

Array = NDArray[Any]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_numpy(path: Path) -> dict[str, Array]:
    """The arrays of an `.npz` file by name, or the one array of an `.npy` file as ``values``."""
    with _refusing_damage(path):
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"values": loaded}
        with loaded:
            return dict(loaded)


class StoredArray:
    """An array in a file, which is read only as it is sliced along its first axis, or converted whole."""

    def __init__(self, path: Path, stream: IO[bytes], stack: ExitStack) -> None:
        self._path, self._stream, self._stack = path, stream, stack
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        self.shape, self._is_fortran, self._dtype = read_header(stream)
        self._start = stream.tell()

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        values = self._read(0, math.prod(self.shape))
        return values.reshape(self.shape, order="F" if self._is_fortran else "C")

    def __getitem__(self, rows: slice) -> Array:
        length, *shape = self.shape
        start, stop, _ = rows.indices(length)
        count, width = stop - start, math.prod(shape)
        if count == length:
            return np.asarray(self)
        if not self._is_fortran:
            return self._read(start * width, count * width).reshape(count, *shape)
        if isinstance(self._stream, zipfile.ZipExtFile):  # which would unpack from the top for each step back
            with _refusing_damage(self._path):
                self._stream.seek(0)
                copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(self._stream, copy)
                self._stream = copy
        columns = [self._read(k * length + start, count) for k in range(width)]
        return np.concatenate(columns).reshape((count, *shape), order="F")

    def _read(self, start: int, count: int) -> Array:
        if self._dtype.hasobject:
            raise SccnfError(f"{self._path} holds Python objects: save numbers as floats, and text with dtype=str")
        with _refusing_damage(self._path):
            self._stream.seek(self._start + start * self._dtype.itemsize)
            return np.frombuffer(self._stream.read(count * self._dtype.itemsize), self._dtype, count)


@contextmanager
def stored_arrays(path: Path, lone_name: str) -> Iterator[dict[str, StoredArray]]:
    """The members of an `.npz` file, or the one array of an `.npy` file under ``lone_name``."""
    with ExitStack() as stack:
        with _refusing_damage(path):
            if path.suffix.lower() == ".npy":
                streams: dict[str, IO[bytes]] = {lone_name: stack.enter_context(path.open("rb"))}
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                streams = {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in members}
            arrays = {name: StoredArray(path, stream, stack) for name, stream in streams.items()}
        yield arrays


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise SccnfError(
            f"{path} is not a NumPy file of plain arrays: it is damaged, cut short or holds Python objects"
        ) from error


def read_idx(path: Path) -> Array:
    """An IDX file, which is compressed if its name ends in `.gz`."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SccnfError(f"{path} is not a whole gzip file: {error}") from error
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _IDX_TYPES or len(data) < 4 + 4 * data[3]:
        raise SccnfError(f"{path} is in no known format: give .npy, .npz, .csv, IDX or a folder of images")
    shape, dtype = np.frombuffer(data, ">u4", data[3], offset=4).tolist(), np.dtype(_IDX_TYPES[data[2]])
    start, size = 4 + 4 * len(shape), math.prod(shape) * dtype.itemsize
    if len(data) - start != size:
        raise SccnfError(f"{path} is damaged: its header promises {size} bytes, but {len(data) - start} follow")
    return np.frombuffer(data, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
