"""What the checker knows at one point of a program: the visible names and the passes of its loops."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend import syntax
from sccnf.compiler.frontend.arrays import pass_count
from sccnf.compiler.frontend.program import Assign, Constant, Elements, Expr, Ints, Statement, Variable, whole

EVERY_PASS = np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False, slots=True)
class Passes:
    """All the passes through one loop body, over all passes of the loops around it.

    Attributes:
        outer: For each pass, the one of ``parent`` that it belongs to.
        clock: For each pass, numbers that sort in the order in which a plain interpreter would run them.
    """

    clock: Ints
    parent: "Passes | None" = None
    outer: Ints = field(default_factory=lambda: EVERY_PASS)

    def __len__(self) -> int:
        return len(self.clock)

    def within(self, ancestor: "Passes") -> Ints:
        """For each pass, the one of ``ancestor`` that it belongs to."""
        if len(ancestor) == 1:
            return EVERY_PASS
        if ancestor is self:
            return np.arange(len(self))
        assert self.parent is not None
        return self.parent.within(ancestor)[self.outer]


@dataclass(slots=True)
class Binding:
    """A name's meaning in each of ``passes``. An array that is built from parts ``is_open`` to more."""

    value: Constant | Elements | Variable
    passes: Passes
    span: Span
    is_open: bool = False
    is_condition: bool = False

    def rows(self, passes: Passes) -> Ints:
        """Which entry of the value's pass axis each of ``passes`` sees."""
        value = self.value
        is_shared = not isinstance(value, Variable) and pass_count(value) == 1
        return EVERY_PASS if is_shared else passes.within(self.passes)


@dataclass(frozen=True, slots=True)
class Closure:
    """A user's function, with the scope in which it was defined."""

    definition: syntax.Function
    scope: "Scope"

    @property
    def span(self) -> Span:
        return self.definition.name.span


@dataclass(slots=True)
class Emitted:
    """The statements of one body so far, each with its clock."""

    statements: list[Statement] = field(default_factory=list)
    clocks: list[Ints] = field(default_factory=list)
    ticks: int = 0

    def tick(self, passes: Passes) -> Ints:
        """The clock of something that happens now in each of ``passes``."""
        self.ticks += 1
        return np.column_stack([passes.clock, np.full(len(passes), self.ticks)])


@dataclass(slots=True)
class Effort:
    """The work done and the depth reached, which inlining and unrolling could otherwise blow up."""

    operations: int = 0
    depth: int = 0

    def enter(self, span: Span) -> None:
        self.operations += 1
        self.depth += 1
        if self.operations > limits.OPERATIONS:
            raise too_many_operations(span)
        if self.depth > limits.NESTING:
            raise CompileError(
                f"loops, calls and brackets are nested more than {limits.NESTING} deep here",
                span,
                "give intermediate results names of their own",
            )


def too_many_operations(span: Span) -> CompileError:
    """The error for a model that passes the limit on operations at ``span``."""
    return CompileError(
        f"the model needs more than {limits.OPERATIONS:,} operations",
        span,
        "each call of a function and each step of a recursion counts; whole-array expressions count once",
    )


@dataclass(frozen=True, slots=True)
class Scope:
    """``home`` is the file or function that owns arrays built in its loops; ``None`` if this is it."""

    passes: Passes
    emitted: Emitted
    parent: "Scope | None" = None
    home: "Scope | None" = None
    function: syntax.Function | None = None
    names: dict[str, Binding | Closure] = field(default_factory=dict)

    @staticmethod
    def outermost() -> "Scope":
        return Scope(Passes(np.zeros((1, 0), np.int64)), Emitted())

    def inner(self, outer: Ints, clock: Ints) -> "Scope":
        """The scope of a loop body or a branch, whose passes belong to this scope's passes ``outer``."""
        return Scope(Passes(clock, self.passes, outer), self.emitted, self, self.home or self, self.function)

    @property
    def is_in_loop(self) -> bool:
        return self.passes.parent is not None

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def find(self, name: str) -> Binding | Closure | None:
        return next((scope.names[name] for scope in self.chain() if name in scope.names), None)

    def find_own(self, name: str) -> Binding | Closure | None:
        """Like ``find``, but a function's names may hide those outside it."""
        own = (scope for scope in self.chain() if scope.function is self.function)
        return next((scope.names[name] for scope in own if name in scope.names), None)

    def bind(self, name: syntax.Name, meaning: Binding | Closure) -> None:
        if (earlier := self.find_own(name.text)) is not None:
            raise CompileError(
                f"`{name.text}` is already defined, on line {earlier.span.line}",
                name.span,
                "a name is set once: choose another, or build an array with `x[t] = ...`",
            )
        self.names[name.text] = meaning

    def emit(self, statement: Statement) -> None:
        if statement.target.coordinates[0].size:
            self.emitted.statements.append(statement)
            self.emitted.clocks.append(self.emitted.tick(self.passes))

    def store(self, value: Expr, name: str, span: Span) -> Constant | Elements:
        """Compute a value once, here, and return a reference to it."""
        if isinstance(value, Constant | Elements):
            return value
        target = whole(Variable(name, span, value.shape, len(self.passes)), np.arange(len(self.passes)))
        self.emit(Assign(target, value, span))
        return target
