"""A routine laid out for native code: a place for each buffer, and a list of calls with their index tables."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from sccnf.backends.native.loops import ANY, NONE, tabulated_slots
from sccnf.backends.native.unroll import unrolled_round
from sccnf.compiler.frontend.program import Floats, Ints
from sccnf.compiler.ir.arrays import Buffer, Read
from sccnf.compiler.ir.routine import Access, Block, CallBlock, Formula, Instruction, LoopBlock, Routine, Run

#: A call is its formula's number, where its table starts, its rows, where its constants start, and how many calls
#: to move on if the function returns true.
CALL_FIELDS = 5

_READ = Instruction("read", (), 0)
_CLEAR: Formula = (Instruction("number", (), 0), Instruction("set", (0,), 0))
_COPY: Formula = (_READ, Instruction("set", (0,), 1))
_COPY_WHERE: Formula = (
    *(Instruction("read", (), k) for k in range(3)),
    Instruction("where", (0, 1, 2)),
    Instruction("set", (3,), 2),
)
_NO_CELLS = np.zeros(0, np.int64)


class Plan:
    """The scratch memory has ``cells`` cells, the fixed inputs first and then the others.

    Attributes:
        calls: Those that run once for each data set, as many as ``setup_calls``, and then those for each draw.
        table: All index tables.
        inputs: How many cells the fixed inputs have, and how many the others.
        outputs: Where in ``table`` the cells of all outputs are listed, and how many they are.
    """

    def __init__(self, routine: Routine) -> None:
        self.formulas: dict[Formula, int] = {}
        self.cells = 0
        self._starts: dict[Buffer, int] = {}
        self._tables: list[NDArray[np.int32]] = []
        self._constants: list[Floats] = [np.zeros(1)]
        self._table_size, self._constant_count = 0, 1
        self._allocate(routine.buffers)
        setup, each_draw = (self._stage(routine, is_varying) for is_varying in (False, True))
        self.setup_calls, self.calls = len(setup), np.concatenate([setup, each_draw])
        self.inputs = tuple(sum(x.size for x in xs.values()) for xs in (routine.fixed_inputs, routine.inputs))
        outputs = self._flat(routine.outputs.values())
        self.outputs = (self._add_table(outputs), len(outputs))
        self.table = np.concatenate(self._tables)
        self.constants = np.concatenate(self._constants)

    def _allocate(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._starts[buffer] = self.cells
            self.cells += buffer.size

    def _stage(self, routine: Routine, is_varying: bool) -> Ints:
        """The calls of the setup, or of the rest."""
        summed = [x for x in routine.buffers if x in routine.summed and (x in routine.varying) == is_varying]
        if not is_varying:
            summed += [x for x in routine.buffers if x in routine.with_gaps]
        cells = np.concatenate([_NO_CELLS, *(self._places(x, np.arange(x.size)) for x in summed)])
        return np.concatenate([self._call(_CLEAR, [cells]), self._runs(routine.runs if is_varying else routine.setup)])

    def _runs(self, runs: Sequence[Run]) -> Ints:
        """A function takes its items in order, so consecutive waves of one block need only one call."""
        templates: dict[Block, Ints] = {}
        calls = [np.zeros((0, CALL_FIELDS), np.int64)]
        for block, group in groupby(runs, lambda run: run.block):
            waves = list(group)
            start, stop = waves[0].start, waves[-1].stop
            if block not in templates:
                templates[block] = self._loop(block) if isinstance(block, LoopBlock) else self._repeat(block)
            template = templates[block]
            if isinstance(block, LoopBlock):
                formula, table, columns, constants = template.tolist()
                calls.append(np.array([[formula, table + start * columns, stop - start, constants, 0]]))
            else:
                calls.append(template[start:stop].reshape(-1, CALL_FIELDS))
        return np.concatenate(calls)

    def _loop(self, block: LoopBlock) -> Ints:
        """The block's formula, where its table starts, its columns, and where its constants start."""
        columns = [self._places(x.buffer, x.cells) for x in block.accesses]
        constants = [np.array([x[0] for x in block.constants])]
        for slot in tabulated_slots(block.formula):
            columns.append(sum(map(len, constants)) + np.arange(block.count))
            constants.append(block.constants[slot])
        first = self._constant_count
        self._constants += constants
        self._constant_count += sum(map(len, constants))
        return np.array([self._number(block.formula), self._add_table(np.column_stack(columns)), len(columns), first])

    def _repeat(self, block: CallBlock) -> Ints:
        """The calls of each item: copy its operands in, run the body while any lane goes on, and copy the state out."""
        body = block.body
        assert body is not None, "native code has no library of matrix functions"
        self._allocate(body.buffers)
        setup, state = self._stage(body, is_varying=False), self._flat(body.inputs.values())
        rounds = self._rounds(body, block.may_unroll)
        skip = self._call((_READ, Instruction(NONE, (0,))), [state[:1]], 1 + len(setup) + len(rounds))
        shared = np.concatenate([skip, setup, rounds])

        def by_item(accesses: Sequence[Access]) -> Ints:
            return np.hstack([self._places(x.buffer, x.cells).reshape(block.count, -1) for x in accesses])

        def copies(sources: Ints, targets: Ints) -> Ints:
            pairs = np.stack(np.broadcast_arrays(sources, targets), -1)
            calls = np.tile([self._number(_COPY), self._add_table(pairs), pairs.shape[1], 0, 0], (block.count, 1, 1))
            calls[:, 0, 1] += np.arange(block.count) * pairs[0].size
            return calls

        inputs = np.concatenate([state, self._flat(body.fixed_inputs.values())])
        parts = [copies(by_item(block.operands), inputs), np.tile(shared, (block.count, 1, 1))]
        return np.concatenate([*parts, copies(state, by_item(block.results))], 1)

    def _rounds(self, body: Routine, may_unroll: bool) -> Ints:
        """The calls of a round, of which the last goes back to the first while any lane goes on."""
        whole = unrolled_round(body) if may_unroll else None
        if whole is not None:
            formula, table, _, constants = self._loop(whole).tolist()
            return np.array([[formula, table, 1, constants, 0]])
        state, new = self._flat(body.inputs.values()), self._flat(body.outputs.values())
        changed = np.flatnonzero(state != new)[::-1]  # the flag is the first cell, and must change last
        update = self._call(_COPY_WHERE, [np.full(len(changed), state[0]), new[changed], state[changed]])
        calls = np.concatenate([self._stage(body, is_varying=True), update])
        return np.concatenate([calls, self._call((_READ, Instruction(ANY, (0,))), [state[:1]], -len(calls))])

    def _call(self, formula: Formula, columns: Sequence[Ints], jump: int = 0) -> Ints:
        """A call whose only constant is 0, or none if it has no rows."""
        if not len(columns[0]):
            return np.zeros((0, CALL_FIELDS), np.int64)
        return np.array([[self._number(formula), self._add_table(np.column_stack(columns)), len(columns[0]), 0, jump]])

    def _number(self, formula: Formula) -> int:
        return self.formulas.setdefault(formula, len(self.formulas))

    def _add_table(self, entries: Ints) -> int:
        self._tables.append(entries.reshape(-1).astype(np.int32))
        self._table_size += entries.size
        return self._table_size - entries.size

    def _places(self, buffer: Buffer, cells: Ints) -> Ints:
        return self._starts[buffer] + cells

    def _flat(self, arrays: Iterable[Read]) -> Ints:
        return np.concatenate([_NO_CELLS, *(self._places(x.buffer, x.cells).reshape(-1) for x in arrays)])
