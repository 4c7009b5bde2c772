"""One query of a density, ready to run on the back end that suits it."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once, slices
from sccnf.backends.interpreter import Interpreter
from sccnf.backends.native.kernel import Kernel
from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import ode
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.lowering import Numerics
from sccnf.compiler.ir.matrices import Algebra, Library, Loops, TooLargeForLoops
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.routine import CallBlock, Routine, trace
from sccnf.devices import prefers_native_code

Backend = Literal["auto", "native", "torch"]
Query = Callable[..., Arrays]


class Executable:
    """With ``auto``, it is native code if the device prefers that, unless torch's library suits its large matrices."""

    def __init__(
        self,
        density: Density,
        query: Callable[[Density, Arrays], Arrays],
        shapes: Mapping[Hashable, Shape],
        fixed_shapes: Mapping[Hashable, Shape],
        effort: ode.Effort,
        device: torch.device,
        backend: Backend,
    ) -> None:
        def routine(algebra: Algebra) -> Routine:
            return trace(lambda arrays: query(density.using(Numerics(algebra, effort)), arrays), shapes, fixed_shapes)

        self._run: Kernel | Interpreter | None = None
        if backend == "native" or (backend == "auto" and prefers_native_code(device)):
            try:
                traced = routine(Loops())
                self._run = Kernel(traced, device)
            except TooLargeForLoops:
                if backend == "native":
                    raise
        self._most_points: int | None = None
        if self._run is None:
            traced = routine(Library())
            self._run = Interpreter(traced, device)
            self._most_points = sets_at_once(2 * _widest(traced), device)
        self._shapes = {key: x.shape for key, x in traced.outputs.items()}

    @property
    def is_native(self) -> bool:
        return isinstance(self._run, Kernel)

    def __call__(self, inputs: Mapping[Any, Tensor], fixed: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        flat = {key: x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]).double() for key, x in inputs.items()}
        flat_fixed = {key: x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).double() for key, x in fixed.items()}
        found = self._in_pieces(flat, flat_fixed)
        return {key: x.view(*self._shapes[key], *x.shape[1:]) for key, x in found.items()}

    def _in_pieces(self, inputs: dict[Any, Tensor], fixed: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """Torch works on whole arrays, so it takes as many points at a time as suit the cache."""
        assert self._run is not None
        draws = max((x.shape[1] for x in inputs.values()), default=1)
        sets = max(x.shape[-1] for x in (*inputs.values(), *fixed.values()))
        if self._most_points is None or draws * sets <= self._most_points:
            return self._run(inputs, fixed)
        if sets > self._most_points:
            axis, parts = -1, slices(sets, self._most_points)
            pieces = [self._in_pieces(_cut(inputs, part, -1), _cut(fixed, part, -1)) for part in parts]
        else:
            axis, parts = -2, slices(draws, self._most_points // sets)
            pieces = [self._run(_cut(inputs, part, -2), fixed) for part in parts]
        return {key: torch.cat([piece[key] for piece in pieces], axis) for key in pieces[0]}


def _cut(tensors: Mapping[Any, Tensor], part: slice, axis: int) -> dict[Any, Tensor]:
    length = part.stop - part.start
    return {key: x if x.shape[axis] == 1 else x.narrow(axis, part.start, length) for key, x in tensors.items()}


def _widest(routine: Routine) -> int:
    """The most numbers that one operation handles for each point."""
    widest = max((buffer.size for buffer in routine.varying), default=1)
    for block, start, stop, _ in routine.runs:
        inner = _widest(block.body) if isinstance(block, CallBlock) and block.body is not None else 1
        widest = max(widest, (stop - start) * inner)
    return widest
