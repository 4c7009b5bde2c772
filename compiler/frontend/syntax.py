"""A model file as it was written. Nothing here has been checked."""

from dataclasses import dataclass

from sccnf.compiler.errors import Span


@dataclass(frozen=True, slots=True)
class Node:
    span: Span


@dataclass(frozen=True, slots=True)
class Number(Node):
    value: float


@dataclass(frozen=True, slots=True)
class Name(Node):
    text: str


@dataclass(frozen=True, slots=True)
class Array(Node):
    items: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Unary(Node):
    operator: str
    operand: "Expression"


@dataclass(frozen=True, slots=True)
class Chain(Node):
    """Operands joined by operators of one precedence, kept flat so that a long sum is not a deep tree."""

    operands: tuple["Expression", ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Conditional(Node):
    then: "Expression"
    condition: "Expression"
    otherwise: "Expression"


@dataclass(frozen=True, slots=True)
class Call(Node):
    function: Name
    arguments: tuple["Expression", ...]
    keywords: tuple[tuple[Name, "Expression"], ...]


@dataclass(frozen=True, slots=True)
class Slice(Node):
    start: "Expression | None"
    stop: "Expression | None"
    step: "Expression | None" = None


@dataclass(frozen=True, slots=True)
class Index(Node):
    base: "Expression"
    axes: tuple["Expression | Slice", ...]


Expression = Number | Name | Array | Unary | Chain | Conditional | Call | Index


@dataclass(frozen=True, slots=True)
class Target(Node):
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
    name: Name
    value: Expression | None


@dataclass(frozen=True, slots=True)
class Size(Node):
    name: Name
    low: Expression | None
    high: Expression | None


@dataclass(frozen=True, slots=True)
class Input(Node):
    target: Target
    distribution: Expression | None


@dataclass(frozen=True, slots=True)
class Labels(Node):
    """``input target in size``: the group of each row."""

    target: Target
    size: Name


@dataclass(frozen=True, slots=True)
class Loop(Node):
    counter: Name
    over: Expression
    body: tuple["Statement", ...]


@dataclass(frozen=True, slots=True)
class Return(Node):
    value: Expression


@dataclass(frozen=True, slots=True)
class Function(Node):
    name: Name
    parameters: tuple[Name, ...]
    body: tuple["Statement", ...]


Statement = Sample | Assign | Const | Size | Input | Labels | Loop | Return | Function


@dataclass(frozen=True, slots=True)
class Module(Node):
    body: tuple[Statement, ...]
