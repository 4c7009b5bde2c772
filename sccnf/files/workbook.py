"""An xlsx workbook as rows. The model's names settle the sheet and the header."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import python_calamine as calamine

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.cells import as_text
from sccnf.files.headings import find_heading, names_among
from sccnf.files.rows import CELLS_AT_ONCE, HEADER_WITHIN, Body, RowSource, header_merit
from sccnf.files.table import Schema

MOST_BYTES = 2**28  # unpacked, which is about five million cells
_MOST_CELLS = 2**25  # in the rectangle that holds a sheet's values
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*[^/]>')
_NEVER_CALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>|</c>)')


def workbook_rows(path: Path, sheet_name: str | None, schema: Schema) -> RowSource:
    try:
        _check_package(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            sheet = _choose_sheet(book, path, sheet_name, schema)
    except (
        calamine.CalamineError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        raise SccnfError(f"{path} is not an xlsx workbook, or is damaged or has a password") from error
    place, grid, where = f"{path}:{sheet.name}", _grid(sheet), "row {}".format
    if not grid:
        raise SccnfError(f"{place} is empty")
    top = _header_row(grid, schema)

    def batches(chosen: Sequence[int]) -> Iterator[pa.Table]:
        body, step = Body(place, grid[top], schema, where), max(1, CELLS_AT_ONCE // len(grid[top]))
        for start in range(top + 1, len(grid), step):
            yield body.batch(enumerate(grid[start : start + step], start + 1), chosen)

    return RowSource(place, grid[top], batches, where)


def _check_package(path: Path) -> None:
    """What calamine does not tell: that it would run out of memory, or that a formula has no stored value."""
    with zipfile.ZipFile(path) as package:
        if sum(member.file_size for member in package.infolist()) > MOST_BYTES:
            raise SccnfError(f"{path} unpacks to over {MOST_BYTES >> 20} MiB: save its table as CSV or Parquet")
        for xml in (package.read(name) for name in package.namelist() if name.startswith("xl/worksheets/")):
            width = height = 0
            for cell in _FILLED_CELL.finditer(xml):
                width, height = max(width, 26 ** len(cell[1])), int(cell[2])
            if width * height > 26 * _MOST_CELLS:
                raise SccnfError(f"{path} has a stray value far from its table: delete it, or save the table as CSV")
            if b"</f>" in xml and _NEVER_CALCULATED.search(xml):
                problem = "has formulas that were never calculated, which read as blanks: open and save it in Excel"
                warnings.warn(f"{path} {problem}", SccnfWarning, stacklevel=1)


def _choose_sheet(book: Any, path: Path, wanted: str | None, schema: Schema) -> Any:
    """The one that is named, else the one with the model's names. A hidden sheet must be named."""
    tables = [x for x in book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
    if wanted is not None:
        names = [x.name for x in tables]
        if (k := find_heading(wanted, names, str(path))) is None:
            raise SccnfError(f"{path} has no sheet `{wanted}`; it has {', '.join(names)}")
        return book.get_sheet_by_name(names[k], load_merged_cells=True)
    visible = [x.name for x in tables if x.visible == calamine.SheetVisibleEnum.Visible]
    sheets = [sheet for name in visible if (sheet := book.get_sheet_by_name(name, load_merged_cells=True)).height]
    if not sheets:
        raise SccnfError(f"{path} is empty")
    tops = [_grid(sheet, HEADER_WITHIN) or [[]] for sheet in sheets]
    needed = {name.casefold() for name in (*schema.required, *schema.expected)}
    merits = [len(needed.intersection(names_among(top[_header_row(top, schema)], schema))) for top in tops]
    best = [sheet for sheet, merit in zip(sheets, merits, strict=True) if merit == max(merits)]
    if len(best) > 1:
        problem = "each have the model's columns" if max(merits) else "all lack the model's columns"
        listed = ", ".join(f"`{sheet.name}`" for sheet in best)
        raise SccnfError(f'{path}: the sheets {listed} {problem}: name one, as in "{path}:{best[0].name}"')
    return best[0]


def _header_row(grid: list[list[str]], schema: Schema) -> int:
    merits = [header_merit(cells, schema) for cells in grid[:HEADER_WITHIN]]
    if not max(merits)[0]:  # then the fullest row, for the message
        merits = [(sum(map(bool, cells)), 0) for cells in grid[:HEADER_WITHIN]]
    return merits.index(max(merits))


def _grid(sheet: Any, rows: int | None = None) -> list[list[str]]:
    """Cells as text. One that is merged downwards stands in each of its rows."""
    grid = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False, nrows=rows, preserve_errors=True)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid


def _text(cell: object) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    return as_text(cell)
