"""The values of the IR: arrays for one draw of one data set, which record their arithmetic instead of doing it.

An array is a constant, a read of some cells of a buffer, or a scalar operation on arrays that broadcast. Writing
an array to a buffer makes one loop over its elements. Which cells a loop visits is held in index tables, so sizes
and groups change its tables and never its formula.

A buffer starts at 0, every write adds to it, and a cell is read only when all its writes are done. So loops may be
stated in any order, as recurrences are, and ``schedule`` finds an order in which they can run.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import Floats, Ints, Shape

_DEEPEST_FORMULA = 48  # passes over a formula recurse, so a deeper one is cut in two


class Step(Protocol):
    """Something that writes to buffers: a loop, a repetition or a call of a library."""

    def reads(self) -> Sequence["Read"]: ...

    def targets(self) -> Sequence["Read"]: ...


@dataclass(eq=False)
class Buffer:
    """Room for ``size`` numbers. One without ``writers`` is an input of its program, or else all 0."""

    size: int
    name: str = ""
    writers: list[Step] = field(default_factory=list)


class Array:
    """Operators mean what they do in NumPy. A condition is 0 or 1."""

    shape: Shape
    depth = 0
    __array_ufunc__ = None  # so that a NumPy array on the left defers to these operators

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("the value of an array is not known until it runs: use `where`")

    def __iter__(self) -> Iterator["Array"]:
        return (self[k] for k in range(len(self)))

    def stored(self) -> "Array":
        """The same values, computed once however often they are used."""
        return self

    def in_buffer(self, name: str = "") -> "Read":
        """A copy in a buffer of its own, in row-major order."""
        target = zeros(self.shape, name)
        target.add(self)
        return target

    def as_read(self) -> "Read":
        stored = self.stored()
        return stored if isinstance(stored, Read) else self.in_buffer()

    def rearranged(self, function: Callable[[Any], Any]) -> "Array":
        """Apply a NumPy function that only moves, repeats or drops elements."""
        return self.stored().rearranged(function)

    def __getitem__(self, index: Any) -> "Array":
        return self.rearranged(lambda x: x[index])

    def reshape(self, *shape: int) -> "Array":
        return self if shape == self.shape else self.rearranged(lambda x: x.reshape(shape))

    def broadcast_to(self, shape: Shape) -> "Array":
        return self if shape == self.shape else self.rearranged(lambda x: np.broadcast_to(x, shape))

    def moveaxis(self, source: int, destination: int) -> "Array":
        return self.rearranged(lambda x: np.moveaxis(x, source, destination))

    def transposed(self) -> "Array":
        """With the last two axes swapped."""
        return self.moveaxis(-1, -2)

    def sum(self, axis: int | tuple[int, ...] = -1) -> "Array":
        axes = {k % self.ndim for k in np.atleast_1d(axis).tolist()}
        kept = tuple(length for k, length in enumerate(self.shape) if k not in axes)
        if isinstance(self, Const):
            return Const(np.asarray(self.value.sum(tuple(axes))))
        total = zeros(kept)
        total.rearranged(lambda cells: np.expand_dims(cells, tuple(axes))).add(self)
        return total

    def __add__(self, other: "Operand") -> "Array":
        return apply("add", self, other)

    def __radd__(self, other: "Operand") -> "Array":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Array":
        return apply("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Array":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Array":
        return apply("multiply", self, other)

    def __rmul__(self, other: "Operand") -> "Array":
        return apply("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Array":
        return apply("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Array":
        return apply("divide", other, self)

    def __mod__(self, other: "Operand") -> "Array":
        return apply("mod", self, other)

    def __neg__(self) -> "Array":
        return apply("negative", self)

    def __abs__(self) -> "Array":
        return apply("abs", self)

    def __lt__(self, other: "Array | float") -> "Array":
        return apply("less", self, other)

    def __le__(self, other: "Array | float") -> "Array":
        return apply("less_equal", self, other)

    def __gt__(self, other: "Array | float") -> "Array":
        return apply("greater", self, other)

    def __ge__(self, other: "Array | float") -> "Array":
        return apply("greater_equal", self, other)

    def __and__(self, other: "Operand") -> "Array":
        return apply("logical_and", self, other)

    def __or__(self, other: "Operand") -> "Array":
        return apply("logical_or", self, other)

    def __invert__(self) -> "Array":
        return apply("logical_not", self)

    def equals(self, other: "Operand") -> "Array":
        return apply("equal", self, other)


Operand = Array | float | np.ndarray


class Const(Array):
    """Numbers that are known when compiling."""

    def __init__(self, value: Floats) -> None:
        self.value, self.shape = value, value.shape

    @cached_property
    def only_value(self) -> float | None:
        """The one number that all elements hold, if they do."""
        if self.value.size == 1 or (self.value.size and (self.value == self.value.flat[0]).all()):
            return float(self.value.flat[0])
        return None

    def rearranged(self, function: Callable[[Any], Any]) -> "Const":
        return Const(np.asarray(function(self.value)))


class Read(Array):
    """Cells of a buffer. With an ``offset``, each is that much further on: a whole number below ``span``."""

    def __init__(self, buffer: Buffer, cells: Ints, offset: Array | None = None, span: int = 1) -> None:
        self.buffer, self.offset, self.span = buffer, offset, span
        if offset is not None:
            cells = np.broadcast_to(cells, np.broadcast_shapes(cells.shape, offset.shape))
        self.cells, self.shape = cells, cells.shape

    def stored(self) -> "Read":
        return self if self.offset is None else self.in_buffer()

    def rearranged(self, function: Callable[[Any], Any]) -> "Read":
        plain = self.stored()
        return Read(plain.buffer, np.asarray(function(plain.cells)))

    def __getitem__(self, index: Any) -> "Read":
        return self.rearranged(lambda x: x[index])

    def add(self, value: Operand) -> None:
        """Add values to these cells. The two broadcast, and a cell that appears several times gets their sum."""
        value = lift(value)
        shape = np.broadcast_shapes(self.shape, value.shape)
        if math.prod(shape):
            Loop(shape).write(self, value if value.size == math.prod(shape) else value.stored())


class Op(Array):
    """A scalar function, element by element. Once it has a ``storage``, other loops read that."""

    def __init__(self, name: str, operands: tuple[Array, ...], shape: Shape) -> None:
        self.name, self.operands, self.shape = name, operands, shape
        self.depth = 1 + max(operand.depth for operand in operands)
        self.storage: Read | None = None

    def stored(self) -> "Read":
        if self.storage is None:
            self.storage = self.in_buffer()
        return self.storage


class Loop:
    """Writes that share one pass over the elements of ``shape``, and so their common terms."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.writes: list[tuple[Read, Array]] = []

    def write(self, target: Read, value: Array) -> None:
        self.writes.append((target, value))
        target.buffer.writers.append(self)

    def resolve(self, node: Array) -> Array:
        """The node itself, or its storage if another loop computes it."""
        if isinstance(node, Op) and node.storage is not None and node.storage is not self.writes[0][0]:
            return node.storage
        return node

    def operands(self, node: Array) -> list[Array]:
        if isinstance(node, Op):
            return [self.resolve(operand) for operand in node.operands]
        if isinstance(node, Read) and node.offset is not None:
            return [self.resolve(node.offset)]
        return []

    def nodes(self, roots: Sequence[Array] | None = None) -> dict[Array, list[Array]]:
        """All that the loop computes or reads, or just the ``roots`` need, each after and with its operands."""
        found: dict[Array, list[Array]] = {}

        def visit(node: Array) -> None:
            operands = self.operands(node)
            for operand in operands:
                if operand not in found:
                    visit(operand)
            found[node] = operands

        if roots is None:
            roots = [x for target, value in self.writes for x in (value, target.offset) if x is not None]
        for root in roots:
            visit(self.resolve(root))
        return found

    def reads(self) -> list[Read]:
        return [node for node in self.nodes() if isinstance(node, Read)]

    def targets(self) -> list[Read]:
        return [target for target, _ in self.writes]


def zeros(shape: Shape, name: str = "") -> Read:
    """A new buffer, for ``add`` to fill."""
    size = math.prod(shape)
    return Read(Buffer(size, name), np.arange(size).reshape(shape))


def lift(x: Operand) -> Array:
    return x if isinstance(x, Array) else Const(np.asarray(x, np.float64))


def apply(name: str, *operands: Operand) -> Array:
    """A scalar function of arrays that broadcast. An operand that broadcasting repeats is computed only once."""
    arrays = tuple(map(lift, operands))
    shapes = {x.shape for x in arrays if x.shape}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    size = math.prod(shape)
    if not size:
        return Const(np.zeros(shape))
    values = [x.value for x in arrays if isinstance(x, Const)]
    if len(values) == len(arrays) and name in PRIMITIVES:
        with np.errstate(all="ignore"):
            return Const(np.asarray(PRIMITIVES[name].reference(*values), np.float64))
    simpler = _simplified(name, arrays) if values else None
    if simpler is not None and (simpler.shape == shape or simpler.size < size or not isinstance(simpler, Op)):
        return simpler.broadcast_to(shape)
    if name == "times" and (cheaper := _cheaper_product(*arrays)) is not None:
        return cheaper
    result = Op(name, tuple(x.stored() if x.size < size else x for x in arrays), shape)
    return result if result.depth < _DEEPEST_FORMULA else result.stored()


def _simplified(name: str, operands: Sequence[Array]) -> Array | None:
    """An operand that the result equals, whatever the others hold."""
    known = [x.only_value if isinstance(x, Const) else None for x in operands]
    if name == "where" and known[0] is not None:
        return operands[1] if known[0] else operands[2]
    if (name, known[-1]) in (("subtract", 0), ("divide", 1)):
        return operands[0]
    neutral = {"add": 0, "multiply": 1, "times": 1}.get(name)
    if neutral is not None and neutral in known:
        return operands[1 - known.index(neutral)]
    if name in ("logical_and", "logical_or"):
        for own, other in ((0, 1), (1, 0)):
            if known[own] == (name == "logical_or"):
                return operands[own]
            if known[own] == (name == "logical_and") and is_condition(operands[other]):
                return operands[other]
    if name == "times" and 0 in known:
        return lift(0)
    if name == "times" and known[0] is not None and known[1] is not None:
        return lift(known[0] * known[1])
    if name == "stop_gradient":
        return operands[0]
    return None


def _cheaper_product(a: Array, b: Array) -> Array | None:
    """`times` without its tests for 0, where one factor is a condition or an ordinary number."""
    for own, other in ((a, b), (b, a)):
        if isinstance(own, Const) and own.only_value is not None and math.isfinite(own.only_value):
            return own * other
        if is_condition(own):
            return apply("where", own, other, 0)
    return None


COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
CONDITIONS = (*COMPARISONS, "logical_and", "logical_or", "logical_not")


def is_condition(x: Array) -> bool:
    return isinstance(x, Op) and x.name in CONDITIONS


def steps_behind(arrays: Sequence[Read]) -> dict[Step, Sequence[Read]]:
    """Every step that these arrays need, with its reads, in an order that depends only on how they were made."""
    steps: dict[Step, Sequence[Read]] = {}
    seen: set[Buffer] = set()
    pending = [x.buffer for x in arrays]
    while pending:
        buffer = pending.pop()
        if buffer in seen:
            continue
        seen.add(buffer)
        for step in buffer.writers:
            if step not in steps:
                steps[step] = step.reads()
                pending += [read.buffer for read in steps[step]]
    return dict(reversed(steps.items()))


def reached_from(sources: Sequence[Buffer], edges: Sequence[tuple[Buffer, Buffer]]) -> set[Buffer]:
    """The ``sources``, and all buffers that some path of ``edges`` leads to from them."""
    following: dict[Buffer, list[Buffer]] = {}
    for start, end in edges:
        following.setdefault(start, []).append(end)
    reached, pending = set[Buffer](), list(sources)
    while pending:
        buffer = pending.pop()
        if buffer not in reached:
            reached.add(buffer)
            pending += following.get(buffer, [])
    return reached
