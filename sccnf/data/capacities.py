"""Letting data sets of nearby sizes share one density, as the lanes of a loop run to the longest and mask the rest.

Machine code serves every size, but each size has index tables of its own, which take a tenth of a second to trace.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.backends.runtime import Runtime
from sccnf.compiler.analysis.prefix import is_prefix
from sccnf.compiler.frontend.program import Ints, ShapeSignature
from sccnf.data.binding import Group

_SMALLEST = 8  # rows; fewer cost little beside the latents' own terms
_STEPS_IN_A_DOUBLING = 2  # so a data set is given at most 1.41 times its rows


@dataclass(frozen=True)
class _Plan:
    """``sources`` has the place in a data set's own data of each element at the larger ``signature``, or -1."""

    signature: ShapeSignature
    sources: Tensor


class Capacities:
    """For each signature of a table, the largest nearby one of that table whose program starts with its own."""

    def __init__(self, runtime: Runtime, signatures: Iterable[ShapeSignature]) -> None:
        self._runtime = runtime
        self._plans: dict[ShapeSignature, _Plan | None] = {}
        self._largest: dict[object, ShapeSignature] = {}
        for signature in sorted(signatures, key=lambda x: x.sizes):
            for place in range(len(signature.sizes)):
                self._largest[_neighbourhood(signature, place)] = signature

    def widened(self, group: Group) -> Group:
        """The same data sets at their capacity. Added observations are blank, and added inputs repeat the last."""
        if group.signature not in self._plans:
            self._plans[group.signature] = self._plan(group.signature)
        plan = self._plans[group.signature]
        if plan is None:
            return group
        blank = torch.full_like(group.data[:1], math.nan)
        return replace(group, signature=plan.signature, data=torch.cat([group.data, blank])[plan.sources])

    def _plan(self, signature: ShapeSignature) -> _Plan | None:
        capacity, own = signature, self._runtime.at(signature)
        for place in range(len(signature.sizes)):
            larger = self._largest.get(_neighbourhood(capacity, place), capacity)
            if larger != capacity and _can_hold(self._runtime.at(larger), own):
                capacity = larger
        if capacity == signature:
            return None
        return _Plan(capacity, own.tensor(_sources(own, self._runtime.at(capacity))))


def _neighbourhood(signature: ShapeSignature, place: int) -> object:
    """The same for signatures that differ a little in one size, and in nothing else."""
    name, value = signature.sizes[place]
    step = math.ceil(_STEPS_IN_A_DOUBLING * math.log2(max(value, _SMALLEST)))
    return name, step, signature.sizes[:place], signature.sizes[place + 1 :], signature.groups


def _can_hold(long: Instance, short: Instance) -> bool:
    return (
        short.program.has_density
        and np.array_equal(short.mask.latents, long.mask.latents)
        and short.mask.parents == long.mask.parents
        and (short.density.labelling is None) == (long.density.labelling is None)
        and is_prefix(short.program, long.program)
    )


def _sources(short: Instance, long: Instance) -> Ints:
    parts = []
    for site, other in zip(short.graph.data.sites, long.graph.data.sites, strict=True):
        own = short.graph.data.of(site).reshape(site.shape)
        added = [(0, b - a) for a, b in zip(site.shape, other.shape, strict=True)]
        parts.append(np.pad(own, added, "edge") if site.role == "input" else np.pad(own, added, constant_values=-1))
    if short.density.labelling is not None:
        labels = np.arange(len(short.graph.data), short.density.data_size)
        parts.append(np.pad(labels, (0, long.density.data_size - len(long.graph.data) - len(labels)), "edge"))
    return np.concatenate([part.ravel() for part in parts])
