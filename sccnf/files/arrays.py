"""Arrays in NumPy's formats and in IDX, the format of MNIST."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError

Array = NDArray[Any]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_numpy(path: Path) -> dict[str, Array]:
    """The arrays of an `.npz` file by name, or the one array of an `.npy` file as ``values``."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"values": loaded}
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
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
