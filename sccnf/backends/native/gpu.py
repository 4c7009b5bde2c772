"""A plan on a GPU: which code runs it, and on how many threads.

General code serves every plan with the same formulas, and so every size of a model. Specialised code serves one plan,
and is many times as fast. Both give the same bits, so the choice between them changes no result.
"""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.batching import most_gpu_blocks
from sccnf.backends.native import cuda, driver
from sccnf.backends.native.emit import Module
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.specialise import specialised_length, specialised_module
from sccnf.backends.native.targets import CUDA

# Specialised code compiles in about 0.15 ms a line. Past either of these, the time grows much faster than the length.
_MOST_LINES, _MOST_INPUTS = 12_000, 128
_AS_QUICK_TO_COMPILE = 20  # lines of specialised code for each of the formulas' own
_POINTS_TO_PAY = 10**8  # by then general code has lost as much time as specialising takes
_TYPICAL_ROUNDS = 20  # of a repetition

_LOCK = threading.Lock()
_LOADED: dict[object, cuda.Kernel] = {}
_FIRST_PLANS: dict[Hashable, Hashable] = {}


@dataclass(frozen=True)
class GpuCode:
    """Tests may load modules in another way, and say whether to ``specialise`` wherever that is possible."""

    loader: type[cuda.Kernel] = cuda.Kernel
    specialise: bool | None = None


class GpuPlan:
    """A short plan is specialised at once if it is the first with its formulas, since some code must then be compiled
    anyway. Otherwise the model has several sizes, and each is specialised when it has had enough points."""

    def __init__(self, plan: Plan, device: torch.device, code: GpuCode) -> None:
        self._plan, self._device, self._loader = plan, device, code.loader
        self._tables = [torch.from_numpy(x).to(device) for x in (plan.calls, plan.table, plan.constants)]
        self._points, self._points_to_specialise = 0, _points_to_specialise(plan, code.specialise)
        self._kernels: dict[bool, cuda.Kernel] = {}

    def launch(self, fixed: Tensor, inputs: Tensor, outputs: Tensor, together: int) -> None:
        """As many draws of each data set run side by side as keep the GPU busy and leave room for their scratch."""
        _, draws, sets = outputs.shape
        self._points += draws * sets
        is_specialised = self._points >= self._points_to_specialise
        scratch = 0 if is_specialised else self._plan.cells * CUDA.block
        most_blocks = most_gpu_blocks(8 * scratch, self._device)
        copies = min(draws // together, max(1, most_blocks * CUDA.block // (sets * together)))
        period = copies * sets * together
        blocks = min(most_blocks, -(-period // CUDA.block))
        tensors = (*self._tables, outputs.new_empty(blocks * scratch), fixed, inputs, outputs)
        sizes = (*driver.counts_of(self._plan), period, draws * sets, sets, together)
        self._kernel(is_specialised).launch(blocks, *(x.data_ptr() for x in tensors), *sizes)

    def _kernel(self, is_specialised: bool) -> cuda.Kernel:
        if is_specialised not in self._kernels:
            plan, formulas = self._plan, tuple(self._plan.formulas)
            if is_specialised:
                kernel = self._load((formulas, _layout(plan)), lambda: specialised_module(plan, CUDA))
            else:
                kernel = self._load(formulas, lambda: driver.whole_module(formulas, CUDA))
            self._kernels[is_specialised] = kernel
        return self._kernels[is_specialised]

    def _load(self, name: Hashable, write: Callable[[], Module]) -> cuda.Kernel:
        key = (name, self._device, self._loader)
        with _LOCK:
            if key not in _LOADED:
                _LOADED[key] = self._loader(write(), driver.NAME, self._device)
            return _LOADED[key]


def _points_to_specialise(plan: Plan, specialise: bool | None) -> float:
    length = specialised_length(plan)
    if specialise is not None:
        return 0 if specialise and length < math.inf else math.inf
    if length > _MOST_LINES or sum(plan.inputs) > _MOST_INPUTS:
        return math.inf
    layout = _layout(plan)
    is_first = _FIRST_PLANS.setdefault(tuple(plan.formulas), layout) == layout
    if is_first and length <= _AS_QUICK_TO_COMPILE * sum(map(len, plan.formulas)):
        return 0
    has_repetition = plan.calls[:, -1].any()
    return _POINTS_TO_PAY // _TYPICAL_ROUNDS if has_repetition else _POINTS_TO_PAY


def _layout(plan: Plan) -> Hashable:
    """All that specialised code depends on, besides the formulas."""
    return driver.counts_of(plan), plan.calls.tobytes(), plan.table.tobytes(), plan.constants.tobytes()
