"""A model's arrays as Pyro's sites: their order, their distributions, and the bijections onto their supports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import networkx as nx
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.program import Expr, Shape, Site, Variable, reads
from sccnf.data.binding import site_values
from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.runtime.machine import join
from sccnf.runtime.supports import Region


@dataclass(frozen=True, eq=False)
class ArraySite:
    """The latent or the observed elements of one array. Its value is the whole array, of which only those count.

    Attributes:
        upstream: The arrays that it reads, however indirectly.
        fixed_bounds: The bounds of its supports that read nothing random.
    """

    name: str
    variable: Variable
    sites: tuple[Site, ...]
    upstream: frozenset[Variable]
    fixed_bounds: tuple[Expr, ...]

    @property
    def shape(self) -> Shape:
        return self.variable.shape

    @property
    def is_data(self) -> bool:
        return self.sites[0].is_data

    def batch_of(self, value: Tensor) -> torch.Size:
        return value.shape[: value.ndim - len(self.shape)]

    def assemble(self, parts: Sequence[Tensor]) -> Tensor:
        """From each site's (*site.shape, 1, sets) to (sets, *shape), with NaN for the other elements."""
        own = join(parts)[:, 0]
        positions = torch.cat([torch.as_tensor(site.target.positions().ravel(), device=HOST) for site in self.sites])
        flat = own.new_full((self.variable.size, own.shape[1]), math.nan).index_copy(0, positions.to(own.device), own)
        return flat.T.reshape((own.shape[1], *self.shape))


def array_sites(instance: Instance) -> list[ArraySite]:
    """Each after those that it reads. Arrays that read each other come in order of declaration."""
    statements = instance.program.body.statements
    graph: nx.DiGraph[Variable] = nx.DiGraph()
    graph.add_nodes_from(statement.target.variable for statement in statements)
    graph.add_edges_from((x.variable, s.target.variable) for s in statements for x in reads(*s.operands()))
    declared = {variable: k for k, variable in enumerate(graph)}
    random = {site.target.variable for site in instance.sites if site.role != "input"}
    moving = random.union(*(nx.descendants(graph, variable) for variable in random))

    cycles = nx.condensation(graph)
    members = {node: sorted(cycles.nodes[node]["members"], key=declared.__getitem__) for node in cycles}
    found = []
    for node in nx.lexicographical_topological_sort(cycles, lambda node: declared[members[node][0]]):
        for role, variable in ((role, variable) for role in ("latent", "observed") for variable in members[node]):
            if sites := tuple(x for x in instance.sites if x.target.variable is variable and x.role == role):
                is_shared = role == "observed" and "latent" in instance.program.roles[variable.name]
                bounds = [end for site in sites if site.distribution for end in site.distribution.bounds()]
                fixed = tuple(end for end in bounds if moving.isdisjoint(x.variable for x in reads(end)))
                name, upstream = variable.name + ".observed" * is_shared, frozenset(nx.ancestors(graph, variable))
                found.append(ArraySite(name, variable, sites, upstream, fixed))
    return found


class ArraySupport(constraints.Constraint):
    """Each of the array's sites has a region, and a shape of its unconstrained ``coordinates``."""

    def __init__(self, array: ArraySite, regions: Sequence[Region], coordinates: Sequence[Shape]) -> None:
        self.array, self.regions, self.coordinates = array, regions, coordinates
        self.event_dim, self.is_discrete = len(array.shape), any(site.is_discrete for site in array.sites)

    def parts(self, value: Tensor) -> list[tuple[Region, Tensor]]:
        rows = value.reshape(-1, self.array.variable.size)
        return [(region, site_values(site, rows)) for site, region in zip(self.array.sites, self.regions, strict=True)]

    def check(self, value: Tensor) -> Tensor:
        inside = join([region.contains(x) for region, x in self.parts(value)])
        return inside.all(0).reshape(self.array.batch_of(value))


class ArrayDistribution(TorchDistribution):  # type: ignore[misc]
    """An array given those before it. The model's execution does the work, since it knows their values."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        array: ArraySite,
        batch: torch.Size,
        draw: Callable[[ArraySite, torch.Size], Tensor],
        log_prob: Callable[[ArraySite, Tensor, torch.Size], Tensor],
        support: Callable[[ArraySite], ArraySupport],
    ) -> None:
        self._array, self._draw, self._log_prob, self._support = array, draw, log_prob, support
        super().__init__(batch, torch.Size(array.shape), validate_args=False)

    @cached_property
    def support(self) -> ArraySupport:
        return self._support(self._array)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "ArrayDistribution":
        return ArrayDistribution(self._array, torch.Size(batch_shape), self._draw, self._log_prob, self._support)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self._draw(self._array, torch.Size(sample_shape) + self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob(self._array, value, self.batch_shape)


class _Onto(Transform):
    """From a flat vector of unconstrained coordinates to an array."""

    bijective = True
    domain = constraints.real_vector

    def __init__(self, support: ArraySupport) -> None:
        if support.is_discrete or support.array.is_data:
            name = support.array.name
            raise SccnfError(
                f"`{name}` is an observation that the data set lacks: give it, with NaN for what is missing"
                if support.array.is_data
                else f"`{name}` is discrete, so NUTS cannot move it: to_pyro(unconstrained=True) sums it out"
            )
        super().__init__()
        self.codomain = self._support = support
        self._shapes = support.coordinates

    def _parts(self, u: Tensor) -> list[tuple[Region, Tensor]]:
        pieces = u.reshape(-1, u.shape[-1]).T.split([math.prod(shape) for shape in self._shapes])
        shaped = [piece.reshape(*shape, 1, -1) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return list(zip(self._support.regions, shaped, strict=True))

    def _call(self, u: Tensor) -> Tensor:
        array = self._support.array
        values = array.assemble([region.constrain(part) for region, part in self._parts(u)])
        return values.reshape((*u.shape[:-1], *array.shape))

    def _inverse(self, value: Tensor) -> Tensor:
        u = join([region.unconstrain(x) for region, x in self._support.parts(value)])[:, 0]
        return u.T.reshape(*self._support.array.batch_of(value), len(u))

    def log_abs_det_jacobian(self, u: Tensor, value: Tensor) -> Tensor:
        return join([region.log_jacobian(part) for region, part in self._parts(u)]).sum(0).reshape(u.shape[:-1])


biject_to.register(ArraySupport, _Onto)
transform_to.register(ArraySupport, _Onto)
