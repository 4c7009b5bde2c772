"""The graphical model, element by element.

Latents are numbered by unconstrained coordinate and data by element, each from 0 in order of declaration.
A *factor* is one independent draw of a site. Factors that read the same things share one set.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.analysis.dependencies import EMPTY, SetMachine, Sets, as_sets, nothing, union, union_after
from sccnf.compiler.analysis.tape import Realise, record
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.definitions import per_pass
from sccnf.compiler.frontend.program import Expr, Ints, Program, Site, whole


class Numbering:
    """Consecutive numbers for the coordinates or elements of some sites."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = tuple(sites)
        self.starts = [0]
        for site in sites:
            self.starts.append(self.starts[-1] + site.factors * len(_numbered_positions(site)))
        self.slices = {site: slice(*self.starts[k : k + 2]) for k, site in enumerate(sites)}

    def __len__(self) -> int:
        return self.starts[-1]

    def of(self, site: Site) -> Ints:
        """A site's numbers, one row for each factor."""
        return np.arange(self.slices[site].start, self.slices[site].stop).reshape(site.factors, -1)

    def site(self, number: int) -> Site:
        return self.sites[bisect_right(self.starts, number) - 1]

    @cached_property
    def positions(self) -> Ints:
        """Where each number lies in its site's variable."""
        parts = [s.target.positions().reshape(s.factors, -1)[:, _numbered_positions(s)].ravel() for s in self.sites]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def name(self, number: int) -> str:
        return self.site(number).target.variable.element(int(self.positions[number]))


def _numbered_positions(site: Site) -> Ints:
    return (
        np.arange(math.prod(site.event))
        if site.is_data or site.distribution is None
        else site.distribution.free_positions()
    )


@dataclass(frozen=True, eq=False)
class Graph:
    """A program's latents and data, and what each of its factors reads of them.

    ``latent_parents`` and ``data_parents`` hold, for each site, one set for each factor or one for all.
    """

    program: Program
    latents: Numbering
    data: Numbering
    latent_parents: dict[Site, Sets]
    data_parents: dict[Site, Sets]
    report_data: dict[str, Sets]  # the data that each element of a report reads

    def factors(self, site: Site) -> Iterator[tuple[list[int], frozenset[int], frozenset[int]]]:
        """Each factor's own numbers, latent parents and data parents."""
        own = (self.data if site.is_data else self.latents).of(site).tolist()
        latent, data = (np.broadcast_to(p[site], len(own)) for p in (self.latent_parents, self.data_parents))
        return zip(own, latent, data, strict=True)

    def scopes(self, site: Site) -> Sets:
        """The latents in each factor, its own included; or one set for all factors."""
        if site.is_data:
            return self.latent_parents[site]
        return as_sets([parents.union(own) for own, parents, _ in self.factors(site)])

    @cached_property
    def parents(self) -> list[frozenset[int]]:
        """Each latent's latent parents. The coordinates of one draw form a clique."""
        return [
            parents.union(own[:k]) if k else parents
            for site in self.latents.sites
            for own, parents, _ in self.factors(site)
            for k in range(len(own))
        ]

    @cached_property
    def noise(self) -> frozenset[int]:
        """The numbers among the ``latents`` that are noise, which is simulated but never inferred."""
        sites = [site for site in self.latents.sites if site.role == "noise"]
        return frozenset(number for site in sites for number in self.latents.of(site).ravel().tolist())

    @cached_property
    def read_data(self) -> frozenset[int]:
        """The data that some statement reads."""
        return EMPTY.union(*(parents for sets in self.data_parents.values() for parents in sets))

    def in_written_order(self, latents: Sequence[int]) -> list[int]:
        """Parents before children."""
        moments = np.zeros(len(self.latents), np.int64)
        for site, moment in zip(self.program.body.statements, self.program.body.moments, strict=True):
            if isinstance(site, Site) and not site.is_data:
                numbers = self.latents.of(site).reshape(len(moment), -1)
                moments[numbers] = per_pass(moment, numbers)
        return sorted(latents, key=lambda latent: (moments[latent], latent))


def bounds_of_latent(site: Site) -> tuple[Expr, ...]:
    """All that a latent's value needs besides its unconstrained coordinates."""
    return site.distribution.bounds() if site.distribution and not site.is_data and not site.is_discrete else ()


def build_graph(program: Program) -> Graph:
    """The graphical model of a program: the latents and data that each factor reads.

    The program is run once on sets of latents and once on sets of data, in place of numbers.
    """
    sites = program.body.sites
    latents = Numbering([site for site in sites if not site.is_data])
    data = Numbering([site for site in sites if site.is_data])
    _check_size(latents)
    reports = [whole(x) for name, x in program.variables.items() if "report" in program.roles[name] and x.size]
    tape = record(program.body, bounds_of_latent, [*(x for site in sites for x in site.operands()), *reports])

    def trace(numbering: Numbering) -> dict[Expr, Sets]:
        own = {site: _own_sets(site, numbering) for site in numbering.sites}

        def realise(step: Realise, bounds: Sequence[Sets]) -> Sets:
            sets = own.get(step.site, nothing(len(step.shape)))
            return reduce(union, bounds, sets if step.passes is None or len(sets) == 1 else sets[step.passes])

        return SetMachine(realise, program.span).run(tape)

    traced = trace(latents), trace(data)
    latent_parents, data_parents = ({site: _by_factor(site, sets) for site in sites} for sets in traced)
    graph = Graph(
        program, latents, data, latent_parents, data_parents, {x.variable.name: traced[1][x][0, ...] for x in reports}
    )
    _check_inputs(graph)
    for result in reports:
        if graph.noise and not graph.noise.isdisjoint(EMPTY.union(*traced[0][result].flat)):
            message = f"`{result.variable.name}` depends on noise, which is never inferred"
            raise CompileError(message, result.span, "report a function of latents and data only")
    return graph


def _check_size(latents: Numbering) -> None:
    for role, noun, limit in (("latent", "latents", limits.LATENTS), ("noise", "noise values", limits.NOISE)):
        counts = {site: numbers.stop - numbers.start for site, numbers in latents.slices.items() if site.role == role}
        if (total := sum(counts.values())) > limit:
            largest = max(counts, key=counts.__getitem__)
            raise CompileError(f"the model has {total:,} {noun}", largest.span, f"the limit is {limit:,}")
    for site in latents.sites:
        if site.factors * math.comb(len(_numbered_positions(site)), 2) > limits.INVERSE_EDGES:
            raise too_many_edges(site)


def too_many_edges(site: Site) -> CompileError:
    """The error for an inverse that passes the limit on edges, blamed on ``site``."""
    return CompileError(
        f"the inverse would have more than {limits.INVERSE_EDGES:,} edges between latents",
        site.span,
        "too many latents depend on each other once the data is known; --inverse auto takes the sparser mode",
    )


def _own_sets(site: Site, numbering: Numbering) -> Sets:
    numbers = numbering.of(site)
    if site.is_data or site.distribution is None or site.distribution.support.kind in ("real", "integer"):
        return as_sets([frozenset((number,)) for number in numbers.ravel().tolist()]).reshape(site.shape)
    draws = as_sets([frozenset(row) for row in numbers.tolist()])
    return draws.reshape(*site.shape[: -len(site.event)], *[1] * len(site.event))


def _by_factor(site: Site, traced: dict[Expr, Sets]) -> Sets:
    batch = site.shape[: len(site.shape) - len(site.event)]
    sets = reduce(union, (union_after(traced[x], len(batch)) for x in site.operands()), nothing(len(batch)))
    return sets.ravel() if sets.size == 1 else np.broadcast_to(sets, batch).ravel()


def _check_inputs(graph: Graph) -> None:
    for site in graph.data.sites:
        if site.role == "input":
            read = EMPTY.union(*graph.data_parents[site])
            if any(graph.latent_parents[site]) or any(graph.data.site(k).role != "input" for k in read):
                raise CompileError(
                    f"the input `{site.name}` depends on latents or observations",
                    site.span,
                    "an input is never evidence: write `observe` if its value tells about the latents",
                )
