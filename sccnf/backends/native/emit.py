"""Writing LLVM's assembly language from Python.

A *wide* value has one number for each lane, so code that is written for one point runs on all lanes at once.
On a GPU there is one lane, and a wide value is a plain number. No floating-point flag is ever set: NaN,
infinities and rounding behave as IEEE 754 says, and a multiplication is fused only where ``fma`` asks for it.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sccnf.backends.native.targets import Target

_BITS = {"i1": 1, "i32": 32, "i64": 64, "float": 32, "double": 64}
_SUFFIXES = {"float": "f32", "double": "f64"}


@dataclass(frozen=True)
class Type:
    """``kind`` is LLVM's name for one number: double, float, i64, i32, i1 or ptr."""

    kind: str
    is_wide: bool = False

    @property
    def is_real(self) -> bool:
        return self.kind in _SUFFIXES


POINTER, I32, I64, FLAG = Type("ptr"), Type("i32"), Type("i64"), Type("i1")
DOUBLES, FLOATS, FLAGS = Type("double", True), Type("float", True), Type("i1", True)


class Value:
    """A number in a function that is being written. Each operator adds one instruction to that function.

    Python numbers take the type of the other operand, and a plain value is repeated to match a wide one.
    Comparisons give flags, and are false for NaN, except that NaN differs from everything.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: "Function", kind: Type, name: str) -> None:
        self.function, self.type, self.name = function, kind, name

    def __str__(self) -> str:
        return f"{self.function.module.spell(self.type)} {self.name}"

    def _combine(self, other: "Operand", real: str, whole: str, swap: bool = False) -> "Value":
        left, right = self.function.alike(self, other)
        if swap:
            left, right = right, left
        instruction = real if left.type.is_real else whole
        result = Type("i1", left.type.is_wide) if "cmp" in instruction else left.type
        return self.function.add(result, f"{instruction} {left}, {right.name}")

    def __add__(self, other: "Operand") -> "Value":
        return self._combine(other, "fadd", "add")

    def __sub__(self, other: "Operand") -> "Value":
        return self._combine(other, "fsub", "sub")

    def __rsub__(self, other: "Operand") -> "Value":
        return self._combine(other, "fsub", "sub", swap=True)

    def __mul__(self, other: "Operand") -> "Value":
        return self._combine(other, "fmul", "mul")

    def __truediv__(self, other: "Operand") -> "Value":
        return self._combine(other, "fdiv", "sdiv")

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self._combine(other, "fdiv", "sdiv", swap=True)

    def __and__(self, other: "Operand") -> "Value":
        return self._combine(other, "and", "and")

    def __or__(self, other: "Operand") -> "Value":
        return self._combine(other, "or", "or")

    def __xor__(self, other: "Operand") -> "Value":
        return self._combine(other, "xor", "xor")

    def __lshift__(self, other: "Operand") -> "Value":
        return self._combine(other, "shl", "shl")

    def __rshift__(self, other: "Operand") -> "Value":
        """A shift that fills with zeros."""
        return self._combine(other, "lshr", "lshr")

    def __lt__(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp olt", "icmp slt")

    def __le__(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp ole", "icmp sle")

    def __gt__(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp ogt", "icmp sgt")

    def __ge__(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp oge", "icmp sge")

    def equals(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp oeq", "icmp eq")

    def differs(self, other: "Operand") -> "Value":
        return self._combine(other, "fcmp une", "icmp ne")

    def __neg__(self) -> "Value":
        return self.function.add(self.type, f"fneg {self}") if self.type.is_real else 0 - self

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __invert__(self) -> "Value":
        return self ^ -1

    __radd__, __rmul__ = __add__, __mul__

    def to(self, kind: str) -> "Value":
        """The same number as another kind. A flag becomes 0 or 1; a real must fit the integer that it becomes."""
        old, new = self.type, Type(kind, self.type.is_wide)
        if old == new:
            return self
        is_longer = _BITS[kind] > _BITS[old.kind]
        if old.is_real and new.is_real:
            instruction = "fpext" if is_longer else "fptrunc"
        elif old.is_real:
            instruction = "fptosi"
        elif old.kind == "i1":
            instruction = "uitofp" if new.is_real else "zext"
        elif new.is_real:
            instruction = "sitofp"
        else:
            instruction = "sext" if is_longer else "trunc"
        return self.function.add(new, f"{instruction} {self} to {self.function.module.spell(new)}")

    def view(self, kind: str) -> "Value":
        """The same bits, read as another kind."""
        new = Type(kind, self.type.is_wide)
        return self.function.add(new, f"bitcast {self} to {self.function.module.spell(new)}")

    def wide(self) -> "Value":
        """The same number in every lane."""
        function, new = self.function, Type(self.type.kind, True)
        if self.type.is_wide or function.module.target.lanes == 1:
            return Value(function, new, self.name)
        spelled, lanes = function.module.spell(new), function.module.target.lanes
        first = function.add(new, f"insertelement {spelled} poison, {self}, i32 0")
        return function.add(new, f"shufflevector {first}, {spelled} poison, <{lanes} x i32> zeroinitializer")

    def at(self, offset: "Operand", kind: str) -> "Value":
        """The address that lies ``offset`` numbers of this ``kind`` after this one."""
        offset = offset if isinstance(offset, Value) else self.function.constant(I64, offset)
        return self.function.add(Type("ptr", offset.type.is_wide), f"getelementptr {kind}, {self}, {offset}")


Operand = Value | float


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's operations on reals that every target has in hardware, such as sqrt, floor, fma or copysign."""
    function = next(x for x in operands if isinstance(x, Value)).function
    values = function.alike(*operands)
    return function.call(f"llvm.{name}.{function.module.suffix(values[0].type)}", values[0].type, values)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a b + c, rounded once."""
    return intrinsic("fma", a, b, c)


def where(flag: Value, a: Operand, b: Operand) -> Value:
    """``a`` in the lanes where the flag is set, and ``b`` elsewhere. Two Python numbers are taken as doubles."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        a = flag.function.constant(Type("double", flag.type.is_wide), a)
    first, second = flag.function.alike(a, b)
    if flag.type.is_wide:
        first, second = first.wide(), second.wide()
    return flag.function.add(first.type, f"select {flag}, {first}, {second}")


def in_any_lane(flag: Value) -> Value:
    """A plain flag that is set if the wide one is set in some lane."""
    function = flag.function
    if function.module.target.lanes == 1 or not flag.type.is_wide:
        return Value(function, FLAG, flag.name)
    return function.call(f"llvm.vector.reduce.or.{function.module.suffix(flag.type)}", FLAG, [flag])


class Variable:
    """A value that may change, as in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._address = initial.type, initial.function.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._address.function.load(self._type, self._address)

    def set(self, value: Value) -> None:
        self._address.function.store(value, self._address)


class Function:
    """One function's instructions so far. ``Module.define`` makes it."""

    def __init__(self, module: "Module", parameters: Sequence[Type]) -> None:
        self.module, self._count = module, 0
        self.parameters = [Value(self, kind, f"%p{k}") for k, kind in enumerate(parameters)]
        self.allocations: list[str] = []
        self.lines: list[str] = []

    def add(self, kind: Type, instruction: str) -> Value:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, kind, name)

    def constant(self, kind: Type, number: float) -> Value:
        if kind.is_real:
            if kind.kind == "float":  # LLVM wants the double that the float equals
                (number,) = struct.unpack("f", struct.pack("f", number))
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(int(number))
        is_vector = kind.is_wide and self.module.target.lanes > 1
        return Value(self, kind, f"splat ({kind.kind} {text})" if is_vector else text)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands as values of one type."""
        types = [x.type for x in operands if isinstance(x, Value)]
        kind = Type(types[0].kind, any(x.is_wide for x in types))
        values = [x if isinstance(x, Value) else self.constant(kind, x) for x in operands]
        return [x.wide() if kind.is_wide else x for x in values]

    def call(self, callee: str | Value, result: Type, arguments: Sequence[Value]) -> Value:
        """Call a function by its name or its address. LLVM's own need no declaration."""
        name = callee.name if isinstance(callee, Value) else f"@{callee}"
        return self.add(result, f"call {self.module.spell(result)} {name}({', '.join(map(str, arguments))})")

    def call_void(self, name: str, arguments: Sequence[Value]) -> None:
        """Call a function that returns nothing."""
        self.lines.append(f"call void @{name}({', '.join(map(str, arguments))})")

    def allocate(self, kind: Type, count: int = 1) -> Value:
        """The address of room on the stack."""
        name = f"%{self._fresh()}"
        self.allocations.append(f"{name} = alloca {self.module.spell(kind)}, i32 {count}")
        return Value(self, POINTER, name)

    def load(self, kind: Type, address: Value, mask: Value | None = None, otherwise: float = 0) -> Value:
        """Consecutive numbers, or one for each lane of a wide address. Lanes outside the ``mask`` read nothing."""
        module = self.module
        if module.target.lanes > 1 and (mask is not None or address.type.is_wide):
            verb = "gather" if address.type.is_wide else "load"
            name = f"llvm.masked.{verb}.{module.suffix(kind)}.{module.suffix(address.type)}"
            flags = self.constant(FLAGS, 1) if mask is None else mask
            return self.call(name, kind, [address, self._alignment(kind), flags, self.constant(kind, otherwise)])
        if mask is None:
            return self.add(kind, f"load {module.spell(kind)}, {address}, align {self._alignment(kind).name}")
        found = Variable(self.constant(kind, otherwise))
        with self.only_if(mask):
            found.set(self.load(kind, address))
        return found.get()

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        """The counterpart of ``load``."""
        module, alignment = self.module, self._alignment(value.type)
        if module.target.lanes > 1 and (mask is not None or address.type.is_wide):
            verb = "scatter" if address.type.is_wide else "store"
            name = f"llvm.masked.{verb}.{module.suffix(value.type)}.{module.suffix(address.type)}"
            flags = self.constant(FLAGS, 1) if mask is None else mask
            self.call_void(name, [value, address, alignment, flags])
        elif mask is None:
            self.lines.append(f"store {value}, {address}, align {alignment.name}")
        else:
            with self.only_if(mask):
                self.store(value, address)

    def lane_numbers(self) -> Value:
        """Each lane's place in its block, as a wide i64."""
        if self.module.target.is_gpu:
            return self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32, []).to("i64").wide()
        numbers = ", ".join(f"i64 {lane}" for lane in range(self.module.target.lanes))
        return Value(self, Type("i64", True), f"<{numbers}>")

    @contextmanager
    def only_if(self, flag: Value) -> Iterator[None]:
        """Skip what is written inside, unless the flag is set in some lane."""
        inside, after = self._fresh(), self._fresh()
        self.lines += [f"br {in_any_lane(flag)}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def while_below(self, counter: Variable, stop: Operand) -> Iterator[Value]:
        """Repeat what is written inside, which must move the counter itself. Yields the counter's value."""
        test = self.new_label()
        self.mark(test)
        current = counter.get()
        with self.only_if(current < stop):
            yield current
            self.lines += [f"br label %{test}", f"{self._fresh()}:"]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop over ``range(start, stop, step)``, with a positive step. Yields its counter."""
        counter = Variable(start if isinstance(start, Value) else self.constant(I64, start))
        with self.while_below(counter, stop) as current:
            yield current
            counter.set(current + step)

    def new_label(self) -> str:
        """A name for a place in the code, which ``mark`` then fixes."""
        return self._fresh()

    def mark(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{label}:"]

    def jump_if(self, flag: Value, label: str) -> None:
        """Go on from the label if the flag is set in some lane."""
        after = self._fresh()
        self.lines += [f"br {in_any_lane(flag)}, label %{label}, label %{after}", f"{after}:"]

    def finish(self, result: Value | None = None) -> None:
        self.lines.append("ret void" if result is None else f"ret {result}")

    def _alignment(self, kind: Type) -> Value:
        return self.constant(I32, max(1, _BITS.get(kind.kind, 64) // 8))

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"


class Module:
    """Functions that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.definitions: dict[str, str] = {}

    def spell(self, kind: Type) -> str:
        is_vector = kind.is_wide and self.target.lanes > 1
        return f"<{self.target.lanes} x {kind.kind}>" if is_vector else kind.kind

    def suffix(self, kind: Type) -> str:
        """How a type appears in the names of LLVM's own functions."""
        name = "p0" if kind.kind == "ptr" else _SUFFIXES.get(kind.kind, kind.kind)
        return f"v{self.target.lanes}{name}" if kind.is_wide and self.target.lanes > 1 else name

    @contextmanager
    def define(
        self, name: str, parameters: Sequence[Type], result: Type | None, prefix: str = "", attributes: str = ""
    ) -> Iterator[Function]:
        """Write a function, which must end with ``finish``. ``prefix`` is its linkage or calling convention."""
        function = Function(self, parameters)
        yield function
        returned = "void" if result is None else self.spell(result)
        head = f"define {prefix} {returned} @{name}({', '.join(map(str, function.parameters))}) nounwind {attributes}"
        self.definitions[name] = "\n".join([head + " {", "entry:", *function.allocations, *function.lines, "}"])

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.definitions.values()])
