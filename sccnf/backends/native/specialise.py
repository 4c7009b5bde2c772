"""A short plan written out call by call and row by row, so that its cells become registers.

A GPU has little cache for each thread, so cells in scratch memory make it wait for its memory at every operation.
This code does the same operations in the same order, and gives the same bits. But it serves one plan alone.
"""

import math
from collections.abc import Callable, Sequence

from sccnf.backends.native import driver
from sccnf.backends.native.emit import DOUBLES, Function, Module, Operand, Value
from sccnf.backends.native.loops import ItemWriter
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.targets import Target
from sccnf.compiler.ir.routine import Formula, Instruction


def specialised_length(plan: Plan) -> float:
    """The lines of formulas that are written out; infinite if one computes an index, as no register has an address."""
    if any(_is_indexed(line) for formula in plan.formulas for line in formula):
        return math.inf
    lengths = [len(formula) for formula in plan.formulas]
    return sum(lengths[k] * rows for k, rows in plan.calls[:, [0, 2]].tolist())


def specialised_module(plan: Plan, target: Target) -> Module:
    """A driver that takes the usual arguments, and reads neither the plan nor the scratch memory from them."""
    module = Module(target)
    driver.define_driver(module, lambda function, _: _InRegisters(function, plan))
    return module


def _is_indexed(line: Instruction) -> bool:
    if line.name == "read":
        return bool(line.operands)
    return line.name in ("set", "add_to") and len(line.operands) > 1


class _InRegisters:
    def __init__(self, function: Function, plan: Plan) -> None:
        self._function, self._plan = function, plan
        self._cells = [function.allocate(DOUBLES) for _ in range(plan.cells)]
        for cell in self._cells:  # LLVM may assume anything of a value that was never set
            function.store(function.constant(DOUBLES, 0), cell)

    def fill(self, read: Callable[[Operand], Value], is_varying: bool) -> None:
        fixed, varying = self._plan.inputs
        for row, cell in enumerate(self._cells[fixed : fixed + varying] if is_varying else self._cells[:fixed]):
            self._function.store(read(row), cell)

    def run(self, is_varying: bool) -> None:
        function, plan, formulas = self._function, self._plan, list(self._plan.formulas)
        calls = (plan.calls[plan.setup_calls :] if is_varying else plan.calls[: plan.setup_calls]).tolist()
        labels = [function.new_label() for _ in range(len(calls) + 1)]
        for place, (number, table, rows, constants, jump) in enumerate(calls):
            function.mark(labels[place])
            for item in range(rows):
                writer = _KnownRow(function, formulas[number], self._cells, plan, table, item, constants)
                is_jump = writer.write_item()
                if is_jump is not None:
                    function.jump_if(is_jump, labels[place + jump])
        function.mark(labels[-1])

    def emit(self, write: Callable[[Operand, Value], None]) -> None:
        first, count = self._plan.outputs
        for row, cell in enumerate(self._plan.table[first : first + count].tolist()):
            write(row, self._function.load(DOUBLES, self._cells[cell]))


class _KnownRow(ItemWriter):
    """One ``item`` of a call whose ``table`` and ``constants`` start at these places in the plan's."""

    def __init__(
        self,
        function: Function,
        formula: Formula,
        cells: Sequence[Value],
        plan: Plan,
        table: int,
        item: int,
        constants: int,
    ) -> None:
        super().__init__(function, formula)
        self._cells, self._constants = cells, plan.constants[constants:]
        self._row = plan.table[table + item * self._columns :][: self._columns].tolist()

    def _constant(self, line: Instruction) -> Value:
        place = line.slot if line.name == "number" else self._row[self._column_of[line.slot]]
        return self._function.constant(DOUBLES, self._constants[place])

    def _address(self, slot: int, offset: tuple[int, ...]) -> Value:
        return self._cells[self._row[slot]]
