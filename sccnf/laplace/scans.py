"""Scanning the density along each latent, with the others held still, for hills that no climb has met.

Nodes of one colour share no factor, so they are scanned together. The likelihood is scanned as well as the
posterior: that is the limit of a small noise scale, and shows a hill that a large one would explain away.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import select, sets_at_once, slices
from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, zeros
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.queries import Arrays
from sccnf.laplace.curvature import information_of, sparsity_of

POSTERIOR, LIKELIHOOD, BOTH = slice(0, 1), slice(1, 2), slice(0, 2)  # the kinds of height that a scan has
REACH = 8.0  # in the prior's standard deviations, on each side
_FAR_SHARE, _FAR_REACH = 0.25, 300.0  # that share of the points go on geometrically, for heavy-tailed priors
_NEAREST = 3.0  # a mode's sds, beyond which the grid around it is geometric
_RATIO = 1.55  # of neighbouring distances there. Up to 1.6, some point past a mirror image's valley is a peak
_POINTS_AROUND, _MOST_GROWTH = (
    32,
    40.0,
)  # that grid has a multiple of so many points, and spans at most float64's digits
# Where hills are narrower than the grid, every third point is a peak. This many in a row, this close, show that.
_CROWDED_PEAKS, _CROWDED_POINTS = 4, 16
_SHARP = 1.0  # nats above the mean of its neighbours, from which a peak counts towards that
_ROUNDING = 1e-6  # relative; a rise must be more than this to be real


@dataclass(frozen=True)
class Grid:
    """A scan visits ``origin + scale × stretch(z)`` for each node, at so many evenly spaced z between -1 and 1.

    Attributes:
        origin, scale: (nodes, sets).
        growth: For each data set, the g of the stretch sinh(g z). Without it the stretch is linear for ``REACH``
            scales, and geometric beyond.
    """

    origin: Tensor
    scale: Tensor
    points: int
    growth: Tensor | None = None

    @staticmethod
    def around(mode: Tensor, sd: Tensor, prior_spread: Tensor) -> Iterator[tuple[Tensor, "Grid"]]:
        """Fine near a mode and coarse far from it, for neighbours that the prior's own grid cannot tell from it.

        Yields the data sets that need equally many points, with their grid.
        """
        scale = torch.minimum(_NEAREST * sd, prior_spread)
        growth = (REACH * prior_spread / scale).amax(0).asinh().clamp(max=_MOST_GROWTH)
        counts = _POINTS_AROUND * (2 * growth / math.log(_RATIO) / _POINTS_AROUND).ceil().long()
        for points in counts.unique().tolist():
            sets = (counts == points).nonzero()[:, 0]
            yield sets, Grid(mode, scale, points, growth)[sets]

    def __getitem__(self, sets: Tensor | slice) -> "Grid":
        growth = None if self.growth is None else self.growth[sets]
        return Grid(self.origin[:, sets], self.scale[:, sets], self.points, growth)

    def stretch(self, z: Tensor, sets: Tensor) -> Tensor:
        if self.growth is not None:
            return (self.growth[sets] * z).sinh()
        beyond = (z.abs() - (1 - _FAR_SHARE)) / _FAR_SHARE
        return torch.where(beyond < 0, z * REACH / (1 - _FAR_SHARE), z.sign() * REACH * (_FAR_REACH / REACH) ** beyond)


@dataclass(frozen=True)
class Choice:
    """Which peaks a scan keeps: of each of some ``kinds``, the ``most`` highest in each group of nodes.

    Attributes:
        groups: Each node's group, or -1 if it is not scanned.
        is_mode: The base is a mode, whose own hill is left out.
    """

    kinds: slice
    groups: Tensor
    most: int
    is_mode: bool


@dataclass(frozen=True)
class Peaks:
    """Points that differ from their base in one node, shaped (nodes, peaks), in the order of their data sets.

    Attributes:
        is_crowded: (colours, sets). The grid was too coarse to have seen every hill of that colour's nodes.
    """

    u: Tensor
    owner: Tensor
    is_crowded: Tensor


def scan(target: Target, base: Tensor, grid: Grid, shades: Tensor, choice: Choice) -> Peaks:
    """The peaks along the nodes of some colours, ``shades``, from a ``base`` that is (nodes, sets)."""
    colours = sparsity_of(target.instance).colours
    shades = shades[torch.isin(shades, target.instance.tensor(colours)[choice.groups >= 0])]
    if not len(shades):
        return Peaks(base[:, :0], shades, base.new_zeros(colours.max() + 1, len(target), dtype=torch.bool))
    parts = []
    count = sets_at_once(8 * grid.points * len(shades) * np.bincount(colours).max(), target.device)
    for sets in slices(len(target), count):
        found = _scan(target[sets], base[:, sets], grid[sets], shades, choice)
        parts.append(replace(found, owner=found.owner + sets.start))
    return Peaks(*(torch.cat([getattr(part, name) for part in parts], -1) for name in ("u", "owner", "is_crowded")))


def _scan(target: Target, base: Tensor, grid: Grid, shades: Tensor, choice: Choice) -> Peaks:
    colours, tensor = sparsity_of(target.instance).colours, target.instance.tensor
    spacing, steps = 2 / grid.points, torch.arange(grid.points, device=target.device)[:, None]
    lowest = spacing * target.uniforms(1, 1)[0, 0] - 1
    offsets = grid.stretch(lowest + spacing * steps, target.everyone())
    inputs = {"colour": shades.repeat_interleave(grid.points)[:, None], "offset": offsets.repeat(len(shades), 1)}
    fixed = {"base": base, "centre": grid.origin, "spread": grid.scale}
    found = target.rough.run(_conditionals, inputs, fixed)["log_probs"][choice.kinds]
    # From (kinds, places within a colour, shades × points, sets) to (kinds, scanned nodes, points, sets)
    nodes, shade = ((tensor(colours)[:, None] == shades) & (choice.groups >= 0)[:, None]).nonzero(as_tuple=True)
    slots = tensor(_places_within(colours))[nodes] * len(shades) + shade
    heights = found.unflatten(2, (len(shades), grid.points)).flatten(1, 2).index_select(1, slots)

    # The ends of the grid count as peaks where the density is still rising there.
    walled = torch.nn.functional.pad(heights, (0, 0, 1, 1), value=-math.inf)
    kind, line, place, owner = ((heights > walled[:, :, :-2]) & (heights >= walled[:, :, 2:])).nonzero(as_tuple=True)
    before, height, after = (walled[kind, line, place + k, owner] for k in range(3))
    is_peak = height - torch.maximum(before, after) > _ROUNDING * (1 + height.abs())
    is_peak |= (height == after) & (height - before > _SHARP)
    kind, line, place, owner, before, height, after = (
        x[is_peak] for x in (kind, line, place, owner, before, height, after)
    )
    node, bend = nodes[line], height - (before + after) / 2
    crowds = _in_a_crowd((owner * 2 + kind) * len(nodes) + line, place, bend > _SHARP)
    is_crowded = torch.zeros(int(colours.max()) + 1, len(target), dtype=torch.bool, device=target.device)
    is_crowded[tensor(colours)[node[crowds]], owner[crowds]] = True

    # A narrow peak is far higher than its nearest grid point. A parabola through three points tells how far.
    shift = ((after - before) / (4 * bend)).nan_to_num(0, 0, 0)
    height, z = height + (bend * shift.square()).nan_to_num(0, 0, 0), lowest[owner] + spacing * (place + shift)
    origin, scale = grid.origin[node, owner], grid.scale[node, owner]
    value, next_value = (origin + scale * grid.stretch(x, owner) for x in (z, z + spacing))
    if choice.is_mode:
        is_other = (value - base[node, owner]).abs() > next_value - value
        # Scans of different nodes have different terms, so each is measured from its own top.
        height = height - heights.amax(2)[kind, line, owner]
        kind, node, owner, height, value = (x[is_other] for x in (kind, node, owner, height, value))

    order = height.argsort(descending=True, stable=True)
    group, places = ((2 * owner + kind) * target.nodes + choice.groups[node])[order].sort(stable=True)
    rank = torch.arange(len(order), device=target.device) - torch.searchsorted(group, group)
    kept = order[places][rank < choice.most]
    u = select(base, owner[kept]).scatter(0, node[kept][None], value[kept][None])
    return Peaks(u, owner[kept], is_crowded)


def _in_a_crowd(line: Tensor, place: Tensor, is_sharp: Tensor) -> Tensor:
    """The numbers of the peaks that end a crowd of sharp ones. Those of one ``line`` come in the order of ``place``."""
    sharp, gap = is_sharp.nonzero()[:, 0], _CROWDED_PEAKS - 1
    sharp = sharp[line[sharp].argsort(stable=True)]
    first, last = sharp[:-gap], sharp[gap:]
    return last[(line[first] == line[last]) & (place[last] - place[first] < _CROWDED_POINTS)]


def _places_within(colours: np.ndarray) -> np.ndarray:
    """For each node, how many earlier nodes have its colour."""
    order = np.argsort(colours, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(colours[order], colours[order])
    return places


def _conditionals(density: Density, given: Arrays) -> Arrays:
    """For each node of one `colour`, ``terms_by_node`` at an `offset`."""
    colours = information_of(density).sparsity.colours
    is_scanned = given["colour"].equals(colours.astype(float)).stored()
    u = fn.where(is_scanned, given["centre"] + given["offset"] * given["spread"], given["base"]).stored()
    places = _places_within(colours)
    chosen = zeros((2, places.max() + 1))
    chosen[:, places].add(fn.where(is_scanned, terms_by_node(density, u, given["data"]), 0))
    return {"log_probs": chosen}


def terms_by_node(density: Density, u: Array, data: Array) -> Array:
    """In the IR: the sum of all terms that read each node, and of the observed ones. It is shaped (2, nodes)."""
    information = information_of(density)
    joint, sums = density.joint(u, data), zeros((2, information.sparsity.size + 1))
    for site, scopes in information.scopes.items():
        terms: Array = joint.terms[site].log_prob
        labelling, labels = density.labelling, density.labels_of(data)
        if labelling is not None and labels is not None and site in labelling.rows:
            scopes = np.broadcast_to(scopes, (site.factors, scopes.shape[1]))[labelling.twins[site]]
            by_row = zeros((len(scopes),))
            in_range = fn.where((labels >= 0) & (labels < len(scopes)), labels, 0)  # an idle lane holds NaN
            fn.at_offset(by_row[None], in_range[labelling.rows[site]]).add(terms.reshape(-1))
            terms = by_row
        terms = fn.total([terms]) if len(scopes) == 1 else terms
        kinds = sums if site.is_data else sums[:1]  # the second kind is the likelihood alone
        kinds[:, scopes].add(terms.reshape(-1, 1))
    return impossible_if_undefined(sums[:, :-1])
