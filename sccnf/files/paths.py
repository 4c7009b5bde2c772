"""What a path to data stands for."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sccnf.errors import SccnfError

_WITH_SHEET = re.compile(r"(.+\.xls[xm]):([^:/\\]+)", re.IGNORECASE)


def split_sheet(path: str | Path) -> tuple[Path, str | None]:
    """The file, and the sheet if one is named, as in `plates.xlsx:Plate 2`."""
    found = _WITH_SHEET.fullmatch(str(path))
    return (Path(found[1]), found[2]) if found else (Path(path), None)


@contextmanager
def rereadable(path: str | Path) -> Iterator[str | Path]:
    """Data is read more than once, so a pipe is first copied to a file."""
    if not os.path.exists(path) or not Path(path).is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="sccnf-pipe-") as folder:
        try:
            with open(path, "rb") as pipe, (copy := Path(folder, Path(path).name)).open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise SccnfError(f"cannot copy {path} to {folder}: {error.strerror}") from error
        yield copy


def readable(path: str | Path) -> Path:
    path = Path(path)
    try:
        if path.is_char_device():
            raise SccnfError(f"cannot read {path}: it is a device, not a file or a pipe")
        path.open("rb").close()
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    return path
