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
from sccnf.compiler.frontend.program import Expr, Shape, Site, Support, Variable, reads
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.density import Density, coordinate_shape
from sccnf.compiler.ir.distributions import constraint_of
from sccnf.compiler.ir.queries import Arrays
from sccnf.data.binding import site_values
from sccnf.devices import HOST
from sccnf.errors import SccnfError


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
        own = _flat(parts)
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
                name = f"{variable.name}.observed" if is_shared else variable.name
                upstream = frozenset(nx.ancestors(graph, variable))
                found.append(ArraySite(name, variable, sites, upstream, fixed))
    return found


class ArraySupport(constraints.Constraint):
    """Pyro reads a support once, so this has only the bounds that never move. The density is 0 past the others."""

    def __init__(self, array: ArraySite, instance: Instance, data: Tensor) -> None:
        self.array, self._instance, self._data = array, instance, data
        self.event_dim, self.is_discrete = len(array.shape), any(site.is_discrete for site in array.sites)

    def apply(self, method: str, parts: Sequence[Tensor]) -> list[Tensor]:
        """A method of each site's constraint, on its values or coordinates, shaped (..., 1, batch)."""
        inputs = dict(enumerate(parts))
        found = self._instance.run(_of_constraints, inputs, {"data": self._data}, self.array, method, is_brief=True)
        return [found[k] for k in inputs]

    def parts(self, value: Tensor) -> list[Tensor]:
        return [site_values(site, value.reshape(-1, self.array.variable.size)) for site in self.array.sites]

    def check(self, value: Tensor) -> Tensor:
        return _flat(self.apply("contains", self.parts(value))).all(0).reshape(self.array.batch_of(value))


def _of_constraints(density: Density, given: Arrays, array: ArraySite, method: str) -> Arrays:
    evaluation, found = queries.at_values(density, given, fills_blanks=False), {}
    for k, site in enumerate(array.sites):
        assert site.distribution is not None
        support = site.distribution.support
        low, high = (end if end in array.fixed_bounds else None for end in (support.low, support.high))
        constraint = constraint_of(Support(support.kind, low, high), evaluation.stored_value, density.numerics.algebra)
        result = getattr(constraint, method)(given[k][None])
        found[k] = (result.broadcast_to((1, *given[k].shape)) if method == "log_jacobian" else result)[0]
    return found


def _flat(parts: Sequence[Tensor]) -> Tensor:
    """From several (..., 1, batch) to one (elements, batch)."""
    return torch.cat([part.flatten(0, -2) for part in parts])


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
        self._shapes = [coordinate_shape(site) for site in support.array.sites]

    def _parts(self, u: Tensor) -> list[Tensor]:
        pieces = u.reshape(-1, u.shape[-1]).T.split([math.prod(shape) for shape in self._shapes])
        return [piece.reshape(*shape, 1, -1) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def _call(self, u: Tensor) -> Tensor:
        array = self._support.array
        return array.assemble(self._support.apply("constrain", self._parts(u))).reshape((*u.shape[:-1], *array.shape))

    def _inverse(self, value: Tensor) -> Tensor:
        u = _flat(self._support.apply("unconstrain", self._support.parts(value)))
        return u.T.reshape(*self._support.array.batch_of(value), len(u))

    def log_abs_det_jacobian(self, u: Tensor, value: Tensor) -> Tensor:
        return _flat(self._support.apply("log_jacobian", self._parts(u))).sum(0).reshape(u.shape[:-1])


biject_to.register(ArraySupport, _Onto)
transform_to.register(ArraySupport, _Onto)
