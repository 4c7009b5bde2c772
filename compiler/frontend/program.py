"""The checked program, at the level of arrays and plates.

Loops are gone. A statement inside loops holds all of their passes at once: each of its arrays has a
leading *pass axis*, of length 1 where every pass agrees. An expression's ``shape`` is that of one pass.
All indexing has been worked out, so it is plain data.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sccnf.compiler.errors import Span

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Shape = tuple[int, ...]
Role = Literal["latent", "noise", "observed", "input"]


@dataclass(eq=False, slots=True)
class Variable:
    """A named array. One that is local to a loop has a copy for each of the loop's ``passes``."""

    name: str
    span: Span
    shape: Shape
    passes: int = 1

    @property
    def size(self) -> int:
        return self.passes * math.prod(self.shape)

    def element(self, position: int) -> str:
        """The name of the element at a flat position, such as ``y[0,1]``."""
        return element_name(self.name, np.unravel_index(position, (self.passes, *self.shape))[1:])


def element_name(name: str, index: tuple[object, ...]) -> str:
    """The name of one element, such as ``y[0,1]``, or the bare name of a scalar."""
    return f"{name}[{','.join(map(str, index))}]" if index else name


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    """A value that is known before any data are seen. Its first axis is the pass of the loop."""

    value: Floats

    @property
    def shape(self) -> Shape:
        return self.value.shape[1:]


@dataclass(frozen=True, eq=False, slots=True)
class Elements:
    """Elements of a variable: their coordinates along its pass axis and then each of its own axes."""

    variable: Variable
    coordinates: tuple[Ints, ...]
    span: Span

    @property
    def shape(self) -> Shape:
        return self.coordinates[0].shape[1:]

    def positions(self) -> Ints:
        return np.ravel_multi_index(self.coordinates, (self.variable.passes, *self.variable.shape))


@dataclass(frozen=True, eq=False, slots=True)
class Take:
    """A rearrangement: ``index`` points into the operands' elements of one pass, laid end to end."""

    operands: tuple["Expr", ...]
    index: Ints

    @property
    def shape(self) -> Shape:
        return self.index.shape[1:]


@dataclass(frozen=True, eq=False, slots=True)
class Apply:
    """A primitive function. Broadcasting operands already have equally many axes."""

    function: str
    operands: tuple["Expr", ...]
    shape: Shape
    derivative: "Derivative | None" = None  # of an `ode`


Expr = Constant | Elements | Take | Apply


@dataclass(frozen=True, slots=True)
class Support:
    """The values that a distribution can take. An absent bound is infinite."""

    kind: Literal["real", "integer", "ordered", "simplex", "correlation", "correlation_factor"] = "real"
    low: Expr | None = None
    high: Expr | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Distribution:
    """A distribution: ``batch`` independent draws, each of shape ``event``. A wrapper has a ``base``."""

    name: str
    arguments: Mapping[str, Expr]
    batch: Shape
    event: Shape
    support: Support
    base: "Distribution | None" = None

    def operands(self) -> tuple[Expr, ...]:
        """Everything that the distribution reads. Each starts with the axes of ``batch``."""
        return (*self.arguments.values(), *self.bounds(), *(self.base.operands() if self.base else ()))

    def bounds(self) -> tuple[Expr, ...]:
        return tuple(bound for bound in (self.support.low, self.support.high) if bound is not None)

    def free_positions(self) -> Ints:
        """The elements of one event that have an unconstrained coordinate; the others follow from them."""
        positions = np.arange(math.prod(self.event)).reshape(self.event)
        if self.support.kind in ("correlation", "correlation_factor"):
            return positions[np.tril_indices(self.event[0], -1)]
        return (positions[..., :-1] if self.support.kind == "simplex" else positions).ravel()


@dataclass(frozen=True, eq=False, slots=True)
class Assign:
    """If group labels index the ``value``, ``by_label`` is the same as a `choose` whose index is the labels' row."""

    target: Elements
    value: Expr
    span: Span
    by_label: Apply | None = None

    def operands(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    """Random or given elements. Only inputs and simulators' observations, ``value``, can lack a ``distribution``."""

    role: Role
    target: Elements
    distribution: Distribution | None
    span: Span
    value: Expr | None = None

    def operands(self) -> tuple[Expr, ...]:
        if self.distribution:
            return self.distribution.operands()
        return () if self.value is None else (self.value,)

    @property
    def name(self) -> str:
        return self.target.variable.name

    @property
    def shape(self) -> Shape:
        """The shape of all its passes together."""
        return self.target.coordinates[0].shape

    @property
    def event(self) -> Shape:
        return self.distribution.event if self.distribution else ()

    @property
    def factors(self) -> int:
        """How many conditionally independent draws it makes."""
        return math.prod(self.shape) // math.prod(self.event)

    @property
    def is_data(self) -> bool:
        return self.role in ("observed", "input")

    @property
    def is_discrete(self) -> bool:
        return self.distribution is not None and self.distribution.support.kind == "integer"


Statement = Assign | Site


@dataclass(frozen=True, eq=False, slots=True)
class Body:
    """Statements, each with the moment at which every one of its passes runs in the written order."""

    statements: tuple[Statement, ...]
    moments: tuple[Ints, ...]

    @property
    def sites(self) -> tuple[Site, ...]:
        return tuple(statement for statement in self.statements if isinstance(statement, Site))


@dataclass(frozen=True, eq=False, slots=True)
class Derivative:
    """The right-hand side of an ODE. Its body's sites are its parameters: t, y, then the rest.

    It may jump where the two sides of one of its ``switches``, which are linear in t, are equal.
    """

    body: Body
    result: Expr
    switches: tuple[tuple[Expr, Expr], ...]


@dataclass(frozen=True, slots=True)
class ShapeSignature:
    """What fixes a program's shape for one data set: its sizes, and the group of each labelled row."""

    sizes: tuple[tuple[str, int], ...] = ()
    groups: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "ShapeSignature":
        """The inverse of ``dataclasses.asdict``, after JSON."""
        return cls(tuple(map(tuple, saved["sizes"])), tuple((name, tuple(x)) for name, x in saved["groups"]))


@dataclass(frozen=True, slots=True)
class Grouping:
    """``input name[i] in size``."""

    size: str
    groups: Ints


@dataclass(frozen=True, eq=False, slots=True)
class Program:
    """A model at one signature.

    Attributes:
        variables: The arrays that hold random or given elements, and the reports, in order of declaration.
        roles: What each of them holds: any of the sites' roles, and `report`.
        ranges: For each size, the range that the model says training should cover, if it says so.
        labels_only_index: There is one grouping, whose labels are an example and appear only in ``Assign.by_label``.
    """

    body: Body
    span: Span
    variables: Mapping[str, Variable]
    roles: Mapping[str, frozenset[str]]
    constants: Mapping[str, Floats]
    sizes: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int] | None] = field(default_factory=dict)
    groupings: Mapping[str, Grouping] = field(default_factory=dict)
    labels_only_index: bool = False

    @property
    def results(self) -> tuple[str, ...]:
        """The names that a posterior describes."""
        return tuple(name for name, roles in self.roles.items() if roles & {"latent", "report"})

    @property
    def has_density(self) -> bool:
        return not any(site.role == "noise" or site.value is not None for site in self.body.sites)


def whole(variable: Variable, passes: Ints | None = None) -> Elements:
    """All of a variable's elements, in each of the given copies."""
    grid = np.ix_(np.zeros(1, np.int64) if passes is None else passes, *map(np.arange, variable.shape))
    return Elements(variable, tuple(np.broadcast_arrays(*grid)), variable.span)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct expression in the given ones."""
    seen, pending = set(), list(reversed(roots))
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            yield expr
            if isinstance(expr, Take | Apply):
                pending.extend(reversed(expr.operands))


def reads(*roots: Expr) -> list[Elements]:
    """The elements of variables that the given expressions read."""
    return [expr for expr in walk(*roots) if isinstance(expr, Elements)]
