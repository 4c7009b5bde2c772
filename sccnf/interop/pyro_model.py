"""A model as Pyro sees it: one site for each named array, so that posterior draws go in and out by name."""

import math
from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.program import ShapeSignature, Site
from sccnf.compiler.ir import queries
from sccnf.data.binding import Binder, Group, site_values
from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.files.data import Data
from sccnf.files.table import Headings
from sccnf.interop.pyro_sites import ArrayDistribution, ArraySite, ArraySupport, array_sites

_NO_DENSITY = "this model has no density, since it uses `noise` or `observe y = ...`: of Pyro, only Predictive applies"


class Exported:
    """A function of one data set, which is given here once or else with each call."""

    def __init__(self, binder: Binder, data: "Data | None", columns: Headings | None) -> None:
        self._binder, self._columns = binder, columns
        self._given = None if data is None else self._bind(data)

    def __repr__(self) -> str:
        given = "with its data set" if self._given else "to call with a data set"
        return f"<{type(self).__name__} of {self._binder.runtime.compilation.source.name}, {given}>"

    def _data_set(self, data: "Data | None", arrays: Mapping[str, Any]) -> Group:
        if data is not None and arrays:
            raise SccnfError("give the data set as one argument or as keywords, not both")
        if data is None and not arrays and self._given is not None:
            return self._given
        return self._bind(arrays if data is None else data)

    def _bind(self, data: Data) -> Group:
        binder, runtime = self._binder, self._binder.runtime
        if isinstance(data, Mapping) and not data:
            if needed := [*binder.schema("input").required, *binder.free_sizes]:
                raise SccnfError(f"this model needs a data set that gives {', '.join(needed)}")
            blank = torch.ones(
                len(runtime.at(ShapeSignature()).graph.data), 1, dtype=torch.float64, device=runtime.device
            )
            return Group(ShapeSignature(), torch.zeros(1, device=HOST).long().numpy(), blank, {}, not len(blank))
        table = binder.bind(data, True, None if isinstance(data, Mapping) else self._columns)
        if len(table.ids) != 1:
            raise SccnfError(f"Pyro takes one data set at a time, but the data hold {len(table.ids):,}")
        if table.faults:
            raise SccnfError(f"the data set is invalid: {table.faults[0]}")
        group = table.groups[0]
        numbering = runtime.at(group.signature).graph.data
        for site in () if group.is_observed else numbering.sites:
            if binder.example.roles[site.name] == {"observed"} and (group.data[numbering.slices[site]] != 1).any():
                raise SccnfError(f"the data set has `{site.name}` but not every observation: give the rest as NaN")
        return group


class PyroModel(Exported):
    """Observations that the data set lacks are sampled.

    With ``unconstrained`` there is instead one site, of the coordinates that the guide works in, with
    discrete and barren latents summed out. Latents and reports follow from it.
    """

    def __init__(self, binder: Binder, data: "Data | None", columns: Headings | None, unconstrained: bool) -> None:
        super().__init__(binder, data, columns)
        if unconstrained and not binder.example.has_density:
            raise SccnfError(_NO_DENSITY)
        self._unconstrained = unconstrained

    def __call__(self, data: "Data | None" = None, /, **arrays: Any) -> dict[str, Tensor]:
        group = self._data_set(data, arrays)
        instance = self._binder.runtime.at(group.signature)
        return _run_unconstrained(instance, group) if self._unconstrained else _Run(instance, group).run()


def batched(instance: Instance, results: Mapping[str, Tensor], batch: torch.Size) -> dict[str, Tensor]:
    """From the runtime's (*shape, draws, sets) to Pyro's (*batch, *shape)."""
    shapes = {name: instance.program.variables[name].shape for name in results}
    return {name: x.flatten(-2).movedim(-1, 0).reshape((*batch, *shapes[name])) for name, x in results.items()}


def as_draws(x: Tensor) -> Tensor:
    """From Pyro's (*batch, nodes) to the runtime's (nodes, draws, 1)."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1]).T[..., None]


def _run_unconstrained(instance: Instance, group: Group) -> dict[str, Tensor]:
    if not group.is_observed:
        raise SccnfError("the unconstrained form is a posterior, so the data set needs its observations")
    if not len(instance.mask):
        raise SccnfError("no continuous latent bears on the data, so there is nothing for NUTS to move: use `infer`")
    anywhere = pyro.distributions.Normal(group.data.new_zeros(len(instance.mask)), 1.0).to_event(1).mask(False)
    u = pyro.sample("unconstrained.all", anywhere)
    batch, u = u.shape[:-1], as_draws(u)
    pyro.factor(
        "unconstrained.density",
        instance.log_joint(u, group.data).nan_to_num(-math.inf, neginf=-math.inf).reshape(batch),
    )
    if u.requires_grad:  # a sampler's step, which keeps nothing but the coordinates
        return {}
    results = batched(instance, instance.results(u, group.data), batch)
    return {name: pyro.deterministic(name, x, x.ndim - len(batch)) for name, x in results.items()}


class _Run:
    """One execution. Pyro may replace any site's value, and asks for densities only when all are settled."""

    def __init__(self, instance: Instance, group: Group) -> None:
        self.instance, self.arrays = instance, instance.once("pyro sites", lambda: array_sites(instance))
        self.is_observed, self.flat_data = group.is_observed, group.data
        self.data = {site: instance.part(group.data[:, None], site) for site in instance.graph.data.sites}
        self.settled: dict[ArraySite, Tensor] = {}
        self.proposed: dict[ArraySite, Tensor] = {}
        # A joint draw, whose later arrays stay valid while Pyro keeps the earlier ones.
        self.drawn: dict[ArraySite, Tensor] = {}

    def run(self) -> dict[str, Tensor]:
        kept: list[ArraySite] = []
        for array in self.arrays:
            given = None
            if array.is_data and self.is_observed:
                given = array.assemble([self.data[site] for site in array.sites])[0]
            distribution = ArrayDistribution(array, self._batch(), self._draw, self._log_prob, self._support)
            value = torch.as_tensor(pyro.sample(array.name, distribution, obs=given)).to(self.instance.device).double()
            if tuple(value.shape[max(0, value.ndim - len(array.shape)) :]) != array.shape:
                raise SccnfError(f"`{array.name}` was given the shape {tuple(value.shape)}, but ends in {array.shape}")
            self.settled[array] = value
            if array in self.proposed and _are_same(self.proposed[array], value):
                kept.append(array)
            elif given is None or not _are_same(given, value):
                self.drawn = {}
                for reader in (x for x in kept if not array.is_data and array.variable in x.upstream):
                    raise SccnfError(f"`{reader.name}` and `{array.name}` read each other: condition both or neither")
        return {array.name: value for array, value in self.settled.items()} | self._reports()

    def _batch(self, *more: torch.Size) -> torch.Size:
        return torch.broadcast_shapes(*(array.batch_of(x) for array, x in self.settled.items()), *more)

    def _given(self, values: Mapping[ArraySite, Tensor], batch: torch.Size, with_observed: bool) -> dict[Site, Tensor]:
        """The sites whose values are known, with Pyro's batch along the axis of data sets."""
        given = {site: x for site, x in self.data.items() if with_observed or site.role == "input"}
        for array, x in values.items():
            rows = x.expand((*batch, *array.shape)).reshape(batch.numel(), -1)
            given |= {site: site_values(site, rows) for site in array.sites}
        return given

    def _draw(self, array: ArraySite, batch: torch.Size) -> Tensor:
        if array not in self.drawn or array in self.proposed or array.batch_of(self.drawn[array]) != batch:
            with_observed = self.is_observed and not array.is_data  # which Pyro asks for under `uncondition`
            given = self.instance.inputs_in(self.flat_data) | self._given(self.settled, batch, with_observed)
            values = self.instance.simulate(batch.numel(), given).values
            self.drawn = {
                x: values[x.variable.name].reshape((*batch, *x.shape))
                for x in self.arrays
                if not (x.is_data and with_observed)
            }
        self.proposed[array] = self.drawn[array]
        return self.drawn[array]

    def _log_prob(self, array: ArraySite, value: Tensor, batch: torch.Size) -> Tensor:
        if not self.instance.program.has_density:
            raise SccnfError(_NO_DENSITY)
        batch = self._batch(batch, array.batch_of(value))
        given = self._given({**self.settled, array: value.double()}, batch, True)
        found = self.instance.run(queries.log_prob_of_sites, given, {"data": self.flat_data}, array.sites)
        return found["log_prob"].expand(1, batch.numel()).reshape(batch)

    def _support(self, array: ArraySite) -> ArraySupport:
        if any(site.distribution is None for site in array.sites):
            raise SccnfError(_NO_DENSITY)
        return ArraySupport(array, self.instance, self.flat_data)

    def _reports(self) -> dict[str, Tensor]:
        instance, batch = self.instance, self._batch()
        names = tuple(name for name in instance.program.results if name not in {array.name for array in self.arrays})
        if not names:
            return {}
        found = instance.run(queries.reports, self._given(self.settled, batch, True), {"data": self.flat_data}, names)
        variables = instance.program.variables
        return {
            name: pyro.deterministic(name, x, len(variables[name].shape))
            for name, x in batched(instance, found, batch).items()
        }


def _are_same(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))
