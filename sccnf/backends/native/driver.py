"""The native function that takes blocks of points through a plan. It is the same for every model.

The points are a flat list of draws × data sets, cut into rows of one ``period``: a multiple of the number of data
sets. So a block of columns has the same data in every row, and whatever reads only the data is computed once.
"""

import math
from collections.abc import Callable, Sequence

from sccnf.backends.native.emit import DOUBLES, FLAG, I32, I64, POINTER, Function, Module, Value, Variable, where
from sccnf.backends.native.loops import cell_at
from sccnf.backends.native.plan import CALL_FIELDS

NAME = "drive"
_POINTERS = ("calls", "table", "constants", "scratch", "fixed", "inputs", "outputs")
_COUNTS = ("setup_calls", "all_calls", "cells", "fixed_cells", "input_cells", "output_table", "output_cells")
#: The driver's arguments, in order.
ARGUMENTS = (*_POINTERS, *_COUNTS, "period", "points")


def define_driver(module: Module, formulas: Sequence[str] = ()) -> None:
    """On a CPU a call holds its function's address. On a GPU it holds a place among the module's ``formulas``."""
    target = module.target
    kinds = [POINTER if name in _POINTERS else I64 for name in ARGUMENTS]
    with module.define(NAME, kinds, None, "ptx_kernel" if target.is_gpu else "") as function:
        given = dict(zip(ARGUMENTS, function.parameters, strict=True))
        scratch, period, points = given["scratch"], given["period"], given["points"]
        lanes = function.lane_numbers()
        first, stride = function.constant(I64, 0), function.constant(I64, target.block)
        if target.is_gpu:  # each block of threads takes its turn at the columns, with a scratch of its own
            block = function.call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32, []).to("i64")
            blocks = function.call("llvm.nvvm.read.ptx.sreg.nctaid.x", I32, []).to("i64")
            thread = Value(function, I64, lanes.name)
            scratch = scratch.at(block * given["cells"] * target.block + thread, "double")
            first, stride = block * target.block + thread, blocks * target.block
            lanes = function.constant(lanes.type, 0)

        def load(source: Value, row_length: Value, start: Value, rows: Value, first_cell: Value, mask: Value) -> None:
            with function.loop(0, rows) as row:
                values = function.load(DOUBLES, source.at(row * row_length + start, "double"), mask, math.nan)
                function.store(values, cell_at(scratch, first_cell + row))

        run = _runner(function, given, scratch, formulas)
        zero = function.constant(I64, 0)
        with function.loop(first, period, stride) as column:
            is_column = lanes + column < period
            load(given["fixed"], period, column, given["fixed_cells"], zero, is_column)
            run(zero, given["setup_calls"])
            with function.loop(column, points, period) as start:
                is_point = is_column & (lanes + start < points)
                load(given["inputs"], points, start, given["input_cells"], given["fixed_cells"], is_point)
                run(given["setup_calls"], given["all_calls"])
                with function.loop(0, given["output_cells"]) as row:
                    place = function.load(I32, given["table"].at(given["output_table"] + row, "i32"))
                    values = function.load(DOUBLES, cell_at(scratch, place))
                    function.store(values, given["outputs"].at(row * points + start, "double"), is_point)
        function.finish()


def _runner(
    function: Function, given: dict[str, Value], scratch: Value, formulas: Sequence[str]
) -> Callable[[Value, Value], None]:
    def run(start: Value, stop: Value) -> None:
        counter = Variable(start)
        with function.while_below(counter, stop) as current:
            call = given["calls"].at(current * CALL_FIELDS, "i64")
            formula, table, rows, constants, jump = (function.load(I64, call.at(k, "i64")) for k in range(CALL_FIELDS))
            arguments = [scratch, given["table"].at(table, "i32"), rows, given["constants"].at(constants, "double")]
            if function.module.target.is_gpu:
                jumps = Variable(function.constant(FLAG, 0))
                for number, name in enumerate(formulas):
                    with function.only_if(formula.equals(number)):
                        jumps.set(function.call(name, FLAG, arguments))
                is_jump = jumps.get()
            else:
                is_jump = function.call(function.load(POINTER, call), FLAG, arguments)
            counter.set(current + where(is_jump, jump, 1))

    return run
