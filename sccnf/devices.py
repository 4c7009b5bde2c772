"""Choosing a device, and seeding its random numbers without disturbing the caller's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sccnf.errors import SccnfError
from sccnf.launch import ALONE

HOST = torch.device("cpu")  # for what Python reads, stores or sends


def choose_device(name: str | torch.device) -> torch.device:
    """Turn ``cpu``, ``cuda``, ``cuda:1`` or ``auto`` into a device that exists here.

    Under `torchrun`, each process of a machine takes a GPU of its own.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number == "" or number.isdecimal()):
        raise SccnfError(f"unknown device `{name}`: use cpu, cuda, cuda:N or auto")
    if kind == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        number = _gpu_of_this_rank(number)
    if int(number or 0) >= torch.cuda.device_count():
        raise SccnfError(f"device `{name}` is not available: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def prefers_native_code(device: torch.device) -> bool:
    """A GPU runs torch unless the environment asks for native code, which has not yet been tested on one."""
    return device.type == "cpu" or os.environ.get("SCCNF_NATIVE_GPU") == "1"


def _gpu_of_this_rank(named: str) -> str:
    """The number of this process's GPU under `torchrun`. NCCL forbids two members of a job on one GPU."""
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if os.environ.get(ALONE) or not gpus:  # independent processes may share GPUs
        return named or str(rank % max(1, gpus))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", rank + 1))
    if ranks > gpus:
        raise SccnfError(
            f"torchrun started {ranks} processes on this machine, but torch sees {gpus} GPUs, and each process needs "
            f"its own: use --nproc-per-node {gpus}, or --device cpu"
        )
    if named and ranks > 1 and int(named) != rank:
        raise SccnfError(
            f"under torchrun each process takes the GPU of its local rank, so use `cuda`, not `cuda:{named}`, "
            "and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    return named or str(rank)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Make all random numbers in the block a function of ``seed``; ``None`` continues the global stream.

    ``Distribution.sample`` takes no generator, so the global one is borrowed and then restored.
    """
    if seed is None:
        yield
        return
    check_seed(seed)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed, device)
        yield


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:  # the CPU generator would silently drop the higher bits
        raise SccnfError(f"the seed must be between 0 and {2**32 - 1}, not {seed}")


def reseed(seed: int, device: torch.device) -> None:
    """Seed the global generators of the CPU and of ``device``."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def add_at(target: torch.Tensor, index: torch.Tensor, values: torch.Tensor, axis: int = 0) -> torch.Tensor:
    """``target[index] += values`` in place along an axis, with repeats. CUDA's ``index_add_`` is not repeatable."""
    if target.is_cuda:
        target.movedim(axis, 0).index_put_((index,), values.movedim(axis, 0), accumulate=True)
        return target
    return target.index_add_(axis, index, values)
