"""Which nodes are few and free enough to be traced and sampled, and which follow from those."""

import numpy as np

from sccnf.backends.instance import Instance
from sccnf.compiler.analysis.linear import linear_latents

_PLATE = 16  # a statement with more latents is a plate


def global_nodes(instance: Instance) -> tuple[int, ...]:
    """Those that belong to no plate. Only they are swept and traced."""

    def find() -> tuple[int, ...]:
        origins = [instance.graph.latents.site(latent).span.start for latent in instance.mask.latents.tolist()]
        _, which, counts = np.unique(origins, return_inverse=True, return_counts=True)
        return tuple(np.flatnonzero(counts[which] <= _PLATE).tolist())

    return instance.once("global nodes", find)


def has_plate(instance: Instance) -> bool:
    return len(global_nodes(instance)) < len(instance.mask)


def nonlinear_globals(instance: Instance) -> tuple[int, ...]:
    """The global nodes that do not enter linearly. Given them, the other nodes are nearly Gaussian."""

    def find() -> tuple[int, ...]:
        linear, site_of = linear_latents(instance.program), instance.graph.latents.site
        latents = instance.mask.latents.tolist()
        return tuple(node for node in global_nodes(instance) if site_of(latents[node]).target.variable not in linear)

    return instance.once("nonlinear globals", find)


def is_separable(instance: Instance) -> bool:
    """Whether some nodes, but not all, are nonlinear globals."""
    return 0 < len(nonlinear_globals(instance)) < len(instance.mask)
