"""A formula of the IR as a native function: a loop over the rows of an index table.

Each function takes the scratch memory, its table, its number of rows and its constants. A row has the place in
the scratch of each access, and then the place among the constants of each tabulated one. No size, index or constant
is part of the code, so one function serves every model and every size that has the same formula.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from sccnf.backends.native import elementary
from sccnf.backends.native.emit import (
    DOUBLES,
    FLAG,
    I32,
    I64,
    POINTER,
    Function,
    Module,
    Type,
    Value,
    Variable,
    in_any_lane,
    where,
)
from sccnf.compiler.ir.routine import Formula, Instruction

PARAMETERS = (POINTER, POINTER, I64, POINTER)
#: Two more instructions, for control. With one of them the function returns whether any lane, or none, is not 0.
ANY, NONE = "any", "none"
_ACCESSES = ("read", "set", "add_to")
_NUMBER = Type("double")

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "greater": Value.__gt__,
    "greater_equal": Value.__ge__,
    "equal": Value.equals,
    "not_equal": Value.differs,
}
_LOGIC: dict[str, Callable[..., Value]] = {
    "logical_and": Value.__and__,
    "logical_or": Value.__or__,
    "logical_not": Value.__invert__,
}
_CHEAP = {*_COMPARISONS, *_LOGIC, "read", "number", "table", "add", "subtract", "multiply", "divide", "negative"}
_CHEAP |= {"abs", "floor", "ceil", "maximum", "minimum", "sqrt", "where", "times", "stop_gradient"}


def tabulated_slots(formula: Formula) -> list[int]:
    """The constants that have a column in the table, in order."""
    return sorted({line.slot for line in formula if line.name == "table"})


def cell_at(scratch: Value, cell: Value) -> Value:
    """The address of a cell, which has a double for each point of a block."""
    return scratch.at(cell, f"[{scratch.function.module.target.block} x double]")


def define_formula(module: Module, name: str, formula: Formula, prefix: str = "") -> None:
    with module.define(name, PARAMETERS, FLAG, prefix) as function:
        result = Variable(function.constant(FLAG, 0))
        with function.loop(0, function.parameters[2]) as item:
            is_jump = _FromTable(function, formula, item).write_item()
            if is_jump is not None:
                result.set(is_jump)
        function.finish(result.get())


class ItemWriter(ABC):
    """Writes a formula for one row of its table, each line when it is first needed."""

    def __init__(self, function: Function, formula: Formula) -> None:
        self._function, self._formula = function, formula
        accesses = 1 + max(line.slot for line in formula if line.name in _ACCESSES)
        self._column_of = {slot: accesses + k for k, slot in enumerate(tabulated_slots(formula))}
        self._columns = accesses + len(self._column_of)
        self._values: dict[int, Value] = {}
        # With several results, a term that one of them skips is usually needed by another.
        self._may_skip = sum(line.name in ("set", "add_to") for line in formula) == 1

    @abstractmethod
    def _constant(self, line: Instruction) -> Value:
        """The value of a `number` or a `table`."""

    @abstractmethod
    def _address(self, slot: int, offset: tuple[int, ...]) -> Value:
        """That of an access's cell, moved on by the value of the line in ``offset`` if there is one."""

    def write_item(self) -> Value | None:
        """Returns the flag of a formula that is for control."""
        is_jump = None
        for k, line in enumerate(self._formula):
            if line.name in ("set", "add_to"):
                self.write(line)
            elif line.name in (ANY, NONE):
                is_set = in_any_lane(self.flag(line.operands[0]))
                is_jump = is_set if line.name == ANY else ~is_set
            elif line.operands and not self._may_skip:  # in order, since a long formula is too deep to recurse
                self.value(k)
        return is_jump

    def write(self, line: Instruction) -> None:
        value, address = self.number(line.operands[0]), self._address(line.slot, line.operands[1:])
        if line.name == "add_to":
            value = self._function.load(DOUBLES, address) + value
        self._function.store(value, address)

    def number(self, k: int) -> Value:
        return self.value(k).to("double")

    def flag(self, k: int) -> Value:
        value = self.value(k)
        return value if value.type.kind == "i1" else value.differs(0)

    def value(self, k: int) -> Value:
        if k not in self._values:
            self._values[k] = self._compute(self._formula[k])
        return self._values[k]

    def _compute(self, line: Instruction) -> Value:
        if line.name == "read":
            return self._function.load(DOUBLES, self._address(line.slot, line.operands))
        if line.name in ("number", "table"):
            return self._constant(line)
        if line.name in _LOGIC:
            return _LOGIC[line.name](*map(self.flag, line.operands))
        if line.name == "where":
            condition = self.flag(line.operands[0])
            otherwise = self._only_where(~condition, line.operands[2])
            return where(condition, self._only_where(condition, line.operands[1]), otherwise)
        operands = [self.number(k) for k in line.operands]
        if line.name in _COMPARISONS:
            return _COMPARISONS[line.name](*operands)
        if line.name == "times":
            return where(operands[0].differs(0) & operands[1].differs(0), operands[0] * operands[1], 0)
        return operands[0] if line.name == "stop_gradient" else elementary.apply(line.name, *operands)

    def _only_where(self, is_needed: Value, k: int) -> Value:
        """A costly term is skipped when no lane needs it, as a tail probability is where nothing is censored."""
        if not self._may_skip or not self._is_costly(k, set()):
            return self.number(k)
        found, known = Variable(self._function.constant(DOUBLES, 0)), dict(self._values)
        with self._function.only_if(is_needed):
            found.set(self.number(k))
        self._values = known
        return found.get()

    def _is_costly(self, k: int, seen: set[int]) -> bool:
        if k in self._values or k in seen:
            return False
        seen.add(k)
        line = self._formula[k]
        return line.name not in _CHEAP or any(self._is_costly(operand, seen) for operand in line.operands)


class _FromTable(ItemWriter):
    """The row is read as the function runs."""

    def __init__(self, function: Function, formula: Formula, item: Value) -> None:
        super().__init__(function, formula)
        self._scratch, table, _, self._constants = function.parameters
        self._row = table.at(item * self._columns, "i32")

    def _entry(self, column: int) -> Value:
        return self._function.load(I32, self._row.at(column, "i32"))

    def _constant(self, line: Instruction) -> Value:
        place = line.slot if line.name == "number" else self._entry(self._column_of[line.slot])
        return self._function.load(_NUMBER, self._constants.at(place, "double")).wide()

    def _address(self, slot: int, offset: tuple[int, ...]) -> Value:
        address, target = cell_at(self._scratch, self._entry(slot)), self._function.module.target
        if not offset:
            return address
        places = self.number(offset[0]).to("i32") * target.block
        if not target.is_gpu:  # there each thread has a scratch address of its own
            places = places + self._function.lane_numbers().to("i32")
        return address.at(places, "double")
