"""Profile tracing (Bates and Watts 1988): following the posterior's ridge along one latent, outward from a mode.

Each step predicts along the covariance's column, bent as the last step was, and corrects by Fisher scoring. The Laplace
marginals on the way show how much mass lies in each tail, and the local Gaussians can propose it.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.target import Target
from sccnf.devices import add_at
from sccnf.laplace import scoring
from sccnf.laplace.components import Landmarks

_DEPTH = 11.0  # nats below the top at which a profile ends: a Gaussian has 1e-6 of its mass beyond
_FIRST_STEP = 1.5  # in standard deviations, which for a Gaussian gives four points on each side
_NEAR_THE_RIDGE = 1.5  # nats that a correction may gain; if it gains more, the step is halved
_FALL_IN_A_STEP = 4.0  # nats of the marginal that the steps aim for
_WORTH_A_RESTART = 8.0  # nats below the whole mass, for a point that lies past the end of another profile
_ANOTHER_HILL = 3.0  # nats above its own mode
_AS_EXPECTED = 1.0  # nats
_SAME_MOVE = 0.3  # relative; on a smooth ridge half the step needs a quarter of the correction, or less
_SHORTEST_STEP = 1e-5  # of the first: the ridge has then met a wall or turned back
_MOST_STEPS, _CORRECTIONS = 1024, 6


@dataclass(frozen=True)
class _Walkers:
    """One for each direction of each profile. ``tangent`` is the ridge's direction, with 1 for the traced node.

    Attributes:
        bend: Half of the ridge's second derivative by that node.
        top: The log mass of the heaviest step that the profile has or would have, were it the whole posterior's.
        last_move: The length of the latest correction, in the prior's spreads, if its step was refused.
    """

    profile: Tensor
    u: Tensor
    tangent: Tensor
    bend: Tensor
    step: Tensor
    first_step: Tensor
    log_prob: Tensor
    log_marginal: Tensor
    top: Tensor
    last_move: Tensor

    def __getitem__(self, places: Tensor) -> "_Walkers":
        return _Walkers(*(select(getattr(self, x.name), places) for x in fields(self)))


def trace_profiles(
    target: Target, spread: Tensor, modes: Landmarks, log_total: Tensor, nodes: Tensor
) -> tuple[Landmarks, Landmarks]:
    """The profiles of some ``nodes`` from each of the ``modes``. Each profile's masses add up to those of its mode.

    ``spread`` is that of the prior, (nodes, sets). ``log_total`` is the log mass of all of each data set's modes.
    A profile that rises well above its mode has met another hill, and ends. Those points are returned apart.
    """
    mode_of = torch.arange(len(modes), device=target.device).repeat_interleave(len(nodes))
    tracer = _Tracer(target.rough, spread, modes.owner[mode_of], nodes.repeat(len(modes)))
    profiles = torch.arange(len(mode_of), device=target.device)
    start = tracer.start(select(modes.centre, mode_of), profiles)
    at_mode, log_mass = start.top.nan_to_num(-math.inf), modes.log_mass[mode_of]
    # A light mode's profile ends as far below the whole posterior's top as a heavy one's does.
    start = replace(start, top=start.top + (log_total[tracer.owner] - log_mass))
    walkers = start[profiles.repeat_interleave(2)]
    signs = walkers.step.new_tensor([1, -1]).repeat(len(profiles))

    def normalised(points: Landmarks, profile: Tensor) -> Landmarks:
        highest = at_mode.scatter_reduce(0, profile, points.log_mass, "amax")
        sums = add_at((at_mode - highest).exp().nan_to_num(0), profile, (points.log_mass - highest[profile]).exp())
        return replace(points, log_mass=points.log_mass + (log_mass - highest - sums.log())[profile])

    def finished(points: Landmarks, profile: Tensor) -> Landmarks:
        """A point is held out if it is about as its mode's Gaussian predicts, in density and in volume."""
        own = modes[mode_of[profile]]
        distance = own.mapped(lambda x: x[..., None, :]).squared_distances(target, points.centre[:, None])[0, 0]
        is_expected = points.log_prob - own.log_prob + distance / 2 < _AS_EXPECTED
        wider = 0.5 * (points.variances / own.variances).log().clamp(min=0).sum(0)
        return replace(points, is_held_out=is_expected & (wider < _AS_EXPECTED))

    points, profile, on_other_hills = tracer.walk(replace(walkers, step=signs * walkers.step), start)
    traced = normalised(points, profile)
    is_heavy = traced.log_mass > log_total[traced.owner] - _WORTH_A_RESTART
    places, resumed, signs = _past_the_ends(traced, profile, is_heavy, walkers.u[:, ::2], nodes)
    if not len(places):
        return finished(traced, profile), on_other_hills
    walkers = tracer.start(select(points.centre, places), resumed)
    more, more_profile, others = tracer.walk(replace(walkers, step=signs * walkers.step, top=start.top[resumed]), start)
    points, profile = Landmarks.joined([points, more]), torch.cat([profile, more_profile])
    return finished(normalised(points, profile), profile), Landmarks.joined([on_other_hills, others])


def _past_the_ends(
    points: Landmarks, profile: Tensor, is_heavy: Tensor, starts: Tensor, nodes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A profile that ends short of a point on another one has followed a minor branch, and should go on from there.

    Returns the heaviest such point for each end that has any, the profile that it belongs to, and its direction.
    """
    count, signs = len(nodes), starts.new_tensor([1, -1])[:, None]
    own = points.centre.gather(0, points.traced[None])
    ends = signs * starts.gather(0, nodes.repeat(starts.shape[1] // count)[None])
    ends = ends.scatter_reduce(1, profile.expand(2, -1), signs * own, "amax")
    siblings = (profile - profile % count) + torch.arange(count, device=nodes.device)[:, None]
    is_past = (signs[:, None] * points.centre[nodes] > ends[:, siblings]) & is_heavy
    side, node, place = is_past.nonzero(as_tuple=True)
    end, log_mass = 2 * siblings[node, place] + side, points.log_mass[place]
    heaviest = ends.new_full((ends.numel(),), -math.inf).scatter_reduce(0, end, log_mass, "amax")
    is_chosen = log_mass == heaviest[end]
    return place[is_chosen], end[is_chosen] // 2, signs[side[is_chosen], 0]


@dataclass(frozen=True)
class _Tracer:
    """``owner`` and ``node`` are the data set and the traced node of each profile."""

    target: Target
    spread: Tensor
    owner: Tensor
    node: Tensor

    def start(self, u: Tensor, profile: Tensor) -> _Walkers:
        found = self._correct(u, profile, torch.ones_like(u[0]), 0)
        step = _FIRST_STEP * torch.minimum(found["sd"], self.spread[self.node[profile], self.owner[profile]])
        log_marginal, never = found["log_marginal"], torch.full_like(step, math.inf)
        return _Walkers(
            profile,
            u,
            found["tangent"],
            torch.zeros_like(u),
            step,
            step,
            found["log_prob"],
            log_marginal,
            log_marginal + step.log(),
            never,
        )

    def walk(self, walkers: _Walkers, at_modes: _Walkers) -> tuple[Landmarks, Tensor, Landmarks]:
        """The points on the way, the profile of each, and the points at which a walker has met a higher hill."""
        points, profiles, is_kept = [Landmarks.none(self.target)], [walkers.profile[:0]], [walkers.profile[:0] > 0]
        has_left = is_kept.copy()
        for _ in range(_MOST_STEPS):
            profile, step = walkers.profile, walkers.step
            if not len(step):
                break
            predicted = walkers.u + step * (walkers.tangent + step * walkers.bend)
            found = self._correct(predicted, profile, step, _CORRECTIONS)
            # Past a fold the information vanishes, and promises a gain that is not there. So no more is believed than
            # would bring the point back to the last one's height.
            fall = (walkers.log_prob - found["log_prob"]).clamp(min=0)
            gain, log_marginal = found["gain"] + found["expected"].minimum(fall), found["log_marginal"]
            # Where halving the step hardly shortened the correction, the ridge has folded: the walk jumps to its next
            # branch. The gain would not tell, since under heavy tails it is only the log of that length.
            move = ((found["centre"] - predicted) / select(self.spread, self.owner[profile])).norm(dim=0)
            has_jumped = (move / walkers.last_move - 1).abs() < _SAME_MOVE
            has_jumped &= log_marginal > walkers.log_marginal - _FALL_IN_A_STEP
            has_landed = log_marginal.isfinite() & ((gain < _NEAR_THE_RIDGE) | has_jumped)
            bend = ((found["tangent"] - walkers.tangent) / (2 * step)).masked_fill(gain >= _NEAR_THE_RIDGE, 0)
            log_mass = log_marginal + step.abs().log()
            point = Landmarks(
                **{name: found[name] for name in ("centre", "variances", "slopes", "log_prob")},
                bend=bend,
                owner=self.owner[profile],
                log_mass=log_mass,
                traced=self.node[profile],
                is_held_out=torch.zeros_like(has_landed),
            )
            # The density alone rises in a funnel's neck, and the marginal alone where a ridge widens.
            rise = torch.minimum(
                found["log_prob"] - at_modes.log_prob[profile], log_marginal - at_modes.log_marginal[profile]
            )
            has_left.append(has_landed & (rise > _ANOTHER_HILL))
            is_kept.append(has_landed & ~has_left[-1])
            points.append(point)
            profiles.append(profile)

            growth = (_FALL_IN_A_STEP / (log_marginal - walkers.log_marginal).abs()).clamp(0.5, 2)
            growth = torch.where(gain < _NEAR_THE_RIDGE, growth.minimum(_room_to_grow(gain)), 2)
            walkers = _Walkers(
                profile,
                torch.where(has_landed, found["centre"], walkers.u),
                torch.where(has_landed, found["tangent"], walkers.tangent),
                torch.where(has_landed, bend, walkers.bend),
                step * torch.where(has_landed, growth, 0.5),
                walkers.first_step,
                torch.where(has_landed, found["log_prob"], walkers.log_prob),
                torch.where(has_landed, log_marginal, walkers.log_marginal),
                torch.where(has_landed, torch.maximum(walkers.top, log_mass), walkers.top),
                torch.where(has_landed, math.inf, move),
            )
            length = walkers.step.abs()
            has_fallen = has_landed & (log_marginal + length.maximum(walkers.first_step).log() < walkers.top - _DEPTH)
            goes_on = ~has_fallen & ~has_left[-1] & (length > _SHORTEST_STEP * walkers.first_step)
            if not goes_on.all():
                walkers = walkers[goes_on.nonzero()[:, 0]]
        tried, kept = Landmarks.joined(points), torch.cat(is_kept)
        return tried[kept], torch.cat(profiles)[kept], tried[torch.cat(has_left)]

    def _correct(self, u: Tensor, profile: Tensor, step: Tensor, corrections: int) -> dict[str, Tensor]:
        owner, held = self.owner[profile], torch.arange(len(u), device=u.device)[:, None] == self.node[profile]
        fixed = {"held": held, "step": step.abs(), "spread": select(self.spread, owner)}
        fixed["iterations"] = u.new_tensor([corrections])
        return {
            key: x[..., 0, :] for key, x in self.target[owner].run(scoring.correct, {"u": u[:, None]}, fixed).items()
        }


def _room_to_grow(gain: Tensor) -> Tensor:
    """On a curved ridge a correction's gain grows with the sixth power of the step."""
    return (0.7 * _NEAR_THE_RIDGE / gain.clamp(min=1e-9)) ** (1 / 6)
