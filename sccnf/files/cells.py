"""Single cells as text, labels or numbers."""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sccnf.files.table import Array

MISSING = frozenset({"", ".", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
# The beginning of a number, a limit, a duration or a truth value, but not of the unit `1/h`.
VALUE = re.compile(r"[-+<>=≤≥\s\N{MINUS SIGN}]*([.,]?\d(?!/)|(inf|true|false)$)", re.IGNORECASE)
ZERO_TIME = r"[ T]00:00:00(?:\.0+)?$|(:\d\d)\.0+(Z|[-+][\d:]+|)$"  # what a date or time is shown without

_CENSORED = re.compile(r"([<>≤≥])=?\s*(.+)")
_DURATION = re.compile(r"(-?)(?:(\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([\s'’]\d{3})+([.,]\d*)?")
# Full-width characters become plain ones. Python would read `1_2` as 12.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans("_\N{MINUS SIGN}", "?-")


@dataclass(frozen=True)
class Cells:
    """``faults`` holds the text of each cell that is neither a number nor blank, by its place."""

    values: Array
    censored: Array
    faults: dict[int, str]


def as_text(value: object) -> str:
    """Return a value as a table would show it, and blank if it is missing. 7 and 7.0 read alike."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()).encode(errors="backslashreplace").decode()
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() else repr(float(value))
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    if value is None or str(value) in ("NaT", "<NA>"):
        return ""
    if isinstance(value, np.datetime64) and "T" in str(value):
        value = value.astype(np.promote_types(value.dtype, "M8[s]"))
    if isinstance(value, datetime.datetime | np.datetime64):
        return re.sub(ZERO_TIME, r"\1\2", str(value).replace("T", " "))
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        clock = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".rstrip("0").rstrip(".")
        return f"-{clock}" if value.days < 0 else clock
    return as_text(str(value))


def _bytes_as_text(value: bytes) -> str:
    """Bytes that are not printable UTF-8 are escaped as in Python, so that two keys never become one."""
    text = value.decode(errors="surrogateescape")
    is_plain = text.isprintable() and "\\" not in text  # or it might spell another key's escape
    return as_text(text) if is_plain else repr(bytes(value))[2:-1].replace(" ", r"\x20")


def to_labels(cells: Sequence[object] | Array) -> Cells:
    """Return the cells as text, which is blank where a label is missing. `none` is a label like any other."""
    blanks = MISSING - {"none"}
    labels = ["" if text.lower() in blanks else text for text in map(as_text, cells)]
    return Cells(np.array(labels, object), np.zeros(len(cells), np.int8), {})


def to_numbers(cells: Sequence[object] | Array, decimal_comma: bool = False) -> Cells:
    """Return the cells as float64, with NaN for those that are blank or faulty."""
    censored = np.zeros(len(cells), np.int8)
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return Cells(cells.astype(np.float64), censored, {})
    values, faults = np.full(len(cells), np.nan), {}
    for place, value in enumerate(cells):
        if isinstance(value, float):
            values[place] = value
            continue
        cell = as_text(value)
        text = cell.translate(_PLAIN)
        if text.lower() in MISSING:
            continue
        if limit := _CENSORED.fullmatch(text):
            censored[place] = -1 if limit[1] in "<≤" else 1
            text = limit[2]
        values[place] = parse_number(text, decimal_comma)
        if np.isnan(values[place]):
            faults[place] = cell
    return Cells(values, censored, faults)


def parse_number(text: str, decimal_comma: bool = False) -> float:
    """Return the number that a text spells, or NaN. A duration `h:mm:ss` gives its seconds."""
    if not decimal_comma:
        with suppress(ValueError):
            return float(text)
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if duration := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = (float(part.replace(",", ".")) for part in duration.groups("0")[1:])
        total = 86400 * days + 3600 * hours + 60 * minutes + seconds
        if duration[1] and days:  # in Python's `-1 day, 23:00:00` the sign is that of the days alone
            return total - 2 * 86400 * days
        return -total if duration[1] else total
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[\s'’]", "", text)
    if decimal_comma:  # then a point may mark thousands, and must not pass
        text = text.replace(".", "?").replace(",", ".")
    try:
        return float(text)
    except ValueError:
        return np.nan


def not_a_number(name: str, text: str) -> str:
    """Return the reason that the cell ``text`` in the column ``name`` is faulty."""
    problem = "which is not a number"
    if NUMBER.fullmatch(text):
        problem = "in which a comma or point may mark decimals or thousands: write all numbers like 1234.5"
    elif re.fullmatch(r"\d+:\d\d", text):
        problem = "which may be hours and minutes, or minutes and seconds: write h:mm:ss"
    return f"{name} is `{text[:40]}`, {problem}"
