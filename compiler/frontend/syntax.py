"""A model file as it was written. Nothing here has been checked."""

from dataclasses import dataclass

from sccnf.compiler.errors import Span


@dataclass(frozen=True, slots=True)
class Node:
    """A part of the source, which ``span`` locates."""

    span: Span


@dataclass(frozen=True, slots=True)
class Number(Node):
    """A number as written, such as ``2.5``."""

    value: float


@dataclass(frozen=True, slots=True)
class Name(Node):
    """The name of a variable, size or function."""

    text: str


@dataclass(frozen=True, slots=True)
class Array(Node):
    """``[a, b, ...]``."""

    items: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Unary(Node):
    """An operator with one operand, such as ``-x`` or ``not x``."""

    operator: str
    operand: "Expression"


@dataclass(frozen=True, slots=True)
class Chain(Node):
    """Operands joined by operators of one precedence, kept flat so that a long sum is not a deep tree."""

    operands: tuple["Expression", ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Conditional(Node):
    """``then if condition else otherwise``."""

    then: "Expression"
    condition: "Expression"
    otherwise: "Expression"


@dataclass(frozen=True, slots=True)
class Call(Node):
    """``function(argument, keyword=value)``."""

    function: Name
    arguments: tuple["Expression", ...]
    keywords: tuple[tuple[Name, "Expression"], ...]


@dataclass(frozen=True, slots=True)
class Slice(Node):
    """``start:stop:step``, of which any part may be absent."""

    start: "Expression | None"
    stop: "Expression | None"
    step: "Expression | None" = None


@dataclass(frozen=True, slots=True)
class Index(Node):
    """``base[axis, ...]``."""

    base: "Expression"
    axes: tuple["Expression | Slice", ...]


Expression = Number | Name | Array | Unary | Chain | Conditional | Call | Index


@dataclass(frozen=True, slots=True)
class Target(Node):
    """The left side of a statement: a name, with any indices."""

    name: Name
    axes: tuple[Expression | Slice, ...]


@dataclass(frozen=True, slots=True)
class Sample(Node):
    """``target ~ distribution``, after the ``keyword`` observe, noise or none."""

    keyword: str
    target: Target
    distribution: Expression


@dataclass(frozen=True, slots=True)
class Assign(Node):
    """``target = value``, after the ``keyword`` observe, report or none."""

    keyword: str
    target: Target
    value: Expression


@dataclass(frozen=True, slots=True)
class Const(Node):
    """``const name = value``. Without a value, the user must supply one."""

    name: Name
    value: Expression | None


@dataclass(frozen=True, slots=True)
class Size(Node):
    """``size name in [low, high]``, whose range may be absent."""

    name: Name
    low: Expression | None
    high: Expression | None


@dataclass(frozen=True, slots=True)
class Input(Node):
    """``input target ~ distribution``, whose distribution may be absent."""

    target: Target
    distribution: Expression | None


@dataclass(frozen=True, slots=True)
class Labels(Node):
    """``input target in size``: the group of each row."""

    target: Target
    size: Name


@dataclass(frozen=True, slots=True)
class Loop(Node):
    """``for counter in over { body }``."""

    counter: Name
    over: Expression
    body: tuple["Statement", ...]


@dataclass(frozen=True, slots=True)
class Return(Node):
    """``return value``."""

    value: Expression


@dataclass(frozen=True, slots=True)
class Function(Node):
    """``def name(parameters) { body }``."""

    name: Name
    parameters: tuple[Name, ...]
    body: tuple["Statement", ...]


Statement = Sample | Assign | Const | Size | Input | Labels | Loop | Return | Function


@dataclass(frozen=True, slots=True)
class Module(Node):
    """A whole model file."""

    body: tuple[Statement, ...]
