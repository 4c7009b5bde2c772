"""Outputs that are either whole or absent."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sccnf.errors import SccnfError
from sccnf.files.paths import split_sheet

if sys.platform != "win32":
    import fcntl

_SECONDS_TO_LOCK = 60  # a new, empty file may be one that its writer has not locked yet


@contextmanager
def blaming(path: str | Path) -> Iterator[None]:
    """Name the output whose writing fails. A reader that closes its pipe is no failure of ours."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SccnfError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: str | Path, tidy: bool = True) -> Iterator[BinaryIO]:
    """Write beside ``path`` and rename on success, so that a failure leaves the previous file as it was.

    To be ``tidy`` takes a listing of the folder.
    """
    with blaming(path):
        if is_stream(path):
            with _closing(open(path, "wb")) as stream:
                yield stream
            return
        target = Path(path).resolve()
        if tidy:
            remove_abandoned(target.parent, re.escape(target.name))
        number = secrets.randbelow(10**12)  # not the process id, since other machines may write too
        partial = target.with_name(f".{target.name}.{number}.partial")
        try:
            with _closing(partial.open("w+b")) as stream:
                with suppress(OSError):  # some network disks have no locks
                    _lock(stream)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                if sys.platform == "win32":  # it renames no open file; elsewhere the lock must last until then
                    stream.close()
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would destroy another file."""
    taken = {_identity(split_sheet(path)[0]): "an input" for path in inputs if path is not None}
    for path in (path for path in outputs if path is not None):
        with blaming(path):
            if is_stream(path):
                continue
            target = Path(os.path.realpath(path))
            if (identity := _identity(target)) in taken:
                raise SccnfError(f"cannot write {path}: it is also {taken[identity]}")
            if target.is_dir():
                raise SccnfError(f"cannot write {path}: it is a folder")
            if not target.parent.is_dir():
                raise SccnfError(f"cannot write {path}: its folder does not exist")
            if not os.access(target.parent, os.W_OK):
                raise SccnfError(f"cannot write {path}: its folder is not writable")
        taken[identity] = "another output"


def is_stream(path: str | Path) -> bool:
    """Renaming a file over a pipe or a device such as /dev/null would replace the device itself."""
    return Path(path).is_char_device() or Path(path).is_fifo()


def _identity(path: Path) -> object:
    """The same for every link to a file, and for every spelling of its name."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def _closing(stream: BinaryIO) -> Iterator[BinaryIO]:
    """After a failure, closing may fail as well, which must not hide the cause."""
    try:
        yield stream
        if not stream.closed:
            stream.flush()
    finally:
        with suppress(OSError):
            stream.close()


def _lock(stream: BinaryIO) -> None:
    """Until the stream or its process ends. Windows needs no lock: it will not delete an open file."""
    if sys.platform != "win32":
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)


def remove_abandoned(folder: Path, names: str) -> None:
    """What killed runs left of the outputs whose names match a regular expression."""
    pattern = re.compile(rf"\.{names}\.\d+\.partial")
    for partial in (x for x in folder.glob(".*.partial") if pattern.fullmatch(x.name)):
        with suppress(OSError):
            status = partial.stat()
            if not status.st_size and time.time() - status.st_mtime < _SECONDS_TO_LOCK:
                continue
            with partial.open("r+b") as stream:
                _lock(stream)
            partial.unlink()
