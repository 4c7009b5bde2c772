"""Running one program at every point of a grid with two axes, such as draws and data sets.

On a CPU the lanes lie along whichever axis fills them better. On a GPU each point is a thread. Tensors are read where
they lie, through their strides, and sizes are arguments, so one compiled kernel serves every shape.
"""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from sccnf.backends.batching import most_gpu_blocks
from sccnf.backends.native import cuda, jit
from sccnf.backends.native.emit import I32, I64, POINTER, Function, Module, Operand, Type, Value, Variable, where
from sccnf.backends.native.targets import CUDA, WARP, Target, host

_KINDS = {torch.float32: "float", torch.float64: "double", torch.int64: "i64"}
# A GPU's threads go down strips of this many along the inner axis. That fills whole transactions of its memory, and
# what does not vary along the outer axis stays in the cache.
_STRIP = 8
LARGEST_TEAM = WARP

#: Doubles that a loop gathers, each with the function that joins two parts of it.
Totals = Mapping[Variable, Callable[[Value, Value], Value]]


class Program(Hashable, Protocol):
    """Equal programs share their compiled code."""

    def write(self, point: "Point") -> None: ...


@dataclass(frozen=True)
class Signature:
    """The names, kinds and ranks of a kernel's arguments, on which its code depends."""

    arrays: tuple[tuple[str, str, int], ...]
    tables: tuple[tuple[str, str], ...]
    sizes: tuple[str, ...]
    scratch: tuple[str, ...]
    has_teams: bool = False

    def parameters(self) -> list[Type]:
        """The lengths of the outer axis and of the one along the lanes, then the fields above in their order."""
        kinds = [I64, I64]
        for _, _, rank in self.arrays:
            kinds += [POINTER] + [I64] * rank
        return kinds + [POINTER] * len(self.tables) + [I64] * len(self.sizes) + [POINTER, I64] * len(self.scratch)


@dataclass(frozen=True)
class Arguments:
    """What a program reads and writes, by name. The caller answers for every index but those of the grid.

    Attributes:
        shape: The lengths of the grid's two axes.
        arrays: Tensors that end in those two axes. An axis of length 1 is repeated.
        tables: Tensors that are the same for all points, such as weights.
        scratch: How many numbers of each type a point keeps to itself.
        has_teams: All lanes of a CPU, or a warp of a GPU, serve one point and divide the work of ``Point.reducing``.
    """

    shape: tuple[int, int]
    arrays: Mapping[str, Tensor]
    tables: Mapping[str, Tensor] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    scratch: Mapping[torch.dtype, int] = field(default_factory=dict)
    has_teams: bool = False

    def signature(self) -> Signature:
        return Signature(
            tuple((name, _KINDS[array.dtype], array.ndim) for name, array in self.arrays.items()),
            tuple((name, _KINDS[table.dtype]) for name, table in self.tables.items()),
            tuple(self.sizes),
            tuple(_KINDS[dtype] for dtype in self.scratch),
            self.has_teams,
        )


class Point:
    """A program's view of its arguments while it is being written. It stands for all lanes at once."""

    def __init__(self, function: Function, signature: Signature, outer: Value, inner: Value) -> None:
        self.function = function
        target, parameters = function.module.target, iter(function.parameters[2:])
        left = function.constant(I64, 1) if signature.has_teams else function.parameters[1] - inner
        self._lanes_in_use = where(left < target.lanes, left, target.lanes)
        self._arrays: dict[str, tuple[str, Value, list[Value]]] = {}
        for name, kind, rank in signature.arrays:
            address, *strides = (next(parameters) for _ in range(1 + rank))
            self._arrays[name] = kind, address.at(outer * strides[-2] + inner * strides[-1], kind), strides
        self._tables = {name: (kind, next(parameters)) for name, kind in signature.tables}
        self.sizes = {name: next(parameters) for name in signature.sizes}
        self._team = _team(signature.has_teams, target)
        self._scratch: dict[str, Value] = {}
        for kind in signature.scratch:
            address, rows = next(parameters), next(parameters)
            if target.is_gpu:
                block, thread = _register(function, "ctaid"), _register(function, "tid")
                address = address.at(block * rows * target.block + thread, kind)
            self._scratch[kind] = address

    def has(self, name: str) -> bool:
        return name in self._arrays or name in self._tables

    def load(self, name: str, *index: Operand) -> Value:
        """An array's entry at this point, given the indices before the grid's."""
        kind, address, stride = self._locate(name, index)
        if self.function.module.target.is_gpu:
            return self.function.load(kind, address)
        return self.function.call(
            _strided_load(self.function.module, kind), kind, [address, stride, self._lanes_in_use]
        )

    def load_often(self, name: str, *index: Operand) -> Value:
        """``load`` for an inner loop: more code, but no call where the lanes lie side by side."""
        if self.function.module.target.is_gpu:
            return self.load(name, *index)
        kind, address, stride = self._locate(name, index)
        is_plain = stride.equals(1) & self._lanes_in_use.equals(self.function.module.target.lanes)
        found = Variable(self.function.constant(kind, 0))
        with self.function.only_if(is_plain):
            found.set(self.function.load(kind, address))
        with self.function.only_if(~is_plain):
            found.set(self.load(name, *index))
        return found.get()

    def load_step(self, name: str, step: Value) -> Value:
        """Each team member's entry at a step of ``reducing``, from an array that is contiguous along its first axis."""
        kind, address, _ = self._locate(name, (step,))
        return self.function.load(kind, address)

    def store(self, value: Value, name: str, *index: Operand) -> None:
        kind, address, stride = self._locate(name, index)
        if self.function.module.target.is_gpu:
            self.function.store(value, address)
        else:
            arguments = [address, stride, self._lanes_in_use, value]
            self.function.call_void(_strided_store(self.function.module, kind), arguments)

    def look_up(self, name: str, offset: Operand) -> Value:
        """The plain value at an offset in a flattened table."""
        kind, address = self._tables[name]
        return self.function.load(Type(kind), address.at(offset, kind))

    def rows(self, kind: str, first: Operand = 0) -> "Rows":
        """The scratch numbers of a kind, counted from the ``first``."""
        return Rows(kind, self._scratch[kind], self.function.module.target.block).starting_at(first)

    def fetch(self, name: str, *index: Operand, count: Operand, room: "Rows") -> "Rows":
        """An array's entries along the axis after ``index``, for reading many times.

        A CPU copies them into the ``room``. A GPU reads them where they lie, so that its threads share their cache.
        """
        if self.function.module.target.is_gpu:
            kind, address, _ = self._locate(name, (*index, 0))
            return Rows(kind.kind, address, self._arrays[name][2][len(index)])
        with self.function.loop(0, count) as row:
            room[row] = self.load(name, *index, row)
        return room

    @contextmanager
    def reducing(self, count: Value, totals: Totals) -> Iterator[Value]:
        """A team's loop over ``range(count)``, which must be a multiple of ``LARGEST_TEAM``.

        Each total must start as a value that its function ignores, as a sum does 0. All members then have the result.
        """
        member = _register(self.function, "tid") & (self._team - 1) if self.function.module.target.is_gpu else 0
        with self.function.loop(member, count, self._team) as step:
            yield step
        for level in range(self._team.bit_length() - 1):
            for total, join in totals.items():
                total.set(join(total.get(), _from_partner(total.get(), 1 << level)))

    def _locate(self, name: str, index: tuple[Operand, ...]) -> tuple[Type, Value, Value]:
        kind, address, strides = self._arrays[name]
        for stride, position in zip(strides[:-2], index, strict=True):
            address = address.at(stride * position, kind)
        return Type(kind, True), address, strides[-1]


@dataclass(frozen=True)
class Rows:
    """Wide values in memory, indexed like a list."""

    kind: str
    address: Value
    stride: Operand

    def starting_at(self, row: Operand) -> "Rows":
        return replace(self, address=self.address.at(row * self.stride, self.kind))

    def __getitem__(self, row: Operand) -> Value:
        return self.address.function.load(Type(self.kind, True), self.starting_at(row).address)

    def __setitem__(self, row: Operand, value: Operand) -> None:
        function = self.address.function
        value = value if isinstance(value, Value) else function.constant(Type(self.kind, True), value)
        function.store(value, self.starting_at(row).address)


def _strided_load(module: Module, kind: Type) -> str:
    """The name of a function of an address, a stride and a count of lanes. The other lanes read no memory."""
    name = f"strided_load_{kind.kind}"
    if name in module.definitions:
        return name
    with module.define(name, [POINTER, I64, I64], kind, "internal") as function:
        address, stride, count = function.parameters
        with function.only_if(stride.equals(0)):
            function.finish(function.load(Type(kind.kind), address).wide())
        with function.only_if(stride.equals(1) & count.equals(module.target.lanes)):
            function.finish(function.load(kind, address))
        lanes = function.allocate(Type(kind.kind), module.target.lanes)
        function.store(function.constant(kind, 1), lanes)
        with function.loop(0, count) as lane:
            number = function.load(Type(kind.kind), address.at(lane * stride, kind.kind))
            function.store(number, lanes.at(lane, kind.kind))
        function.finish(function.load(kind, lanes))
    return name


def _strided_store(module: Module, kind: Type) -> str:
    name = f"strided_store_{kind.kind}"
    if name in module.definitions:
        return name
    with module.define(name, [POINTER, I64, I64, kind], None, "internal") as function:
        address, stride, count, value = function.parameters
        with function.only_if(stride.equals(1) & count.equals(module.target.lanes)):
            function.store(value, address)
            function.finish()
        lanes = function.allocate(Type(kind.kind), module.target.lanes)
        function.store(value, lanes)
        with function.loop(0, count) as lane:
            number = function.load(Type(kind.kind), lanes.at(lane, kind.kind))
            function.store(number, address.at(lane * stride, kind.kind))
        function.finish()
    return name


def _register(function: Function, name: str) -> Value:
    """One of the numbers that place a GPU's thread in its launch."""
    return function.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32, []).to("i64")


def _team(has_teams: bool, target: Target) -> int:
    """The threads or lanes of each point."""
    if not has_teams:
        return 1
    return WARP if target.is_gpu else target.lanes


def _from_partner(x: Value, distance: int) -> Value:
    """The double that another member of the team holds: the one whose number differs in this bit."""
    function, target = x.function, x.function.module.target
    if not target.is_gpu:
        partners = ", ".join(f"i32 {lane ^ distance}" for lane in range(target.lanes))
        return function.add(x.type, f"shufflevector {x}, {x}, <{target.lanes} x i32> <{partners}>")
    bits = x.view("i64")
    everyone, partner, last = (function.constant(I32, number) for number in (-1, distance, WARP - 1))
    low, high = (
        function.call("llvm.nvvm.shfl.sync.bfly.i32", I32, [everyone, half.to("i32"), partner, last]).to("i64")
        for half in (bits, bits >> 32)
    )
    return ((high << 32) | (low & 0xFFFFFFFF)).view("double").wide()


def write_kernel(program: Program, signature: Signature, target: Target) -> Module:
    """A module whose function ``kernel`` runs the program over the whole grid."""
    module = Module(target)
    with module.define("kernel", signature.parameters(), None, "ptx_kernel" if target.is_gpu else "") as function:
        outers, inners = function.parameters[:2]
        if target.is_gpu:
            first = _register(function, "ctaid") * target.block + _register(function, "tid")
            stride, team = _register(function, "nctaid") * target.block, _team(signature.has_teams, target)
            width = where(inners < _STRIP, inners, _STRIP)
            places = (inners + width - 1) / width * width * outers
            with function.loop(first / team, places, stride / team) as index:
                row = index / width
                strip = row / outers
                inner = (strip - row) * width + index
                with function.only_if(inner < inners):
                    program.write(Point(function, signature, row - strip * outers, inner))
        else:  # in this order, what does not vary along the outer axis stays in the cache
            at_once = 1 if signature.has_teams else target.lanes
            with function.loop(0, inners, at_once) as inner, function.loop(0, outers) as outer:
                program.write(Point(function, signature, outer, inner))
        function.finish()
    return module


@cache
def _target(device: torch.device) -> Target:
    """Floats are half as long as doubles, so twice the usual lanes fill as many registers."""
    if device.type == "cuda":
        return CUDA
    return replace(host(), lanes=2 * host().lanes, block=2 * host().lanes)


def lanes(device: torch.device) -> int:
    """How many points of a grid one instruction handles."""
    return _target(device).lanes


@cache
def _compiled(program: Program, signature: Signature, device: torch.device) -> Callable[..., None]:
    """A function of the number of blocks and of the kernel's parameters."""
    is_host_team = signature.has_teams and device.type == "cpu"  # its lanes hold doubles
    module = write_kernel(program, signature, host() if is_host_team else _target(device))
    if module.target.is_gpu:
        return cuda.Kernel(module, "kernel", device).launch
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(signature.parameters()))(*jit.load(module, ["kernel"]))
    return lambda _, *parameters: kernel(*parameters)


def run(program: Program, arguments: Arguments) -> None:
    """Run a program on the device of its tensors, compiling it first if need be. Threads may do so at once."""
    first, second = arguments.shape
    if not first or not second:
        return
    tables = [table.contiguous() for table in arguments.tables.values()]
    (device,) = {tensor.device for tensor in (*arguments.arrays.values(), *tables)}
    target, blocks = _target(device), 1
    # Lanes along the first axis take more trouble to fill, so they must save a good part of the steps.
    is_swapped = 1.15 * second * -(-first // target.lanes) < first * -(-second // target.lanes)
    is_swapped = is_swapped and not arguments.has_teams
    if target.is_gpu:
        block_bytes = target.block * sum(dtype.itemsize * rows for dtype, rows in arguments.scratch.items())
        threads = first * second * _team(arguments.has_teams, target)
        blocks = min(-(-threads // target.block), most_gpu_blocks(block_bytes, device))
    parameters = [second, first] if is_swapped else [first, second]
    for name, array in arguments.arrays.items():
        if array.shape[-2] not in (1, first) or array.shape[-1] not in (1, second):
            raise ValueError(f"{name} has the shape {tuple(array.shape)}, which does not end in {arguments.shape}")
        strides = [0 if length == 1 else stride for length, stride in zip(array.shape, array.stride(), strict=True)]
        if is_swapped:
            strides[-2], strides[-1] = strides[-1], strides[-2]
        parameters += [array.data_ptr(), *strides]
    parameters += [table.data_ptr() for table in tables]
    parameters += arguments.sizes.values()
    scratch = []
    for dtype, rows in arguments.scratch.items():
        scratch.append(torch.empty(blocks * rows * target.block, dtype=dtype, device=device))
        parameters += [scratch[-1].data_ptr(), rows]
    _compiled(program, arguments.signature(), device)(blocks, *parameters)
