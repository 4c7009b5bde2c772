"""The last stage: tempered sequential Monte Carlo (Del Moral et al. 2006), which makes no use of the flow.

Particles live on *islands* that never exchange members. How far the islands' answers differ is an honest
measure of the error, which the weights of resampled particles are not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.laplace.components import Gaussians, Landmarks
from sccnf.samplers.coverage import lies_beyond
from sccnf.samplers.hamiltonian import Mover
from sccnf.samplers.importance import Sample
from sccnf.samplers.mixture import Mixture
from sccnf.samplers.weights import Weights, effective_size, resample, temper, weigh

_ISLANDS, _FEWEST_PER_ISLAND = 32, 32
_MOST_RUNS = 8
_MOST_TEMPERATURES = 100
_MOST_WORK = 3e11  # elements touched for one data set, over all gradients of one run: some minutes
_KEPT_EFFICIENCY = 0.75
_MOVES, _FINAL_MOVES = 2, 6
_MOST_UNSOLVED = 0.1


def particles(ess: int) -> int:
    return _ISLANDS * max(_FEWEST_PER_ISLAND, math.ceil(2 * ess / _ISLANDS))


@dataclass(frozen=True)
class _Run:
    """``u`` is (nodes, islands, members, sets), equally weighted within an island."""

    u: Tensor
    log_evidence: Tensor
    k_hat: Tensor
    arrived: Tensor
    unsolved: Tensor

    def __getitem__(self, sets: Tensor) -> "_Run":
        return _Run(*(select(x, sets) for x in vars(self).values()))


def run_smc(reference: Mixture, metrics: list[Gaussians], landmarks: Landmarks, ess: int) -> Iterator[Sample]:
    """Anneal from ``reference`` to the posterior, doubling a data set's islands while that may reach the ``ess``.

    ``metrics`` has a first guess at the posterior's shape for each of ``Mover.reparameterisations``. To pass, the
    particles must also reach as far as the mass of the ``landmarks`` does.
    """
    runs, active = list[_Run](), reference.target.everyone()
    while len(active):
        for _ in range(max(1, len(runs))):
            own = replace(reference, target=reference.target.fork("run", len(runs)))[active]
            runs.append(_anneal(own, [metric[active] for metric in metrics], particles(ess)))
        sample = _pooled(runs, ess).within(active)
        is_short = lies_beyond(landmarks.of_sets(active, len(reference.target)), sample.u)
        sample = replace(sample, passed=sample.passed & ~is_short)
        is_done = sample.passed | (sample.weights.ess * _MOST_RUNS < 0.5 * ess * len(runs)) | (len(runs) >= _MOST_RUNS)
        if is_done.any():
            yield sample[is_done]
        rest = (~is_done).nonzero()[:, 0]
        runs, active = [run[rest] for run in runs], active[rest]


def _pooled(runs: list[_Run], ess: int) -> Sample:
    u, log_evidence = torch.cat([run.u for run in runs], 1), torch.cat([run.log_evidence for run in runs])
    nodes, islands, members, sets = u.shape
    shares = log_evidence.softmax(0).nan_to_num(0)
    u = torch.where(shares[:, None] > 0, u, 0.0)
    mean = (shares * u.mean(2)).sum(1, keepdim=True)
    squares = (u - mean[:, None]).square()
    variance = (shares * squares.mean(2)).sum(1, keepdim=True)

    def size_for(by_island: Tensor, variance_of_a_draw: Tensor) -> Tensor:
        """The perfect draws that would estimate the worst node as precisely as the islands agree."""
        error = (shares * by_island).square().sum(1) / (1 - shares.square().sum(0))
        relative = (error / variance_of_a_draw).nan_to_num(math.inf)
        luck = 1 + 2 * math.sqrt(math.log(nodes) / islands)  # by which the worst of many noisy ratios overstates
        return 1 / torch.maximum(relative.amax(0) / luck, relative.mean(0))

    of_means = size_for(u.mean(2) - mean, variance[:, 0])
    of_variances = 2 * size_for(
        squares.mean(2) - variance, (shares * (squares - variance[:, None]).square().mean(2)).sum(1)
    )
    # The evidence must be as precise as that of so many draws with weights of unit variance: 0.05 at an ESS of 400.
    of_evidence = (islands - 1) / (islands * shares.square().sum(0) - 1).clamp(min=0)
    shares = (shares / members).repeat_interleave(members, 0)
    size = torch.stack([of_means, of_variances, of_evidence, effective_size(shares)]).amin(0)
    size = torch.where(torch.stack([run.arrived for run in runs]).all(0), size.nan_to_num(0), 0.0)
    unsolved = torch.stack([run.unsolved for run in runs]).any(0)
    k_hat = torch.stack([run.k_hat for run in runs]).mean(0)
    weights = Weights(shares, size, k_hat, log_evidence.logsumexp(0) - math.log(islands))
    return Sample(torch.arange(sets, device=u.device), u.flatten(1, 2), weights, (size >= ess) & ~unsolved, unsolved)


def _anneal(reference: Mixture, metrics: list[Gaussians], count: int) -> _Run:
    """The path is reference^(1 - β) posterior^β. Each data set takes its own steps in β, and leaves once it is at 1."""
    target, shape = reference.target, (_ISLANDS, count // _ISLANDS)
    u, log_ratio, log_joint = _independent(reference, count)
    unsolved = (log_joint.isnan() & u.isfinite().all(0)).double().mean(0) > _MOST_UNSOLVED
    zeros = torch.zeros_like(target.keys)
    run = _Run(u.clone(), zeros.repeat(_ISLANDS, 1), zeros.clone(), zeros > 0, unsolved)
    run.log_evidence[:, ~log_ratio.isfinite().any(0)] = -math.inf
    active = (log_ratio.isfinite().any(0) & ~unsolved).nonzero()[:, 0]
    u, log_ratio, power, spent = select(u, active), log_ratio[:, active], zeros[active], zeros[active]
    movers = [Mover.start(reference, k, metric)[active] for k, metric in enumerate(metrics)]
    for stage in range(_MOST_TEMPERATURES):
        if not len(active):
            break
        own = replace(reference, target=target.fork("stage", stage))[active]
        rise = temper(log_ratio, _KEPT_EFFICIENCY * log_ratio.isfinite().sum(0), (1 - power).clamp(min=1e-300))
        is_rising, power = power < 1, torch.where(rise >= 1 - power, 1.0, power + rise)
        log_weights = rise * log_ratio
        run.k_hat[active] = torch.where(is_rising, weigh(log_weights).k_hat, run.k_hat[active])
        by_island = log_weights.unflatten(0, shape).transpose(0, 1)
        run.log_evidence[:, active] += by_island.logsumexp(0) - math.log(shape[1])
        chosen = resample(by_island.softmax(0), shape[1], own.target.uniforms(_ISLANDS, 1)[:, 0]).transpose(0, 1)
        u = u.unflatten(1, shape).take_along_dim(chosen[None], 2).flatten(1, 2)
        is_alive = run.log_evidence[:, active].isfinite().repeat_interleave(shape[1], 0)
        for move in range(_MOVES):
            for k, mover in enumerate(movers):
                forked = replace(own, target=own.target.fork("move", move, k))
                spent = spent + count * mover.leaps * own.target.work()
                u, log_ratio, movers[k] = mover.move(forked, u, power, is_alive)
            u, log_ratio = _hop(replace(own, target=own.target.fork("hop", move)), u, log_ratio, power)

        # A data set stays for some more moves once it has arrived, so that copies of one particle part.
        run.arrived[active] = power == 1
        stays = movers[0].moves_at_the_end < _FINAL_MOVES
        run.u[..., active] = u
        rest = (stays & (spent < _MOST_WORK)).nonzero()[:, 0]
        active, u, log_ratio, power, spent = (select(x, rest) for x in (active, u, log_ratio, power, spent))
        movers = [mover[rest] for mover in movers]
    return replace(run, u=run.u.unflatten(1, shape))


def _independent(reference: Mixture, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draws whose islands are independent, the log ratio of posterior to reference, and the log joint density."""
    target = reference.target
    numbers, noise = target.fork("choice").uniforms(2, count), target.fork("noise").normals(target.nodes, count)
    u = reference.transform(numbers[0], noise, numbers[1])
    log_joint = target.log_joint(u)
    return u, (log_joint - reference.log_density(u)).nan_to_num(-math.inf, -math.inf, -math.inf), log_joint


def _hop(reference: Mixture, u: Tensor, log_ratio: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """An independence move, which lets a particle change modes."""
    new_u, new_log_ratio, _ = _independent(reference, u.shape[1])
    accepted = reference.target.uniforms(1, u.shape[1])[0].log() < power * (new_log_ratio - log_ratio)
    return torch.where(accepted, new_u, u), torch.where(accepted, new_log_ratio, log_ratio)
