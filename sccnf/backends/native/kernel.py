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

from sccnf.backends.native import cuda, driver, jit
from sccnf.backends.native.emit import Module
from sccnf.backends.native.loops import define_formula
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.targets import CUDA, Target, host
from sccnf.backends.native.unroll import round_length
from sccnf.compiler.ir.matrices import TooLargeForLoops
from sccnf.compiler.ir.routine import CallBlock, Formula, Routine

_MOST_SCRATCH = 1 << 27  # doubles for one block of points; also keeps every computed index within an int32
_KEPT_SCRATCH = 1 << 21  # doubles; more than this comes fresh from the system at each launch, which is slow
_FEWEST_LANES = 4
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
    """Has the interface of ``Interpreter``, without autograd. Several threads may call it at once.

    No point's result depends on how many lanes there are, or on what the other lanes hold. A stand-in for the
    ``gpu`` runs a GPU's code and layout on any device.
    """

    def __init__(self, routine: Routine, device: torch.device, gpu: type[cuda.Kernel] | None = None) -> None:
        self._device, self._is_gpu = device, device.type != "cpu" or gpu is not None
        if sum(x.size for x in routine.buffers) * (CUDA.block if self._is_gpu else _FEWEST_LANES) > _MOST_SCRATCH:
            raise TooLargeForLoops
        plan = Plan(routine)
        self._formulas, self._cells = list(plan.formulas), plan.cells
        self._tables = [torch.from_numpy(x).to(device) for x in (plan.calls, plan.table, plan.constants)]
        self._linked: dict[int, tuple[Tensor, Callable[..., None]]] = {}
        self._longest_round = max(map(round_length, _solvers(routine)), default=0)
        self._sizes = {key: x.size for key, x in routine.outputs.items()}
        fixed, inputs = (sum(x.size for x in xs.values()) for xs in (routine.fixed_inputs, routine.inputs))
        self._counts = (plan.setup_calls, len(plan.calls), plan.cells, fixed, inputs, *plan.outputs)
        if self._is_gpu:
            self._on_gpu = (gpu or cuda.Kernel)(whole_module(self._formulas, CUDA), driver.NAME, device)

    def __call__(self, inputs: Mapping[Hashable, Tensor], fixed: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        draws = _broadcast_length([x.shape[1] for x in inputs.values()])
        sets = _broadcast_length([x.shape[-1] for x in (*inputs.values(), *fixed.values())])
        outputs = torch.empty(self._counts[-1], draws, sets, dtype=torch.float64, device=self._device)
        if outputs.numel():
            block = self._block(draws * sets)
            by_draw = self._joined([x.expand(-1, draws, sets) for x in inputs.values()])
            together = math.gcd(draws, block)
            if self._longest_round and together > 1:
                # Lanes wait for the slowest solve, and the draws of one data set take about as many steps.
                by_set = self._joined([x[..., None].expand(-1, sets, together) for x in fixed.values()])
                by_draw = by_draw.unflatten(1, (-1, together)).mT.contiguous()
                self._launch([by_set, by_draw, outputs], block, sets * together, draws * sets)
                outputs = outputs.view(len(outputs), -1, sets, together).mT.reshape(outputs.shape)
            else:
                copies = self._copies(draws, sets, block)
                by_set = self._joined([x[:, None].expand(-1, copies, sets) for x in fixed.values()])
                self._launch([by_set, by_draw, outputs], block, copies * sets, draws * sets)
        return dict(zip(self._sizes, outputs.split_with_sizes(list(self._sizes.values())), strict=True))

    def _block(self, points: int) -> int:
        """How many points run together."""
        if self._is_gpu:
            return CUDA.block
        lanes = host().lanes
        scratch, has_many_points = self._cells * lanes, points >= 8 * lanes
        if scratch > _KEPT_SCRATCH:
            return lanes if has_many_points and scratch <= _MOST_SCRATCH // 2 else _FEWEST_LANES
        return 2 * lanes if 0 < self._longest_round < _SHORT_ROUND and has_many_points else lanes

    def _copies(self, draws: int, sets: int, block: int) -> int:
        """How many draws of each data set run side by side. With few data sets, the lanes are filled with draws."""
        if self._is_gpu:
            return min(draws, -(-_GPU_POINTS // sets))
        return 1 if sets >= 8 * block else min(draws, block // math.gcd(sets, block))

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        if not parts:
            return self._tables[-1]  # it is never read
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).contiguous()

    def _launch(self, tensors: Sequence[Tensor], block: int, period: int, points: int) -> None:
        blocks = 1
        if self._is_gpu:
            blocks = min(-(-period // block), max(1, _GPU_SCRATCH // max(1, self._cells * block)))
        scratch = torch.empty(blocks * self._cells * block, dtype=torch.float64, device=self._device)
        arguments = [*(x.data_ptr() for x in (*self._tables[1:], scratch, *tensors)), *self._counts, period, points]
        if self._is_gpu:
            self._on_gpu.launch(blocks, self._tables[0].data_ptr(), *arguments)
        else:
            calls, drive = self._linked.get(block) or self._link(block)
            drive(calls.data_ptr(), *arguments)

    def _link(self, lanes: int) -> tuple[Tensor, Callable[..., None]]:
        """The calls with the addresses of their functions, and the driver, for this many lanes."""
        target, calls = replace(host(), lanes=lanes, block=lanes), self._tables[0].numpy().copy()
        calls[:, 0] = np.array(_addresses(self._formulas, target), np.int64)[calls[:, 0]]
        return self._linked.setdefault(lanes, (torch.from_numpy(calls), _host_driver(target)))


def _broadcast_length(lengths: Sequence[int]) -> int:
    return next((length for length in lengths if length != 1), 1)
