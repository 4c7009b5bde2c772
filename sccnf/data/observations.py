"""What the model alone says of a data set, before any latent is known."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.families import FAMILIES
from sccnf.compiler.frontend.program import Assign, Constant, Distribution, Expr, reads
from sccnf.runtime.supports import Region

ROUNDING = 5e-6  # numbers that agree to six digits, as after float32 or printing, are the same


def fixed_values(instance: Instance, data: Tensor) -> Mapping[Expr, Tensor]:
    """The operands of the observations' distributions that depend on no latent."""
    outputs = [x for site in instance.graph.data.sites if site.role == "observed" for x in site.operands()]
    tape = instance.store.once("fixed", lambda: instance.record(lambda site: (), _without_latents(instance, outputs)))
    return instance.run(tape, lambda step, _: instance.in_passes(instance.part(data[:, None], step.site), step))


def _without_latents(instance: Instance, exprs: list[Expr]) -> list[Expr]:
    """Judged by whole arrays, so that their tape never reaches a latent."""
    statements = instance.program.body.statements
    random = {site.target.variable for site in instance.graph.latents.sites}
    sources = [(s.target.variable, {x.variable for x in reads(s.value)}) for s in statements if isinstance(s, Assign)]
    while reached := {target for target, read in sources if target not in random and not random.isdisjoint(read)}:
        random |= reached
    return [expr for expr in exprs if random.isdisjoint(x.variable for x in reads(expr))]


def _fixed_region(distribution: Distribution, values: Mapping[Expr, Tensor]) -> Region:
    low, high = (
        None if end is None else values.get(end) for end in (distribution.support.low, distribution.support.high)
    )
    return Region(distribution.support.kind, low, high)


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
    values, numbering = fixed_values(instance, data), instance.graph.data
    for site in numbering.sites:
        x = instance.part(data[:, None], site)
        is_checked = site.role == "observed" and not only_inputs
        distribution = (
            site.distribution if is_checked and site.distribution and site.distribution.name != "VonMises" else None
        )
        region, is_open = (
            (_fixed_region(distribution, values), _is_open(distribution) and distribution.name != "Truncated")
            if distribution
            else (Region(), False)
        )
        inside = region.contains(x, is_open)
        if distribution and distribution.name == "Censored" and region.kind == "integer":
            inside = Region("real", region.low, region.high).contains(x)
        for end in (region.low, region.high):
            inside = inside if end is None else inside | end.isnan()
        is_blank = x.isnan().reshape(site.factors, -1, x.shape[-1]).any(1, keepdim=True)
        wrong = (~inside.reshape(site.factors, -1, x.shape[-1]) & ~is_blank).flatten(0, 1)
        for column in wrong.any(0).nonzero()[:, 0].tolist():
            place = int(wrong[:, column].nonzero()[0])
            number = numbering.slices[site].start + place
            low, high = (
                infinite if end is None else float(end.expand_as(x)[..., 0, column].flatten()[place])
                for end, infinite in ((region.low, -math.inf), (region.high, math.inf))
            )
            allowed = region.describe(low, high, is_open)
            yield (column, f"{numbering.name(number)} is {data[number, column]:.15g}, but must be {allowed}")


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
