"""An xlsx workbook as rows. The model's names settle the sheet and the header."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import python_calamine as calamine

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.cells import as_text
from sccnf.files.header import HEADER_WITHIN, Header, header_by_names, header_by_shape
from sccnf.files.headings import find_heading, names_among
from sccnf.files.paths import InputFile
from sccnf.files.rows import RowCleaner, RowSource, Selection
from sccnf.files.table import Schema

_MOST_CELLS = 2**25  # in the rectangle that holds a sheet's values
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*[^/]>')
_NEVER_CALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>|</c>)')


def read_workbook(file: InputFile, sheet_name: str | None, schema: Schema) -> RowSource:
    """Return the rows of the named sheet, or else of the visible one with the most of the schema's names."""
    path = file.path
    try:
        _check_package(path, file.limits.whole_bytes)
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
    place, where = f"{path}:{sheet.name}", "row {}".format
    grid = _grid(sheet)
    header = _header(grid, schema, place)

    def batches(selection: Selection) -> Iterator[pa.Table]:
        cleaner = RowCleaner(place, header.headings, selection, where)
        step = max(1, file.limits.cells // len(header.headings))
        for start in range(header.line, len(grid), step):
            yield cleaner.batch(enumerate(grid[start : start + step], start + 1))

    return RowSource(place, header.headings, batches, where)


def _check_package(path: Path, most_bytes: int) -> None:
    """What calamine does not tell: that it would run out of memory, or that a formula has no stored value."""
    with zipfile.ZipFile(path) as package:
        if sum(member.file_size for member in package.infolist()) > most_bytes:
            raise SccnfError(f"{path} unpacks to over {most_bytes >> 20} MiB: save its table as CSV or Parquet")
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
    needed, merits = {name.casefold() for name in schema.data_names}, []
    for sheet in sheets:
        rows = _grid(sheet, HEADER_WITHIN)
        merits.append(max((len(needed.intersection(names_among(cells, schema))) for cells in rows), default=0))
    best = [sheet for sheet, merit in zip(sheets, merits, strict=True) if merit == max(merits)]
    if len(best) > 1:
        problem = "each have the model's columns" if max(merits) else "all lack the model's columns"
        listed = ", ".join(f"`{sheet.name}`" for sheet in best)
        raise SccnfError(f'{path}: the sheets {listed} {problem}: name one, as in "{path}:{best[0].name}"')
    return best[0]


def _header(grid: list[list[str]], schema: Schema, place: str) -> Header:
    rows = list(enumerate(grid[:HEADER_WITHIN], 1))
    return header_by_names({",": rows}, schema, place) or header_by_shape(rows, place)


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
