"""Scanning the density along each latent, with the others held still, for hills that no climb has met.

Nodes of one colour share no factor, so they are scanned together. The likelihood is scanned as well as the
posterior: that is the limit of a small noise scale, and shows a hill that a large one would explain away.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once, slices
from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, zeros
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.queries import Arrays
from sccnf.laplace.curvature import information_of, sparsity_of

REACH = 8.0  # in the prior's standard deviations, on each side
_FAR_SHARE, _FAR_REACH = 0.25, 300.0  # that share of the points go on geometrically, for heavy-tailed priors
_END = REACH / (1 - _FAR_SHARE)
_GROWTH = math.log(_FAR_REACH / REACH) / (_END - REACH)
# Where hills are narrower than the grid, every third point is a peak. This many in a row, this close, show that.
_CROWDED_PEAKS, _CROWDED_POINTS = 4, 16
_SHARP = 1.0  # nats above the mean of its neighbours, from which a peak counts towards that
_ROUNDING = 1e-6  # relative; a rise must be more than this to be real


@dataclass(frozen=True)
class Peaks:
    """Points that differ from their base in one node, shaped (nodes, peaks, sets), with a mask for those that exist."""

    u: Tensor
    exists: Tensor
    is_resolved: Tensor


def scan(target: Target, base: Tensor, centre: Tensor, spread: Tensor, points: int, most: int, is_mode: bool) -> Peaks:
    """The ``most`` highest peaks of the posterior and of the likelihood, on a grid of so many ``points``.

    ``base`` and the prior's ``centre`` and ``spread`` are (nodes, sets). If the base ``is_mode``,
    its own hill is left out.
    """
    colours = sparsity_of(target.instance).colours
    count = sets_at_once(8 * points * (colours.max() + 1) * np.bincount(colours).max(), target.device)
    parts = [
        _scan(target[x], base[:, x], centre[:, x], spread[:, x], points, most, is_mode)
        for x in slices(len(target), count)
    ]
    return Peaks(*(torch.cat([getattr(part, name) for part in parts], -1) for name in ("u", "exists", "is_resolved")))


def _scan(target: Target, base: Tensor, centre: Tensor, spread: Tensor, points: int, most: int, is_mode: bool) -> Peaks:
    colours, device = sparsity_of(target.instance).colours, target.device
    shades, spacing = int(colours.max()) + 1, 2 * _END / points
    lowest = spacing * target.uniforms(1, 1)[0, 0] - _END
    grid = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64, device=device) for n in (shades, points)))
    inputs = {"colour": grid[:, :1], "offset": _stretched(lowest + spacing * grid[:, 1:])}
    found = target.rough.run(_conditionals, inputs, {"base": base, "centre": centre, "spread": spread})["log_probs"]
    # From (kinds, places within a colour, colours × points, sets) to (kinds, nodes, points, sets)
    slots = torch.as_tensor(_places_within(colours) * shades + colours, device=device)
    heights = found.unflatten(2, (shades, points)).flatten(1, 2).index_select(1, slots)

    # The ends of the grid count as peaks where the density is still rising there.
    before, after = (torch.nn.functional.pad(heights, (0, 0, *x), value=-math.inf) for x in ((1, -1), (-1, 1)))
    is_peak = (heights - torch.maximum(before, after) > _ROUNDING * (1 + heights.abs())) | (
        (heights > before) & (heights == after) & (heights - before > _SHARP)
    )
    kind, node, place, owner = is_peak.nonzero(as_tuple=True)
    height, before, after = (x[kind, node, place, owner] for x in (heights, before, after))
    bend = height - (before + after) / 2
    is_resolved = ~_is_crowded(*(x[bend > _SHARP] for x in (kind * target.nodes + node, place, owner)), len(target))

    # A narrow peak is far higher than its nearest grid point. A parabola through three points tells how far.
    shift = ((after - before) / (4 * bend)).nan_to_num(0, 0, 0)
    height = height + (bend * shift.square()).nan_to_num(0, 0, 0)
    value, next_value = (
        centre[node, owner] + spread[node, owner] * _stretched(lowest[owner] + spacing * (place + shift + k))
        for k in (0, 1)
    )
    if is_mode:
        is_other = (value - base[node, owner]).abs() > next_value - value
        # Scans of different nodes have different terms, so each is measured from its own top.
        height = height - heights.amax(2)[kind, node, owner]
        kind, node, owner, height, value = (x[is_other] for x in (kind, node, owner, height, value))

    order = height.argsort(descending=True, stable=True)
    group = (2 * owner + kind)[order]
    order, group = order[group.argsort(stable=True)], group.sort().values
    rank = torch.arange(len(order), device=device) - torch.searchsorted(group, group)
    kept, slot = order[rank < most], (2 * rank + group % 2)[rank < most]
    u, exists = (
        base[:, None].repeat(1, 2 * most, 1),
        torch.zeros(2 * most, len(target), dtype=torch.bool, device=device),
    )
    u[node[kept], slot, owner[kept]], exists[slot, owner[kept]] = value[kept], True
    return Peaks(u, exists, is_resolved)


def _is_crowded(line: Tensor, place: Tensor, owner: Tensor, sets: int) -> Tensor:
    """For each data set, whether its peaks crowd anywhere. They come sorted by their scan's line, then by place."""
    order, gap = owner.argsort(stable=True), _CROWDED_PEAKS - 1
    line, place, owner = line[order], place[order], owner[order]
    is_same_scan = (owner[gap:] == owner[:-gap]) & (line[gap:] == line[:-gap])
    return owner[gap:][is_same_scan & (place[gap:] - place[:-gap] < _CROWDED_POINTS)].bincount(minlength=sets) > 0


def _stretched(z: Tensor) -> Tensor:
    return torch.where(z.abs() < REACH, z, z.sign() * REACH * (_GROWTH * (z.abs() - REACH)).exp())


def _places_within(colours: np.ndarray) -> np.ndarray:
    """For each node, how many earlier nodes have its colour."""
    order = np.argsort(colours, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(colours[order], colours[order])
    return places


def _conditionals(density: Density, given: Arrays) -> Arrays:
    """For each node of one `colour`, the terms that read it at an `offset`: all, and the observed ones."""
    information = information_of(density)
    colours, nodes = information.sparsity.colours, information.sparsity.size
    is_scanned = given["colour"].equals(colours.astype(float)).stored()
    u = fn.where(is_scanned, given["centre"] + given["offset"] * given["spread"], given["base"]).stored()
    joint, sums = density.joint(u, given["data"]), zeros((2, nodes + 1))
    for site, scopes in information.scopes.items():
        terms: Array = joint.terms[site].log_prob
        labelling, labels = density.labelling, density.labels_of(given["data"])
        if labelling is not None and labels is not None and site in labelling.rows:
            scopes = np.broadcast_to(scopes, (site.factors, scopes.shape[1]))[labelling.twins[site]]
            by_row = zeros((len(scopes),))
            in_range = fn.where((labels >= 0) & (labels < len(scopes)), labels, 0)  # an idle lane holds NaN
            fn.at_offset(by_row[None], in_range[labelling.rows[site]]).add(terms.reshape(-1))
            terms = by_row
        terms = fn.total([terms]) if len(scopes) == 1 else terms
        kinds = sums if site.is_data else sums[:1]  # the second kind is the likelihood alone
        kinds[:, scopes].add(terms.reshape(-1, 1))
    places = _places_within(colours)
    chosen = zeros((2, places.max() + 1))
    chosen[:, places].add(fn.where(is_scanned, impossible_if_undefined(sums[:, :nodes]), 0))
    return {"log_probs": chosen}
