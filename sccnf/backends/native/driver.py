"""The native function that takes blocks of points through a plan.

The points are a flat list of draws × data sets, cut into rows of one ``period``: a multiple of the number of data
sets. So a block of columns has the same data in every row, and whatever reads only the data is computed once.

On a CPU the fixed inputs have a column for each of a period's. On a GPU they have one for each data set, to which
``together`` neighbouring threads belong.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from sccnf.backends.native.emit import (
    DOUBLES,
    FLAG,
    I32,
    I64,
    POINTER,
    Function,
    Module,
    Operand,
    Value,
    Variable,
    where,
)
from sccnf.backends.native.loops import cell_at, define_formula
from sccnf.backends.native.plan import CALL_FIELDS, Plan
from sccnf.backends.native.targets import Target
from sccnf.compiler.ir.routine import Formula

NAME = "drive"
_POINTERS = ("calls", "table", "constants", "scratch", "fixed", "inputs", "outputs")
_COUNTS = ("setup_calls", "all_calls", "cells", "fixed_cells", "input_cells", "output_table", "output_cells")
#: The driver's arguments, in order.
ARGUMENTS = (*_POINTERS, *_COUNTS, "period", "points", "sets", "together")


class Steps(Protocol):
    """Writes the parts of a driver that depend on where the cells are kept."""

    def fill(self, read: Callable[[Operand], Value], is_varying: bool) -> None:
        """Set the cells of the fixed inputs, or of the others. ``read`` gives the value in each of their rows."""

    def run(self, is_varying: bool) -> None:
        """The calls of the setup, or the others."""

    def emit(self, write: Callable[[Operand, Value], None]) -> None:
        """Pass on each row of the outputs with its value."""


def counts_of(plan: Plan) -> tuple[int, ...]:
    """The driver's arguments from `setup_calls` to `output_cells`."""
    return (plan.setup_calls, len(plan.calls), plan.cells, *plan.inputs, *plan.outputs)


def whole_module(formulas: Sequence[Formula], target: Target) -> Module:
    """The driver with all the formulas of one plan.

    On a CPU a call holds its function's address. On a GPU it holds a place among the ``formulas``.
    """
    module, names = Module(target), [f"formula{k}" for k in range(len(formulas))]
    for name, formula in zip(names, formulas, strict=True):
        define_formula(module, name, formula, "internal" if target.is_gpu else "")
    define_driver(module, partial(_InScratch, formulas=names))
    return module


def define_driver(module: Module, make_steps: Callable[[Function, Mapping[str, Value]], Steps]) -> None:
    """A driver whose steps are made from the function that is being written, and its arguments by name."""
    target = module.target
    kinds = [POINTER if name in _POINTERS else I64 for name in ARGUMENTS]
    with module.define(NAME, kinds, None, "ptx_kernel" if target.is_gpu else "") as function:
        given = dict(zip(ARGUMENTS, function.parameters, strict=True))
        period, points, lanes = given["period"], given["points"], function.lane_numbers()
        first, stride = function.constant(I64, 0), function.constant(I64, target.block)
        if target.is_gpu:  # each block of threads takes its turn at the columns, with a scratch of its own
            block = function.call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32, []).to("i64")
            blocks = function.call("llvm.nvvm.read.ptx.sreg.nctaid.x", I32, []).to("i64")
            thread = Value(function, I64, lanes.name)
            given["scratch"] = given["scratch"].at(block * given["cells"] * target.block + thread, "double")
            first, stride = block * target.block + thread, blocks * target.block
            lanes = function.constant(lanes.type, 0)

        def read(name: str, row_length: Value, start: Value, mask: Value | None, row: Operand) -> Value:
            return function.load(DOUBLES, given[name].at(row_length * row + start, "double"), mask, math.nan)

        def write(start: Value, mask: Value | None, row: Operand, values: Value) -> None:
            function.store(values, given["outputs"].at(points * row + start, "double"), mask)

        steps = make_steps(function, given)
        with function.loop(first, period, stride) as column:
            if target.is_gpu:  # a thread that is in this loop has a column
                is_column, width, own = None, given["sets"], column / given["together"]
                own = own - own / width * width
            else:
                is_column, width, own = lanes + column < period, period, column
            steps.fill(partial(read, "fixed", width, own, is_column), is_varying=False)
            steps.run(is_varying=False)
            with function.loop(column, points, period) as start:
                is_point = None if is_column is None else is_column & (lanes + start < points)
                steps.fill(partial(read, "inputs", points, start, is_point), is_varying=True)
                steps.run(is_varying=True)
                steps.emit(partial(write, start, is_point))
        function.finish()


class _InScratch:
    """The cells lie in the scratch memory, and the plan is read from the arguments."""

    def __init__(self, function: Function, given: Mapping[str, Value], formulas: Sequence[str]) -> None:
        self._function, self._given, self._formulas = function, given, formulas

    def fill(self, read: Callable[[Operand], Value], is_varying: bool) -> None:
        function, given = self._function, self._given
        with function.loop(0, given["input_cells" if is_varying else "fixed_cells"]) as row:
            function.store(read(row), cell_at(given["scratch"], given["fixed_cells"] + row if is_varying else row))

    def run(self, is_varying: bool) -> None:
        function, given = self._function, self._given
        counter = Variable(given["setup_calls"] if is_varying else function.constant(I64, 0))
        with function.while_below(counter, given["all_calls" if is_varying else "setup_calls"]) as current:
            call = given["calls"].at(current * CALL_FIELDS, "i64")
            formula, table, rows, constants, jump = (function.load(I64, call.at(k, "i64")) for k in range(CALL_FIELDS))
            table, constants = given["table"].at(table, "i32"), given["constants"].at(constants, "double")
            arguments = [given["scratch"], table, rows, constants]
            if function.module.target.is_gpu:
                jumps = Variable(function.constant(FLAG, 0))
                for number, name in enumerate(self._formulas):
                    with function.only_if(formula.equals(number)):
                        jumps.set(function.call(name, FLAG, arguments))
                is_jump = jumps.get()
            else:
                is_jump = function.call(function.load(POINTER, call), FLAG, arguments)
            counter.set(current + where(is_jump, jump, 1))

    def emit(self, write: Callable[[Operand, Value], None]) -> None:
        function, given = self._function, self._given
        with function.loop(0, given["output_cells"]) as row:
            place = function.load(I32, given["table"].at(given["output_table"] + row, "i32"))
            write(row, function.load(DOUBLES, cell_at(given["scratch"], place)))
