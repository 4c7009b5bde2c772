"""The processes that `torchrun` started on one job. Without it, the process group is this process alone.

Every member must make the same calls in the same order.
"""

import atexit
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.launch import ALONE, is_launched

_FIRST_WAIT = timedelta(minutes=5)
_PATIENCE = timedelta(days=7)  # one member may finish its share long before another; a dead one shows at once


class ProcessGroupError(SccnfError):
    """Another member has stopped."""


@dataclass(frozen=True)
class ProcessGroup:
    """This process's ``rank`` among ``size`` members, and torch's handle on their ``group``."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, content: bytes, source: int = 0) -> bytes:
        """The ``content`` that one member gives."""
        if self.size == 1:
            return content
        length = torch.tensor(len(content), device=HOST)
        with _in_contact():
            dist.broadcast(length, source, self.group)
            buffer = np.frombuffer(content, np.uint8).copy() if self.rank == source else np.empty(int(length), np.uint8)
            dist.broadcast(torch.from_numpy(buffer), source, self.group)
        return buffer.tobytes()

    def gather(self, value: Any) -> list[Any]:
        """Every member's value, which must suit JSON."""
        return [json.loads(self.share(json.dumps(value).encode(), source)) for source in range(self.size)]

    def wait(self) -> None:
        """Return once every member has come this far."""
        self.gather(None)

    def mean(self, *numbers: float) -> Sequence[float]:
        """The mean of each number over all members."""
        if self.size == 1:
            return numbers
        return (self.sum(torch.tensor(numbers, dtype=torch.float64, device=HOST)) / self.size).tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all members, in place."""
        if self.size > 1:
            with _in_contact():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    @torch.no_grad()
    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with the leader's."""
        if self.size == 1:
            return
        for tensor in tensors:
            own = tensor.detach().clone(memory_format=torch.contiguous_format)
            tensor.copy_(self.sum(own if self.is_leader else own.zero_()))


@cache
def current_group() -> ProcessGroup:
    """The process group of this job. The first call waits for all members to join."""
    if not is_launched():
        return ProcessGroup()
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    try:
        if not dist.is_initialized():
            dist.init_process_group(backend, timeout=_FIRST_WAIT)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        dist.monitored_barrier(dist.new_group(timeout=_FIRST_WAIT, backend="gloo"), _FIRST_WAIT)
        group = dist.new_group(timeout=_PATIENCE, backend=backend)
    except RuntimeError as error:
        raise ProcessGroupError(
            f"the other processes that torchrun started did not join this job. Make the same calls in all of them, "
            f"or set {ALONE}=1 for each to work alone ({str(error).splitlines()[0]})"
        ) from error
    return ProcessGroup(dist.get_rank(), dist.get_world_size(), group)


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProcessGroupError(
            f"lost contact with another process of this job: {str(error).splitlines()[0]}"
        ) from error
