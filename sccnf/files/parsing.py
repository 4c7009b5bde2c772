"""Whole Arrow columns as numbers, labels or text. Only their unusual cells are looked at one by one."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.arrow import from_numpy, from_texts, is_text, matches, text_scalar, to_numpy
from sccnf.files.cells import ZERO_TIME, Cells, as_text, to_labels, to_numbers
from sccnf.files.table import Array

_PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SIGNS = r"^[-+<>=≤≥−\s]*"
_ONE_COMMA = _SIGNS + r"[\d.'’\pZ]*,\d+([eE][-+]?\d+)?\s*$"
_COMMA_FOR_THOUSANDS = _SIGNS + r"[1-9]\d{0,2},\d{3}\s*$"
_POINTS_FOR_THOUSANDS = _SIGNS + r"([1-9]\d{0,2}(\.\d{3})+(,\d*)?|\.)\s*$"  # or a lone point, which is a blank


def texts_in(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return what `as_text` gives for each cell."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if not pa.types.is_floating(column.type):
        texts = column.cast(pa.string())
        if pa.types.is_timestamp(column.type):
            texts = pc.replace_substring_regex(texts, ZERO_TIME, r"\1\2")
        column = pc.utf8_trim_whitespace(texts.fill_null(text_scalar("")) if texts.null_count else texts)
        if pc.all(pc.string_is_ascii(column)).as_py():
            return column
    coded = column.dictionary_encode(null_encoding="encode")
    return from_texts(list(map(as_text, coded.dictionary.to_pylist()))).take(coded.indices)


def distinct(column: pa.Array | pa.ChunkedArray) -> tuple[list[str], Array]:
    """Return the different texts in order of appearance, and which of them each cell holds."""
    coded = texts_in(column).dictionary_encode()
    return coded.dictionary.to_pylist(), to_numpy(coded.indices, np.int64)


def labels_in(column: pa.Array) -> Cells:
    """Return what `to_labels` gives."""
    texts, codes = distinct(column)
    return Cells(to_labels(texts).values[codes], np.zeros(len(column), np.int8), {})


def numbers_in(column: pa.Array, decimal_comma: bool) -> Cells:
    """Return what `to_numbers` gives."""
    censored = np.zeros(len(column), np.int8)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return Cells(to_numpy(column, np.float64, np.nan), censored, {})
    texts = column if is_text(column) else texts_in(column)
    if decimal_comma:  # then a point may mark thousands, and must not pass
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    try:
        values = _floats(texts, to_numpy(pc.binary_length(texts), np.int64) > 0)
    except pa.ArrowInvalid:
        texts = pc.ascii_trim_whitespace(texts)
        values = _floats(texts, matches(texts, _PLAIN_NUMBER))
    places = np.flatnonzero(np.isnan(values))
    if not len(places):
        return Cells(values, censored, {})
    unusual, codes = distinct(column.take(from_numpy(places)))
    cells = to_numbers(unusual, decimal_comma)
    values[places], censored[places] = cells.values[codes], cells.censored[codes]
    faulty = np.flatnonzero(np.isin(codes, list(cells.faults)))
    return Cells(values, censored, {int(places[k]): cells.faults[codes[k]] for k in faulty})


def uses_decimal_commas(columns: Callable[[], Iterable[pa.Array]], separator: str, place: str) -> bool:
    """Return whether a table's commas mark decimals: one cannot mark thousands, and they outnumber clear points.

    ``columns`` goes through the table's numbers. Between semicolons, a comma never marks thousands.
    """
    doubtful = None
    for column in columns():
        cells = _holding(",", column)
        cells = cells.filter(from_numpy(matches(cells, _ONE_COMMA)))
        if len(cells) and (separator == ";" or not matches(cells, _COMMA_FOR_THOUSANDS).all()):
            return sum(len(_holding(",", x)) - _clear_points(x) for x in columns()) > 0
        if len(cells):
            doubtful = doubtful or cells[0].as_py()
    if doubtful and separator != ",":
        advice = "write numbers with a decimal point and no grouping"
        raise SccnfError(f"{place}: the comma in `{doubtful}` may mark decimals or thousands: {advice}")
    if separator == ";" and not any(map(_clear_points, columns())):
        pointed = (cell for column in columns() for cell in _holding(".", column).to_pylist() if cell.strip() != ".")
        if cell := next(pointed, None):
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
