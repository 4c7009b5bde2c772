"""Running a function as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Call ``function`` as it is a few times, then record it, and from then on replay the recording.

    The function must do the same work on the same shapes each time, and read nothing back from the GPU.
    Python numbers in it are frozen by the recording; random numbers stay fresh.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device, warm_ups: int = 2) -> None:
        self._function, self._device, self._warm_ups = function, device, warm_ups
        self._stream = torch.cuda.Stream(device)
        self._recording: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def __call__(self, *arguments: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            if self._warm_ups:
                self._warm_ups -= 1
                return self._warm_up(arguments)
            if self._recording is None:
                graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
                with torch.cuda.graph(graph, stream=self._stream):
                    self._recording = graph, inputs, self._function(*inputs)
            graph, inputs, output = self._recording
            for recorded, argument in zip(inputs, arguments, strict=True):
                recorded.copy_(argument)
            graph.replay()
            return output.clone()

    def _warm_up(self, arguments: tuple[Tensor, ...]) -> Tensor:
        """Libraries tune and allocate on first use, which must happen before recording and on its stream."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            output = self._function(*arguments)
        torch.cuda.synchronize()
        return output.clone()
