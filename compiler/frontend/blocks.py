"""Checking what a model and a function body have in common: assignments, loops and calls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend import arrays, indexing, syntax
from sccnf.compiler.frontend.definitions import finish_body, per_pass
from sccnf.compiler.frontend.expressions import ExpressionChecker, is_condition, match_arguments
from sccnf.compiler.frontend.program import Apply, Assign, Constant, Elements, Expr, Shape, Site, Variable, reads, whole
from sccnf.compiler.frontend.scope import Binding, Closure, Scope
from sccnf.compiler.frontend.switches import with_switches


class UnrollLoop(Exception):
    """Check the program again, with the loop that starts at ``args[0]`` taken pass by pass."""


class BlockChecker(ExpressionChecker):
    """Checks statements. ``unrolled`` holds the source offsets of the loops that are taken pass by pass."""

    def __init__(self, unrolled: set[int]) -> None:
        super().__init__()
        self.unrolled = unrolled
        self.calling: list[syntax.Function] = []

    def statement(self, node: syntax.Statement, scope: Scope) -> None:
        match node:
            case syntax.Assign(keyword=""):
                self.assign(node, scope)
            case syntax.Loop():
                self._loop(node, scope)
            case syntax.Return():
                raise CompileError("`return` is out of place", node.span, "it is the last line of a `def`")
            case _:
                hint = "a function holds only assignments, loops and a last `return`"
                raise CompileError("this statement cannot stand in a function", node.span, hint)

    def assign(self, node: syntax.Assign, scope: Scope) -> None:
        name, value = node.target.name, self.expression(node.value, scope)
        if not node.target.axes and not node.keyword:
            stored = scope.store(value, name.text, node.span)
            scope.bind(name, Binding(stored, scope.passes, name.span, is_condition=is_condition(node.value, scope)))
            return
        target = self.target(node.target, value.shape, scope)
        scope.emit(Assign(target, arrays.broadcast_to(value, target.shape), node.span))

    def target(self, node: syntax.Target, shape: Shape, scope: Scope) -> Elements:
        """The elements that a value of this ``shape`` goes to. Their array grows to hold them."""
        name, home = node.name, scope.home or scope
        if not node.axes:
            if scope is not home:
                hint = f"index it by the loop counter, as in `{name.text}[i]`, or move it out of the loop"
                raise CompileError(f"`{name.text}` would be defined again in every pass", node.span, hint)
            variable = Variable(name.text, name.span, shape)
            scope.bind(name, Binding(variable, scope.passes, name.span))
            return replace(whole(variable), span=node.span)

        variable = self._open_array(node, scope)
        axes = self._target_axes(node, variable, shape, scope)
        placed, selected = indexing.coordinates(axes, (), node.span)
        # The value's last axes are the array's own; any before them belong to the slices.
        is_new = not any(variable.shape)
        trailing = shape[len(selected) :] if is_new else variable.shape[len(axes) :]
        full = selected + trailing
        if len(axes) + len(trailing) != len(variable.shape) and not is_new:
            hint = f"so far it has {arrays.show(variable.shape)}"
            raise CompileError(f"`{name.text}` is given too many indices", node.span, hint)
        if len(shape) > len(full) or any(n not in (1, m) for n, m in zip(shape[::-1], full[::-1], strict=False)):
            raise CompileError(
                f"`{node.span.text}` takes {arrays.show(full)}, but is given {arrays.show(shape)}",
                node.span,
                "indices start at 0, and the slice `a:b` stops before b",
            )
        needed = (*(int(axis.max(initial=-1)) + 1 for axis in placed), *trailing)
        for axis, (old, new) in enumerate(zip(variable.shape, needed, strict=False)):
            if new > old and scope.home is not None and (variable, axis) in self.measured:
                hint = f"name the elements, as in `{name.text}[t - 1]` or `{name.text}[0:t]`"
                message = f"this needs the length of `{name.text}`, which the loop is still adding to"
                raise CompileError(message, self.measured[variable, axis], hint)
        variable.shape = needed if is_new else tuple(map(max, needed, variable.shape))
        limits.check_size(variable.shape, node.span, variable.passes)
        limits.check_size(full, node.span, len(scope.passes))
        placed, _ = indexing.coordinates(axes, variable.shape, node.span)
        copies = per_pass(scope.passes.within(home.passes), placed[0])
        coordinates = (np.broadcast_to(axis, (len(scope.passes), *full)) for axis in (copies, *placed))
        return Elements(variable, tuple(coordinates), node.span)

    def _target_axes(self, node: syntax.Target, variable: Variable, shape: Shape, scope: Scope) -> list[indexing.Axis]:
        lengths, slices = [], 0
        for k, axis in enumerate(node.axes):
            # An open slice of a new array is as long as the value.
            fitted = isinstance(axis, syntax.Slice) and axis.stop is None
            known = variable.shape[k] if k < len(variable.shape) else 0
            if fitted and not known and (slices >= len(shape) or getattr(axis, "start", None)):
                raise CompileError("the length of this slice is not known", axis.span, "give its end, as in `0:N`")
            lengths.append(shape[slices] if fitted and not known else known)
            slices += isinstance(axis, syntax.Slice)
        axes = self.axes(node.axes, tuple(lengths), scope)
        for checked in axes:
            if checked.values is None or checked.computed is not None:
                hint = "use numbers, constants, sizes and loop counters here"
                raise CompileError("the index of a target must be known when compiling", checked.span, hint)
        return axes

    def _open_array(self, node: syntax.Target, scope: Scope) -> Variable:
        name, home = node.name, scope.home or scope
        found = scope.find_own(name.text)
        if isinstance(found, Binding) and found.is_open and isinstance(found.value, Variable):
            return found.value
        if found is not None:
            raise CompileError(
                f"`{name.text}` is already defined as a whole, on line {found.span.line}",
                name.span,
                "an array needs no declaration: it is made of the elements that you set",
            )
        variable = Variable(name.text, name.span, (0,) * len(node.axes), len(home.passes))
        home.bind(name, Binding(variable, home.passes, name.span, is_open=True))
        return variable

    def declare_arrays(self, body: Sequence[syntax.Statement], scope: Scope) -> None:
        """A pass may read what an earlier pass set further down the body, and an empty loop leaves empty arrays."""
        for node in body:
            if isinstance(node, syntax.Loop):
                self.declare_arrays(node.body, scope)
            elif isinstance(node, syntax.Sample | syntax.Assign | syntax.Input) and node.target.axes:
                self._open_array(node.target, scope)

    def _loop(self, node: syntax.Loop, scope: Scope) -> None:
        over = node.over
        if not isinstance(over, syntax.Call) or over.function.text != "range":
            raise CompileError("a loop runs over `range(...)`", over.span, "write `for i in range(N) { ... }`")
        nodes = match_arguments(over, ("start", "stop", "step"), ("start",))
        ends = {k: arrays.whole_number(self.expression(n, scope), n.span, "a loop's range") for k, n in nodes.items()}
        start, stop = (ends["start"], ends["stop"]) if "stop" in ends else (np.zeros(1, np.int64), ends["start"])
        start, stop, step, _ = np.broadcast_arrays(start, stop, ends.get("step", 1), np.empty(len(scope.passes)))
        if not step.all():
            raise CompileError("a step cannot be 0", over.span, "leave it out for steps of 1")
        counts = np.maximum(0, -((start - stop) // step))
        limits.check_size((int(counts.sum(dtype=float)),), over.span)
        outer = np.repeat(np.arange(len(counts)), counts)
        turn = np.arange(len(outer)) - (np.cumsum(counts) - counts)[outer]
        clock = np.column_stack([scope.emitted.tick(scope.passes)[outer], turn])
        counter = (start[outer] + step[outer] * turn).astype(np.float64)

        self.declare_arrays(node.body, scope)
        measured = dict(self.measured)
        is_unrolled = node.span.start in self.unrolled
        for k in range(counts.max() if is_unrolled else min(1, len(outer))):
            self.effort.enter(node.span)
            chosen = turn == k if is_unrolled else slice(None)
            inner = scope.inner(outer[chosen], clock[chosen])
            inner.bind(node.counter, Binding(Constant(counter[chosen]), inner.passes, node.counter.span))
            try:
                for statement in node.body:
                    self.statement(statement, inner)
            except arrays.ShapesDiffer:
                if is_unrolled:
                    raise
                raise UnrollLoop(node.span.start) from None
            self.effort.depth -= 1
        self.measured = measured if scope.home is None else self.measured

    def call_defined(self, closure: Closure, call: syntax.Call, scope: Scope) -> Expr:
        names = [parameter.text for parameter in closure.definition.parameters]
        nodes = match_arguments(call, names, names)
        return self._inline(closure, [self.expression(nodes[name], scope) for name in names], scope, call.span)

    def _inline(self, closure: Closure, arguments: Sequence[Expr], caller: Scope, span: Span) -> Expr:
        function = closure.definition
        if any(active is function for active in self.calling):
            raise CompileError(f"`{function.name.text}` calls itself", span, "write the recursion as a loop")
        scope = Scope(caller.passes, caller.emitted, closure.scope, function=function)
        for name, value in zip(function.parameters, arguments, strict=True):
            scope.bind(name, Binding(scope.store(value, name.text, name.span), scope.passes, name.span))
        *body, last = function.body
        assert isinstance(last, syntax.Return)
        self.calling.append(function)
        for statement in body:
            self.statement(statement, scope)
        result = self.expression(last.value, scope)
        self.calling.pop()
        return caller.store(result, span.text, span)

    def ode(self, call: syntax.Call, scope: Scope) -> Expr:
        usage = "write `ode(f, y0, times, a, b)` for `def f(t, y, a, b) = ...`"
        first = call.arguments[0] if len(call.arguments) >= 3 and not call.keywords else None
        closure = scope.find(first.text) if isinstance(first, syntax.Name) else None
        if not isinstance(closure, Closure):
            raise CompileError("`ode` needs a function, a starting state and times", call.span, usage)
        start, times, *extras = (self.expression(node, scope) for node in call.arguments[1:])
        if len(closure.definition.parameters) != 2 + len(extras):
            raise CompileError(f"this call gives its function {2 + len(extras)} arguments", call.span, usage)
        if len(times.shape) > 1 or 0 in start.shape:
            raise CompileError("`ode` needs a state, and one time or a vector of them", call.span, usage)
        if (
            isinstance(times, Constant)
            and not (np.diff(times.value.reshape(len(times.value), -1), prepend=0) >= 0).all()
        ):
            raise CompileError("the times of `ode` must not fall", call.arguments[2].span, "it starts at t = 0")

        # The right-hand side is a program of its own, which the solver runs at every step.
        inner, parameters = Scope.outermost(), []
        for name, shape in zip(
            closure.definition.parameters, [(), start.shape, *(x.shape for x in extras)], strict=True
        ):
            parameters.append(whole(Variable(name.text, name.span, shape)))
            inner.emit(Site("input", parameters[-1], None, name.span))
        slope = self._inline(closure, parameters, inner, call.span)
        own = {statement.target.variable for statement in inner.emitted.statements}
        for read in reads(slope, *(x for statement in inner.emitted.statements for x in statement.operands())):
            if read.variable not in own:
                message = f"the function of an `ode` cannot read `{read.span.text}` from outside"
                raise CompileError(message, read.span, "pass it as an argument: " + usage)
        if slope.shape != start.shape:
            hint = f"the state is {arrays.show(start.shape)}"
            raise CompileError(f"the function of `ode` returns {arrays.show(slope.shape)}", call.span, hint)
        derivative = with_switches(finish_body(inner.emitted, [slope]), slope, call.span)
        shape = times.shape + start.shape
        limits.check_size(shape, call.span, len(scope.passes))
        if 0 in shape:
            return arrays.constant(np.zeros(shape))
        return Apply("ode", (start, times, *(x for x in extras if 0 not in x.shape)), shape, derivative)
