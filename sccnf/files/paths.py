"""What a path to data stands for."""

import re
from pathlib import Path

from sccnf.errors import SccnfError

_WITH_SHEET = re.compile(r"(.+\.xls[xm]):([^:/\\]+)", re.IGNORECASE)


def split_sheet(path: str | Path) -> tuple[Path, str | None]:
    """The file, and the sheet if one is named, as in `plates.xlsx:Plate 2`."""
    found = _WITH_SHEET.fullmatch(str(path))
    return (Path(found[1]), found[2]) if found else (Path(path), None)


def readable(path: str | Path) -> Path:
    path = Path(path)
    try:
        if path.is_fifo() or path.is_char_device():
            raise SccnfError(f"cannot read {path}: data is read more than once, so save it to a file first")
        path.open("rb").close()
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    return path
