"""A model at one signature, on one device: simulation and density as two readings of its program.

Arguments share two flat layouts. ``data`` is (data elements, sets), NaN where blank. ``u`` is
(nodes, draws, sets): the unconstrained coordinates of the latents that the flow draws, in the mask's order.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.analysis.graph import bounds_of_latent
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.analysis.tape import Call, Realise, Tape, record
from sccnf.compiler.frontend.program import Distribution, Expr, Site, whole
from sccnf.devices import add_at
from sccnf.runtime.kernel import Kernel
from sccnf.runtime.laws import bind, undefined_where
from sccnf.runtime.machine import Store, TensorMachine, join
from sccnf.runtime.summation import Summation
from sccnf.runtime.supports import Region

Values = Mapping[Expr, Tensor]
_WORK_OF_AN_ODE_STATE = 3000


@dataclass(frozen=True)
class Term:
    """One site's part of the density. ``log_prob`` has an entry for each factor, 0 for one that is left out."""

    log_prob: Tensor
    kernel: Kernel | None = None
    counted: Tensor | None = None
    value: Tensor | None = None


@dataclass(frozen=True)
class Simulation:
    """``values`` holds each named array as (sets, *shape). ``failures`` says which sets each site spoiled."""

    u: Tensor
    data: Tensor
    values: dict[str, Tensor]
    failures: dict[Site, Tensor]


class Instance:
    def __init__(self, mask: Mask, device: torch.device) -> None:
        self.mask, self.inverse, self.graph = mask, mask.inverse, mask.inverse.graph
        self.program, self.store = self.graph.program, Store(device)
        self.sites = self.program.body.sites
        self.distributions = {
            site: site.distribution for site in self.sites if site.distribution and site.role != "input"
        }
        is_summed = self.inverse.hidden and self.program.has_density
        self.summation = Summation(self.inverse, self.store) if is_summed else None

        # Where each latent is found among the flow's nodes, then the discrete latents, then one zero.
        rows = mask.node_of[:-1].copy()
        rows[list(self.inverse.hidden)] = len(mask) + np.arange(len(self.inverse.hidden))
        is_barren = rows < 0
        rows[is_barren] = len(mask) + len(self.inverse.hidden)
        self.nodes, self._rows = self.store.tensor(mask.latents), self.store.tensor(rows)
        self._barren = {
            site: self.store.tensor(is_barren[self.graph.latents.of(site)[:, :1]])[..., None]
            for site in self.graph.latents.sites
            if is_barren[self.graph.latents.slices[site]].any()
        }
        self._scored = [site for site in self.distributions if site not in self._barren or not self._barren[site].all()]
        self.wholes = {name: whole(variable) for name, variable in self.program.variables.items() if variable.size}

    @cached_property
    def elements(self) -> int:
        """About how many numbers one draw's density touches, by which batches are sized."""
        widest = max((math.prod(step.shape) for _, step, _ in self._density_tape.steps), default=1)
        return (len(self.graph.data) + len(self.mask) + widest) * (self.summation.combinations if self.summation else 1)

    @cached_property
    def ode_states(self) -> int:
        calls = [step for _, step, _ in self._density_tape.steps if isinstance(step, Call) and step.expr.derivative]
        return sum(step.shape[0] * math.prod(step.expr.operands[0].shape) for step in calls)

    @property
    def work(self) -> int:
        """The same as a measure of time rather than memory, by which budgets are set."""
        return self.elements + _WORK_OF_AN_ODE_STATE * self.ode_states

    def run(self, tape: Tape, realise: Callable[[Realise, Sequence[Tensor]], Tensor]) -> Values:
        return tape.run(TensorMachine(self.store, realise))

    def record(self, needs: Callable[[Site], tuple[Expr, ...]], outputs: Sequence[Expr]) -> Tape:
        return record(self.program.body, needs, outputs)

    def part(self, flat: Tensor, site: Site) -> Tensor:
        """A site's share of all data or all latent coordinates, (count, draws, sets), in the site's shape."""
        numbering = self.graph.data if site.is_data else self.graph.latents
        shape = site.shape
        if not site.is_data and site.event and site.distribution:
            shape = (*shape[: -2 if site.distribution.support.kind.startswith("correlation") else -1], -1)
        return flat[numbering.slices[site]].unflatten(0, shape)

    def in_passes(self, value: Tensor, step: Realise) -> Tensor:
        if (passes := step.passes) is None or len(value) == 1:
            return value
        return value.index_select(0, self.store.once(step, lambda: self.store.tensor(passes)))

    def named(self, values: Values, names: Sequence[str], draws: int, sets: int) -> dict[str, Tensor]:
        """Whole arrays, each shaped (*shape, draws, sets)."""
        empty = torch.zeros((), dtype=torch.float64, device=self.store.device)
        found = {name: values[self.wholes[name]][0] if name in self.wholes else empty for name in names}
        return {name: x.expand(*self.program.variables[name].shape, draws, sets) for name, x in found.items()}

    # Simulation

    @cached_property
    def _simulation_tape(self) -> Tape:
        return self.record(Site.operands, [*(site.target for site in self.sites), *self.wholes.values()])

    def simulate(self, sets: int, inputs: Mapping[Site, Tensor]) -> Simulation:
        """Draw everything but the given ``inputs``, each shaped (*site.shape, 1, sets)."""
        coordinates = torch.zeros(len(self.graph.latents), 1, sets, dtype=torch.float64, device=self.store.device)

        def realise(step: Realise, operands: Sequence[Tensor]) -> Tensor:
            site = step.site
            if site in inputs:
                return self.in_passes(inputs[site], step)
            if site.distribution is None:
                return operands[0].expand(*step.shape, 1, sets)
            u, value = draw_site(site, site.distribution, operands, (*step.shape, 1, sets))
            if u is not None:
                self.part(coordinates, site)[slice(None) if step.passes is None else step.passes.tolist()] = u
            return value

        values = self.run(self._simulation_tape, realise)
        data = join([coordinates[:0], *(values[site.target] for site in self.graph.data.sites)])[:, 0]
        named = self.named(values, list(self.program.variables), 1, sets)
        failures = {
            site: ~join([values[site.target]])[:, 0].isfinite().all(0) for site in self.sites if site not in inputs
        }
        return Simulation(
            coordinates[self.nodes], data, {k: x[..., 0, :].movedim(-1, 0) for k, x in named.items()}, failures
        )

    # Density in unconstrained space

    @cached_property
    def _density_tape(self) -> Tape:
        return self.record(bounds_of_latent, [x for site in self._scored for x in (site.target, *site.operands())])

    def coordinates(self, u: Tensor, discrete: Tensor | None = None) -> Tensor:
        """All latents in order of declaration, with 0 for the barren ones."""
        parts = [u] if discrete is None else [u, discrete]
        return (join([*parts, u.new_zeros(1, 1, 1)]) if self._barren else join(parts)).index_select(0, self._rows)

    def run_given(self, tape: Tape, coordinates: Tensor, data: Tensor) -> tuple[Values, Tensor | None]:
        """Run a tape whose sites need only their bounds. Blanks are filled, so that no NaN reaches a gradient."""
        filled = data.nan_to_num(1.0, math.inf, -math.inf)[:, None]

        def realise(step: Realise, bounds: Sequence[Tensor]) -> Tensor:
            value = self.in_passes(self.part(filled if step.site.is_data else coordinates, step.site), step)
            return value if step.site.is_data else region_of(step.site, bounds).constrain(value)

        machine = TensorMachine(self.store, realise)
        return tape.run(machine), machine.unsolved

    def evaluate(
        self, u: Tensor, data: Tensor, discrete: Tensor | None
    ) -> tuple[dict[Site, Term], Values, Tensor | None]:
        """The density given the ``discrete`` latents too; all operands; and where an ODE solver gave up."""
        coordinates, is_blank = self.coordinates(u, discrete), data.isnan()[:, None]
        has_blanks, terms = bool(is_blank.any()), {}
        values, unsolved = self.run_given(self._density_tape, coordinates, data)
        for site in self._scored:
            kernel, invalid = bind(self.distributions[site], values)
            x, counted = values[site.target], None
            if site.is_data or site.is_discrete:
                log_prob = masked_log_prob(kernel, x)
            else:
                log_prob = kernel.log_prob_unconstrained(self.part(coordinates, site), x)
            log_prob = undefined_where(invalid, log_prob).flatten(0, -3)
            if site.is_data and has_blanks:
                counted = ~is_blank[self.graph.data.slices[site]].unflatten(0, (site.factors, -1))[:, 0]
            elif site in self._barren:
                counted = ~self._barren[site]
            terms[site] = Term(log_prob if counted is None else torch.where(counted, log_prob, 0.0), kernel, counted, x)
        return terms, values, unsolved

    def _enumerated(self, summation: Summation, u: Tensor, data: Tensor) -> tuple[dict[Site, Tensor], Tensor | None]:
        """Each site's terms, shaped (factors, combinations of discrete states, draws, sets)."""
        draws, sets = u.shape[1:]
        discrete = summation.values.repeat_interleave(draws, 1)[..., None]
        terms, _, unsolved = self.evaluate(u.repeat(1, summation.combinations, 1), data, discrete)
        if unsolved is not None and len(unsolved) > 1:
            unsolved = unsolved.unflatten(0, (-1, draws)).any(0)
        full = (-1, summation.combinations * draws, sets)
        return {
            site: impossible_if_undefined(x.log_prob).expand(full).unflatten(1, (-1, draws))
            for site, x in terms.items()
        }, unsolved

    def terms(self, u: Tensor, data: Tensor) -> tuple[dict[Site, Term], Tensor | None]:
        """The density site by site, NaN where it is undefined; and where an ODE solver gave up."""
        if self.summation is None:
            terms, _, unsolved = self.evaluate(u, data, None)
            return terms, unsolved
        enumerated, unsolved = self._enumerated(self.summation, u, data)
        return {site: Term(total) for site, total in self.summation.marginalise(enumerated).items()}, unsolved

    def scopes(self, site: Site) -> Sequence[Iterable[int]]:
        """The latents in each factor of a site's term, or in all of them."""
        return self.summation.scopes(site) if self.summation else self.graph.scopes(site).tolist()

    def log_joint(self, u: Tensor, data: Tensor) -> Tensor:
        """log p(u, data), shaped (draws, sets), with discrete and barren latents summed out.

        Where the model is undefined the density is 0. NaN means that it could not be computed.
        """
        terms, unsolved = self.terms(u, data)
        total = impossible_if_undefined(
            sum((term.log_prob.sum(0) for term in terms.values()), u.new_zeros(u.shape[1:]))
        )
        return total if unsolved is None else total.masked_fill(unsolved, math.nan)

    def draw_discrete(self, u: Tensor, data: Tensor) -> Tensor:
        if self.summation is None:
            return u.new_zeros(len(self.inverse.hidden), 1, 1)
        return self.summation.draw(self._enumerated(self.summation, u, data)[0])

    # From the flow's draws to results

    @cached_property
    def _results_tape(self) -> Tape:
        outputs = [self.wholes[name] for name in self.program.results if name in self.wholes]
        return self.record(lambda site: site.operands() if site in self._barren else bounds_of_latent(site), outputs)

    def results(self, u: Tensor, data: Tensor) -> dict[str, Tensor]:
        """Latents in their own units and reports, (*shape, draws, sets). The rest is drawn here, exactly."""
        coordinates = self.coordinates(u, self.draw_discrete(u, data))

        def realise(step: Realise, operands: Sequence[Tensor]) -> Tensor:
            site = step.site
            given = self.in_passes(self.part(data[:, None] if site.is_data else coordinates, site), step)
            if site.is_data:
                return given
            if site not in self._barren:
                return region_of(site, operands).constrain(given)
            distribution = self.distributions[site]
            region = Region.of(distribution.support, dict(zip(distribution.operands(), operands, strict=True)))
            is_barren = self._barren[site].reshape(
                len(site.target.coordinates[0]), *distribution.batch, *[1] * (len(distribution.event) + 2)
            )
            drawn = draw_site(site, distribution, operands, (*step.shape, *u.shape[1:]))[1]
            return torch.where(self.in_passes(is_barren, step), drawn, region.constrain(given))

        arrays = self.named(self.run(self._results_tape, realise), self.program.results, *u.shape[1:])
        return self.blanked(arrays, data)

    def blanked(self, arrays: Mapping[str, Tensor], data: Tensor) -> dict[str, Tensor]:
        """With NaN in the reports that read a blank, which a comparison would otherwise swallow."""
        reports = self.graph.report_data if data.isnan().any() else {}
        return {
            name: x.masked_fill(self._reads_blank(name, data), math.nan) if name in reports else x
            for name, x in arrays.items()
        }

    def _reads_blank(self, report: str, data: Tensor) -> Tensor:
        sets = self.graph.report_data[report]
        edges = [(place, number) for place, numbers in enumerate(sets.flat) for number in numbers]
        places, numbers = self.store.tensor(np.array(edges, np.int64).reshape(-1, 2).T)
        counts = add_at(data.new_zeros(sets.size, data.shape[1]), places, data[numbers].isnan().double())
        return counts.view(*sets.shape, 1, -1) > 0

    def is_barren(self, site: Site) -> Tensor | None:
        """Which of a site's factors are drawn from their priors, shaped (factors, 1, 1); ``None`` for none."""
        return self._barren.get(site)


def impossible_if_undefined(log_prob: Tensor) -> Tensor:
    return log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)


def masked_log_prob(kernel: Kernel, x: Tensor) -> Tensor:
    """The density, which is 0 outside the support."""
    outside, log_prob = kernel.sum_event(~kernel.contains(x), x).bool(), kernel.log_prob(x)
    return torch.where(outside, -math.inf, log_prob) if outside.any() else log_prob


def region_of(site: Site, bounds: Sequence[Tensor]) -> Region:
    if site.distribution is None or site.is_discrete:
        return Region("integer")
    return Region.of(site.distribution.support, dict(zip(site.distribution.bounds(), bounds, strict=True)))


def draw_site(
    site: Site, distribution: Distribution, operands: Sequence[Tensor], shape: tuple[int, ...]
) -> tuple[Tensor | None, Tensor]:
    """A site's unconstrained coordinates, if it has any, and its value."""
    kernel, invalid = bind(distribution, dict(zip(distribution.operands(), operands, strict=True)), for_sampling=True)
    if site.role != "latent":
        return None, undefined_where(invalid, kernel.sample(shape))
    u = undefined_where(invalid, kernel.sample_unconstrained(shape))
    return u, kernel.region.constrain(u)
