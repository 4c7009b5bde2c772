"""Summing finite discrete latents out of the density, and drawing them afterwards, by variable elimination.

Latents that never meet in a clique share a colour and take their states together. So a plate of them with
K states each costs K evaluations of the terms that read them, and a Markov chain K². The tables that result
are then eliminated along the inverse's tree.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.analysis.masks import colour
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.program import Constant, Floats, Site
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Read, zeros
from sccnf.compiler.ir.random import Random

_NOTHING = -1e280  # stands for log 0, whose gradient would be NaN
_NONE = -1  # in place of a discrete latent


class Enumeration:
    """Terms are shaped (1 or combinations, factors).

    Attributes:
        combinations: The number of joint states of the colours.
        trees: The number of sums that are independent given the continuous latents.
        values: The value of each discrete latent in each combination, shaped (combinations, latents).
    """

    def __init__(self, inverse: Inverse) -> None:
        graph, hidden = inverse.graph, inverse.hidden
        place = {latent: k for k, latent in enumerate(hidden)}
        self._inverse = inverse
        self._colours = colour(tuple(tuple(place[p] for p in inverse.parents[k] if p in place) for k in hidden))
        self._low, high = _ranges(inverse)
        self._states = [int((high - self._low)[self._colours == c].max()) + 1 for c in range(self._colours.max() + 1)]
        self.combinations = math.prod(self._states)
        if self.combinations > limits.DISCRETE_STATES:
            raise CompileError(
                f"summing out the discrete latents takes more than {limits.DISCRETE_STATES:,} joint states",
                graph.latents.site(hidden[-1]).span,
                "too many of them meet in one statement, or one has too many values",
            )
        self.values = self._low + np.indices(self._states).reshape(len(self._states), -1)[self._colours].T
        self._tree = np.array([place.get(inverse.tree[latent], _NONE) for latent in hidden])
        self._buckets = {
            site: np.array([place.get(latent, _NONE) for latent in buckets.tolist()])
            for site, buckets in inverse.buckets.items()
        }
        self.trees = int((self._tree == _NONE).sum())
        # A tree's sum stands in for the factor of its root, whichever bucket that factor lies in.
        roots = np.full(len(graph.latents), _NONE)
        roots[np.array(hidden)[self._tree == _NONE]] = np.flatnonzero(self._tree == _NONE)
        self._roots = {site: roots[graph.latents.of(site)[:, 0]] for site in graph.latents.sites if site.is_discrete}

    def scopes(self, site: Site) -> list[Iterable[int]]:
        """The continuous latents in each factor that ``marginalise`` returns."""
        inverse, found = self._inverse, list[Iterable[int]]()
        roots = self._roots.get(site, np.full(site.factors, _NONE))
        scopes = np.broadcast_to(inverse.graph.scopes(site), site.factors)
        for scope, bucket, root in zip(scopes, self._buckets[site], roots, strict=True):
            if root != _NONE:
                found.append(inverse.parents[inverse.hidden[root]])
            else:
                found.append(scope if bucket == _NONE else ())
        return found

    def marginalise(self, terms: Mapping[Site, Array]) -> dict[Site, Array]:
        """Terms shaped (factors,) whose total is the log of the sum over all states."""
        root_sums, summed = self._eliminate(terms)[1], dict[Site, Array]()
        for site, term in terms.items():
            own, is_outside = zeros((site.factors,)), self._buckets[site] == _NONE
            own[is_outside].add(term[0, is_outside])
            if site in self._roots:
                roots = self._roots[site]
                sums = root_sums[roots[roots != _NONE]]
                own[roots != _NONE].add(fn.where(sums > _NOTHING / 2, sums, -math.inf))
            summed[site] = own
        return summed

    def draw(self, terms: Mapping[Site, Array], random: Random) -> Array:
        """Exact draws of the discrete latents given the continuous ones, from the roots down."""
        tables, latents = self._eliminate(terms)[0], len(self._tree)
        combination, drawn = zeros((latents + 1,)), zeros((latents,))  # a root's parent is the last, which stays 0
        for shade, count in enumerate(self._states):
            members, stride = np.flatnonzero(self._colours == shade), math.prod(self._states[shade + 1 :])
            inherited = combination[self._tree[members]]
            others = (inherited - fn.floor(inherited / stride) % count * stride).stored()
            options = fn.choose(tables[members][:, None], others[:, None] + stride * np.arange(count))
            state = random.index(options, members.shape).stored()
            drawn[members].add(state)
            combination[members].add(others + stride * fn.finite_or(state, 0))
        return drawn + self._low

    def _eliminate(self, terms: Mapping[Site, Array]) -> tuple[Read, Read]:
        """For each latent, the log weight of each combination once its subtree is summed out; and each root's sum."""
        tables, root_sums = zeros((len(self._tree), self.combinations)), zeros(self._tree.shape)
        for site, term in terms.items():
            is_inside = self._buckets[site] != _NONE
            own = term.transposed()[is_inside]
            tables[self._buckets[site][is_inside]].add(fn.where((own > _NOTHING) & (own < math.inf), own, _NOTHING))
        by_colour = tables.reshape(-1, *self._states).as_read()
        for shade in range(len(self._states)):
            own_last = by_colour.moveaxis(1 + shade, -1).as_read()
            children = np.flatnonzero((self._colours == shade) & (self._tree != _NONE))
            own_last[self._tree[children]].add(fn.logsumexp(own_last[children])[..., None])
            # A root's table varies along its own colour only.
            roots = np.flatnonzero((self._colours == shade) & (self._tree == _NONE))
            root_sums[roots].add(fn.logsumexp(own_last[(roots, *[0] * (len(self._states) - 1))]))
        return tables, root_sums


def _ranges(inverse: Inverse) -> tuple[Floats, Floats]:
    """The lowest and the highest value of each discrete latent that is summed out."""
    latents = inverse.graph.latents
    ends = np.zeros((2, len(latents)))
    for site in latents.sites:
        if site.distribution is not None and site.is_discrete and not site.event:
            for end, bound in zip(ends, site.distribution.bounds(), strict=False):
                if isinstance(bound, Constant):
                    end[latents.slices[site]] = np.broadcast_to(bound.value, site.shape).ravel()
    return ends[0, inverse.hidden], ends[1, inverse.hidden]
