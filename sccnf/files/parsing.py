"""Whole Arrow columns as numbers, labels or text. Only their unusual cells are looked at one by one."""

import warnings
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.errors import SccnfWarning
from sccnf.files.arrow import from_numpy, from_texts, is_text, matches, text_scalar, to_numpy
from sccnf.files.cells import Cells, as_text, to_labels, to_numbers
from sccnf.files.delimited import has_decimal_commas
from sccnf.files.table import Array

_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_POINTS_FOR_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?\s*$"


def texts_in(column: pa.Array) -> pa.Array:
    """What `as_text` gives for each cell."""
    if pa.types.is_floating(column.type):
        return _through(column, as_text)
    texts = column.cast(pa.string())
    if pa.types.is_timestamp(column.type):
        texts = pc.replace_substring_regex(texts, r" 00:00:00(?:\.0+)?$|\.0+(Z|[-+]\d+|)$", r"\1")
    texts = pc.utf8_trim_whitespace(texts.fill_null(text_scalar("")) if texts.null_count else texts)
    return texts if pc.all(pc.string_is_ascii(texts)).as_py() else _through(texts, as_text)


def distinct(column: pa.Array) -> tuple[list[str], Array]:
    """The different texts in order of appearance, and which of them each cell holds."""
    coded = texts_in(column).dictionary_encode()
    return coded.dictionary.to_pylist(), to_numpy(coded.indices, np.int64)


def labels_in(column: pa.Array) -> Cells:
    texts, codes = distinct(column)
    return Cells(to_labels(texts).values[codes], np.zeros(len(column), np.int8), {})


def numbers_in(column: pa.Array, decimal_comma: bool) -> Cells:
    kind, censored = column.type, np.zeros(len(column), np.int8)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return Cells(to_numpy(column, np.float64, np.nan), censored, {})
    texts = column = column if is_text(column) else texts_in(column)
    if decimal_comma:  # then a point may mark thousands, and must not pass
        texts = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
    try:
        values = _floats(texts, to_numpy(pc.binary_length(texts), np.int64) > 0)
    except pa.ArrowInvalid:
        texts = pc.ascii_trim_whitespace(texts)
        values = _floats(texts, matches(texts, _PLAIN_NUMBER))
    if not len(places := np.flatnonzero(np.isnan(values))):
        return Cells(values, censored, {})
    unusual, codes = distinct(column.take(from_numpy(places)))
    cells = to_numbers(unusual, decimal_comma)
    values[places], censored[places] = cells.values[codes], cells.censored[codes]
    is_bad = np.isin(codes, list(cells.faults))
    faults = zip(places[is_bad].tolist(), map(cells.faults.__getitem__, codes[is_bad].tolist()), strict=True)
    return Cells(values, censored, dict(faults))


def uses_decimal_commas(columns: Callable[[], Iterable[pa.Array]], separator: str, place: str) -> bool:
    """Where clear decimal points outnumber the commas, the commas are the bad cells."""
    if separator == ",":
        return False
    if has_decimal_commas((texts_in(_holding(",", x)).to_pylist() for x in columns()), separator, place):
        return sum(len(_holding(",", x)) - _clear_points(x) for x in columns()) > 0
    if separator == ";" and not any(map(_clear_points, columns())):
        for cell in islice((points[0] for x in columns() if len(points := _holding(".", x))), 1):
            message = f"the point in `{cell}` is read as a decimal point; if it marks thousands, save without grouping"
            warnings.warn(f"{place}: {message}", SccnfWarning, stacklevel=1)
    return False


def _holding(mark: str, column: pa.Array) -> pa.Array:
    """Most columns lack the mark altogether, which one look at their bytes shows."""
    is_there = ord(mark) in np.frombuffer(column.buffers()[2] or b"", np.uint8)
    return column.filter(pc.match_substring(column, mark)) if is_there else column[:0]


def _clear_points(column: pa.Array) -> int:
    return int((~matches(_holding(".", column), _POINTS_FOR_THOUSANDS)).sum())


def _floats(texts: pa.Array, chosen: Array) -> Array:
    if chosen.all():
        return to_numpy(texts.cast(pa.float64()), np.float64)
    values = np.full(len(texts), np.nan)
    values[chosen] = to_numpy(texts.filter(from_numpy(chosen)).cast(pa.float64()), np.float64)
    return values


def _through(column: pa.Array, convert: Callable[[object], str]) -> pa.Array:
    coded = column.dictionary_encode(null_encoding="encode")
    return from_texts(list(map(convert, coded.dictionary.to_pylist()))).take(coded.indices)
