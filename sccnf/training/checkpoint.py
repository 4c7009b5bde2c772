"""Everything that a killed training run needs to go on, in the one file format."""

import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.files.saved import Saved, read_saved, write_saved
from sccnf.process_group import current_group

_KIND = "checkpoint"


class Stateful(Protocol):
    """A module, or anything else whose state is tensors and JSON values in dicts, lists and tuples."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class Checkpoint:
    """Where and how often ``fit`` saves its progress. Call ``discard`` once the result is safely written.

    ``fit`` itself covers the optimiser, the weight average, the history and the random numbers.

    Attributes:
        path: The file; see ``beside``.
        parts: Whatever else changes during training, by name: the model, and any state of the task.
        identity: JSON-ready facts that a resumed run must share, such as its data's hash and its options.
        resume: Go on from the file if there is one. Otherwise an existing file is refused, not overwritten.
        every_seconds: The most training time that a kill can cost.
        from_format_1: Brings the state of a part up to date, if the file has format 1.
    """

    path: Path
    parts: Mapping[str, Stateful]
    identity: Mapping[str, Any]
    resume: bool = False
    every_seconds: float = 30.0
    from_format_1: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    @staticmethod
    def beside(output: str | Path) -> Path:
        return Path(f"{output}.checkpoint")

    @staticmethod
    def format_of(path: Path) -> int | None:
        """The file format of the leader's checkpoint, if it has one."""
        group = current_group()
        return group.gather(read_saved(path, _KIND).format if group.is_leader and path.exists() else None)[0]

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    def save(self, optimizer: torch.optim.Optimizer, loop: Mapping[str, Any]) -> None:
        """Only the leader of a process group keeps the file."""
        if not current_group().is_leader:
            return
        weights = weights_of(optimizer)
        device = weights[0].device
        state = {
            "loop": loop,
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "optimizer": [optimizer.state.get(weight, {}) for weight in weights],
            "random": {"cpu": torch.get_rng_state()},
        }
        if device.type == "cuda":
            state["random"] = {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state(device)}
        tensors: dict[str, Tensor] = {}
        settings = {"identity": dict(self.identity), "state": _pack(state, tensors, device)}
        write_saved(self.path, Saved(_KIND, settings, tensors))

    def restore(self, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        """Put everything back as it was saved and return the loop's own state, or None on a first run."""
        if not current_group().gather(self.path.exists())[0]:
            return None
        if not self.resume:
            raise SccnfError(
                f"an unfinished run left {self.path}: go on with --resume, or delete that file to start again"
            )
        saved = self._read()
        self._check_identity(saved.settings["identity"])
        weights = weights_of(optimizer)
        device = weights[0].device
        state = _unpack(saved.settings["state"], saved.tensors, device)
        for name, part in self.parts.items():
            own = state["parts"][name]
            if saved.format == 1 and self.from_format_1 is not None:
                own = self.from_format_1(own)
            try:
                part.load_state_dict(own)
            except RuntimeError as error:
                raise SccnfError(f"cannot resume from {self.path}: its {name} is of another release") from error
        # Not `load_state_dict`, which casts every tensor to its weight's dtype but ignores its layout.
        for weight, entries in zip(weights, state["optimizer"], strict=True):
            optimizer.state[weight] = {key: _laid_out_like(weight, entry) for key, entry in entries.items()}
        torch.set_rng_state(state["random"]["cpu"].cpu())
        if device.type == "cuda" and "cuda" in state["random"]:
            torch.cuda.set_rng_state(state["random"]["cuda"].cpu(), device)
        return state["loop"]

    def _read(self) -> Saved:
        """The leader's file, which other machines may not see."""
        group = current_group()
        saved = read_saved(self.path, _KIND) if group.is_leader else None
        content = group.share(self.path.read_bytes() if group.is_leader and group.size > 1 else b"")
        if saved is not None:
            return saved
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, self.path.name)).write_bytes(content)
            return read_saved(copy, _KIND)

    def _check_identity(self, before: Mapping[str, Any]) -> None:
        now = json.loads(json.dumps(dict(self.identity)))
        if changed := sorted(key for key in {*now, *before} if now.get(key) != before.get(key)):
            raise SccnfError(
                f"cannot resume from {self.path}: that run had other {', '.join(changed)}. "
                "Repeat its command, or delete the file to start again"
            )


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """All the tensors that an optimiser updates, in its own order."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _laid_out_like(weight: Tensor, entry: Any) -> Any:
    """Fused optimisers pair a weight's elements with their moments by position in memory."""
    if isinstance(entry, Tensor) and entry.shape == weight.shape:
        return torch.empty_like(weight, dtype=entry.dtype).copy_(entry)
    return entry


def _pack(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """Describe ``value`` in JSON, moving its tensors to ``tensors``."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name, "on_device": value.device == device}
    if isinstance(value, Mapping):
        return {"dict": [[key, _pack(item, tensors, device)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_pack(item, tensors, device) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _unpack(packed: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    match packed:
        case {"tensor": name, "on_device": on_device}:
            return tensors[name].to(device) if on_device else tensors[name]
        case {"dict": items}:
            return {key: _unpack(item, tensors, device) for key, item in items}
        case {"tuple": items}:
            return tuple(_unpack(items, tensors, device))
        case list():
            return [_unpack(item, tensors, device) for item in packed]
    return packed
