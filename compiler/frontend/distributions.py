"""Checking the right side of `~`: parameters, shapes and supports."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span, did_you_mean
from sccnf.compiler.frontend import arrays, syntax
from sccnf.compiler.frontend.expressions import match_arguments
from sccnf.compiler.frontend.families import EXTENDED, FAMILIES, WEIGHTS, WRAPPERS, Bound, Domain
from sccnf.compiler.frontend.habits import FOREIGN_NAMES
from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import Apply, Constant, Distribution, Elements, Expr, Shape, Support, Take, walk

Evaluate = Callable[[syntax.Expression], Expr]


def check_distribution(node: syntax.Expression, evaluate: Evaluate) -> Distribution:
    """The distribution that a call such as ``Normal(0, 1)`` stands for. ``evaluate`` checks its arguments."""
    if not isinstance(node, syntax.Call):
        hint = "write a distribution such as `Normal(0, 1)`; for a derived value use `=`"
        raise CompileError("this is not a distribution", node.span, hint)
    name = node.function.text
    if name in WRAPPERS:
        parameters = WRAPPERS[name]
        nodes = dict(match_arguments(node, parameters, [p for p in parameters if p not in ("low", "high")]))
        base = check_distribution(nodes.pop("base"), evaluate)
        domain = WEIGHTS if name == "Mixture" else EXTENDED
        arguments = {key: _parameter(name, key, domain, value, evaluate) for key, value in nodes.items()}
        return _WRAPPER_RULES[name](name, base, arguments, node.span)
    if name not in FAMILIES:
        raise CompileError(f"there is no distribution `{name}`", node.function.span, _suggestion(name))
    return _plain(node, evaluate)


def broadcast_distribution(distribution: Distribution, batch: Shape) -> Distribution:
    """The same distribution for ``batch`` draws, which its own batch must broadcast to."""
    added = len(batch) - len(distribution.batch)

    def padded(expr: Expr | None) -> Expr | None:
        return None if expr is None else arrays.with_axes(expr, len(expr.shape) + added)

    arguments = {
        key: arrays.with_axes(value, len(value.shape) + added) for key, value in distribution.arguments.items()
    }
    support = Support(distribution.support.kind, padded(distribution.support.low), padded(distribution.support.high))
    base = distribution.base and broadcast_distribution(
        distribution.base, batch + distribution.base.batch[len(distribution.batch) :]
    )
    return Distribution(distribution.name, arguments, batch, distribution.event, support, base)


def _suggestion(name: str) -> str:
    if name in FOREIGN_NAMES:
        return FOREIGN_NAMES[name]
    for known, family in FAMILIES.items():
        if known.lower() == name.replace("_", "").lower():
            parameters = [p for p in family.parameters if p not in family.one_of[1:]]
            return f"write `{known}({', '.join(parameters)})`"
    return did_you_mean(name, [*FAMILIES, *WRAPPERS], "distributions have Pyro's names, such as `Normal`")


def _parameter(distribution: str, name: str, domain: Domain, node: syntax.Expression, evaluate: Evaluate) -> Expr:
    value = evaluate(node)
    if len(value.shape) < domain.axes or 0 in value.shape[len(value.shape) - domain.axes :]:
        needed = "a vector" if domain.axes == 1 else "a matrix"
        raise CompileError(
            f"`{name}` of {distribution} must be {needed}", node.span, f"this is {arrays.show(value.shape)}"
        )
    if isinstance(value, Constant):
        with np.errstate(invalid="ignore"):
            wrong = value.value[~domain.contains(value.value)]
        if wrong.size:
            hint = f"here it is {wrong[0]:g}"
            raise CompileError(f"`{name}` of {distribution} must be {domain.description}", node.span, hint)
    return value


def _plain(call: syntax.Call, evaluate: Evaluate) -> Distribution:
    name, span = call.function.text, call.span
    family = FAMILIES[name]
    required = [p for p in family.parameters if p not in family.one_of and p not in family.defaults]
    nodes = match_arguments(call, list(family.parameters), required)
    if family.one_of and sum(key in nodes for key in family.one_of) != 1:
        choices = " or ".join(f"`{key}`" for key in family.one_of)
        raise CompileError(f"{name} needs either {choices}", span, "give exactly one of them")
    given: dict[str, Expr] = {key: arrays.constant(value) for key, value in family.defaults.items()}
    given |= {key: _parameter(name, key, family.parameters[key], node, evaluate) for key, node in nodes.items()}

    axes = {key: family.parameters[key].axes for key in given}
    lengths = {length for key, x in given.items() for length in x.shape[len(x.shape) - axes[key] :]}
    if "dim" in given:
        dim = int(arrays.same_in_every_pass(arrays.whole_number(given["dim"], span, "`dim`")))
        if dim < 2:
            raise CompileError(f"`dim` of {name} must be at least 2", span, f"here it is {dim}")
        lengths = {dim}
    if len(lengths) > 1:
        shapes = ", ".join(f"`{key}` has {arrays.show(x.shape)}" for key, x in given.items() if axes[key])
        raise CompileError(f"the parameters of {name} differ in length", span, shapes)
    event = tuple(lengths) * family.event_axes
    batch = arrays.common_shape([x.shape[: len(x.shape) - axes[key]] for key, x in given.items()], span)
    limits.check_size(batch + event, span)
    arguments = {key: arrays.with_axes(x, len(batch) + axes[key]) for key, x in given.items()}

    def bound(end: Bound) -> Expr | None:
        if end is None:
            return None
        value = arguments[end] if isinstance(end, str) else arrays.with_axes(arrays.constant(end), len(batch))
        return arrays.reshape(value, value.shape + (1,) * len(event))

    high = lengths.pop() - 1 if name == "Categorical" else family.high
    support = Support(family.kind, bound(family.low), bound(high))
    _check_order(support, span)
    _check_constant_arrays(name, arguments, span)
    return Distribution(name, arguments, batch, event, support)


def _check_order(support: Support, span: Span) -> None:
    low, high = support.low, support.high
    if isinstance(low, Constant) and isinstance(high, Constant):
        empty = low.value > high.value if support.kind == "integer" else low.value >= high.value
        if empty.any():
            raise CompileError("no value lies between these bounds", span, "the lower one must be below the upper")


def _check_constant_arrays(distribution: str, arguments: Mapping[str, Expr], span: Span) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Constant) or not argument.value.size:
            continue
        value, problem = argument.value, None
        if name in ("covariance_matrix", "precision_matrix"):
            if not np.allclose(value, value.swapaxes(-1, -2), atol=0) or np.linalg.eigvalsh(value).min() <= 0:
                problem = "symmetric and positive definite"
        elif name == "scale_tril":
            if np.triu(value, 1).any() or value.diagonal(0, -2, -1).min() <= 0:
                problem = "lower triangular with a positive diagonal"
        elif name == "weights" or (name == "probs" and distribution in ("Categorical", "Multinomial")):
            problem = None if value.sum(-1).all() else "above 0 somewhere"
        if problem:
            raise CompileError(f"`{name}` of {distribution} must be {problem}", span, "check the constant's values")


def _cut(name: str, base: Distribution, ends: Mapping[str, Expr], span: Span) -> Distribution:
    """Truncated and Censored."""
    plain = base.base if name == "Censored" and base.name == "Truncated" and base.base else base
    if plain.name not in FAMILIES or not FAMILIES[plain.name].has_tails:
        known = ", ".join(key for key, family in FAMILIES.items() if family.has_tails)
        raise CompileError(f"{name} cannot wrap {base.name}", span, f"it takes {known}")
    if not ends:
        raise CompileError(f"{name} needs a limit", span, f"write `{name}({base.name}(...), low=0)`, or `high=`")
    batch = arrays.common_shape([base.batch, *(end.shape for end in ends.values())], span)
    base = broadcast_distribution(base, batch)
    ends = {key: arrays.with_axes(end, len(batch)) for key, end in ends.items()}

    def bound(key: str, own: Expr | None, tighter: str) -> Expr | None:
        end = ends.get(key)
        if isinstance(end, Constant) and np.isinf(end.value).all() and (end.value.flat[0] > 0) == (key == "high"):
            end = None
        elif (
            name == "Truncated" and end and any(isinstance(x, Constant) and np.isinf(x.value).any() for x in walk(end))
        ):
            hint = "give the elements without a limit a statement of their own"
            raise CompileError(f"`{key}` of Truncated must be finite", span, hint)
        if end is not None and base.support.kind == "integer":
            end = arrays.elementwise("ceil" if key == "low" else "floor", [end], span)
        return own if end is None else end if own is None else arrays.elementwise(tighter, [own, end], span)

    low, high = bound("low", base.support.low, "maximum"), bound("high", base.support.high, "minimum")
    support = Support(base.support.kind, low, high)
    _check_order(support, span)
    # A censored record may lie past its limit, so any value is possible there.
    if name == "Censored":
        own = base.support
        support = Support(own.kind, None if "low" in ends else own.low, None if "high" in ends else own.high)
    return Distribution(name, ends, batch, (), support, base)


def _ordered(name: str, base: Distribution, _: Mapping[str, Expr], span: Span) -> Distribution:
    if base.event or not base.batch or base.support.kind != "real" or base.name in ("Censored", "Mixture"):
        hint = "give it several continuous numbers, as in `Ordered(Normal(zeros(3), 1))`"
        raise CompileError("Ordered needs a vector of draws to sort", span, hint)
    if not all(map(_same_along_last_axis, base.operands())):
        hint = "give them all the same parameters, written in place, as in `Ordered(Normal(m * ones(3), s))`"
        raise CompileError("the draws that Ordered sorts must be identically distributed", span, hint)
    return Distribution(name, {}, base.batch[:-1], base.batch[-1:], replace(base.support, kind="ordered"), base)


def _same_along_last_axis(expr: Expr) -> bool:
    match expr:
        case Constant():
            patterns: tuple[np.ndarray, ...] = (expr.value,)
        case Elements():
            patterns = expr.coordinates
        case Take():
            patterns = (expr.index,)
        case Apply():
            elementwise = expr.function in PRIMITIVES and PRIMITIVES[expr.function].pattern == "elementwise"
            return expr.shape[-1] == 1 or (elementwise and all(map(_same_along_last_axis, expr.operands)))
    return all((pattern == pattern[..., :1]).all() for pattern in patterns)


def _mixture(name: str, base: Distribution, arguments: Mapping[str, Expr], span: Span) -> Distribution:
    weights = arguments["weights"]
    if weights.shape != base.batch[:1]:
        raise CompileError(
            "Mixture needs one weight for each component, along the first axis of its distribution",
            span,
            f"the weights have {arrays.show(weights.shape)}, and the distribution {arrays.show(base.batch)}",
        )
    if base.name == "Censored":
        raise CompileError("Mixture cannot wrap Censored", span, "use a discrete latent for the component")
    _check_constant_arrays(name, arguments, span)
    low, high = (
        None if end is None else arrays.along_axis(widest, end, 0, span)
        for end, widest in ((base.support.low, "min"), (base.support.high, "max"))
    )
    return Distribution(name, arguments, (), base.batch[1:] + base.event, Support(base.support.kind, low, high), base)


_WRAPPER_RULES = {"Truncated": _cut, "Censored": _cut, "Ordered": _ordered, "Mixture": _mixture}
