"""Climbing from many starts by Fisher scoring. ``spread`` is that of each data set's prior, (nodes, sets)."""

import math

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.target import Target
from sccnf.laplace import scoring
from sccnf.laplace.components import MODE, STATE, Landmarks

_ITERATIONS, _MORE_ITERATIONS = 40, 200
_WORTH_GOING_ON = 15.0  # nats below the highest end
_FAINT_PRIOR = 1e-10
_MOST_STATES = 32


def climb(target: Target, spread: Tensor, u: Tensor, owner: Tensor) -> Landmarks:
    """The ends from starts ``u``, (nodes, starts), each with its data set. Those that find no density are dropped."""
    if not len(owner):
        return Landmarks.none(target)

    def run(starts: Tensor, sets: Tensor, iterations: int) -> dict[str, Tensor]:
        fixed = _settings(select(spread, sets), iterations)
        ends = target.rough[sets].run(scoring.climb, {"u": starts[:, None]}, fixed, True)
        return {key: x[..., 0, :] for key, x in ends.items()}

    found = run(u, owner, _ITERATIONS)
    # A climb that stalls on a thin ridge understates its hill, so the high ones go on.
    highest = u.new_full((len(target),), -math.inf).scatter_reduce(0, owner, found["log_prob"], "amax")
    is_high = found["log_prob"] > highest[owner] - _WORTH_GOING_ON
    if len(stalled := (is_high & (found["is_unfinished"] != 0)).nonzero()[:, 0]):
        for key, x in run(found["centre"][:, stalled], owner[stalled], _MORE_ITERATIONS).items():
            found[key][..., stalled] = x
    log_mass = _log_mass(found)
    modes = Landmarks(
        **{name: found[name] for name in ("centre", "variances", "slopes", "log_prob")},
        bend=torch.zeros_like(u),
        owner=owner,
        log_mass=log_mass,
        traced=torch.full_like(owner, MODE),
        is_held_out=torch.zeros_like(owner, dtype=torch.bool),
    )
    return modes[log_mass.isfinite()]


def toward_the_data(target: Target, spread: Tensor, u: Tensor) -> Tensor:
    """A short climb of the likelihood alone, from (nodes, starts, sets)."""
    return target.rough.run(scoring.climb, {"u": u}, _settings(spread, _ITERATIONS // 4, _FAINT_PRIOR), True)["centre"]


def in_other_states(target: Target, spread: Tensor, mode: Tensor, most: int) -> dict[str, Tensor]:
    """The ends of climbs from a mode, with the discrete latents held at each of at ``most`` joint states."""
    enumeration = target.instance.density.enumeration
    assert enumeration is not None
    count, values = min(most, enumeration.combinations), target.instance.tensor(enumeration.values.T)
    levels = (torch.arange(count, device=mode.device)[:, None] + target.uniforms(1, 1)[0]) / count
    inputs = {"u": mode[:, None], "discrete": values[:, (levels * enumeration.combinations).long()]}
    return target.rough.run(scoring.climb_in_state, inputs, _settings(spread, _ITERATIONS))


def state_landmarks(target: Target, spread: Tensor, mode: Tensor) -> Landmarks:
    """Each state's own Gaussian. A light, wide one is only a shoulder of the sum, but may hold much of a variance."""
    found = in_other_states(target, spread, mode, _MOST_STATES)
    owner = target.everyone().repeat(len(found["log_prob"]))
    centre, variances, slopes = (found[name].flatten(-2) for name in ("centre", "variances", "slopes"))
    log_mass = _log_mass(found).flatten()
    log_prob = target.rough.log_joint(found["centre"]).flatten()
    traced = torch.full_like(owner, STATE)
    ends = Landmarks(centre, variances, slopes, torch.zeros_like(centre), owner, log_prob, log_mass, traced, owner < 0)
    return ends[log_mass.isfinite()]


def _log_mass(ends: dict[str, Tensor]) -> Tensor:
    """Laplace's approximation to the log of the mass around each end."""
    return ends["log_prob"] + 0.5 * (2 * math.pi * ends["variances"]).log().sum(0)


def _settings(spread: Tensor, iterations: int, prior_power: float = 1.0) -> dict[str, Tensor]:
    return {"spread": spread, "iterations": spread.new_tensor([iterations]), "power": spread.new_tensor([prior_power])}
