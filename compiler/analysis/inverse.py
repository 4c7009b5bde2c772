"""The inverse factorisation: an order in which to draw the latents, and what each needs to see."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.analysis.dependencies import EMPTY
from sccnf.compiler.analysis.graph import Graph, too_many_edges
from sccnf.compiler.analysis.keys import Key, stored_keys
from sccnf.compiler.analysis.nami import WIDEST_REFRESH, Eliminated, eliminate, eliminate_in_order, to_bits
from sccnf.compiler.analysis.noise import Cliques, without_noise
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.program import Constant, Ints, ShapeSignature, Site
from sccnf.errors import SccnfError

Mode = Literal["forward", "reverse"]
MODES = ("auto", "forward", "reverse")


@dataclass(frozen=True, eq=False)
class RandomEdges:
    """The edges of the random mask with this ``seed``, as boolean tables with a row for each continuous latent.

    The rows, and the columns of ``parents``, are in sampling order. Those of ``data`` are in the order of its keys.
    """

    seed: int
    parents: np.ndarray
    data: np.ndarray


@dataclass(frozen=True, eq=False)
class Elimination:
    """How the latents are ordered: by NaMI, except at the one ``signature`` whose order a saved guide stores.

    Attributes:
        widest_refresh: NaMI's limit on refreshing costs.
        order: The keys of the continuous and then the discrete latents, in sampling order. Any of noise are ignored.
        random_edges: The stored edges of a random mask.
    """

    widest_refresh: int = WIDEST_REFRESH
    signature: ShapeSignature | None = None
    order: tuple[Key, ...] = ()
    random_edges: RandomEdges | None = None


@dataclass(frozen=True, eq=False)
class Inverse:
    """A factorisation of the posterior, as Π q(latent | its inverse parents).

    Each list is in sampling order, and the lists are drawn one after another.

    Attributes:
        continuous: The latents that the flow draws.
        hidden: Discrete latents, which are summed out and then drawn given the rest; or noise.
        barren: Latents with no observed descendant, drawn last from their own priors.
        parents: The latent inverse parents of every latent.
        edges: All inverse edges, from latents and from data, but for those into noise.
        random_edges: What a saved guide's random mask reads instead.
    """

    graph: Graph
    mode: Mode
    continuous: tuple[int, ...]
    hidden: tuple[int, ...]
    barren: tuple[int, ...]
    parents: dict[int, tuple[int, ...]]
    edges: int
    random_edges: RandomEdges | None = None

    @cached_property
    def rank(self) -> dict[int, int]:
        return {latent: k for k, latent in enumerate(self.continuous + self.hidden + self.barren)}

    def last_drawn(self, latents: Iterable[int]) -> int:
        return max(latents, key=self.rank.__getitem__, default=-1)

    @cached_property
    def tree(self) -> dict[int, int]:
        """The elimination tree: whom each latent hands its data on to, or -1."""
        return {latent: self.last_drawn(self.parents[latent]) for latent in self.continuous + self.hidden}

    @cached_property
    def buckets(self) -> dict[Site, Ints]:
        """For each factor of each site, the first of its latents to be eliminated, or -1."""
        return {
            site: np.broadcast_to([self.last_drawn(scope) for scope in self.graph.scopes(site)], site.factors)
            for site in self.graph.program.body.sites
        }

    def local_data(self) -> dict[int, set[int]]:
        """The data in each latent's own bucket."""
        local: dict[int, set[int]] = defaultdict(set)
        for site, buckets in self.buckets.items():
            for bucket, (own, _, parents) in zip(buckets.tolist(), self.graph.factors(site), strict=True):
                local[bucket].update(parents, own if site.is_data else ())
        return local

    def data_parents(self) -> dict[int, Ints]:
        """Each latent's inverse parents among the data: all in its subtree. Quadratic on a chain."""
        parts = {latent: [np.array(sorted(data), np.int64)] for latent, data in self.local_data().items()}
        found = {}
        for latent in reversed(self.rank):
            found[latent] = np.unique(np.concatenate(parts.pop(latent, [np.zeros(0, np.int64)])))
            parts.setdefault(self.tree.get(latent, -1), []).append(found[latent])
        for site in self.graph.latents.sites:  # a barren draw's coordinates share its bucket
            for own, _, _ in self.graph.factors(site):
                if own[0] not in self.tree:
                    found |= dict.fromkeys(own, found[own[-1]])
        return found


@dataclass(frozen=True)
class _MoralGraph:
    """Each latent's neighbours among the latents and among the data, as bits, once the noise is eliminated."""

    neighbours: list[int]
    data: list[int]
    noise_parents: dict[int, tuple[int, ...]]


def invert(graph: Graph, mode: str = "auto", widest_refresh: int = WIDEST_REFRESH) -> Inverse:
    """The faithful inverse that NaMI (Webb et al. 2018) finds, eliminating ``forward`` or in ``reverse``.

    ``auto`` runs both modes side by side, always the one with fewer edges so far, until one ends.
    """
    informed = _informed(graph)
    discrete = _discrete(graph, informed)
    moral = _moralise(graph, informed)
    children: list[list[int]] = [[] for _ in graph.parents]
    for latent in informed:
        for parent in graph.parents[latent]:
            children[parent].append(latent)

    phases = (discrete, sorted(informed.difference(discrete, graph.noise)))
    runs: dict[Mode, Generator[tuple[int, int], None, list[Eliminated]]] = {}
    if mode != "forward":
        runs["reverse"] = eliminate(list(moral.neighbours), list(moral.data), children, phases, widest_refresh)
    if mode != "reverse":
        runs["forward"] = eliminate(list(moral.neighbours), list(moral.data), graph.parents, phases, widest_refresh)
    committed = dict.fromkeys(runs, 0)
    while committed:
        ahead = min(committed, key=committed.__getitem__)
        try:
            committed[ahead], between_latents = next(runs[ahead])
        except StopIteration as finished:
            return _assemble(graph, ahead, finished.value[::-1], len(discrete), moral.noise_parents)
        if between_latents > limits.INVERSE_EDGES:
            del committed[ahead]
    raise too_many_edges(max(graph.latents.sites, key=lambda site: site.factors))


def invert_as_stored(graph: Graph, mode: Mode, elimination: Elimination) -> Inverse:
    """The inverse with the stored order, which NaMI once found in this ``mode``."""
    informed = _informed(graph)
    discrete = _discrete(graph, informed)
    latent_of = {key: latent for latent, key in enumerate(stored_keys(graph.latents, graph.program))}
    order = [latent_of.get(key, -1) for key in elimination.order]
    order = [latent for latent in order if latent not in graph.noise]
    if set(order) != informed - graph.noise or set(order[len(order) - len(discrete) :]) != set(discrete):
        raise SccnfError("this release finds other latents in the guide's model than it was trained on: train it again")
    moral = _moralise(graph, informed)
    removed = eliminate_in_order(moral.neighbours, moral.data, reversed(order))
    inverse = _assemble(graph, mode, removed[::-1], len(discrete), moral.noise_parents)
    return replace(inverse, random_edges=elimination.random_edges)


def _discrete(graph: Graph, informed: set[int]) -> list[int]:
    """The informed latents that are summed out."""
    sites = [site for site in graph.latents.sites if site.role == "latent" and site.is_discrete]
    discrete = [k for site in sites for k in graph.latents.of(site).ravel().tolist() if k in informed]
    for site in dict.fromkeys(map(graph.latents.site, discrete)):
        _check_summable(site, graph)
    return discrete


def _informed(graph: Graph) -> set[int]:
    """The latents with an observed descendant. The coordinates of one draw stay together."""
    draws = {k: (own, parents) for site in graph.latents.sites for own, parents, _ in graph.factors(site) for k in own}
    pending = list(EMPTY.union(*(scope for site in graph.data.sites for scope in graph.latent_parents[site])))
    if graph.noise:  # a prior might read the noise
        pending += [k for k in draws if k not in graph.noise]
    informed: set[int] = set()
    while pending:
        if (latent := pending.pop()) not in informed:
            informed.update(draws[latent][0])
            pending += draws[latent][1]
    return informed


def _check_summable(site: Site, graph: Graph) -> None:
    if site.distribution is None:
        return
    low, high = site.distribution.support.low, site.distribution.support.high
    if not graph.program.has_density:
        hint = "write `noise` before it, or give every observation a distribution"
        raise CompileError(f"the discrete latent `{site.name}` needs a model with a density", site.span, hint)
    if site.event or not isinstance(low, Constant) or not isinstance(high, Constant) or np.isinf(high.value).any():
        raise CompileError(
            f"the discrete latent `{site.name}` has no fixed, finite set of values to sum over",
            site.span,
            "for data, write `observe` before it; a latent count is summed out exactly once it is bounded, "
            "as in `Truncated(Poisson(rate), high=100)`",
        )


def _moralise(graph: Graph, informed: set[int]) -> _MoralGraph:
    cliques: Cliques = defaultdict(list)
    for site in graph.program.body.sites:
        scopes = graph.scopes(site)
        if len(scopes) == 1:
            own = graph.data.of(site).ravel().tolist() if site.is_data else []
            cliques[scopes[0]] += [*own, *EMPTY.union(*graph.data_parents[site])]
            continue
        for scope, (own, _, parents) in zip(scopes, graph.factors(site), strict=True):
            cliques[scope] += [*own, *parents] if site.is_data else parents
    cliques = {scope: seen for scope, seen in cliques.items() if scope <= informed}
    cliques, noise_parents = without_noise(cliques, graph.noise)

    neighbours, data = [0] * len(graph.latents), [0] * len(graph.latents)
    for scope, seen in cliques.items():
        if len(scope) ** 2 > 2 * limits.INVERSE_EDGES:
            raise too_many_edges(graph.latents.site(max(scope)))
        scope_bits, seen_bits = to_bits(scope), to_bits(seen)
        for latent in scope:
            neighbours[latent] |= scope_bits ^ (1 << latent)
            data[latent] |= seen_bits
    return _MoralGraph(neighbours, data, noise_parents)


def _assemble(
    graph: Graph, mode: Mode, drawn: list[Eliminated], discrete: int, noise_parents: dict[int, tuple[int, ...]]
) -> Inverse:
    parents = {step.latent: step.parents for step in drawn} | noise_parents
    edges = sum(len(step.parents) + step.data_count for step in drawn)
    order, flowing = tuple(parents), len(drawn) - discrete
    barren = graph.in_written_order([latent for latent in range(len(graph.latents)) if latent not in parents])
    for site in graph.latents.sites:
        for own, _, data in graph.factors(site):
            edges += sum(len(graph.parents[k]) + len(data) for k in own if k not in parents)
    parents |= {latent: tuple(sorted(graph.parents[latent])) for latent in barren}
    return Inverse(graph, mode, order[:flowing], order[flowing:], tuple(barren), parents, edges)
