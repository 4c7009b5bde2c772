"""Summing finite discrete latents out of the density, and drawing them afterwards.

Latents that never meet in a clique share a colour and take their states together. So a plate of them with
K states each costs K runs of the program, and a Markov chain K². The tables that result are then
eliminated along the inverse's tree.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler import limits
from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.analysis.masks import colour
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.program import Constant, Site
from sccnf.devices import add_at
from sccnf.runtime.discrete import draw_index
from sccnf.runtime.machine import Store

_NOTHING = -1e280  # stands for log 0, whose gradient would be NaN


class Summation:
    def __init__(self, inverse: Inverse, store: Store) -> None:
        graph, hidden = inverse.graph, inverse.hidden
        place = {latent: k for k, latent in enumerate(hidden)}
        self._outside = len(hidden)  # the bucket of all that holds no discrete latent
        colours = colour(tuple(tuple(place[p] for p in inverse.parents[k] if p in place) for k in hidden))

        ends = np.zeros((2, len(graph.latents)))
        for site in graph.latents.sites:
            for end, bound in zip(
                ends, site.distribution.bounds() if site.distribution and site.is_discrete else (), strict=False
            ):
                if isinstance(bound, Constant) and not site.event:
                    end[graph.latents.slices[site]] = np.broadcast_to(bound.value, site.shape).ravel()
        low, high = ends[:, hidden]
        self._states = [int((high - low)[colours == c].max()) + 1 for c in range(colours.max() + 1)]
        self.combinations = math.prod(self._states)
        if self.combinations > limits.DISCRETE_STATES:
            raise CompileError(
                f"summing out the discrete latents takes more than {limits.DISCRETE_STATES:,} joint states",
                graph.latents.site(hidden[-1]).span,
                "too many of them meet in one statement, or one has too many values",
            )
        self._low = store.tensor(low)
        #: The value of each discrete latent in each combination.
        self.values = store.tensor(low[:, None] + np.indices(self._states).reshape(len(self._states), -1)[colours])

        tree = np.array([place.get(inverse.tree[latent], self._outside) for latent in hidden])
        depths, groups = [0] * (len(hidden) + 1), defaultdict(list)
        for k, parent in enumerate(tree):
            depths[k] = depths[parent] + 1
            groups[depths[k], int(colours[k])].append(k)
        self._groups = [
            (c, store.tensor(np.array(ks)), store.tensor(tree[ks])) for (_, c), ks in sorted(groups.items())
        ]
        self._inverse, self._store = inverse, store
        self._buckets = {
            site: np.array([place.get(latent, self._outside) for latent in buckets.tolist()])
            for site, buckets in inverse.buckets.items()
        }
        # A tree's sum stands in for the factor of its root, whichever bucket that factor lies in.
        roots = np.full(len(graph.latents), self._outside)
        roots[np.array(hidden)[tree == self._outside]] = np.flatnonzero(tree == self._outside)
        self._roots = {site: roots[graph.latents.of(site)[:, 0]] for site in graph.latents.sites if site.is_discrete}
        self._log_shares = store.tensor(np.log(np.append(np.array(self._states)[colours], 1) / self.combinations))

    def scopes(self, site: Site) -> list[Iterable[int]]:
        """The continuous latents in each factor that ``marginalise`` returns."""
        inverse, roots = self._inverse, self._roots.get(site, np.full(site.factors, self._outside))
        scopes = np.broadcast_to(inverse.graph.scopes(site), site.factors)
        return [
            inverse.parents[inverse.hidden[root]] if root != self._outside else scope if bucket == self._outside else ()
            for scope, bucket, root in zip(scopes, self._buckets[site], roots, strict=True)
        ]

    def marginalise(self, terms: Mapping[Site, Tensor]) -> dict[Site, Tensor]:
        """From (factors, combinations, draws, sets) to (factors, draws, sets), with the same total."""
        tables, summed = self._tables(terms), {}
        for site, term in terms.items():
            summed[site] = torch.where((self._on_device(site) == self._outside)[:, None, None], term[:, 0], 0.0)
            if site in self._roots:
                # A root's table varies along its own colour only, so the other colours merely repeat it.
                roots = self._store.tensor(self._roots[site])
                totals = tables[roots].logsumexp(1) + self._log_shares[roots, None, None]
                totals = totals.masked_fill(totals < _NOTHING / 2, -math.inf)
                summed[site] = torch.where((roots != self._outside)[:, None, None], totals, summed[site])
        return summed

    def _on_device(self, site: Site) -> Tensor:
        return self._store.once((self, site), lambda: self._store.tensor(self._buckets[site]))

    def _tables(self, terms: Mapping[Site, Tensor]) -> Tensor:
        """For each latent, the log weight of each combination once its subtree is summed out."""
        tables = self.values.new_zeros(self._outside + 1, *next(iter(terms.values())).shape[1:])
        for site, term in terms.items():
            add_at(tables, self._on_device(site), term.clamp(min=_NOTHING))
        tables = tables.unflatten(1, self._states)
        for shade, members, parents in reversed(self._groups):
            own = tables[members]
            add_at(tables, parents, own.logsumexp(1 + shade, keepdim=True).expand_as(own))
        return tables.flatten(1, -3)

    def draw(self, terms: Mapping[Site, Tensor]) -> Tensor:
        """Exact draws given the continuous latents, shaped (discrete latents, draws, sets)."""
        tables = self._tables(terms)
        combination = torch.zeros_like(tables[:, 0], dtype=torch.int64)
        drawn = torch.zeros_like(tables[:-1, 0])
        for shade, members, parents in self._groups:
            count, stride = self._states[shade], math.prod(self._states[shade + 1 :])
            others = combination[parents] - combination[parents] // stride % count * stride
            options = others[:, None] + stride * torch.arange(count, device=tables.device)[:, None, None]
            drawn[members] = draw_index(tables[members].gather(1, options), tuple(others.shape))
            combination[members] = others + stride * drawn[members].nan_to_num(0).long()
        return drawn + self._low[:, None, None]
