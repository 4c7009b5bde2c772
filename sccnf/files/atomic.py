"""Outputs that are either whole or absent."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sccnf.errors import SccnfError


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """Write beside ``path`` and rename on success, so that a failure leaves the previous file as it was."""
    try:
        if _is_stream(Path(path)):
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SccnfError(f"cannot write {path}: {error.strerror or error}") from error


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would destroy another file."""
    taken = {Path(path).resolve(): "an input" for path in inputs if path is not None}
    for path in outputs:
        if path is None or _is_stream(Path(path)):
            continue
        target = Path(path).resolve()
        if target in taken:
            raise SccnfError(f"cannot write {path}: it is also {taken[target]}")
        if target.is_dir():
            raise SccnfError(f"cannot write {path}: it is a folder")
        if not target.parent.is_dir():
            raise SccnfError(f"cannot write {path}: its folder does not exist")
        if not os.access(target.parent, os.W_OK):
            raise SccnfError(f"cannot write {path}: its folder is not writable")
        taken[target] = "another output"


def _is_stream(path: Path) -> bool:
    """Renaming a file over a pipe or a device such as /dev/null would replace the device itself."""
    return path.is_char_device() or path.is_fifo()
