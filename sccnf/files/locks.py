"""Keeping two runs from one output, since each would destroy the other's checkpoint."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from sccnf.errors import SccnfError
from sccnf.files.atomic import is_stream
from sccnf.process_group import current_group


@contextmanager
def claimed(output: str | Path | None, lock_file: Path | None = None) -> Iterator[None]:
    """Hold a lock on ``output`` within the block, or fail at once if another run holds it.

    The lock is the operating system's, so it ends with its process, however that ends. By default it is on a
    hidden file beside the output. The leader of a process group takes it for all members.
    """
    if output is None or is_stream(output):
        yield
        return
    target, group = Path(os.path.realpath(output)), current_group()
    with ExitStack() as stack:
        is_free = True
        if group.is_leader:
            is_free = _acquire(lock_file or target.with_name(f".{target.name}.lock"), stack)
        if not group.gather(is_free)[0]:
            raise SccnfError(f"another run is writing {output}: wait until it ends, or choose another name")
        yield


def _acquire(lock_file: Path, stack: ExitStack) -> bool:
    """Take the lock until the ``stack`` closes. False means that another run has it."""
    try:
        stack.enter_context(filelock.FileLock(lock_file, blocking=False))
    except filelock.Timeout:
        return False
    except OSError:  # some network disks have no locks, which must not stop a run
        return True
    stack.callback(_remove, lock_file)  # before the release, so that it is never another run's file
    return True


def _remove(lock_file: Path) -> None:
    with suppress(OSError):
        lock_file.unlink()
