"""The IR as a back end receives it: scalar formulas, their index tables, and the order in which they run."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sccnf.compiler.frontend.program import Floats, Ints, Shape
from sccnf.compiler.ir.arrays import Array, Buffer, Const, Loop, Op, Read, Step, lift, reached_from, steps_behind, zeros
from sccnf.compiler.ir.matrices import Call
from sccnf.compiler.ir.repeat import Repeat
from sccnf.compiler.ir.schedule import cells_by_item, item_count, schedule, spread_over


class Instruction(NamedTuple):
    """One line of a formula. Its ``operands`` are the numbers of earlier lines.

    Besides the scalar functions there are `number` and `table` for constants, `read`, and the writes `set` and
    `add_to`. ``slot`` is the place of their constant or access. A read or a write may end in an offset.
    """

    name: str
    operands: tuple[int, ...] = ()
    slot: int = -1


Formula = tuple[Instruction, ...]


@dataclass(frozen=True, eq=False)
class Access:
    """The cells of a buffer that a block uses, with its items along the first axis."""

    buffer: Buffer
    cells: Ints


@dataclass(frozen=True, eq=False)
class LoopBlock:
    """A formula for each item. Of the ``constants``, a number has one entry and a table one for each item."""

    count: int
    formula: Formula
    accesses: list[Access]
    constants: list[Floats]


@dataclass(frozen=True, eq=False)
class CallBlock:
    """A library's function, or if there is a ``body``, a repetition whose operands are that body's inputs."""

    count: int
    name: str
    operands: list[Access]
    results: list[Access]
    body: "Routine | None" = None
    may_unroll: bool = False


Block = LoopBlock | CallBlock


class Run(NamedTuple):
    """Some consecutive items of a block. In a recursion, later runs may add to the buffers that it reads."""

    block: Block
    start: int
    stop: int
    is_recursive: bool


@dataclass(frozen=True, eq=False)
class Routine:
    """A function from named arrays to named arrays.

    Attributes:
        fixed_inputs: Inputs that many evaluations share, as the draws of one data set share its data.
        setup: The runs that read only those, and so are needed once. ``runs`` are the others.
        varying: The buffers that differ between such evaluations.
        summed: The buffers that must start each evaluation at 0, since some cell may be written several times.
        with_gaps: The others that have cells which are never written, and so are 0.
    """

    inputs: dict[Hashable, Read]
    fixed_inputs: dict[Hashable, Read]
    outputs: dict[Hashable, Read]
    setup: list[Run]
    runs: list[Run]
    buffers: list[Buffer]
    varying: set[Buffer]
    summed: set[Buffer]
    with_gaps: set[Buffer]


def trace(
    function: Callable[[Mapping[Any, Array]], Mapping[Any, Array]],
    shapes: Mapping[Any, Shape],
    fixed_shapes: Mapping[Any, Shape],
) -> Routine:
    """The routine of a function of named arrays that have these shapes."""
    inputs, fixed = ({key: zeros(tuple(shape)) for key, shape in x.items()} for x in (shapes, fixed_shapes))
    return _finish(function(inputs | fixed), inputs, fixed)


def _finish(
    outputs: Mapping[Hashable, Array], inputs: Mapping[Hashable, Read], fixed_inputs: Mapping[Hashable, Read]
) -> Routine:
    """The routine that computes the ``outputs``, and nothing else. Each input is all of a buffer, in order."""
    results = {key: x.as_read() for key, x in outputs.items()}
    steps = steps_behind(list(results.values()))
    edges = []
    for step, reads in steps.items():  # a step's results vary together
        first, *others = (x.buffer for x in step.targets())
        edges += [(x.buffer, first) for x in (*reads, *step.targets())]
        edges += [(first, other) for other in others]
    varying = reached_from([x.buffer for x in inputs.values()], edges)
    for step in steps:
        if isinstance(step, Loop) and step.writes[0][0].buffer in varying:
            _hoist_fixed_terms(step, varying)

    steps = steps_behind(list(results.values()))
    given = [x.buffer for x in (*fixed_inputs.values(), *inputs.values())]
    used = [x.buffer for step, reads in steps.items() for x in (*reads, *step.targets())]
    buffers = list(dict.fromkeys([*given, *used, *(x.buffer for x in results.values())]))
    summed, filled = _coverage(steps)
    with_gaps = set(buffers) - set(given) - summed - filled
    order = schedule(steps)
    blocks = {step: _block(step, order.orders.get(step), summed) for step in steps}
    setup, runs = list[Run](), list[Run]()
    for step, start, stop in order.runs:
        stage = runs if step.targets()[0].buffer in varying else setup
        stage.append(Run(blocks[step], start, stop, step in order.orders))
    return Routine(dict(inputs), dict(fixed_inputs), results, setup, runs, buffers, varying, summed, with_gaps)


def _hoist_fixed_terms(loop: Loop, varying: set[Buffer]) -> None:
    """Give a loop of their own to the terms that read only fixed inputs, such as the log factorial of a count."""
    varies: dict[Array, bool] = {}
    for node in loop.nodes():
        operands = loop.operands(node)  # anew, since some have just been stored
        varies[node] = (isinstance(node, Read) and node.buffer in varying) or any(varies[x] for x in operands)
        if varies[node]:
            for operand in operands:
                if isinstance(operand, Op) and not varies[operand] and operand is not loop.writes[0][1]:
                    varies[operand.stored()] = False


def _coverage(steps: Iterable[Step]) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers in which some cell may be written twice, and those in which each is written exactly once."""
    cells: dict[Buffer, list[Ints]] = {}
    summed, filled = set[Buffer](), set[Buffer]()
    for step in steps:
        for target in step.targets():
            cells.setdefault(target.buffer, []).append(cells_by_item(step, target).ravel())
            if target.offset is not None:
                summed.add(target.buffer)
    for buffer in cells.keys() - summed:
        count = sum(map(len, cells[buffer]))
        if count > buffer.size or (count > 1 and np.bincount(np.concatenate(cells[buffer])).max() > 1):
            summed.add(buffer)
        elif count == buffer.size:
            filled.add(buffer)
    return summed, filled


def _block(step: Step, order: Ints | None, summed: set[Buffer]) -> Block:
    if isinstance(step, Loop):
        return _loop_block(step, order, summed)

    def access(x: Read) -> Access:
        return Access(x.buffer, x.cells if order is None else x.cells[order])

    operands, results = [access(x) for x in step.reads()], [access(x) for x in step.targets()]
    if isinstance(step, Call):
        return CallBlock(item_count(step), step.name, operands, results)
    assert isinstance(step, Repeat)
    return CallBlock(item_count(step), "repeat", operands, results, _body(step), step.may_unroll)


def _body(step: Repeat) -> Routine:
    """One round for one item. Inputs and outputs are keyed by their place among the operands."""
    state, fixed = ([zeros(x.shape[1:]) for x in arrays] for arrays in (step.state, step.fixed))
    outputs: dict[Hashable, Array] = {}
    for k, (old, new) in enumerate(zip(state, step.update(state, fixed), strict=True)):
        read = lift(new).broadcast_to(old.shape).as_read()
        is_aliased = read is not old and any(read.buffer is x.buffer for x in state)
        outputs[k] = read.in_buffer() if is_aliased else read  # so that the state can be replaced cell by cell
    return _finish(outputs, dict(enumerate(state)), dict(enumerate(fixed, len(state))))


def _loop_block(loop: Loop, order: Ints | None, summed: set[Buffer]) -> LoopBlock:
    """Equal reads, constants and terms get one line."""
    lines: dict[Instruction, int] = {}
    accesses: list[Access] = []
    constants: list[Floats] = []
    slots: dict[Hashable, int] = {}

    def by_item(table: np.ndarray) -> np.ndarray:
        flat = spread_over(table, loop.shape)
        return flat if order is None else flat[order]

    def access_slot(x: Read) -> int:
        cells = by_item(x.cells)
        slot = slots.setdefault((x.buffer, cells.tobytes()), len(accesses))
        if slot == len(accesses):
            accesses.append(Access(x.buffer, cells))
        return slot

    def constant(x: Const) -> Instruction:
        values = by_item(x.value) if x.only_value is None else np.array([x.only_value])
        slot = slots.setdefault(values.tobytes(), len(constants))
        if slot == len(constants):
            constants.append(values)
        return Instruction("table" if x.only_value is None else "number", (), slot)

    numbers: dict[Array, int] = {}
    for node, sources in loop.nodes().items():
        operands = tuple(numbers[x] for x in sources)
        if isinstance(node, Const):
            line = constant(node)
        elif isinstance(node, Read):
            line = Instruction("read", operands, access_slot(node))
        else:
            assert isinstance(node, Op)
            line = Instruction(node.name, operands)
        numbers[node] = lines.setdefault(line, len(lines))
    formula = list(lines)
    for target, value in loop.writes:
        operands = tuple(numbers[x] for x in (loop.resolve(value), *loop.operands(target)))
        formula.append(Instruction("add_to" if target.buffer in summed else "set", operands, access_slot(target)))
    return LoopBlock(item_count(loop), tuple(formula), accesses, constants)
