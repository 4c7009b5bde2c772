"""A routine as native code, and its launch on tensors."""

import ctypes
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.native import driver, jit
from sccnf.backends.native.emit import Module
from sccnf.backends.native.gpu import GpuCode, GpuPlan
from sccnf.backends.native.loops import define_formula
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.targets import CUDA, WARP, Target, host
from sccnf.backends.native.unroll import round_length
from sccnf.compiler.ir.matrices import TooLargeForLoops
from sccnf.compiler.ir.routine import CallBlock, Formula, Routine

_MOST_SCRATCH = 1 << 27  # doubles for one block of points; also keeps every computed index within an int32
_KEPT_SCRATCH = 1 << 21  # doubles; more than this comes fresh from the system at each launch, which is slow
_FEWEST_LANES = 4
_SHORT_ROUND = 500  # operations; these mostly wait for each other, which leaves time for twice the lanes

_LOCK = threading.Lock()
_ADDRESSES: dict[Target, dict[Formula, int]] = {}


def _addresses(formulas: Sequence[Formula], target: Target) -> list[int]:
    """Each formula is compiled once in a process, whichever routines have it."""
    with _LOCK:
        known = _ADDRESSES.setdefault(target, {})
        missing = {f"formula{k}": x for k, x in enumerate(x for x in formulas if x not in known)}
        if missing:
            module = Module(target)
            for name, formula in missing.items():
                define_formula(module, name, formula)
            known.update(zip(missing.values(), jit.load(module, list(missing)), strict=True))
        return [known[formula] for formula in formulas]


@cache
def _host_driver(target: Target) -> Callable[..., None]:
    (address,) = jit.load(driver.whole_module([], target), [driver.NAME])
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(driver.ARGUMENTS))(address)


def _solvers(routine: Routine) -> Iterator[Routine]:
    """The bodies of the repetitions that may be unrolled, at any depth."""
    for block in dict.fromkeys(run.block for run in routine.runs):
        if isinstance(block, CallBlock) and block.body is not None:
            yield from [block.body] if block.may_unroll else _solvers(block.body)


class Kernel:
    """Has the interface of ``Interpreter``, without autograd. Several threads may call it at once.

    No point's result depends on how many lanes there are, or on what the other lanes hold. Given ``gpu`` with a
    stand-in for its loader, it runs a GPU's code and layout on any device.
    """

    def __init__(self, routine: Routine, device: torch.device, gpu: GpuCode | None = None) -> None:
        self._device, self._is_gpu = device, device.type != "cpu" or gpu is not None
        if sum(x.size for x in routine.buffers) * (CUDA.block if self._is_gpu else _FEWEST_LANES) > _MOST_SCRATCH:
            raise TooLargeForLoops
        plan = Plan(routine)
        self._formulas, self._cells = list(plan.formulas), plan.cells
        self._tables = [torch.from_numpy(x) for x in (plan.calls, plan.table, plan.constants)]
        self._linked: dict[int, tuple[Tensor, Callable[..., None]]] = {}
        self._longest_round = max(map(round_length, _solvers(routine)), default=0)
        self._sizes = {key: x.size for key, x in routine.outputs.items()}
        self._counts = driver.counts_of(plan)
        if self._is_gpu:
            self._on_gpu = GpuPlan(plan, device, gpu or GpuCode())

    def __call__(self, inputs: Mapping[Hashable, Tensor], fixed: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        draws = _broadcast_length([x.shape[1] for x in inputs.values()])
        sets = _broadcast_length([x.shape[-1] for x in (*inputs.values(), *fixed.values())])
        outputs = torch.empty(self._counts[-1], draws, sets, dtype=torch.float64, device=self._device)
        if outputs.numel():
            lanes = WARP if self._is_gpu else self._lanes(draws * sets)
            # Lanes wait for the slowest solve, and the draws of one data set take about as many steps.
            together = math.gcd(draws, lanes) if self._longest_round else 1
            by_draw = self._joined([x.expand(-1, draws, sets) for x in inputs.values()])
            if together > 1:
                by_draw = by_draw.unflatten(1, (-1, together)).mT.contiguous()
            if self._is_gpu:
                by_set = self._joined([x.expand(-1, sets) for x in fixed.values()])
                self._on_gpu.launch(by_set, by_draw, outputs, together)
            else:
                self._launch_on_cpu(list(fixed.values()), by_draw, outputs, together, lanes)
            if together > 1:
                outputs = outputs.view(len(outputs), -1, sets, together).mT.reshape(outputs.shape)
        return dict(zip(self._sizes, outputs.split_with_sizes(list(self._sizes.values())), strict=True))

    def _lanes(self, points: int) -> int:
        """How many points run together on a CPU."""
        lanes = host().lanes
        scratch, has_many_points = self._cells * lanes, points >= 8 * lanes
        if scratch > _KEPT_SCRATCH:
            return lanes if has_many_points and scratch <= _MOST_SCRATCH // 2 else _FEWEST_LANES
        return 2 * lanes if 0 < self._longest_round < _SHORT_ROUND and has_many_points else lanes

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        if not parts:
            return torch.empty(0, dtype=torch.float64, device=self._device)
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).contiguous()

    def _launch_on_cpu(self, fixed: list[Tensor], by_draw: Tensor, outputs: Tensor, together: int, lanes: int) -> None:
        _, draws, sets = outputs.shape
        copies = 1
        if together == 1 and sets < 8 * lanes:  # with few data sets, the lanes are filled with draws
            copies = min(draws, lanes // math.gcd(sets, lanes))
        by_set = self._joined([x[:, None, :, None].expand(-1, copies, sets, together) for x in fixed])
        calls, drive = self._linked.get(lanes) or self._link(lanes)
        tensors = (calls, *self._tables[1:], outputs.new_empty(self._cells * lanes), by_set, by_draw, outputs)
        drive(*(x.data_ptr() for x in tensors), *self._counts, copies * sets * together, draws * sets, sets, together)

    def _link(self, lanes: int) -> tuple[Tensor, Callable[..., None]]:
        """The calls with the addresses of their functions, and the driver, for this many lanes."""
        target, calls = replace(host(), lanes=lanes, block=lanes), self._tables[0].numpy().copy()
        calls[:, 0] = np.array(_addresses(self._formulas, target), np.int64)[calls[:, 0]]
        return self._linked.setdefault(lanes, (torch.from_numpy(calls), _host_driver(target)))


def _broadcast_length(lengths: Sequence[int]) -> int:
    return next((length for length in lengths if length != 1), 1)
