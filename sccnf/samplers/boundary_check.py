"""Whether a posterior runs into a region where the model cannot be computed, or is lost in rounding.

There the density counts as 0. That is harmless far from the posterior. Close to it, the cause may as well
be an overflow or a rounding error as a true bound, and then the answer would be cut short.
"""

import math

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.distributions.continuous import Uniform
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.random import Random

_MOST_UNDEFINED = 1  # of the nudged draws
_FINEST_SPREAD = 1e-14  # of a value, which is a few dozen roundings
_TRIED_DRAWS, _NAMED_CELLS = 64, 6


def cut_short(target: Target, u: Tensor) -> list[str]:
    """For data sets of one instance, each one's reason or nothing. ``u`` holds some equally weighted draws."""
    instance, seeds = target.instance, target.fork("nudge").uniforms(1, u.shape[1])[0]
    nudge = 0.5 * (u.roll(1, 1) - u.roll(2, 1))
    inputs = {"u": u.repeat(1, 2, 1), "nudge": torch.cat([nudge, -nudge], 1), "seed": seeds.repeat(2, 1)}
    reasons = [""] * len(target)
    for site, is_undefined in reversed(target.run(_undefined, inputs, {}).items()):
        for column in (is_undefined.sum(0) > _MOST_UNDEFINED).nonzero()[:, 0].tolist():
            reasons[column] = (
                f"line {site.span.line} is undefined or overflows for plausible values of the latents: "
                "bound them with Truncated, or compute it more stably"
            )
    if not target.nodes:
        return reasons
    for node, column in (u.std(1) < _FINEST_SPREAD * u.abs().amax(1)).nonzero().tolist():
        name = instance.graph.latents.name(int(instance.mask.latents[node]))
        reasons[column] = f"the posterior of {name} is narrower than float64 can resolve: check the data's units"
    return reasons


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
