"""The checkpoint store, where shards and their answers wait: in memory, or in a folder that outlives a kill."""

import hashlib
import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sccnf.errors import SccnfError
from sccnf.files.atomic import blaming, remove_abandoned, replacing
from sccnf.files.locks import claimed
from sccnf.files.table import Array

_SUFFIX = ".sccnf-part"
_ENTRY_FORMAT = 2


def fingerprint(*facts: object) -> str:
    """A short hash of the facts. It names the entries of a run, so that only the very same run takes them up."""
    return hashlib.sha256(repr((_ENTRY_FORMAT, *facts)).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Entry:
    """A header that suits JSON, and named arrays. On disk it is an npz file, which carries its own checksums."""

    header: Mapping[str, Any]
    arrays: Mapping[str, Array]

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        text = json.dumps({"header": self.header, "names": list(self.arrays)}).encode()
        np.savez(stream, np.frombuffer(text, np.uint8), *self.arrays.values())
        return stream.getvalue()

    @classmethod
    def read(cls, source: bytes | Path, *prefixes: str) -> "Entry":
        """The inverse of ``to_bytes``. Given ``prefixes``, only the arrays whose names start with one are read."""
        try:
            with np.load(io.BytesIO(source) if isinstance(source, bytes) else source) as members:
                front = json.loads(members["arr_0"].tobytes())
                names = enumerate(front["names"], 1)
                arrays = {name: members[f"arr_{k}"] for k, name in names if name.startswith(prefixes or "")}
                return cls(front["header"], arrays)
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            place = source if isinstance(source, Path) else "a part of the checkpoint"
            raise SccnfError(f"{place} is damaged or gone: delete it and repeat the run") from error

    def digest(self) -> str:
        """A hash of the whole content."""
        digest = hashlib.sha256(json.dumps(self.header).encode())
        for name, array in self.arrays.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()


class CheckpointStore:
    """Named entries, each a file in ``folder``. Without a folder they stay in memory as they are."""

    def __init__(self, folder: str | Path | None) -> None:
        self.folder = None if folder is None else Path(folder).absolute()
        self._in_memory: dict[str, Entry] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it within the block."""
        if self.folder is None:
            yield
            return
        with blaming(self.folder):
            self.folder.mkdir(exist_ok=True)
        try:
            with claimed(self.folder, lock_file=self.folder / ".lock"):
                yield
        finally:
            self.close()

    def path(self, name: str) -> Path | None:
        """The file of an entry, or None in memory."""
        return None if self.folder is None else self.folder / f"{name}{_SUFFIX}"

    def names(self) -> set[str]:
        if self.folder is None:
            return set(self._in_memory)
        return {path.name.removesuffix(_SUFFIX) for path in self.folder.glob(f"*{_SUFFIX}")}

    def put(self, name: str, entry: Entry) -> None:
        """Keep an entry. Its file is either whole or absent."""
        path = self.path(name)
        if path is None:
            self._in_memory[name] = entry
            return
        with replacing(path, tidy=False) as stream:
            stream.write(entry.to_bytes())

    def get(self, name: str, *prefixes: str) -> Entry:
        """An entry, with at least the arrays whose names start with one of the ``prefixes``; by default, all."""
        path = self.path(name)
        return self._in_memory[name] if path is None else Entry.read(path, *prefixes)

    def refuse_other_runs(self, kind: str, own: str) -> None:
        """Fail if there are entries of this ``kind``, and none is of the run with the fingerprint ``own``."""
        runs = {name.split("-")[1] for name in self.names() if name.startswith(f"{kind}-")}
        if runs and own not in runs:
            raise SccnfError(
                f"cannot resume from {self.folder}: that run had another model, guide, table or options. "
                "Repeat its command, or leave out --resume to start again"
            )

    def check_room(self, size: int, memory_bytes: int, advice: str) -> None:
        """Refuse at once results of ``size`` bytes that would run out of room only hours later."""
        need = f"the results would take {size / 2**30:.1f} GiB"
        if self.folder is None:
            if size > memory_bytes:
                limit = f"{memory_bytes / 2**30:.3g}"
                raise SccnfError(f"{need}, past the limit of {limit} in memory: give a `checkpoint` folder{advice}")
            return
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise SccnfError(f"{need}, but {self.folder} has only {free / 2**30:.1f} free: make room{advice}")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._in_memory.pop(name, None)
            if path := self.path(name):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        """Remove what killed writers left, and the folder if that empties it."""
        if self.folder is not None:
            with suppress(OSError):  # it is not empty, or another member of the process group has just removed it
                remove_abandoned(self.folder, rf".*{re.escape(_SUFFIX)}")
                self.folder.rmdir()

    def clear(self) -> None:
        """Remove the entries of every run. Other files stay."""
        self.remove(self.names())
        self.close()
