"""Finding all of a posterior's mass without the flow. Weights cannot show mass that a proposal never visits.

Each round climbs from dispersed starts and from the peaks of scans, and traces profiles from the heavy modes that
are new. A data set goes on to a larger round for as long as it keeps finding mass, or its scans are too coarse.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.laplace.climbs import climb, in_other_states, state_landmarks, toward_the_data
from sccnf.laplace.components import MODE, Landmarks
from sccnf.laplace.curvature import Curvature, information_of, sparsity_of
from sccnf.laplace.hills import unexplained
from sccnf.laplace.profiles import trace_profiles
from sccnf.laplace.roles import global_nodes, is_separable, scan_groups
from sccnf.laplace.scans import BOTH, LIKELIHOOD, POSTERIOR, Choice, Grid, scan
from sccnf.laplace.sweeps import sweep


@dataclass(frozen=True)
class Round:
    """The numbers of dispersed starts, of modes to scan from, of peaks to climb from each scan, and of the far
    points that a sweep tries on each side of the best mode."""

    starts: int
    bases: int
    peaks: int
    sweeps: int


ROUNDS = (Round(8, 1, 8, 6), Round(32, 2, 16, 32), Round(64, 4, 64, 64), Round(64, 4, 128, 0), Round(64, 4, 128, 0))
_MOST_SWITCHED = 8  # modes of a data set
_PRIOR_DRAWS = 64  # give its quartiles to about a sixth of its sd
_CANDIDATES = 4  # for each start, of which the first with any density is taken
_WIDENING = 3.0  # of the prior, for most starts; scans reach further
_VAGUE = 10.0  # a prior this wide in unconstrained space may have an absurd median, so 0 is tried too
_FIRST_GRID, _REFINEMENT, _FINEST_GRID = 64, 8, 32_768
_MOST_SCAN_WORK = 1e8  # elements for one scan of one data set: about a tenth of a second
_ENOUGH_FOR_NESTING = 1024  # landmarks. Ridges that take more are very thin, and a nested proposal needs no map of them
_TRACED_IN_TURN, _MOST_TRACED = 3, 32  # modes in each round; any more are traced together
_WORTH_TRACING, _WORTH_A_ROUND, _WORTH_KEEPING = 1e-3, 1e-4, 1e-12  # shares of the mass
_MANY_MODES = 0.4  # of a round's climbs: if more end in new places, however low, a higher one may be unseen
_WINDING = 24  # points on one latent's profiles. A Gaussian has 8; a far longer ridge is seldom the only one


@dataclass(frozen=True)
class Survey:
    """What a search has found. ``centre`` and ``spread`` describe each data set's prior, as (nodes, sets).

    Attributes:
        is_simple: The first round found one mode, and no long ridge.
        is_unfinished: The last round was still finding mass.
    """

    landmarks: Landmarks
    centre: Tensor
    spread: Tensor
    is_simple: Tensor
    is_unfinished: Tensor

    def __getitem__(self, sets: Tensor) -> "Survey":
        landmarks = self.landmarks.of_sets(sets, len(self.is_unfinished))
        return Survey(
            landmarks, self.centre[:, sets], self.spread[:, sets], self.is_simple[sets], self.is_unfinished[sets]
        )


def survey(target: Target, hints: Sequence[Tensor], rounds: tuple[Round, ...] = ROUNDS) -> Survey:
    """``hints`` are starts besides the search's own, each shaped (nodes, starts, sets)."""
    sets, active = len(target), target.everyone()
    centre, spread = _prior_scale(target.fork("prior"))
    found, is_simple = Landmarks.none(target), torch.ones_like(active, dtype=torch.bool)
    if not rounds or not Curvature.is_affordable(target.instance):
        return Survey(found, centre, spread, is_simple, ~is_simple)

    shades = int(sparsity_of(target.instance).colours.max()) + 1
    grids, is_unfinished = active.new_full((shades, sets), _FIRST_GRID), torch.ones_like(active, dtype=torch.bool)
    for number, size in enumerate(rounds):
        if not len(active):
            break
        search = _Search(target[active].fork("round", number), centre[:, active], spread[:, active])
        extra = [search.plain_starts(), *hints] if number == 0 else []
        new, goes_on, is_crowded = search.run(found.of_sets(active, sets), size, grids[:, active], extra)
        is_held_out = new.is_held_out | (number > 0 and number == len(rounds) - 1)
        found = Landmarks.joined([found, replace(new, owner=active[new.owner], is_held_out=is_held_out)])
        finer = torch.where(is_crowded, _REFINEMENT * grids[:, active], grids[:, active]).clamp(max=_FINEST_GRID)
        is_refined = (finer > grids[:, active]).any(0) & (finer.sum(0) * search.target.work() <= _MOST_SCAN_WORK)
        grids[:, active] = torch.where(is_refined, finer, grids[:, active])
        is_unfinished[active] = goes_on | is_refined
        active = active[goes_on | is_refined]
        is_simple[active] = False
    if len(found) and information_of(target.instance.density, for_search=True).by_states:
        best = _heaviest_modes(found, sets)
        states = state_landmarks(target[best.owner].fork("states"), spread[:, best.owner], best.centre)
        found = Landmarks.joined([found, replace(states, owner=best.owner[states.owner])])
    is_kept = found.log_mass > found.log_total(sets)[found.owner] + math.log(_WORTH_KEEPING)
    return Survey(found[is_kept], centre, spread, is_simple, is_unfinished)


def _heaviest_modes(landmarks: Landmarks, sets: int) -> Landmarks:
    """One for each data set that has any, in their order."""
    modes = landmarks[landmarks.traced == MODE]
    best = modes[modes.ranks(modes.log_mass, sets) == 0]
    return best[best.owner.argsort()]


def _prior_scale(target: Target) -> tuple[Tensor, Tensor]:
    """The median, and the sd of a Gaussian with the same quantiles at one sd. Moments need not exist."""
    draws = target.rough.draw_prior(_PRIOR_DRAWS)
    is_finite = draws.isfinite()
    ordered = draws.masked_fill(~is_finite, math.inf).transpose(1, 2).contiguous().sort().values
    places = (is_finite.sum(1)[..., None] * draws.new_tensor([0.16, 0.5, 0.84])).long()
    low, centre, high = ordered.gather(2, places).unbind(2)
    spread = ((high - low) / 2).nan_to_num(1, 1, 1)
    return centre.nan_to_num(0, 0, 0), torch.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class _Search:
    """One round, for the data sets that take part in it."""

    target: Target
    centre: Tensor
    spread: Tensor

    def run(
        self, known: Landmarks, size: Round, grids: Tensor, extra: Sequence[Tensor]
    ) -> tuple[Landmarks, Tensor, Tensor]:
        """The new landmarks, which data sets should go on, and which of their (colours, sets) ``grids`` are coarse."""
        sets, starts = len(self.target), [self._dispersed(size.starts), *extra]
        known_modes = known[known.traced == MODE]
        ends = unexplained(self.target, self._climb(torch.cat(starts, 1)), known)
        peaks, is_crowded = self._scan_and_climb(Landmarks.joined([known_modes, ends]), size, grids)
        ends = Landmarks.joined([ends, peaks])
        new, profiles = self._explore(ends, known, size)

        total = Landmarks.joined([known, new]).log_total(sets)
        is_rival = new.log_mass > total[new.owner] + math.log(_WORTH_A_ROUND)
        is_known = known.owner.bincount(minlength=sets) > 0
        # In the first round even a very light second mode shows a landscape that may have a third.
        is_rival |= ~is_known[new.owner] & (new.log_mass > total[new.owner] + math.log(_WORTH_KEEPING))
        has_rivals = new.owner[is_rival].bincount(minlength=sets) > (~is_known).long()
        climbs = sum(x.shape[1] for x in starts) + peaks.owner.bincount(minlength=sets)
        has_many = new.owner.bincount(minlength=sets) > _MANY_MODES * climbs
        lengths = (profiles.traced * sets + profiles.owner).bincount(minlength=self.target.nodes * sets)
        is_winding = lengths.view(-1, sets).amax(0) > _WINDING
        return Landmarks.joined([new, profiles]), has_rivals | has_many | is_winding | ~total.isfinite(), is_crowded

    def _switch_states(self, ends: Landmarks, known: Landmarks, size: Round) -> list[Landmarks]:
        """Climb in other discrete states from each of the heaviest modes: each may have its own twins there."""
        modes = Landmarks.joined([known[known.traced == MODE], unexplained(self.target, ends, known)])
        ranks, found = modes.ranks(modes.log_mass, len(self.target)), []
        for rank in ranks[ranks < _MOST_SWITCHED].unique().tolist():
            starts = modes[ranks == rank]
            own = self._of(starts.owner, f"states {rank}")
            u = in_other_states(own.target, own.spread, starts.centre, size.starts)["centre"]
            climbed = own._climb(u)
            found.append(replace(climbed, owner=starts.owner[climbed.owner]))
        return found

    def _explore(self, ends: Landmarks, known: Landmarks, size: Round) -> tuple[Landmarks, Landmarks]:
        """Switch discrete states, and sweep from each data set's heaviest mode. Returns the new modes and profiles."""
        best, nodes = _heaviest_modes(Landmarks.joined([known, ends]), len(self.target)), self._traced_nodes()
        own = self._of(best.owner, "best")

        def climbed(u: Tensor, exists: Tensor | None = None) -> Landmarks:
            found = own._climb(u, exists)
            return replace(found, owner=best.owner[found.owner])

        if len(best) and information_of(self.target.instance.density, for_search=True).by_states:
            ends = Landmarks.joined([ends, *self._switch_states(ends, known, size)])
        if not size.sweeps or not len(best) or not len(nodes) or self.target.nodes == 1:
            return self._trace(unexplained(self.target, ends, known), known)

        swept = sweep(own.target, best, own.centre, own.spread, nodes, size.sweeps)
        ends = Landmarks.joined([ends, climbed(*swept.peaks())])
        new, profiles = self._trace(unexplained(self.target, ends, known), known)
        known = Landmarks.joined([known, new, profiles])
        ends = climbed(*swept.highest_beyond(known.of_sets(best.owner, len(self.target))))
        more, their_profiles = self._trace(unexplained(self.target, ends, known), known)
        return Landmarks.joined([new, more]), Landmarks.joined([profiles, their_profiles])

    def _traced_nodes(self) -> Tensor:
        return self.target.which.new_tensor(global_nodes(self.target.instance))

    def _of(self, sets: Tensor, *names: object) -> "_Search":
        return _Search(self.target[sets].fork(*names), self.centre[:, sets], self.spread[:, sets])

    def plain_starts(self) -> Tensor:
        """The prior's median; the same with 0 where it is vague; and the likelihood's own mode, however far out."""
        is_vague = (self.spread > _VAGUE) & (self.centre.abs() < 2 * self.spread)
        plain = torch.stack([self.centre, self.centre.masked_fill(is_vague, 0)], 1)
        return torch.cat([plain, toward_the_data(self.target, self.spread, plain[:, 1:])], 1)

    def _dispersed(self, count: int) -> Tensor:
        """Prior draws, most of them moved outward. Any possible one will do: the densest would favour a large basin."""
        u = self.target.fork("starts").rough.draw_prior(count * _CANDIDATES).unflatten(1, (count, _CANDIDATES))
        widening = 1 + (_WIDENING - 1) * torch.linspace(0, 1, count, device=u.device)[:, None, None]
        widening = widening ** torch.linspace(1, 0, _CANDIDATES, device=u.device)[:, None]
        centre = self.centre[:, None, None]
        u = centre + (u - centre) * widening
        is_possible = self.target.rough.log_joint(u.flatten(1, 2)).isfinite().view(u.shape[1:])
        return u.take_along_dim(is_possible.byte().argmax(1)[None, :, None], 2)[:, :, 0]

    def _climb(self, u: Tensor, exists: Tensor | None = None) -> Landmarks:
        """From (nodes, starts, sets). Climbs that never find any density are dropped."""
        exists = torch.ones_like(u[0], dtype=torch.bool) if exists is None else exists
        owner, start = exists.T.nonzero(as_tuple=True)
        return climb(self.target, self.spread, u[:, start, owner], owner)

    def _scan_and_climb(self, modes: Landmarks, size: Round, grids: Tensor) -> tuple[Landmarks, Tensor]:
        """Scan from the heaviest modes, and from points of the prior: a poor mode may have switched a latent off."""
        ranks, everyone = modes.ranks(modes.log_mass, len(self.target)), self.target.everyone()
        found, is_crowded = [modes[:0]], torch.zeros_like(grids, dtype=torch.bool)

        every_shade, as_one = torch.arange(len(grids), device=grids.device), grids.new_zeros(self.target.nodes)

        def scan_and_climb(
            sets: Tensor, name: object, base: Tensor, grid: Grid, shades: Tensor, choice: Choice
        ) -> None:
            peaks = scan(self.target[sets].fork(name, grid.points), base, grid, shades, choice)
            found.append(climb(self.target, self.spread, peaks.u, sets[peaks.owner]))
            if grid.growth is None:
                is_crowded[:, sets] |= peaks.is_crowded

        def over_the_prior(sets: Tensor, name: object, base: Tensor, choice: Choice) -> None:
            for places, points, shades in _alike(grids[:, sets]):
                grid = Grid(self.centre, self.spread, points)[sets[places]]
                scan_and_climb(sets[places], name, base[:, places], grid, shades, choice)

        # Away from a mode, every climb settles the linear nodes anyway, and their peaks would crowd out the others'.
        groups = grids.new_tensor(scan_groups(self.target.instance))
        by_node = Choice(LIKELIHOOD, groups, max(1, size.peaks // 8), is_mode=False)
        for number, base in enumerate(self._strata(max(2, size.bases)).unbind(1)):
            over_the_prior(everyone, ("prior", number), base, by_node)
        for rank in range(size.bases):
            bases = modes[ranks == rank]
            bases = bases[bases.owner.argsort()]
            over_the_prior(bases.owner, ("mode", rank), bases.centre, Choice(BOTH, as_one, size.peaks, is_mode=True))
            # So near a mode, a peak of the likelihood would be that same hill without the prior.
            nearby = Choice(POSTERIOR, as_one, size.peaks, is_mode=True)
            for places, grid in Grid.around(bases.centre, bases.variances.sqrt(), self.spread[:, bases.owner]):
                scan_and_climb(bases.owner[places], ("around", rank), grid.origin, grid, every_shade, nearby)
        return Landmarks.joined(found), is_crowded

    def _strata(self, count: int) -> Tensor:
        """A Latin hypercube of so many points of the prior, (nodes, points, sets).

        With an even number none is at the median, where an amplitude is often 0 and hides the latents behind it.
        """
        ranks = self.target.fork("strata").uniforms(self.target.nodes, count).argsort(1)
        return self.centre[:, None] + self.spread[:, None] * torch.special.ndtri((ranks.double() + 0.5) / count)

    def _trace(self, new: Landmarks, known: Landmarks) -> tuple[Landmarks, Landmarks]:
        """Trace the heaviest new modes in turn. An end that lies on a profile was a climb that stalled on its ridge."""
        sets, nodes = len(self.target), self._traced_nodes()
        if not len(nodes):
            return new, new[:0]
        done, profiles = [new[:0]], [new[:0]]
        for turn in range(2 * _TRACED_IN_TURN):
            total = Landmarks.joined([known, *done, new]).log_total(sets)
            is_next = new.log_mass > total[new.owner] + math.log(_WORTH_TRACING)
            is_next &= new.ranks(new.log_mass, sets) < (1 if turn < _TRACED_IN_TURN else _MOST_TRACED)
            if is_separable(self.target.instance):
                owners = torch.cat([x.owner for x in (known, *profiles)])
                is_next &= (owners.bincount(minlength=sets) < _ENOUGH_FOR_NESTING)[new.owner]
            if not is_next.any():
                break
            done.append(new[is_next])
            done[-1] = done[-1][done[-1].owner.argsort()]
            traced, higher = trace_profiles(self.target, self.spread, done[-1], total, nodes)
            new = unexplained(self.target, new[~is_next], traced, among_ends=False)
            if len(higher):
                higher = higher[higher.owner.argsort(stable=True)]
                ends = climb(self.target, self.spread, higher.centre, higher.owner)
                ends = unexplained(self.target, ends, Landmarks.joined([known, *done, *profiles, new]))
                new = Landmarks.joined([new, ends])
            profiles.append(traced)
        return Landmarks.joined([*done, new]), Landmarks.joined(profiles)


def _alike(grids: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Of (colours, sets) numbers of points: some data sets, a number, and the colours for which they all have it."""
    if not grids.numel():
        return
    patterns, which = grids[:, :1], torch.zeros_like(grids[0])
    if (grids != patterns).any():
        patterns, which = grids.unique(dim=1, return_inverse=True)
    for number, pattern in enumerate(patterns.T):
        for points in pattern.unique().tolist():
            yield (which == number).nonzero()[:, 0], points, (pattern == points).nonzero()[:, 0]
