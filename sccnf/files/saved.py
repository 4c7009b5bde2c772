"""The `.sccnf` file: one safetensors file with a JSON header, a format version and a checksum."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.files.atomic import replacing

FORMAT_VERSION = 2  # since format 1, only guides have changed: they store their wiring
_HEADER_KEY = "sccnf"


@dataclass(frozen=True)
class Saved:
    """What a file holds: its ``kind`` (guide or field), JSON-ready settings, and named tensors."""

    kind: str
    settings: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    format: int = FORMAT_VERSION

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start with ``prefix``, by the rest of their names."""
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


def check_replaceable(path: str | Path | None) -> None:
    """Under a name that does not say `.sccnf`, only another saved file may be written over."""
    if path is not None and "sccnf" not in "".join(Path(path).suffixes).lower() and os.path.isfile(path):
        try:
            if os.path.getsize(path):
                read_saved(path)
        except SccnfError as error:
            raise SccnfError(f"cannot write {path}: that is another kind of file; name a .sccnf file") from error


def write_saved(path: str | Path, saved: Saved) -> None:
    """Write a file whole or not at all. The same content always gives the same bytes."""
    check_replaceable(path)
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in saved.tensors.items()
    }
    header = {"format": saved.format, "kind": saved.kind, "settings": saved.settings}
    header = json.loads(json.dumps(header))  # as a reader will see it
    header["checksum"] = checksum(header, tensors)
    with replacing(path) as stream:
        stream.write(safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header, sort_keys=True)}))


def read_saved(path: str | Path, kind: str | None = None) -> Saved:
    """Read and verify a file, which must hold a ``kind`` if one is given. No code in it is run."""
    if not Path(path).is_file():
        raise SccnfError(f"cannot read {path}: no such file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        newer, stored_checksum = header["format"] > FORMAT_VERSION, header.pop("checksum")
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SccnfError(f"{path} is not a .sccnf file, or is damaged or cut short") from error
    if newer:
        raise SccnfError(
            f"{path} has format {header['format']}, newer than this release's {FORMAT_VERSION}: upgrade sccnf"
        )
    if stored_checksum != checksum(header, tensors):
        raise SccnfError(f"{path} is damaged: its checksum does not match its contents")
    if kind is not None and header["kind"] != kind:
        raise SccnfError(f"{path} holds a {header['kind']}, but a {kind} is needed here")
    return Saved(header["kind"], header["settings"], tensors, header["format"])


def checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """A hash of a header that suits JSON, and of tensors on any device."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
