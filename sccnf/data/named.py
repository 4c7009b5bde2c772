"""Named arrays in their own units, as users hold them: data set first, all of one signature."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.program import ShapeSignature, Site
from sccnf.compiler.ir import queries
from sccnf.data.binding import Binder, check_shapes, flatten, site_values
from sccnf.data.observations import needed_blanks
from sccnf.errors import SccnfError
from sccnf.files.cells import to_labels
from sccnf.files.objects import count_sets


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
        found = self.instance.run(queries.score, self.latents, {"data": self.data})
        return Scored(found["log_prob"][0], found["u"], found["log_jacobian"][0], found["log_barren"][0])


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
