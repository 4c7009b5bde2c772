"""The values of one column or array, as the model needs them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.files.delimited import MISSING, NUMBER, parse_numbers
from sccnf.files.table import Array

_CENSORED = re.compile(r"([<>≤≥])=?\s*(.+)")
_GROUPED = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([\s'’]\d{3})+([.,]\d*)?")
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("_"): ord("?")}


@dataclass(frozen=True)
class Cells:
    """``faults`` holds the text of each cell that is neither a number nor blank, by its place."""

    values: Array
    censored: Array
    faults: dict[int, str]


def as_text(value: object) -> str:
    """Blank for a missing value. Whole numbers read alike whether they came as integers or floats."""
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(int(value)) if value.is_integer() else repr(float(value))
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip()).encode(errors="replace").decode()


def to_labels(cells: Sequence[object] | Array) -> Cells:
    texts = [as_text(cell) for cell in cells]
    return Cells(
        np.array(["" if x.lower() in MISSING - {"none"} else x for x in texts], object),
        np.zeros(len(cells), np.int8),
        {},
    )


def to_numbers(cells: Sequence[object] | Array, decimal_comma: bool = False) -> Cells:
    censored, faults = np.zeros(len(cells), np.int8), {}
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        return Cells(cells.astype(np.float64), censored, {})
    texts = [_plain_digits(cell) if isinstance(cell, str) else as_text(cell) for cell in cells]
    values = parse_numbers(texts, decimal_comma)
    for place in np.flatnonzero(np.isnan(values)).tolist():
        text = texts[place].strip()
        if text.lower() in ("true", "false"):
            values[place] = text.lower() == "true"
        elif text.lower() not in MISSING:
            if limit := _CENSORED.fullmatch(text):
                values[place], censored[place] = (
                    parse_numbers([limit[2]], decimal_comma)[0],
                    -1 if limit[1] in "<≤" else 1,
                )
            if np.isnan(values[place]):
                faults[place] = as_text(cells[place])
    return Cells(values, censored, faults)


def not_a_number(name: str, text: str) -> str:
    problem = "which is not a number"
    if NUMBER.fullmatch(text):
        problem = "in which a comma or point may mark decimals or thousands: write all numbers like 1234.5"
    return f"{name} is `{text[:40]}`, {problem}"


def _plain_digits(text: str) -> str:
    """Undo full-width digits and grouping by spaces or apostrophes. Python alone would also read `1_2` as 12."""
    text = text.translate(_PLAIN).strip()
    return re.sub(r"[\s'’]", "", text) if _GROUPED.fullmatch(text) else text
