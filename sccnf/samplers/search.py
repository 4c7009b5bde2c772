"""Looking for modes without the flow. Weights cannot show mass that a proposal never visits.

A data set goes on to each deeper round only while its climbs keep ending in new places.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once, slices
from sccnf.laplace.approximation import fit_laplace
from sccnf.laplace.curvature import Curvature
from sccnf.samplers.modes import Modes, distinct
from sccnf.samplers.reparameterisations import NonCentred
from sccnf.samplers.target import Target, draw_prior, is_hierarchical
from sccnf.samplers.weights import resample

_ROUNDS = ((24, 4), (48, 32), (160, 100))  # climbs, and candidates for each
_FREE_CLIMBS, _LITTLE_WORK = 96, 2000  # so small a batch costs no more than a smaller one
_ITERATIONS = 30
_FAINT_PRIOR = 1e-10
_LONELY_SHARE = 0.04
_NEAR_STEPS, _FAR_STEPS, _GOLDEN = (2, 4, 10), 7, (math.sqrt(5) - 1) / 2
_SHALLOW_VALLEY = 0.5  # nats
_MOST_WORK = 1e9  # for one data set in one round

_MOST_SCANS, _SCAN_STARTS, _SCAN_CANDIDATES, _SCAN_ITERATIONS, _SCAN_CLIMBS = 6, 12_000, 8, 3, 192
_NARROW = 0.01  # of the prior's spread: along such a coordinate random starts miss most modes
_BROAD = 0.2  # the same for marginals: these are points of one thin ridge, on which a sweep would never settle
_FAR, _APART = 10, 10  # in the prior's spreads, and in a mode's widths
_FEWEST_SCANS, _SETTLED_GAIN = 4, 0.01


def find_modes(target: Target, best_draws: Tensor) -> tuple[Modes, Tensor]:
    """The modes, and for which data sets the search was still finding new mass when it had to stop.

    ``best_draws``, (nodes, 1, sets), are starts besides the search's own.
    """
    instance, indices, spread = target.instance, target.context.indices, target.context.spread
    is_unfinished = torch.zeros(len(target), dtype=torch.bool, device=spread.device)
    if not Curvature.is_affordable(instance):
        variances, nothing = (spread.square()[:, None].expand_as(best_draws), torch.full_like(best_draws[0], -math.inf))
        return Modes(best_draws, variances, best_draws[:, None][:, :0], nothing), is_unfinished

    points = target.posterior.preparation.starting_points[indices.families, :2, None].expand(-1, -1, len(target))
    found: Modes | None = None
    active = torch.arange(len(target), device=spread.device)
    for starts, candidates in _ROUNDS:
        if not len(active) or (found and starts * _work(target, _ITERATIONS, candidates) > _MOST_WORK):
            break
        part, known = target[active], found and found[active]
        starts = max(starts, _FREE_CLIMBS // len(part)) if instance.work < _LITTLE_WORK else starts
        u = _spread_out(part, starts, candidates) if known is None else _varied(part, known, starts, candidates)
        if found is None:  # where prior and data conflict, the data's own mode may lie beyond any prior draw
            of_data = _climb(part, torch.cat([points, u[:, :2]], 1), _ITERATIONS // 3, _FAINT_PRIOR).centre
            u = torch.cat([best_draws, points, of_data, u], 1)
        merged, lonely = distinct(indices.curvature, _climb(part, u, _ITERATIONS), known)
        if indices.curvature.has_scales:
            merged = _without_stragglers(part, merged)
            lonely = torch.minimum(lonely, merged.log_prob.isfinite().sum(0) - 1)
        has_several = (merged.log_prob.isfinite().sum(0) > 1) & (found is None)
        found = found.replaced(active, merged) if found else merged
        active = active[(lonely > _LONELY_SHARE * starts) | has_several]
    assert found is not None

    for row in active.split(1) if len(active) and instance.ode_states == 0 else ():
        modes, is_unfinished[row] = _scan_until_settled(target[row], found[row])
        found = found.replaced(row, modes)
    return found, is_unfinished


def _without_stragglers(target: Target, modes: Modes) -> Modes:
    """Climbs creep along a funnel and stop anywhere on it. An end is a mode only if a valley parts it from the best.

    The way between them may be straight in the latents or, as a funnel is, in their non-centred form.
    """
    is_joined = torch.zeros_like(modes.log_prob, dtype=torch.bool)
    # A narrow mode falls off within a few widths. The other steps are uneven, since modes may be periodic.
    widths = ((modes.centre - modes.centre[:, :1]).square() / modes.variances).sum(0).rsqrt()
    steps: list[Tensor | float] = [0.0, 1.0, *(1 - (x * widths).clamp(max=0.5) for x in _NEAR_STEPS)]
    steps += [k * _GOLDEN % 1 for k in range(1, _FAR_STEPS + 1)]
    for chart in [None, *[NonCentred()] * is_hierarchical(target.instance)] if len(is_joined) > 1 else ():
        x = modes.centre if chart is None else chart.from_latents(modes.centre, target)[0]
        heights = []
        for step in steps:
            u = torch.lerp(x[:, :1], x, step)
            u = u if chart is None else chart.to_latents(u, target)
            heights.append(target.log_joint(u) + (0 if chart is None else chart.from_latents(u, target)[1]))
        is_joined |= torch.stack(heights).amin(0) > torch.minimum(*heights[:2]) - _SHALLOW_VALLEY
    is_joined[0] = False
    return replace(modes, log_prob=modes.log_prob.masked_fill(is_joined, -math.inf)).heaviest_first()


def _work(target: Target, iterations: int, candidates: int) -> int:
    return (iterations * (4 + target.context.indices.curvature.information.colours) + candidates) * target.instance.work


def _spread_out(target: Target, starts: int, candidates: int) -> Tensor:
    """Prior draws, up to 2.5 times wider. Any possible one will do: the densest would favour the largest basin."""
    u = draw_prior(target.instance, target.data, starts * candidates).unflatten(1, (starts, candidates))
    centre = target.context.centre[..., None, None]
    u = centre + (u - centre) * (1 + 1.5 * torch.rand_like(u[:1]))
    return _best(u, target.log_joint(u.flatten(1, 2)).isfinite().double())


def _varied(target: Target, known: Modes, starts: int, candidates: int, always: int | None = None) -> Tensor:
    """Each start is the best of a known mode with some coordinates, among them ``always``, drawn anew."""
    chosen = []
    for part in slices(starts, sets_at_once(2 * candidates * len(target) * target.nodes, target.data.device)):
        count = part.stop - part.start
        u = draw_prior(target.instance, target.data, count * candidates).unflatten(1, (count, candidates))
        parents = resample(known.log_mass.nan_to_num(neginf=-1e300).mul(0.3).softmax(0), count)
        is_kept = torch.rand_like(u[:, :, :1]) > torch.rand_like(u[:1, :, :1]).clamp(min=1.5 / target.nodes)
        if always is not None:
            is_kept[always] = False
        u = torch.where(is_kept, known.centre.take_along_dim(parents[None], 1)[:, :, None], u)
        chosen.append(_best(u, target.log_joint(u.flatten(1, 2)).nan_to_num(-math.inf)))
    return torch.cat(chosen, 1)


def _best(u: Tensor, merits: Tensor) -> Tensor:
    return u.take_along_dim(merits.view(u.shape[1:]).argmax(1)[None, :, None], 2)[:, :, 0]


def _coordinate_to_sweep(target: Target, modes: Modes) -> int | None:
    """Among those in which one data set's modes are narrow, the one that sets them furthest apart."""
    pattern, exists = target.context.indices.curvature, modes.log_prob[:, 0].isfinite()
    centre, spread = target.context.centre, target.context.spread
    widths = (modes.variances[:, exists, 0].sqrt() / spread).median(1).values
    marginals = (pattern.marginal_variances(modes.as_anchor().factor)[:, exists].sqrt() / spread).median(1)
    places = ((modes.centre[:, exists, 0] - centre) / spread).clamp(-_FAR, _FAR)  # a climb may have run away
    separations = torch.where((widths < _NARROW) & (marginals.values < _BROAD), places.std(1, correction=0) / widths, 0)
    return int(separations.argmax()) if separations.max() >= _APART else None


def _scan_until_settled(target: Target, modes: Modes) -> tuple[Modes, bool]:
    """For one data set with many narrow modes, such as the aliases of a period.

    Thousands of short climbs sweep the coordinate in which the modes are narrowest, and the best distinct
    ends are climbed in full. That repeats until a sweep adds no mass.
    """
    curvature = target.context.indices.curvature
    if (node := _coordinate_to_sweep(target, modes)) is None:
        return modes, False
    starts = min(_SCAN_STARTS, int(_MOST_WORK / _work(target, _SCAN_ITERATIONS, _SCAN_CANDIDATES)))
    for scan in range(_MOST_SCANS if starts > _SCAN_CLIMBS else 0):
        ends = _climb(target, _varied(target, modes, starts, _SCAN_CANDIDATES, node), _SCAN_ITERATIONS)
        ends = ends.take(ends.centre[node].argsort(0))
        width = ends.variances[node].sqrt()
        gaps = ends.centre[node].diff(dim=0, prepend=ends.centre[node, :1]) > torch.minimum(width, width.roll(1, 0))
        cluster, heights = gaps.cumsum(0), ends.log_prob
        tops = torch.full_like(heights, -math.inf).scatter_reduce(0, cluster, heights, "amax")
        best = heights.masked_fill(heights < tops.gather(0, cluster), -math.inf).topk(_SCAN_CLIMBS, 0).indices
        before = modes.log_mass.logsumexp(0)
        modes, _ = distinct(curvature, _climb(target, ends.take(best).centre, _ITERATIONS), modes)
        if scan + 1 >= _FEWEST_SCANS and modes.log_mass.logsumexp(0) - before < _SETTLED_GAIN:
            return modes, False
    return modes, starts > _SCAN_CLIMBS


def _climb(target: Target, u: Tensor, iterations: int, prior_power: float = 1.0) -> Modes:
    end = fit_laplace(target.context.indices.curvature, target.data, u, target.context.spread, iterations, prior_power)
    return Modes(
        *(x.unflatten(-1, u.shape[1:]) for x in (end.centre, end.factor.variances, end.factor.slopes, end.log_prob))
    )
