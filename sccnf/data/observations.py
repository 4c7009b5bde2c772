"""What the model alone says of a data set, before any latent is known."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.families import FAMILIES
from sccnf.compiler.frontend.program import Constant, Distribution, Expr, Site, Support, reads
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import lift
from sccnf.compiler.ir.constraints import Constraint
from sccnf.compiler.ir.density import Density, batch_shape
from sccnf.compiler.ir.queries import Arrays

ROUNDING = 5e-6  # numbers that agree to six digits, as after float32 or printing, are the same
_WHOLES = {
    "simplex": "a positive vector that sums to 1",
    "correlation": "a correlation matrix",
    "correlation_factor": "the Cholesky factor of a correlation matrix",
}


def fixed_values(instance: Instance, data: Tensor) -> Mapping[Expr, Tensor]:
    """The bounds and limits of the observations that depend on no latent, each shaped (*shape, 1, sets)."""
    exprs = instance.once("fixed limits", lambda: _fixed_limits(instance))
    return instance.run(queries.values_of, {}, {"data": data}, exprs, is_brief=True) if exprs else {}


def _fixed_limits(instance: Instance) -> tuple[Expr, ...]:
    random = instance.density.downstream({site.target.variable for site in instance.graph.latents.sites})
    limits: list[Expr] = []
    for site in instance.graph.data.sites:
        if site.role == "observed" and site.distribution is not None:
            limits += site.distribution.bounds()
            if site.distribution.name == "Censored":
                limits += site.distribution.arguments.values()
    return tuple(expr for expr in limits if random.isdisjoint(x.variable for x in reads(expr)))


def unconstrained_data(instance: Instance, data: Tensor) -> Tensor:
    """The data as networks should see them: logs of positive numbers and counts, censored values at their limit."""
    parts = [data[:0]]
    for site in instance.graph.data.sites:
        x, distribution = instance.part(data[:, None], site), site.distribution
        if distribution is not None and distribution.name == "Censored" and distribution.base is not None:
            values = fixed_values(instance, data)
            low, high = (
                values.get(distribution.arguments[key]) if key in distribution.arguments else None
                for key in ("low", "high")
            )
            x, distribution = x.clamp(low, high) if low is not None or high is not None else x, distribution.base
        if (
            distribution is not None
            and isinstance(distribution.support.low, Constant)
            and not distribution.support.low.value.any()
        ):
            if distribution.support.kind == "integer":
                x = x.log1p() if distribution.support.high is None else x
            elif _is_open(distribution) and distribution.name != "Rician":
                x = x.logit() if distribution.name == "Beta" else x.log()
        parts.append(x.flatten(0, -3)[:, 0])
    return torch.cat(parts)


def _is_open(distribution: Distribution) -> bool:
    return _is_open(distribution.base) if distribution.base else FAMILIES[distribution.name].is_open


def find_faults(instance: Instance, data: Tensor, only_inputs: bool = False) -> dict[int, str]:
    """For each data set that no value of the latents can explain, the element at fault and why."""
    faults: dict[int, str] = {}
    for column, reason in (*_outside_support(instance, data, only_inputs), *needed_blanks(instance, data)):
        faults.setdefault(column, reason)
    return faults


def settle_limits(instance: Instance, data: Tensor, marks: Tensor) -> dict[int, str]:
    """Move values that round to a censoring limit onto it, in place: the density jumps there.

    A cell such as `<0.5`, marked -1, or `>9`, marked 1, must be at its limit. Returns those that are not.
    """
    values, numbering, faults = fixed_values(instance, data), instance.graph.data, {}
    for site in numbering.sites:
        x, marked = (instance.part(flat[:, None], site) for flat in (data, marks))
        for side, sign, mark in (("low", "<", -1), ("high", ">", 1)):
            end = (
                site.distribution.arguments.get(side)
                if site.distribution and site.distribution.name == "Censored"
                else None
            )
            limit = values[end] if end is not None and end in values else x.new_full((), math.nan)
            is_at_limit = torch.isclose(x, limit, ROUNDING, 0)
            for place, column in ((marked == mark) & ~is_at_limit).flatten(0, -2).nonzero().tolist():
                number = numbering.slices[site].start + place
                cell = f"{numbering.name(number)} is {sign}{data[number, column]:g}"
                faults[column] = f"{cell}, but the model does not censor it at that limit"
            x.copy_(torch.where(is_at_limit, limit, x))
    return faults


def _outside_support(instance: Instance, data: Tensor, only_inputs: bool) -> Iterator[tuple[int, str]]:
    numbering, limits = instance.graph.data, instance.once("fixed limits", lambda: _fixed_limits(instance))
    found = instance.run(_check_supports, {}, {"data": data}, limits, only_inputs, is_brief=True)
    for site in numbering.sites:
        wrong, low, high = (found[site, key].flatten(0, -2) for key in ("wrong", "low", "high"))
        support, is_open = _checked_support(site, only_inputs)
        for column in wrong.any(0).nonzero()[:, 0].tolist():
            place = int(wrong[:, column].nonzero()[0])
            number = numbering.slices[site].start + place
            allowed = _in_words(support.kind, float(low[place, column]), float(high[place, column]), is_open)
            yield column, f"{numbering.name(number)} is {data[number, column]:.15g}, but must be {allowed}"


def _checked_support(site: Site, only_inputs: bool) -> tuple[Support, bool]:
    """With whether its bounds are impossible. An input, or an angle, only has to be finite."""
    distribution = site.distribution
    if site.role != "observed" or only_inputs or distribution is None or distribution.name == "VonMises":
        return Support(), False
    return distribution.support, _is_open(distribution) and distribution.name != "Truncated"


def _check_supports(density: Density, given: Arrays, limits: tuple[Expr, ...], only_inputs: bool) -> Arrays:
    """For each element of each site, whether it is outside its support, and that support's fixed bounds."""
    evaluation, found = queries.at_values(density, given, fills_blanks=False), {}
    for site in density.graph.data.sites:
        x, (support, is_open) = density.data_of(given["data"], site), _checked_support(site, only_inputs)
        low, high = (evaluation.stored_value(end) if end in limits else None for end in (support.low, support.high))
        kind = support.kind
        if site.distribution is not None and site.distribution.name == "Censored" and kind == "integer":
            kind = "real"  # a limit need not be a whole number
        inside = Constraint(density.numerics.algebra, kind, low, high).contains(x, is_open)
        is_blank = fn.any_of(fn.isnan(x).reshape(site.factors, -1)).reshape(*batch_shape(site), *[1] * len(site.event))
        for key, end, infinite in (("low", low, -math.inf), ("high", high, math.inf)):
            found[site, key] = (lift(infinite) if end is None else end).broadcast_to(x.shape)
            is_blank = is_blank | fn.isnan(found[site, key])
        found[site, "wrong"] = ~inside & ~is_blank
    return found


def _in_words(kind: str, low: float, high: float, is_open: bool) -> str:
    if kind in _WHOLES:
        return f"part of {_WHOLES[kind]}"
    noun = {"real": "a finite number", "integer": "a whole number", "ordered": "in rising order"}[kind]
    if math.isfinite(low) and math.isfinite(high):
        return f"{noun} {'strictly between' if is_open else 'between'} {low:g} and {high:g}"
    if math.isfinite(low):
        return f"{noun} above {low:g}" if is_open else f"{noun}, {low:g} or more"
    return f"{noun}, {high:g} or less" if math.isfinite(high) else noun


def needed_blanks(instance: Instance, data: Tensor) -> Iterator[tuple[int, str]]:
    is_blank = data.isnan()
    columns = is_blank.any(0).nonzero()[:, 0]
    if not len(columns):
        return
    if not instance.graph.read_data and not any(site.event for site in instance.graph.data.sites):
        return
    patterns = np.packbits(is_blank[:, columns].T.cpu().numpy(), axis=1)
    keys = np.ascontiguousarray(patterns).view(f"V{patterns.shape[1]}").ravel().tolist()
    reasons = {
        key: _blank_fault(instance, frozenset(np.flatnonzero(np.unpackbits(np.frombuffer(key, np.uint8))).tolist()))
        for key in set(keys)
    }
    yield from ((column, reasons[key]) for column, key in zip(columns.tolist(), keys, strict=True) if reasons[key])


def _blank_fault(instance: Instance, blanks: frozenset[int]) -> str:
    graph = instance.graph
    needed = blanks & graph.read_data
    for site in instance.sites:
        if site.role == "input" or not (needed or (site.is_data and site.event)):
            continue
        for own, _, parents in graph.factors(site):
            missing = [number for number in own if number in blanks] if site.is_data else []
            if missing and len(missing) < len(own):
                return f"{graph.data.name(missing[0])} is blank, but the rest of its vector is not"
            if not missing and not parents.isdisjoint(needed):
                reader = (graph.data if site.is_data else graph.latents).name(own[0])
                return f"{graph.data.name(min(parents & needed))} is blank, but {reader} depends on it"
    return ""
