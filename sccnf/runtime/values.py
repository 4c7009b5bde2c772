"""The density of named arrays in their own units, as users hold them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.compiler.program import Site
from sccnf.runtime.instance import Instance, impossible_if_undefined, masked_log_prob
from sccnf.runtime.laws import bind, undefined_where
from sccnf.runtime.machine import join


@dataclass(frozen=True)
class Scored:
    """One draw for each data set.

    Attributes:
        log_prob: log p(latents, observed | inputs).
        u: The flow's nodes.
        log_jacobian: Of the nodes' values by ``u``; infinite if a value is outside its support.
        log_barren: The prior density of the latents that nothing observed depends on.
    """

    log_prob: Tensor
    u: Tensor
    log_jacobian: Tensor
    log_barren: Tensor


def score(instance: Instance, latents: Mapping[Site, Tensor], data: Tensor) -> Scored:
    """``latents`` holds each latent site's values as (*site.shape, 1, sets)."""
    given = {**latents, **{site: instance.part(data[:, None], site) for site in instance.graph.data.sites}}
    outputs = [x for law in instance.laws.values() for x in law.operands()]
    tape = instance.store.once("given", lambda: instance.record(lambda site: (), outputs))
    values = instance.run(tape, lambda step, _: instance.in_passes(given[step.site], step))

    log_prob = log_jacobian = log_barren = data.new_zeros(1, data.shape[1])
    coordinates = [log_prob[None][:0]]
    for site, law in instance.laws.items():
        kernel, invalid = bind(law, values)
        x = given[site]
        term = impossible_if_undefined(undefined_where(invalid, masked_log_prob(kernel, x)))
        if site.is_data:
            term = torch.where(kernel.sum_event(~x.isnan(), x).bool(), term, 0.0)
        log_prob = log_prob + term.flatten(0, -3).sum(0)
        if not site.is_data:
            u = kernel.region.unconstrain(x)
            coordinates.append(u)
            stretch = torch.where(term > -math.inf, kernel.sum_event(kernel.region.log_jacobian(u), x), math.inf)
            stretch = stretch.flatten(0, -3)
            if (is_barren := instance.is_barren(site)) is not None:
                log_barren = log_barren + torch.where(is_barren, term.flatten(0, -3), 0.0).sum(0)
                stretch = torch.where(is_barren, 0.0, stretch)
            log_jacobian = log_jacobian + stretch.sum(0)
    u = join(coordinates)[instance.store.tensor(instance.mask.latents)]
    return Scored(log_prob[0], u, log_jacobian[0], log_barren[0])
