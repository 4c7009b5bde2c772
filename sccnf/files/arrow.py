"""Between Arrow columns and NumPy arrays.

`pa.array`, `pa.scalar` and `to_numpy` import pandas, which takes longer than all the rest of reading a small file.
So these go by way of buffers.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.files.table import Array


def from_numpy(values: Array, missing: Array | None = None) -> pa.Array:
    """Return numbers or booleans as a column, which is null where they are ``missing``."""
    valid = None if missing is None else _bits(~missing)
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, data])


def from_texts(texts: Sequence[str]) -> pa.Array:
    """Return a column of strings."""
    joined = "".join(texts)
    parts = texts if joined.isascii() else [text.encode(errors="replace") for text in texts]
    ends = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, parts), np.int64, len(texts)), out=ends[1:])
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(joined.encode(errors="replace"))]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers).cast(pa.string())


def text_scalar(text: str) -> pa.Scalar:
    return from_texts([text])[0]


def to_numpy(column: pa.Array, dtype: type[np.generic], missing: float = 0) -> Array:
    """Return a writable copy. Whole numbers too long for a float are rounded."""
    stored = np.dtype(np.uint8 if dtype is np.bool_ else dtype)
    column = column.cast(pa.from_numpy_dtype(stored), safe=False)
    if not len(column):
        return np.zeros(0, dtype)
    values = np.frombuffer(column.buffers()[1], stored, len(column), column.offset * stored.itemsize).astype(dtype)
    if column.null_count:
        values[to_numpy(column.is_null(), np.bool_)] = missing
    return values


def matches(column: pa.Array, pattern: str) -> Array:
    """Return which strings hold a match of the regular expression, in the syntax of RE2."""
    return to_numpy(pc.match_substring_regex(column, pattern), np.bool_)


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def list_depth(kind: pa.DataType) -> int:
    """Return how deeply a type's lists nest: 0 for numbers, 2 for matrices."""
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return 1 + list_depth(kind.value_type) if is_list else 0


def _bits(flags: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
