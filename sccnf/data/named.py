"""Named arrays in their own units, as users hold them: data set first, all of one signature."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance, impossible_if_undefined, masked_log_prob
from sccnf.compiler.frontend.program import ShapeSignature, Site
from sccnf.data.binding import Binder, check_shapes, flatten, site_values
from sccnf.data.observations import needed_blanks
from sccnf.errors import SccnfError
from sccnf.files.cells import to_labels
from sccnf.files.objects import count_sets
from sccnf.runtime.laws import bind, undefined_where
from sccnf.runtime.machine import join


@dataclass(frozen=True)
class Scored:
    """One draw for each data set.

    Attributes:
        log_prob: log p(latents, observed | inputs).
        u: The flow's nodes.
        log_jacobian: Of the nodes' values by ``u``; infinite if a latent is outside its support.
        log_barren: The prior density of the latents that nothing observed depends on.
    """

    log_prob: Tensor
    u: Tensor
    log_jacobian: Tensor
    log_barren: Tensor


@dataclass(frozen=True)
class Bound:
    """``latents`` holds each latent site's values, if they were asked for, as (*site.shape, 1, sets)."""

    signature: ShapeSignature
    instance: Instance
    data: Tensor
    latents: Mapping[Site, Tensor]

    def score(self) -> Scored:
        instance, data = self.instance, self.data
        sites = [site for site in instance.distributions if instance.program.has_density or site.role == "latent"]
        filled = data.nan_to_num(1.0, math.inf, -math.inf)[:, None]
        given = {**self.latents, **{site: instance.part(filled, site) for site in instance.graph.data.sites}}
        outputs = [x for site in sites for x in site.operands()]
        tape = instance.store.once("given", lambda: instance.record(lambda site: (), outputs))

        def value(site: Site) -> Tensor:
            return given[site] if site in given else data.new_zeros(*site.shape, 1, 1)  # noise is never given

        values = instance.run(tape, lambda step, _: instance.in_passes(value(step.site), step))
        log_prob = log_jacobian = log_barren = data.new_zeros(1, data.shape[1])
        coordinates = {site: value(site) for site in instance.graph.latents.sites}
        for site in sites:
            kernel, invalid = bind(instance.distributions[site], values)
            x = given[site]
            term = impossible_if_undefined(undefined_where(invalid, masked_log_prob(kernel, x)))
            if site.is_data:
                term = torch.where(kernel.sum_event(instance.part(data[:, None], site).isnan(), x).bool(), 0.0, term)
            else:
                coordinates[site] = kernel.region.unconstrain(x)
                stretch = kernel.sum_event(kernel.region.log_jacobian(coordinates[site]), x)
                stretch = stretch.masked_fill(kernel.sum_event(~kernel.contains(x), x).bool(), math.inf).flatten(0, -3)
                if (is_barren := instance.is_barren(site)) is not None:
                    log_barren = log_barren + torch.where(is_barren, term.flatten(0, -3), 0.0).sum(0)
                    stretch = torch.where(is_barren, 0.0, stretch)
                log_jacobian = log_jacobian + stretch.sum(0)
            log_prob = log_prob + term.flatten(0, -3).sum(0)
        u = join([log_prob[None][:0], *coordinates.values()])[instance.nodes]
        return Scored(log_prob[0], u, log_jacobian[0], log_barren[0])


def bind_values(binder: Binder, values: Mapping[str, Any], with_latents: bool) -> Bound:
    """An array that lacks the first axis is shared by all data sets. Gradients pass through."""
    if hasattr(values, "iloc"):
        raise SccnfError(
            "this takes a dict of arrays, not a table: for a table's uncorrected draws use infer(raw=True)"
        )
    schema, device = binder.schema("input", "observed", *["latent"] * with_latents), binder.runtime.device
    arrays: dict[str, Any] = {}
    for name in schema.required:
        if name not in values:
            raise SccnfError(f"the values have no `{name}`; they need {', '.join(schema.required)}")
        try:
            if name in schema.labels:
                labels = np.asarray(values[name].cpu() if isinstance(values[name], Tensor) else values[name])
                arrays[name] = to_labels(labels.ravel()).values.reshape(labels.shape)
            else:
                plain = (
                    values[name]
                    if isinstance(values[name], Tensor)
                    else np.ma.array(values[name], np.float64, copy=True).filled(np.nan)
                )
                arrays[name] = torch.as_tensor(plain, dtype=torch.float64, device=device)
        except (TypeError, ValueError):
            raise SccnfError(f"`{name}` is not a number or a rectangular array of numbers") from None
    sets = count_sets({name: x.shape for name, x in arrays.items()}, schema.axes, "the values")
    if not sets:
        raise SccnfError("the values hold no data sets")
    first = {name: x if x.ndim == schema.axes[name] else x[0] for name, x in arrays.items()}
    if any((arrays[name] != first[name]).any() for name in schema.labels):
        raise SccnfError("these data sets differ in their groups: pass them one grouping at a time")
    stated = {size: int(torch.as_tensor(values[size]).flatten()[0]) for size in binder.free_sizes if size in values}
    signature, _ = binder.signature_of(first, stated)
    instance = binder.runtime.at(signature)
    check_shapes({name: tuple(x.shape) for name, x in first.items()}, instance)
    arrays = {name: x.expand(sets, *first[name].shape) for name, x in arrays.items() if name not in schema.labels}
    data = flatten(instance.graph.data, arrays, sets).to(device)
    for column, reason in needed_blanks(instance, data.detach()):
        raise SccnfError(f"in data set {column}, {reason}")
    latents = [site for site in instance.graph.latents.sites if with_latents and site.role == "latent"]
    return Bound(signature, instance, data, {site: site_values(site, arrays[site.name]) for site in latents})
