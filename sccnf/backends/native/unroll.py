"""One round of a small repetition as a single formula, whose intermediate values never leave the registers."""

import math

import numpy as np

from sccnf.backends.native.loops import ANY
from sccnf.compiler.ir.arrays import Buffer
from sccnf.compiler.ir.routine import Access, Instruction, LoopBlock, Routine

_MOST_LINES = 2500  # longer rounds spill so many values that loops are as fast, and they compile slowly


def round_length(body: Routine) -> float:
    """The operations in a round; infinite if it has a repetition, or a computed index into its own values."""
    length = 0
    for block, start, stop, _ in body.runs:
        if not isinstance(block, LoopBlock) or any(_is_indexed(line, block, body) for line in block.formula):
            return math.inf
        length += (stop - start) * sum(line.name not in ("number", "table", "read") for line in block.formula)
    return length


def unrolled_round(body: Routine) -> LoopBlock | None:
    """A block of one item that updates the state where its flag is set, and returns whether any flag still is.

    ``None`` if the round is too long.
    """
    if round_length(body) > _MOST_LINES:
        return None
    writer = _Writer(body.varying - {x.buffer for x in body.inputs.values()})
    for block, start, stop, _ in body.runs:
        assert isinstance(block, LoopBlock)
        for item in range(start, stop):
            writer.run(block, item)
    places = [(x.buffer, cell) for x in body.inputs.values() for cell in x.cells.ravel().tolist()]
    new = [writer.read(x.buffer, cell) for x in body.outputs.values() for cell in x.cells.ravel().tolist()]
    old = [writer.read(*place) for place in places]
    chosen = [writer.line("where", old[0], *pair) for pair in zip(new, old, strict=True)]
    writes = [Instruction("set", (x,), writer.slot(*place)) for x, place in zip(chosen, places, strict=True)]
    formula = (*writer.lines, *writes, Instruction(ANY, (chosen[0],)))
    accesses = [Access(buffer, np.array([cell])) for buffer, cell in writer.accesses]
    return LoopBlock(1, formula, accesses, [np.frombuffer(x) for x in writer.constants])


def _is_indexed(line: Instruction, block: LoopBlock, body: Routine) -> bool:
    if line.name == "read":
        return bool(line.operands) and block.accesses[line.slot].buffer in body.varying
    return line.name in ("set", "add_to") and len(line.operands) > 1


class _Writer:
    """Runs blocks on the numbers of lines instead of values. The ``own`` buffers exist only here."""

    def __init__(self, own: set[Buffer]) -> None:
        self.lines: dict[Instruction, int] = {}
        self.accesses: dict[tuple[Buffer, int], int] = {}
        self.constants: dict[bytes, int] = {}
        self._own = own
        self._cells: dict[tuple[Buffer, int], int] = {}
        self._zero = self._number(np.float64(0))

    def line(self, name: str, *operands: int, slot: int = -1) -> int:
        return self.lines.setdefault(Instruction(name, operands, slot), len(self.lines))

    def slot(self, buffer: Buffer, cell: int) -> int:
        return self.accesses.setdefault((buffer, cell), len(self.accesses))

    def read(self, buffer: Buffer, cell: int, *offset: int) -> int:
        if buffer in self._own:
            return self._cells.get((buffer, cell), self._zero)
        return self.line("read", *offset, slot=self.slot(buffer, cell))

    def run(self, block: LoopBlock, item: int) -> None:
        values: list[int] = []
        for name, numbers, slot in block.formula:
            operands = [values[k] for k in numbers]
            if name in ("number", "table"):
                values.append(self._number(block.constants[slot][item if name == "table" else 0]))
            elif name == "read":
                values.append(self.read(block.accesses[slot].buffer, int(block.accesses[slot].cells[item]), *operands))
            elif name in ("set", "add_to"):
                place = block.accesses[slot].buffer, int(block.accesses[slot].cells[item])
                self._cells[place] = self._apply("add", self._cells.get(place, self._zero), *operands)
            else:
                values.append(self._apply(name, *operands))

    def _apply(self, name: str, *operands: int) -> int:
        if name == "add" and self._zero in operands:
            return operands[1] if operands[0] == self._zero else operands[0]
        if name == "times" and self._zero in operands:
            return self._zero
        return self.line(name, *operands)

    def _number(self, value: np.float64) -> int:
        return self.line("number", slot=self.constants.setdefault(value.tobytes(), len(self.constants)))
