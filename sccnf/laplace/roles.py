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


def _is_linear(instance: Instance) -> list[bool]:
    def find() -> list[bool]:
        linear, site_of = linear_latents(instance.program), instance.graph.latents.site
        return [site_of(latent).target.variable in linear for latent in instance.mask.latents.tolist()]

    return instance.once("linear nodes", find)


def nonlinear_globals(instance: Instance) -> tuple[int, ...]:
    """The global nodes that do not enter linearly. Given them, the other nodes are nearly Gaussian."""
    is_linear = _is_linear(instance)
    return tuple(node for node in global_nodes(instance) if not is_linear[node])


def above_the_groups(instance: Instance) -> tuple[int, ...]:
    """The scalar nodes of a hierarchy, given which all others are independent. There are none in other models."""

    def find() -> tuple[int, ...]:
        mask, site_of = instance.mask, instance.graph.latents.site
        sizes = [site_of(latent).target.variable.size for latent in mask.latents.tolist()]
        scalars = {node for node, size in enumerate(sizes) if size == 1}
        groups = [node for node in range(len(mask)) if node not in scalars]
        is_plain = not instance.inverse.hidden and mask.listed_data is None
        if is_plain and groups and all(scalars.issuperset(mask.parents[node]) for node in groups):
            return tuple(sorted(scalars))
        return ()

    return instance.once("above the groups", find)


def has_linear_groups(instance: Instance) -> bool:
    above = set(above_the_groups(instance))
    return all(flag for node, flag in enumerate(_is_linear(instance)) if node not in above)


def scan_groups(instance: Instance) -> list[int]:
    """A number for each node: its own if it is a nonlinear global, one for all nonlinear plates, and -1 if linear."""
    own, is_linear = set(nonlinear_globals(instance)), _is_linear(instance)
    of_plates = next((node for node, flag in enumerate(is_linear) if not flag and node not in own), -1)
    return [-1 if flag else node if node in own else of_plates for node, flag in enumerate(is_linear)]


def is_separable(instance: Instance) -> bool:
    """Whether some nodes, but not all, are nonlinear globals."""
    return 0 < len(nonlinear_globals(instance)) < len(instance.mask)
