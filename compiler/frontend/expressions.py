"""Checking expressions, and lowering them to the array-level program."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span, did_you_mean
from sccnf.compiler.frontend import arrays, indexing, library, syntax
from sccnf.compiler.frontend.families import FAMILIES, WRAPPERS
from sccnf.compiler.frontend.habits import FOREIGN_NAMES
from sccnf.compiler.frontend.primitives import OPERATORS
from sccnf.compiler.frontend.program import Apply, Assign, Constant, Elements, Expr, Ints, Shape, Variable, whole
from sccnf.compiler.frontend.scope import EVERY_PASS, Binding, Closure, Effort, Scope

_NAMED_NUMBERS = {"pi": np.pi, "inf": np.inf, "True": 1.0, "False": 0.0}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_TERMS_BETWEEN_STORES = 16  # keeps a long sum shallow, since later passes recurse


class ExpressionChecker(ABC):
    """Turns the syntax of an expression into an ``Expr`` of known shape, or raises a ``CompileError``."""

    def __init__(self) -> None:
        self.effort = Effort()
        # Where the loops now running have relied on the length of an array's axis.
        self.measured: dict[tuple[Variable, int], Span] = {}
        # Labels that no data have given yet, their number of groups, and their uses other than as an index.
        self.open_labels: Binding | None = None
        self.open_groups = self.other_label_uses = 0

    @abstractmethod
    def call_defined(self, closure: Closure, call: syntax.Call, scope: Scope) -> Expr:
        """Inline a function of the user's."""

    @abstractmethod
    def ode(self, call: syntax.Call, scope: Scope) -> Expr: ...

    def expression(self, node: syntax.Expression, scope: Scope) -> Expr:
        self.effort.enter(node.span)
        result: Expr
        match node:
            case syntax.Number():
                result = arrays.constant(node.value)
            case syntax.Name():
                result = self._name(node, scope)
            case syntax.Array():
                result = arrays.stack([self.expression(item, scope) for item in node.items], node.span)
            case syntax.Unary():
                result = self.expression(node.operand, scope)
                if node.operator != "+":
                    function = "negative" if node.operator == "-" else "logical_not"
                    result = arrays.elementwise(function, [result], node.span)
            case syntax.Chain():
                result = self._chain(node, scope)
            case syntax.Conditional():
                result = self._conditional(node, scope)
            case syntax.Index():
                result = self._index(node, scope)
            case syntax.Call():
                result = self._call(node, scope)
        self.effort.depth -= 1
        return result

    def axes(
        self, nodes: Sequence[syntax.Expression | syntax.Slice], lengths: Shape, scope: Scope
    ) -> list[indexing.Axis]:
        """A subscript of an array whose axes have these ``lengths`` so far."""
        axes, remaining = [], iter(lengths)
        for node in nodes:
            if _is_none(node):
                axes.append(indexing.Axis(None, node.span))
            elif isinstance(node, syntax.Slice):
                axes.append(self._slice(node, next(remaining, 0), scope))
            elif is_condition(node, scope):
                raise CompileError(
                    "a condition cannot select elements",
                    node.span,
                    "use `where(condition, a, b)`; to index by 0 or 1, write `1 if condition else 0`",
                )
            else:
                index, length = self.expression(node, scope), next(remaining, 0)
                if isinstance(index, Constant):
                    axes.append(indexing.Axis(_position(index, node, length), node.span))
                else:
                    axes.append(indexing.Axis(arrays.numbering(index.shape)[None], node.span, computed=index))
        return axes

    def _slice(self, node: syntax.Slice, length: int, scope: Scope) -> indexing.Axis:
        def bound(end: syntax.Expression | None) -> Ints | None:
            if end is None:
                return None
            value = self.expression(end, scope)
            arrays.whole_number(value, end.span, "the end of a slice")
            return _position(value, end, length)

        step = 1
        if node.step is not None:
            steps = arrays.whole_number(self.expression(node.step, scope), node.step.span, "a step")
            if (step := int(arrays.same_in_every_pass(steps))) == 0:
                raise CompileError("a step cannot be 0", node.step.span, "leave it out for steps of 1")
        values = indexing.slice_values(bound(node.start), bound(node.stop), step, length, node.span)
        return indexing.Axis(values, node.span, is_slice=True)

    def _binding(self, name: syntax.Name, scope: Scope) -> Binding:
        found = scope.find(name.text)
        if found is None and name.text in _NAMED_NUMBERS:
            return Binding(arrays.constant(_NAMED_NUMBERS[name.text]), scope.passes, name.span)
        if isinstance(found, Closure):
            raise CompileError(f"`{name.text}` is a function", name.span, f"call it: `{name.text}(...)`")
        if found is None:
            visible = [known for outer in scope.chain() for known in outer.names]
            advice = "define it above this line; data needs `input` or `const`, and a loop's bare names end with it"
            raise CompileError(f"`{name.text}` is not defined", name.span, did_you_mean(name.text, visible, advice))
        self.other_label_uses += found is self.open_labels
        return found

    def _name(self, name: syntax.Name, scope: Scope) -> Expr:
        binding = self._binding(name, scope)
        rows, value = binding.rows(scope.passes), binding.value
        if isinstance(value, Constant) and len(value.value) == 1:
            return value
        self._note_lengths(value, (), name.span, scope)
        return indexing.select(value, rows, [], name.text, name.span)

    def _index(self, node: syntax.Index, scope: Scope) -> Expr:
        base: Expr | Variable
        if isinstance(node.base, syntax.Name):
            binding = self._binding(node.base, scope)
            base, rows = binding.value, binding.rows(scope.passes)
        else:
            base = self.expression(node.base, scope)
            rows = np.arange(arrays.pass_count(base)) if isinstance(base, Constant | Elements) else EVERY_PASS
        name = node.base.span.text
        if (given := sum(not _is_none(axis) for axis in node.axes)) > len(base.shape):
            raise CompileError(
                f"`{name}` has {len(base.shape) or 'no'} ax{'is' if len(base.shape) == 1 else 'es'}, "
                f"but is given {given} ind{'ex' if given == 1 else 'ices'}",
                node.span,
                f"it is of {arrays.show(base.shape)}" if base.shape else "it is a single number",
            )
        if not base.shape:
            return arrays.reshape(self.expression(node.base, scope), (1,) * len(node.axes))
        self._note_lengths(base, node.axes, node.span, scope)
        axes = self.axes(node.axes, base.shape, scope)
        selected = indexing.select(base, rows, axes, name, node.span)
        by_label = self._by_label(node, base, rows, axes, scope)
        if by_label is None:
            return selected
        self.other_label_uses -= 1
        passes = np.arange(len(scope.passes))
        target = whole(Variable(node.span.text, node.span, selected.shape, len(passes)), passes)
        scope.emit(Assign(target, selected, node.span, by_label))
        return target

    def _by_label(
        self, node: syntax.Index, base: Expr | Variable, passes: Ints, axes: list[indexing.Axis], scope: Scope
    ) -> Apply | None:
        """For a subscript such as ``a[g]`` or ``a[g[i], 0]``, its ``Assign.by_label``."""
        labels = self.open_labels
        if labels is None or isinstance(base, Constant) or any(x.values is None or x.computed for x in axes):
            return None
        for k, axis in enumerate(node.axes):
            name, subscript = (axis.base, axis.axes) if isinstance(axis, syntax.Index) else (axis, ())
            if isinstance(name, syntax.Name) and scope.find(name.text) is labels and base.shape[k] == self.open_groups:
                numbers = arrays.constant(np.arange(labels.value.shape[0]))
                own_axes = self.axes(subscript, numbers.shape, scope)
                rows = indexing.select(numbers, EVERY_PASS, own_axes, name.text, axis.span)
                index = indexing.Axis(arrays.numbering(rows.shape)[None], axis.span, computed=rows)
                with suppress(CompileError):  # past the limit on elements, each grouping is compiled on its own
                    chosen = indexing.select(base, passes, [*axes[:k], index, *axes[k + 1 :]], name.text, node.span)
                    return chosen if isinstance(chosen, Apply) else None
        return None

    def _note_lengths(
        self, base: Expr | Variable, nodes: Sequence[syntax.Expression | syntax.Slice], span: Span, scope: Scope
    ) -> None:
        given = [node for node in nodes if not _is_none(node)]
        for axis in range(len(base.shape)):
            node = given[axis] if axis < len(given) else syntax.Slice(span, None, None)
            is_open = isinstance(node, syntax.Slice) and (node.stop is None or (node.step and not node.start))
            ends = (node.start, node.stop) if isinstance(node, syntax.Slice) else (node,)
            if isinstance(base, Variable) and scope.is_in_loop and (is_open or any(map(_is_from_end, ends))):
                self.measured.setdefault((base, axis), span)

    def _chain(self, node: syntax.Chain, scope: Scope) -> Expr:
        left = result = self.expression(node.operands[0], scope)
        for count, (operator, operand) in enumerate(zip(node.operators, node.operands[1:], strict=True), 1):
            right = self.expression(operand, scope)
            if operator == "//" and not (isinstance(result, Constant) and isinstance(right, Constant)):
                hint = "write `floor(a / b)` to round down; comments start with `#`"
                raise CompileError("`//` divides constants, sizes and loop counters only", node.span, hint)
            if operator == "@":
                result = arrays.matmul(result, right, node.span)
            elif operator in _COMPARISONS and count > 1:
                comparison = arrays.elementwise(OPERATORS[operator], [left, right], node.span)
                result = arrays.elementwise("logical_and", [result, comparison], node.span)
            else:
                result = arrays.elementwise(OPERATORS[operator], [result, right], node.span)
            left = right
            if count % _TERMS_BETWEEN_STORES == 0:
                result = scope.store(result, node.span.text, node.span)
        return result

    def _conditional(self, node: syntax.Conditional, scope: Scope) -> Expr:
        condition = self.expression(node.condition, scope)
        branches = (node.then, node.otherwise)
        if not isinstance(condition, Constant) or condition.shape:
            values = [self.expression(branch, scope) for branch in branches]
            return library.FUNCTIONS["where"](node.span, condition, *values)
        holds = condition.value != 0
        if holds.all() or not holds.any():
            return self.expression(node.then if holds.all() else node.otherwise, scope)

        # Each side is checked only in the passes that take it, so `x[t - 1] if t > 0 else 0` is sound.
        taken = (np.flatnonzero(holds), np.flatnonzero(~holds))
        scopes = [scope.inner(passes, scope.passes.clock[passes]) for passes in taken]
        values = [self.expression(branch, inner) for branch, inner in zip(branches, scopes, strict=True)]
        shape = arrays.common_shape([value.shape for value in values], node.span)
        limits.check_size(shape, node.span, len(holds))
        values = [arrays.broadcast_to(value, shape) for value in values]
        if isinstance(values[0], Constant) and isinstance(values[1], Constant):
            merged = np.empty((len(holds), *shape))
            merged[holds], merged[~holds] = values[0].value, values[1].value
            return Constant(merged)
        variable = Variable(node.span.text, node.span, shape, len(holds))
        for passes, inner, value in zip(taken, scopes, values, strict=True):
            inner.emit(Assign(whole(variable, passes), value, node.span))
        return whole(variable, np.arange(len(holds)))

    def _call(self, call: syntax.Call, scope: Scope) -> Expr:
        name = call.function.text
        found = scope.find(name)
        if isinstance(found, Closure):
            return self.call_defined(found, call, scope)
        if found is not None:
            hint = f"it is defined on line {found.span.line}; write `{name}[...]` to index it, or `*` to multiply"
            raise CompileError(f"`{name}` is a value here, not a function", call.function.span, hint)
        if name == "ode":
            return self.ode(call, scope)
        if name in FAMILIES or name in WRAPPERS:
            raise CompileError(f"`{name}` is a distribution, not a value", call.span, f"write `x ~ {name}(...)`")
        if name not in library.FUNCTIONS:
            known = [*library.FUNCTIONS, *(known for outer in scope.chain() for known in outer.names)]
            hint = FOREIGN_NAMES.get(name) or did_you_mean(name, known, "define it above with `def`")
            raise CompileError(f"there is no function `{name}`", call.function.span, hint)

        builder = library.FUNCTIONS[name]
        parameters = list(inspect.signature(builder).parameters.values())[1:]
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        nodes = match_arguments(call, [parameter.name for parameter in parameters], required)
        if name in ("max", "min", "norm", "diff") and len(call.arguments) == 2:
            hint = f"write `{name}imum(a, b)` for two values, or " if name in ("max", "min") else "write "
            message = f"the second argument of `{name}` would be read as an axis"
            raise CompileError(message, call.span, f"{hint}`{name}(x, axis=0)` along an axis")
        arguments = {
            key: self._argument(key, node, scope)
            for key, node in nodes.items()
            if key in required or not _is_none(node)
        }
        try:
            result = builder(call.span, **arguments)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:  # NumPy's verdict on the settings
            raise CompileError(f"these arguments do not suit `{name}`", call.span, str(error)) from None
        limits.check_size(result.shape, call.span, arrays.pass_count(result))
        return result

    def _argument(self, parameter: str, node: syntax.Expression, scope: Scope) -> Any:
        if parameter == "parts":
            if not isinstance(node, syntax.Array):
                raise CompileError("this needs a list of arrays", node.span, "write them out: `[a, b]`")
            return [self.expression(item, scope) for item in node.items]
        value = self.expression(node, scope)
        if parameter not in library.SETTINGS:
            return value
        setting = arrays.same_in_every_pass(arrays.whole_numbers(value, node.span, f"`{parameter}`"))
        return tuple(setting.ravel().tolist()) if value.shape else int(setting)


def match_arguments(
    call: syntax.Call, parameters: Sequence[str], required: Sequence[str]
) -> Mapping[str, syntax.Expression]:
    """Pair a call's arguments with their parameters, as Python does."""
    name = call.function.text
    usage = f"the call is `{name}({', '.join(parameters)})`"
    if len(call.arguments) > len(parameters):
        raise CompileError(f"`{name}` is given too many arguments", call.arguments[len(parameters)].span, usage)
    matched = dict(zip(parameters, call.arguments, strict=False))
    for keyword, value in call.keywords:
        if keyword.text not in parameters:
            raise CompileError(f"`{name}` has no parameter `{keyword.text}`", keyword.span, usage)
        if keyword.text in matched:
            raise CompileError(f"`{keyword.text}` is given twice", keyword.span, usage)
        matched[keyword.text] = value
    for parameter in required:
        if parameter not in matched:
            raise CompileError(f"`{name}` needs its argument `{parameter}`", call.span, usage)
    return {parameter: matched[parameter] for parameter in parameters if parameter in matched}


def is_condition(node: syntax.Expression, scope: Scope) -> bool:
    """Whether NumPy would hold the value as booleans, and so read it as a mask where we would read 0 and 1."""
    match node:
        case syntax.Chain():
            return node.operators[0] in (*_COMPARISONS, "and", "or")
        case syntax.Unary():
            return node.operator == "not"
        case syntax.Array():
            return bool(node.items) and all(is_condition(item, scope) for item in node.items)
        case syntax.Name():
            found = scope.find(node.text)
            return found.is_condition if isinstance(found, Binding) else node.text in ("True", "False")
    return False


def _is_none(node: syntax.Node) -> bool:
    return isinstance(node, syntax.Name) and node.text == "None"


def _is_from_end(node: syntax.Node | None) -> bool:
    return isinstance(node, syntax.Unary) and isinstance(node.operand, syntax.Number)


def _position(index: Expr, node: syntax.Expression, length: int) -> Ints:
    """Only a written number such as -1 counts from the end: `x[t - 1]` must never wrap round."""
    values = arrays.whole_numbers(index, node.span, "an index")
    if _is_from_end(node) and values[0] < 0:
        if values[0] < -length:
            raise CompileError(f"index {values[0]} is out of range", node.span, f"the axis has length {length}")
        return values + length
    if values.min(initial=0) < 0:
        raise CompileError(
            f"this index reaches {values.min()}",
            node.span,
            "a computed index cannot be below 0: define the first element before the loop, and start it at 1",
        )
    return values
