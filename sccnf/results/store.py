"""Where the pieces of a table and their answers wait, in memory or in a folder that outlives a kill.

A *parcel* is the bytes of an npz file with a JSON header, and so carries its own checksums.
"""

import hashlib
import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sccnf.errors import SccnfError
from sccnf.files.atomic import blaming, remove_abandoned, replacing
from sccnf.files.table import Array

_SUFFIX = ".sccnf-part"
MOST_IN_MEMORY = 8 * 2**30
_PARCEL_FORMAT = 1


def fingerprint(*facts: object) -> str:
    """Names the parcels of a run, so that only the very same run takes them up."""
    return hashlib.sha256(repr((_PARCEL_FORMAT, *facts)).encode()).hexdigest()[:24]


def pack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    stream = io.BytesIO()
    text = json.dumps({"header": header, "names": list(arrays)}).encode()
    np.savez(stream, np.frombuffer(text, np.uint8), *arrays.values())
    return stream.getvalue()


def unpack(parcel: bytes | Path, *prefixes: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Only the arrays whose names start with one of the ``prefixes`` are read; by default, all."""
    try:
        with np.load(io.BytesIO(parcel) if isinstance(parcel, bytes) else parcel) as members:
            front = json.loads(members["arr_0"].tobytes())
            names = enumerate(front["names"], 1)
            return front["header"], {name: members[f"arr_{k}"] for k, name in names if name.startswith(prefixes or "")}
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        place = parcel if isinstance(parcel, Path) else "a part of the checkpoint"
        raise SccnfError(f"{place} is damaged or gone: delete it and repeat the run") from error


class Store:
    def __init__(self, folder: str | Path | None) -> None:
        self.folder, self._kept = None if folder is None else Path(folder).absolute(), dict[str, bytes]()
        if self.folder is not None:
            with blaming(self.folder):
                self.folder.mkdir(exist_ok=True)

    def path(self, name: str) -> Path | None:
        return self.folder and self.folder / f"{name}{_SUFFIX}"

    def names(self) -> set[str]:
        if self.folder is None:
            return set(self._kept)
        return {path.name.removesuffix(_SUFFIX) for path in self.folder.glob(f"*{_SUFFIX}")}

    def put(self, name: str, parcel: bytes) -> None:
        if (path := self.path(name)) is None:
            self._kept[name] = parcel
            return
        with replacing(path, tidy=False) as stream:
            stream.write(parcel)

    def find(self, name: str) -> bytes | Path:
        return self.path(name) or self._kept[name]

    def read(self, name: str) -> bytes:
        try:
            return found if isinstance(found := self.find(name), bytes) else found.read_bytes()
        except OSError as error:
            raise SccnfError(f"cannot read {self.path(name)}: {error.strerror}") from error

    def refuse_other_runs(self, kind: str, own: str) -> None:
        runs = {name.split("-")[1] for name in self.names() if name.startswith(f"{kind}-")}
        if runs and own not in runs:
            raise SccnfError(
                f"cannot resume from {self.folder}: that run had another model, guide, table or options. "
                "Repeat its command, or leave out --resume to start again"
            )

    def check_room(self, size: int, advice: str) -> None:
        """Refuse at once what would fail only hours later."""
        need = f"the results would take {size / 2**30:.1f} GiB"
        if self.folder is None and size > MOST_IN_MEMORY:
            raise SccnfError(f"{need}, past the limit of 8 in memory: give a `checkpoint` folder{advice}")
        if self.folder is not None and size > (free := shutil.disk_usage(self.folder).free):
            raise SccnfError(f"{need}, but {self.folder} has only {free / 2**30:.1f} free: make room{advice}")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._kept.pop(name, None)
            if path := self.path(name):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        """Remove what killed writers left, and the folder if that empties it."""
        if self.folder is not None:
            remove_abandoned(self.folder, rf".*{re.escape(_SUFFIX)}")
            with suppress(OSError):
                self.folder.rmdir()

    def clear(self) -> None:
        """The work of every run goes. Files that are not ours stay."""
        self.remove(self.names())
        self.close()
