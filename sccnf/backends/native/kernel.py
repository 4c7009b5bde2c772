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
from sccnf.backends.native.loops import define_formula
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.targets import CUDA, Target, host
from sccnf.backends.native.unroll import round_length
from sccnf.compiler.ir.matrices import TooLargeForLoops
from sccnf.compiler.ir.routine import CallBlock, Formula, Routine

_MOST_SCRATCH = 1 << 27  # doubles for one block of points; also keeps every place within an int32
_SHORT_ROUND = 500  # operations; these mostly wait for each other, which leaves time for twice the lanes
_GPU_SCRATCH = 1 << 28  # doubles for all blocks that run at once
_GPU_POINTS = 1 << 17  # that keep a large GPU busy

_LOCK = threading.Lock()
_ADDRESSES: dict[Target, dict[Formula, int]] = {}


def whole_module(formulas: Sequence[Formula], target: Target) -> Module:
    """The driver with all the formulas of one plan."""
    module, names = Module(target), [f"formula{k}" for k in range(len(formulas))]
    for name, formula in zip(names, formulas, strict=True):
        define_formula(module, name, formula, "internal" if target.is_gpu else "")
    driver.define_driver(module, names)
    return module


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
    (address,) = jit.load(whole_module([], target), [driver.NAME])
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(driver.ARGUMENTS))(address)


def _solvers(routine: Routine) -> Iterator[Routine]:
    """The bodies of the repetitions that may be unrolled, at any depth."""
    for block in dict.fromkeys(run.block for run in routine.runs):
        if isinstance(block, CallBlock) and block.body is not None:
            yield from [block.body] if block.may_unroll else _solvers(block.body)


class Kernel:
    """Has the interface of ``Interpreter``, without autograd. Several threads may call it at once."""

    def __init__(self, routine: Routine, device: torch.device) -> None:
        self._device, self._target = device, host() if device.type == "cpu" else CUDA
        rounds = [round_length(body) for body in _solvers(routine)]
        self._has_solver = bool(rounds) and not self._target.is_gpu
        if self._has_solver and max(rounds) < _SHORT_ROUND:
            self._target = replace(self._target, lanes=2 * self._target.lanes, block=2 * self._target.block)
        plan = Plan(routine, self._target.block)
        if plan.cells * self._target.block > _MOST_SCRATCH:
            raise TooLargeForLoops
        if self._target.is_gpu:
            from sccnf.backends.native.cuda import Kernel as GpuKernel

            self._on_gpu = GpuKernel(whole_module(list(plan.formulas), CUDA), driver.NAME, device)
        else:
            plan.calls[:, 0] = np.array(_addresses(list(plan.formulas), self._target), np.int64)[plan.calls[:, 0]]
        self._tables = [torch.from_numpy(x).to(device) for x in (plan.calls, plan.table, plan.constants)]
        self._cells, self._sizes = plan.cells, {key: x.size for key, x in routine.outputs.items()}
        fixed, inputs = (sum(x.size for x in xs.values()) for xs in (routine.fixed_inputs, routine.inputs))
        self._counts = (plan.setup_calls, len(plan.calls), plan.cells, fixed, inputs, *plan.outputs)

    def __call__(self, inputs: Mapping[Hashable, Tensor], fixed: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        draws = max((x.shape[1] for x in inputs.values()), default=1)
        counts = [x.shape[-1] for x in (*inputs.values(), *fixed.values())]
        sets = max(counts) if min(counts) else 0
        outputs = torch.empty(self._counts[-1], draws, sets, dtype=torch.float64, device=self._device)
        by_draw = self._joined([x.expand(-1, draws, sets) for x in inputs.values()])
        together = math.gcd(draws, self._target.block)
        if outputs.numel() and self._has_solver and together > 1:
            # Lanes wait for the slowest solve, and the draws of one data set take about as many steps.
            by_set = self._joined([x[..., None].expand(-1, sets, together) for x in fixed.values()])
            by_draw = by_draw.unflatten(1, (-1, together)).mT.contiguous()
            self._launch([by_set, by_draw, outputs], sets * together, draws * sets)
            outputs = outputs.view(len(outputs), -1, sets, together).mT.reshape(outputs.shape)
        elif outputs.numel():
            copies = self._copies(draws, sets)
            by_set = self._joined([x[:, None].expand(-1, copies, sets) for x in fixed.values()])
            self._launch([by_set, by_draw, outputs], copies * sets, draws * sets)
        return dict(zip(self._sizes, outputs.split(list(self._sizes.values())), strict=True))

    def _copies(self, draws: int, sets: int) -> int:
        """How many draws of each data set run side by side. With few data sets, the lanes are filled with draws."""
        block = self._target.block
        if self._target.is_gpu:
            return min(draws, -(-_GPU_POINTS // sets))
        return 1 if sets >= 8 * block else min(draws, block // math.gcd(sets, block))

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        if not parts:
            return self._tables[-1]  # it is never read
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).contiguous()

    def _launch(self, tensors: Sequence[Tensor], period: int, points: int) -> None:
        block, blocks = self._target.block, 1
        if self._target.is_gpu:
            blocks = min(-(-period // block), max(1, _GPU_SCRATCH // (self._cells * block)))
        scratch = torch.empty(blocks * self._cells * block, dtype=torch.float64, device=self._device)
        pointers = [x.data_ptr() for x in (*self._tables, scratch, *tensors)]
        if self._target.is_gpu:
            self._on_gpu.launch(blocks, *pointers, *self._counts, period, points)
        else:
            _host_driver(self._target)(*pointers, *self._counts, period, points)
