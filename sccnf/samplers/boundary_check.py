"""Whether a posterior runs into a region where the model cannot be computed, or is lost in rounding.

There the density counts as 0. That is harmless far from the posterior. Close to it, the cause may as well
be an overflow or a rounding error as a true bound, and then the answer would be cut short.
"""

import math

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.target import Target
from sccnf.compiler.frontend.program import Site
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.distributions.continuous import Uniform
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.random import Random
from sccnf.samplers.weights import resample

_MOST_UNDEFINED = 1 / 40  # of the nudged draws; a flat posterior that ends at a wall has three times as many
_FIRST_DRAWS, _FIRST_NUDGE = 16, 2.0  # a few long nudges clear most data sets
_DRAWS, _NUDGE = 512, 0.5  # times the difference of two draws, so about 0.7 sd
_FINEST_SPREAD = 1e-14  # of a value, which is a few dozen roundings
_TRIED_DRAWS, _NAMED_CELLS = 64, 6


def cut_short(target: Target, u: Tensor, weights: Tensor) -> list[str]:
    """For the weighted draws of data sets of one instance, each one's reason or nothing."""
    reasons, few = [""] * len(target), _resampled(target, u, weights, _FIRST_DRAWS)
    is_suspect = torch.zeros_like(target.keys, dtype=torch.bool)
    for share in _undefined_shares(target, few, _FIRST_NUDGE).values():
        is_suspect |= share > 0
    if len(suspects := is_suspect.nonzero()[:, 0]):
        many = _resampled(target[suspects], select(u, suspects), select(weights, suspects), _DRAWS)
        for site, share in reversed(_undefined_shares(target[suspects], many, _NUDGE).items()):
            for column in suspects[share > _MOST_UNDEFINED].tolist():
                reasons[column] = (
                    f"line {site.span.line} is undefined or overflows for plausible values of the latents: "
                    "bound them with Truncated, or compute it more stably"
                )
    if not target.nodes:
        return reasons
    for node, column in (few.std(1) < _FINEST_SPREAD * few.abs().amax(1)).nonzero().tolist():
        name = target.instance.graph.latents.name(int(target.instance.mask.latents[node]))
        reasons[column] = f"the posterior of {name} is narrower than float64 can resolve: check the data's units"
    return reasons


def _resampled(target: Target, u: Tensor, weights: Tensor, count: int) -> Tensor:
    """Equally weighted draws, in random order."""
    offsets, ranks = target.fork("boundary").uniforms(1, count + 1)[0].split([1, count])
    return u.take_along_dim(resample(weights, count, offsets[0]).gather(0, ranks.argsort(0))[None], 1)


def _undefined_shares(target: Target, u: Tensor, size: float) -> dict[Site, Tensor]:
    """For each site, the share of each data set's draws at which it is undefined once they are nudged either way."""
    seeds, nudge = target.fork("nudge").uniforms(1, u.shape[1])[0], size * (u.roll(1, 1) - u.roll(2, 1))
    inputs = {"u": u.repeat(1, 2, 1), "nudge": torch.cat([nudge, -nudge], 1), "seed": seeds.repeat(2, 1)}
    return {site: is_undefined.mean(0) for site, is_undefined in target.run(_undefined, inputs, {}).items()}


def _undefined(density: Density, given: Arrays) -> Arrays:
    """Whether each site has an undefined term at the nudged draw, with the discrete latents of the draw itself."""
    discrete = density.draw_discrete(given["u"], given["data"], Random(given["seed"]))
    joint = density.given_discrete((given["u"] + given["nudge"]).stored(), given["data"], discrete)
    return {
        site: fn.total([~(term.log_prob < math.inf)]) > 0
        for site, term in joint.terms.items()
        if not isinstance(term.formulas, Uniform)  # ends that cross leave no room, which is a true zero
    }


def impossible_because(target: Target) -> str:
    """For one data set without any density: the first observation that no prior draw allows, if there is one."""
    instance, data, graph = target.instance, target.data, target.instance.graph
    u = target.draw_prior(_TRIED_DRAWS) if target.nodes else data.new_zeros(0, 1, 1)
    for site, log_prob in instance.run(queries.terms, {"u": u}, {"data": data}, is_brief=True).items():
        never = (~log_prob.isfinite()).flatten(1).all(1).nonzero()
        if site.is_data and len(never):
            own, _, parents = list(graph.factors(site))[int(never[0])]
            cells = [f"{graph.data.name(k)} = {data[k, 0]:g}" for k in [*own, *sorted(parents)][:_NAMED_CELLS]]
            return f"no value of the latents was found that makes {', '.join(cells)} possible on line {site.span.line}"
    return "no value of the latents was found that makes all of these data possible together"
