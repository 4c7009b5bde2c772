"""What a path to data stands for: a sheet of a workbook, a pipe, or text that may be compressed."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from sccnf.errors import SccnfError
from sccnf.files.table import DEFAULT_LIMITS, Limits

_WITH_SHEET = re.compile(r"(.+\.xls[xm]):([^:/\\]+)", re.IGNORECASE)
_NAMED_FILE = re.compile(r"([^\W\d]\w*)=(.+)", re.DOTALL)


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise SccnfError(f"{path} holds {len(names)} files: unpack it, and name the table")
        return archive.open(names[0])


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


def format_of(path: str | Path) -> str:
    """Return the suffix that names a file's format, in lower case: `.csv` for `table.CSV.gz`."""
    path = Path(path)
    if is_compressed(path):
        return Path(path.stem).suffix.lower()
    return path.suffix.lower()


def is_compressed(path: str | Path) -> bool:
    return Path(path).suffix.lower() in _UNPACKERS


def split_sheet(path: str | Path) -> tuple[Path, str | None]:
    """Return the file, and the sheet if one is named, as in `plates.xlsx:Plate 2`."""
    found = _WITH_SHEET.fullmatch(str(path))
    return (Path(found[1]), found[2]) if found else (Path(path), None)


def split_name(text: str) -> tuple[str | None, str]:
    """Return the constant's name if one is given, as in `b=dwi.bval`, and the file."""
    found = _NAMED_FILE.fullmatch(text)
    return (found[1], found[2]) if found and not os.path.exists(text) else (None, text)


@dataclass(frozen=True)
class InputFile:
    """A file that can be read again and again. ``name`` is what messages call it."""

    path: Path
    name: str
    limits: Limits

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Open the file as text, unpacked and decoded."""
        with self._bytes() as stream:
            try:
                yield io.TextIOWrapper(stream, self._encoding)
            except UnicodeError as error:
                raise SccnfError(
                    f"{self.name} is not in one encoding throughout: save it as UTF-8 (in Excel, CSV UTF-8)"
                ) from error

    @cached_property
    def _encoding(self) -> str:
        with self._bytes() as stream:
            sample = stream.read(self.limits.sample_bytes)
        if len(sample) == self.limits.sample_bytes:
            end = sample.rfind(b"\n")
            sample = sample[: end + end % 2]  # whole characters, in UTF-16 too
        # These settings leave out the tests of how much the text resembles prose, which tables fail.
        found = charset_normalizer.from_bytes(
            sample,
            steps=1,
            chunk_size=1,
            threshold=10.0,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            preemptive_behaviour=False,
        ).best()
        if found is None:
            raise SccnfError(f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252")
        return found.encoding.replace("utf_8", "utf_8_sig")

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        unpack = _UNPACKERS.get(self.path.suffix.lower())
        try:
            with unpack(self.path) if unpack else self.path.open("rb") as stream:
                yield stream
        except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise SccnfError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def input_file(path: str | Path, limits: Limits = DEFAULT_LIMITS) -> Iterator[InputFile]:
    """Data is read more than once, so a pipe, or the standard input as `-`, is first copied to a file."""
    is_standard_input = str(path) == "-"
    if not is_standard_input and not (os.path.exists(path) and Path(path).is_fifo()):
        yield InputFile(_readable(Path(path)), str(path), limits)
        return
    name = "the standard input" if is_standard_input else str(path)
    if is_standard_input and (sys.stdin is None or sys.stdin.isatty()):
        raise SccnfError("`-` stands for the standard input, but nothing is piped to it")
    with tempfile.TemporaryDirectory(prefix="sccnf-pipe-") as folder:
        copy = Path(folder, Path(path).name)
        try:
            opened = nullcontext(sys.stdin.buffer) if is_standard_input else open(path, "rb")  # noqa: SIM115
            with opened as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise SccnfError(f"cannot copy {name} to {folder}: {error.strerror}") from error
        yield InputFile(copy, name, limits)


def _readable(path: Path) -> Path:
    try:
        if path.is_char_device():
            raise SccnfError(f"cannot read {path}: it is a device, not a file or a pipe")
        path.open("rb").close()
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    return path
