"""Syntax to checked program: the statements that make a model of it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span, did_you_mean
from sccnf.compiler.frontend import arrays, syntax
from sccnf.compiler.frontend.blocks import BlockChecker, UnrollLoop
from sccnf.compiler.frontend.definitions import finish_body
from sccnf.compiler.frontend.distributions import broadcast_distribution, check_distribution
from sccnf.compiler.frontend.expressions import is_condition
from sccnf.compiler.frontend.program import (
    Assign,
    Constant,
    Distribution,
    Elements,
    Floats,
    Grouping,
    Program,
    Role,
    ShapeSignature,
    Site,
    Variable,
)
from sccnf.compiler.frontend.scope import Binding, Closure, Scope
from sccnf.errors import SccnfError

# What stands for a size or a number of groups that neither the model nor any data has given yet.
_EXAMPLE_SIZES = (4, 8, 16, 64)
_EXAMPLE_GROUPS = 2
_ROLES: dict[str, Role] = {"": "latent", "observe": "observed", "noise": "noise"}


def check(module: syntax.Module, given: Mapping[str, Floats], signature: ShapeSignature) -> Program:
    """The program at one ``signature``. ``given`` supplies or overrides constants, and fixes sizes and inputs."""
    errors = []
    for example_size in _EXAMPLE_SIZES:
        unrolled: set[int] = set()
        while True:
            checker = _ModelChecker(given, signature, example_size, unrolled)
            try:
                return checker.program(module)
            except UnrollLoop as request:
                unrolled.add(request.args[0])
            except CompileError as error:
                errors.append(error)
                break
        if not checker.used_example:  # else the example may just be too short for the model's indices
            break
    raise errors[0]


class _ModelChecker(BlockChecker):
    def __init__(
        self, given: Mapping[str, Floats], signature: ShapeSignature, example_size: int, unrolled: set[int]
    ) -> None:
        super().__init__(unrolled)
        self.given, self.signature, self.example_size = given, signature, example_size
        self.used_example = False
        self.top = Scope.outermost()
        self.roles: dict[str, set[str]] = {}
        self.constants: dict[str, Floats] = {}
        self.sizes: dict[str, int] = {}
        self.ranges: dict[str, tuple[int, int] | None] = {}
        self.groupings: dict[str, Grouping] = {}
        self.group_counts: set[str] = set()

    def program(self, module: syntax.Module) -> Program:
        self._note_roles(module.body)
        for node in module.body:
            self.statement(node, self.top)
        body = finish_body(self.top.emitted)
        variables = {
            name: meaning.value
            for name, meaning in self.top.names.items()
            if name in self.roles and isinstance(meaning, Binding) and isinstance(meaning.value, Variable)
        }
        roles = {name: frozenset(self.roles[name]) for name in variables}
        if not any("latent" in found for found in roles.values()):
            hint = "a model needs something to infer, such as `mu ~ Normal(0, 1)`"
            raise CompileError("the model has no latent variable", replace(module.span, end=1), hint)
        self._check_given(variables)
        only_index = self.open_labels is not None and len(self.groupings) == 1 and not self.other_label_uses
        return Program(
            body, module.span, variables, roles, self.constants, self.sizes, self.ranges, self.groupings, only_index
        )

    def _note_roles(self, body: tuple[syntax.Statement, ...]) -> None:
        """From the text, so that an array has its role even where its loop is empty."""
        for node in body:
            if isinstance(node, syntax.Loop):
                self._note_roles(node.body)
            elif isinstance(node, syntax.Labels):
                self.group_counts.add(node.size.text)
            elif isinstance(node, syntax.Input) and node.target.name.text not in self.given:
                self.roles.setdefault(node.target.name.text, set()).add("input")
            elif isinstance(node, syntax.Sample) or (isinstance(node, syntax.Assign) and node.keyword):
                self.roles.setdefault(node.target.name.text, set()).add(_ROLES.get(node.keyword, "report"))

    def _check_given(self, variables: Mapping[str, Variable]) -> None:
        known = [*self.constants, *self.sizes, *self.groupings]
        for name in self.given:
            if name in variables or (name not in known and name in self.top.names):
                raise SccnfError(f"`{name}` cannot be set: only constants, sizes and whole inputs can")
            if name not in known:
                hint = did_you_mean(name, known, f"it has {', '.join(known) or 'none'}")
                raise SccnfError(f"the model has no constant, size or input `{name}`: {hint}")

    def statement(self, node: syntax.Statement, scope: Scope) -> None:
        if scope.function is not None:
            return super().statement(node, scope)
        if isinstance(node, syntax.Const | syntax.Size | syntax.Function) and scope is not self.top:
            raise CompileError("this cannot stand in a loop", node.span, "move it above the loop")
        match node:
            case syntax.Const():
                self._const(node)
            case syntax.Size():
                self._size(node)
            case syntax.Function():
                self._function(node)
            case syntax.Sample():
                self._sample(node, scope)
            case syntax.Input():
                self._input(node, scope)
            case syntax.Labels():
                self._labels(node, scope)
            case syntax.Assign(keyword="report"):
                self.assign(node, scope)
            case syntax.Assign(keyword="observe"):
                value = self.expression(node.value, scope)
                target = self.target(node.target, value.shape, scope)
                scope.emit(Site("observed", target, None, node.span, arrays.broadcast_to(value, target.shape)))
            case _:
                super().statement(node, scope)
        return None

    def _bind_constant(self, name: syntax.Name, value: np.ndarray | int, is_mask: bool = False) -> None:
        self.top.bind(name, Binding(arrays.constant(value), self.top.passes, name.span, is_condition=is_mask))

    def _const(self, node: syntax.Const) -> None:
        name = node.name.text
        if name in self.given:
            value = self.given[name]
            limits.check_size(value.shape, node.span)
        elif node.value is None:
            raise CompileError(f"`{name}` has no value", node.span, f"supply it with --set {name}=... or --const FILE")
        elif isinstance(expr := self.expression(node.value, self.top), Constant):
            value = expr.value[0]
        else:
            hint = f"write `{name} = ...` without `const` for a derived value"
            raise CompileError(
                "a constant cannot depend on latents, data or arrays built in loops", node.value.span, hint
            )
        if np.isnan(value).any():
            raise CompileError(f"`{name}` holds NaN", node.span, "a constant cannot be missing or undefined")
        self.constants[name] = value
        self._bind_constant(node.name, value, node.value is not None and is_condition(node.value, self.top))

    def _size(self, node: syntax.Size) -> None:
        covered = None
        if node.low is not None and node.high is not None:
            low, high = (
                int(arrays.whole_number(self.expression(end, self.top), end.span, "a size")[0])
                for end in (node.low, node.high)
            )
            if not 0 <= low <= high:
                raise CompileError("this range holds no size", node.span, "write `size N in [smallest, largest]`")
            covered = (low, high)
        self._declare_size(node.name, covered)

    def _declare_size(self, name: syntax.Name, covered: tuple[int, int] | None) -> None:
        size = dict(self.signature.sizes).get(name.text)
        if name.text in self.given:
            fixed = arrays.constant(self.given[name.text])
            if (size := int(arrays.whole_number(fixed, name.span, f"the size `{name.text}`")[0])) < 0:
                raise CompileError(f"the size `{name.text}` is set to {size}", name.span, "it cannot be negative")
            covered = (size, size)
        elif size is None and covered is not None:
            size = covered[1]
        elif size is None:
            size = _EXAMPLE_GROUPS if name.text in self.group_counts else self.example_size
            self.used_example = True
        self.sizes[name.text], self.ranges[name.text] = size, covered
        self._bind_constant(name, size)

    def _function(self, node: syntax.Function) -> None:
        if not node.body or not isinstance(node.body[-1], syntax.Return):
            raise CompileError(f"`{node.name.text}` returns nothing", node.name.span, "end it with `return ...`")
        self.top.bind(node.name, Closure(node, self.top))

    def _distribution_for(
        self, node: syntax.Target, distribution: Distribution, scope: Scope
    ) -> tuple[Elements, Distribution]:
        target = self.target(node, distribution.batch + distribution.event, scope)
        return target, _fit_distribution(distribution, target)

    def _sample(self, node: syntax.Sample, scope: Scope) -> None:
        distribution = check_distribution(node.distribution, lambda argument: self.expression(argument, scope))
        role = _ROLES[node.keyword]
        if role == "latent" and distribution.name == "Censored":
            raise CompileError(
                "only observations can be censored", node.distribution.span, "`Truncated` bounds a latent"
            )
        target, distribution = self._distribution_for(node.target, distribution, scope)
        scope.emit(Site(role, target, distribution, node.span))

    def _input(self, node: syntax.Input, scope: Scope) -> None:
        written = node.target
        distribution = (
            check_distribution(node.distribution, lambda argument: self.expression(argument, scope))
            if node.distribution
            else None
        )
        shape = distribution.batch + distribution.event if distribution else ()
        is_shape = scope is self.top and self.roles.get(written.name.text, {"input"}) == {"input"}
        if is_shape and written.axes and not any(isinstance(x, syntax.Slice) for x in written.axes):
            shape = tuple(self._length(axis) for axis in written.axes if not isinstance(axis, syntax.Slice))
            limits.check_size(shape, written.span)
            written = replace(written, axes=())
        name = written.name.text
        if name in self.given and not written.axes and name not in self.roles:
            self._fix_input(written, shape)
            return
        target = self.target(written, shape, scope)
        if name in self.given and name not in self.roles:
            self._fix_elements(target, scope)
        else:
            scope.emit(
                Site("input", target, _fit_distribution(distribution, target) if distribution else None, node.span)
            )

    def _length(self, node: syntax.Expression) -> int:
        length = int(arrays.whole_number(self.expression(node, self.top), node.span, "a length")[0])
        if length < 0:
            raise CompileError("a length cannot be negative", node.span, f"here it is {length}")
        return length

    def _fix_input(self, node: syntax.Target, shape: tuple[int, ...]) -> None:
        value = self.given[node.name.text]
        if value.shape not in (shape, ()):
            raise _wrongly_set(node.name.text, value, shape, node.span)
        self.constants[node.name.text] = np.broadcast_to(value, shape)
        self._bind_constant(node.name, self.constants[node.name.text])

    def _fix_elements(self, target: Elements, scope: Scope) -> None:
        name, shape = target.variable.name, target.variable.shape
        value = self.given[name]
        if value.shape and (value.ndim != len(shape) or np.less(value.shape, shape).any()):
            raise _wrongly_set(name, value, shape, target.span)
        self.constants[name] = value
        chosen = value[target.coordinates[1:]] if value.shape else np.full((1, *target.shape), value)
        scope.emit(Assign(target, Constant(chosen), target.span))

    def _labels(self, node: syntax.Labels, scope: Scope) -> None:
        """Groups shape the graph, so they are constants of a shape signature. Without one, an example stands in."""
        name, count_name = node.target.name, node.size.text
        if len(node.target.axes) != 1 or isinstance(axis := node.target.axes[0], syntax.Slice):
            raise CompileError(
                "labels form a vector", node.target.span, "write `input g[i] in J` in the loop over rows"
            )
        if scope is self.top:
            rows = self._length(axis)
        else:
            index = arrays.whole_number(self.expression(axis, scope), axis.span, "the index of a label")
            if not np.array_equal(index, np.arange(rows := len(scope.passes))):
                hint = f"declare them before the loop: `input {name.text}[N] in {count_name}`"
                raise CompileError("this loop does not run once over the labels, from 0", axis.span, hint)
        limits.check_size((rows,), node.span)
        if count_name not in self.sizes:
            self._declare_size(node.size, None)
        count = self.sizes[count_name]
        known = self.given.get(name.text, dict(self.signature.groups).get(name.text))
        groups = np.arange(rows) % max(1, count) if known is None else np.asarray(known)
        if groups.shape != (rows,) or not np.isin(groups, np.arange(min(count, limits.ELEMENTS))).all():
            hint = f"it needs {rows} whole numbers from 0 to {count - 1}"
            raise CompileError(f"the groups of `{name.text}` do not fit", node.span, hint)
        self.groupings[name.text] = Grouping(count_name, groups.astype(np.int64))
        self._bind_constant(name, groups)
        if known is None and count_name not in self.given and 0 < count <= rows:
            binding = self.top.names[name.text]
            assert isinstance(binding, Binding)
            self.open_labels, self.open_groups = binding, count


def _fit_distribution(distribution: Distribution, target: Elements) -> Distribution:
    shape, own = target.shape, distribution.batch + distribution.event
    batch = shape[: max(0, len(shape) - len(distribution.event))]
    fits = len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))
    if not fits or shape[len(batch) :] != distribution.event:
        message = f"`{target.span.text}` takes {arrays.show(shape)}, but {distribution.name} gives {arrays.show(own)}"
        raise CompileError(message, target.span, "make the shapes agree")
    return broadcast_distribution(distribution, batch)


def _wrongly_set(name: str, value: Floats, shape: tuple[int, ...], span: Span) -> CompileError:
    hint = f"it needs {arrays.show(shape)}; set the sizes that it depends on too"
    return CompileError(f"the input `{name}` is set to {arrays.show(value.shape)}", span, hint)
