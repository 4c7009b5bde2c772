"""How a network is run: as it is on a CPU, and in bfloat16 from a recorded graph on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sccnf.errors import SccnfError
from sccnf.fields.flow import Network
from sccnf.fields.unet import UNet
from sccnf.training.replay import Replay

MODES = ("plain", "fast", "compiled")


def accelerated(network: nn.Module, mode: str) -> Network:
    """The network as ``mode`` runs it, apart from the graph, which holds more than the network in training.

    ``plain`` is float32, one kernel at a time. ``fast`` runs a U-Net in bfloat16 on a GPU; an MLP reads
    the data itself, not pixels, and stays in float32. ``compiled`` adds ``torch.compile``.
    """
    if mode not in MODES:
        raise SccnfError(f"unknown execution mode `{mode}`: use one of {', '.join(MODES)}")
    on_gpu = next(network.parameters()).is_cuda
    run: Network = torch.compile(network, dynamic=False) if mode == "compiled" else network
    if mode == "plain" or not (on_gpu and isinstance(network, UNet) and torch.cuda.is_bf16_supported(False)):
        return run

    def in_bfloat16(x: Tensor, noise_code: Tensor, condition: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):  # a cache cannot be recorded
            return run(x, noise_code, condition)

    return in_bfloat16


class Recorded:
    """A frozen network on a GPU, replayed as a graph. A batch smaller than the recorded one is padded."""

    def __init__(self, network: Network) -> None:
        self._network, self._rows = network, 0

    def __call__(self, x: Tensor, noise_code: Tensor, condition: Tensor) -> Tensor:
        rows = len(x)
        if not self._rows / 8 < rows <= self._rows:
            self._replay, self._rows = Replay(self._network, x.device, warm_ups=1), rows
        arguments = (x, noise_code, condition)
        padded = (torch.cat([part, part.new_zeros(self._rows - rows, *part.shape[1:])]) for part in arguments)
        return self._replay(*padded)[:rows]


@contextmanager
def convolutions(*, tuned: bool = False, exact: bool = False) -> Iterator[None]:
    """Let cuDNN time its algorithms, or keep it from rounding float32 to TF32, within the block."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = tuned, cudnn.allow_tf32 and not exact
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = before


@contextmanager
def enough_memory(remedy: str) -> Iterator[None]:
    """Turn a GPU's lack of memory within the block into an error that suggests the ``remedy``."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SccnfError(f"the GPU is out of memory: try {remedy}") from error
