"""The torch back end: it runs any routine, one tensor operation for each line of a formula.

It is the reference for native code, and serves autograd, large matrices and GPUs. A buffer is a float64 tensor
shaped (cells, draws, data sets); either of the last two has length 1 where the values do not vary along it.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.torch_functions import MATRIX_FUNCTIONS, call_scalar
from sccnf.compiler.frontend.program import Ints
from sccnf.compiler.ir.arrays import Buffer
from sccnf.compiler.ir.routine import Access, CallBlock, LoopBlock, Routine, Run
from sccnf.devices import add_at

_FEWEST_RUNNING = 0.7  # once no more than this share of a repetition's points goes on, the others are dropped


class Interpreter:
    """A routine on one device."""

    def __init__(self, routine: Routine, device: torch.device) -> None:
        self.routine, self.device = routine, device
        self._runs = [*routine.setup, *routine.runs]
        self._tables: dict[Hashable, Any] = {}
        self._bodies = {
            block: Interpreter(block.body, device)
            for block in {run.block for run in self._runs}
            if isinstance(block, CallBlock) and block.body is not None
        }
        last_use: dict[Buffer, int] = {}
        for number, run in enumerate(self._runs):
            block = run.block
            for access in block.accesses if isinstance(block, LoopBlock) else block.operands:
                last_use[access.buffer] = number
        self._spent: dict[int, list[Buffer]] = {}
        for buffer in last_use.keys() - {x.buffer for x in routine.outputs.values()}:
            self._spent.setdefault(last_use[buffer], []).append(buffer)

    def __call__(self, inputs: Mapping[Hashable, Tensor], fixed: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
        """``inputs`` and the results are (cells, draws, sets). ``fixed`` ones are (cells, sets), and are in order."""
        given = {self.routine.fixed_inputs[key].buffer: x[:, None] for key, x in fixed.items()}
        return self._evaluate(inputs, given, first_run=0)

    def _execute(self, numbers: range, memory: "_Memory") -> None:
        for number in numbers:
            run = self._runs[number]
            if isinstance(run.block, LoopBlock):
                self._loop(run.block, run, memory)
            else:
                self._call(run.block, run, memory)
            for buffer in self._spent.get(number, ()):
                memory.tensors.pop(buffer, None)

    def _evaluate(
        self, inputs: Mapping[Any, Tensor], known: Mapping[Buffer, Tensor], first_run: int
    ) -> dict[Hashable, Tensor]:
        """The outputs, given the buffers that are ``known`` before one of the runs."""
        given = {**known, **{self.routine.inputs[key].buffer: x for key, x in inputs.items()}}
        draws, sets = np.broadcast_shapes(*(x.shape[1:] for x in given.values()))
        memory = _Memory(given, self.routine, draws, sets, self.device)
        self._execute(range(first_run, len(self._runs)), memory)
        found = {}
        for key, x in self.routine.outputs.items():
            values = memory.read(x.buffer, self._selector(key, x.cells.reshape(-1), True))
            found[key] = values.expand(x.size, draws, sets)
        return found

    def _selector(self, key: Hashable, cells: Ints, may_be_view: bool) -> slice | Tensor:
        """A slice where the cells are consecutive or all the same."""
        if key not in self._tables:
            steps = np.diff(cells)
            if len(cells) and not steps.any():
                cells = cells[:1]
            if len(cells) and may_be_view and (len(cells) == 1 or (steps == 1).all()):
                self._tables[key] = slice(int(cells[0]), int(cells[-1]) + 1)
            else:
                self._tables[key] = self._tensor(cells)
        return self._tables[key]

    def _read(self, access: Access, run: Run, memory: "_Memory") -> Tensor:
        """Shaped (1 or items, *cells of an item, draws, sets). A recursion copies, as its buffers still change."""
        cells = access.cells[run.start : run.stop]
        key = (access, run.start)
        if cells.ndim > 1 and self._once((*key, "is shared"), lambda: bool((cells == cells[:1]).all())):
            cells = cells[:1]
        values = memory.read(access.buffer, self._selector(key, cells.reshape(-1), not run.is_recursive))
        if cells.ndim == 1:
            return values
        return values.expand(cells.size, -1, -1).reshape(*cells.shape, *values.shape[1:])

    def _write(self, access: Access, run: Run, values: Tensor, memory: "_Memory") -> None:
        cells = access.cells[run.start : run.stop].reshape(-1)
        selector = self._selector((access, run.start), cells, not run.is_recursive)
        values = values.expand(len(cells), -1, -1)
        if len(cells) > 1 and (selector.stop - selector.start if isinstance(selector, slice) else len(selector)) == 1:
            values = values.sum(0, keepdim=True)
        memory.add(access.buffer, selector, values)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self.device)

    def _once(self, key: Hashable, make: Any) -> Any:
        if key not in self._tables:
            self._tables[key] = make()
        return self._tables[key]

    def _loop(self, block: LoopBlock, run: Run, memory: "_Memory") -> None:
        constants = self._once(block, lambda: [self._tensor(x)[:, None, None] for x in block.constants])
        values: list[Tensor] = []
        for line in block.formula:
            operands = [values[k] for k in line.operands]
            if line.name in ("number", "table"):
                values.append(
                    constants[line.slot] if line.name == "number" else constants[line.slot][run.start : run.stop]
                )
            elif line.name == "read" and operands:
                values.append(
                    memory.look_up(block.accesses[line.slot].buffer, self._moved(block, line.slot, run, operands[0]))
                )
            elif line.name == "read":
                values.append(self._read(block.accesses[line.slot], run, memory))
            elif line.name in ("set", "add_to") and len(operands) > 1:
                cells = self._moved(block, line.slot, run, operands[1])
                memory.scatter(block.accesses[line.slot].buffer, cells, operands[0].double())
            elif line.name in ("set", "add_to"):
                self._write(block.accesses[line.slot], run, operands[0].double(), memory)
            else:
                values.append(call_scalar(line.name, operands))

    def _moved(self, block: LoopBlock, slot: int, run: Run, offset: Tensor) -> Tensor:
        cells = self._once((block, slot), lambda: self._tensor(block.accesses[slot].cells))
        return cells[run.start : run.stop, None, None] + offset.long()

    def _call(self, block: CallBlock, run: Run, memory: "_Memory") -> None:
        operands = [self._read(access, run, memory) for access in block.operands]
        count = run.stop - run.start
        if block.body is None:
            results = [MATRIX_FUNCTIONS[block.name](*operands)]
            results[0] = results[0].expand(count, *results[0].shape[1:])
        else:  # every item, draw and data set becomes a point of its own
            shape = (count, *np.broadcast_shapes(*(x.shape[-2:] for x in operands)))
            by_point = [x.unsqueeze(1).flatten(1, -3).movedim(1, 0).expand(-1, *shape).flatten(1) for x in operands]
            state = self._bodies[block].repeat(by_point[: len(block.results)], by_point[len(block.results) :])
            results = [x.view(len(x), *shape).movedim(0, 1) for x in state]
        for access, result in zip(block.results, results, strict=True):
            self._write(access, run, result.flatten(0, -3), memory)

    def repeat(self, state: list[Tensor], fixed: list[Tensor]) -> list[Tensor]:
        """Apply the routine until the state's first array is 0 at every point. Tensors are (cells, points)."""
        points = torch.arange(state[0].shape[1], device=self.device)
        buffers = [x.buffer for x in self.routine.fixed_inputs.values()]
        given = {buffer: x[:, None] for buffer, x in zip(buffers, fixed, strict=True)}
        memory = _Memory(given, self.routine, 1, len(points), self.device)
        self._execute(range(len(self.routine.setup)), memory)
        known = memory.tensors
        finished: list[list[Tensor]] = []
        while running := int((is_running := state[0][0] != 0).sum()):
            if running <= _FEWEST_RUNNING * len(points):
                finished.append([x[..., ~is_running] for x in (points, *state)])
                points, *state = (x[..., is_running] for x in (points, *state))
                known = {buffer: x if x.shape[-1] == 1 else x[..., is_running] for buffer, x in known.items()}
                is_running = is_running[is_running]
            new = self._evaluate({k: x[:, None] for k, x in enumerate(state)}, known, len(self.routine.setup))
            state = [torch.where(is_running, new[k][:, 0], old) for k, old in enumerate(state)]
        points, *state = (torch.cat(parts, -1) for parts in zip(*finished, [points, *state], strict=True))
        return [x[:, points.argsort()] for x in state] if finished else state


class _Memory:
    """The buffers of one evaluation. One that a single write fills is that write's tensor, with no copy."""

    def __init__(
        self, given: dict[Buffer, Tensor], routine: Routine, draws: int, sets: int, device: torch.device
    ) -> None:
        self.tensors, self._routine, self._draws, self._sets, self._device = given, routine, draws, sets, device

    def _full(self, buffer: Buffer) -> Tensor:
        if buffer not in self.tensors:
            draws = self._draws if buffer in self._routine.varying else 1
            self.tensors[buffer] = torch.zeros(buffer.size, draws, self._sets, dtype=torch.float64, device=self._device)
        return self.tensors[buffer]

    def read(self, buffer: Buffer, cells: slice | Tensor) -> Tensor:
        values = self._full(buffer)
        return values[cells] if isinstance(cells, slice) else values.index_select(0, cells)

    def look_up(self, buffer: Buffer, cells: Tensor) -> Tensor:
        return self._full(buffer).take_along_dim(cells, 0)

    def add(self, buffer: Buffer, cells: slice | Tensor, values: Tensor) -> None:
        if isinstance(cells, Tensor):
            target = self._full(buffer)
            add_at(target, cells, values.expand(-1, *target.shape[1:]))
        elif len(values) == buffer.size and len(buffer.writers) == 1 and buffer not in self.tensors:
            self.tensors[buffer] = values
        else:
            self._full(buffer)[cells] += values

    def scatter(self, buffer: Buffer, cells: Tensor, values: Tensor) -> None:
        target = self._full(buffer)
        shape, points = (len(cells), *target.shape[1:]), target[0].numel()
        places = cells * points + torch.arange(points, device=self._device).view(shape[1:])
        add_at(target.view(-1), places.flatten(), values.expand(shape).flatten())
