"""The top rung: tempered sequential Monte Carlo with Hamiltonian moves, which makes no use of the flow.

Particles live on *islands* that never exchange members. How far the islands' answers differ is an honest
measure of the error, which the weights of resampled particles are not.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.batching import in_pieces
from sccnf.samplers.importance import Sample
from sccnf.samplers.mixture import MOST_DENSE, Mixture
from sccnf.samplers.reparameterisations import Chart, moments
from sccnf.samplers.weights import Weights, effective_size, resample, temper, weigh

_ISLANDS, _FEWEST_PER_ISLAND = 32, 48
_MOST_RUNS, _MOST_STAGES = 3, 60
_MOST_WORK = 3e10  # elements touched for one data set, over all gradients
_KEPT_EFFICIENCY = 0.75
_MOVES, _FINAL_MOVES, _LEAPS = 2, 6, 6
_ACCEPTANCE = 0.7
_EVIDENCE_ERROR = 2.5  # times that of as many perfect draws with weights of unit variance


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


def run_smc(reference: Mixture, ess: int) -> Sample:
    """Anneal from ``reference`` to the posterior, with more islands while that may reach the ``ess``."""
    runs: list[_Run] = []
    gradient = particles(ess) * (reference.target.instance.work + reference.elements) * _LEAPS * len(reference.parts)
    stages = min(_MOST_STAGES, int(_MOST_WORK / (gradient * _MOVES)))
    while True:
        runs += [_anneal(reference, particles(ess), stages) for _ in range(max(1, len(runs)))]
        sample = _pooled(runs, ess)
        hopeless = sample.weights.ess * 2 ** (_MOST_RUNS - 1) < 0.7 * ess * len(runs)
        if (sample.passed | hopeless).all() or len(runs) >= 2 ** (_MOST_RUNS - 1):
            return sample


def _pooled(runs: list[_Run], ess: int) -> Sample:
    u, log_evidence = torch.cat([run.u for run in runs], 1), torch.cat([run.log_evidence for run in runs])
    nodes, islands, members, sets = u.shape
    shares = log_evidence.softmax(0).nan_to_num(0)
    u = torch.where(shares[:, None] > 0, u, 0.0)
    means = u.mean(2)
    mean = (shares * means).sum(1, keepdim=True)
    variance = (shares * (u - mean[:, None]).square().mean(2)).sum(1)
    error = (shares * (means - mean)).square().sum(1) / (1 - shares.square().sum(0))
    # The worst of many noisy ratios overstates the worst error by about this much.
    luck = 1 + math.sqrt(2 * math.log(nodes) / islands)
    relative = (error / variance).nan_to_num(math.inf)
    of_means = 1 / torch.maximum(relative.amax(0) / luck, relative.mean(0))
    evidence_error = (islands * shares.square().sum(0) - 1).clamp(min=0) / (islands - 1)
    shares = (shares / members).repeat_interleave(members, 0)
    size = torch.minimum(torch.minimum(of_means, _EVIDENCE_ERROR**2 / evidence_error), effective_size(shares))
    size = torch.where(torch.stack([run.arrived for run in runs]).all(0), size, 0.0)
    unsolved = torch.stack([run.unsolved for run in runs]).any(0)
    k_hat = torch.stack([run.k_hat for run in runs]).mean(0)
    weights = Weights(shares, size, k_hat, log_evidence.logsumexp(0) - math.log(islands))
    return Sample(torch.arange(sets, device=u.device), u.flatten(1, 2), weights, (size >= ess) & ~unsolved, unsolved)


def _anneal(reference: Mixture, count: int, stages: int) -> _Run:
    target, shape = reference.target, (_ISLANDS, count // _ISLANDS)
    u, log_reference = reference.draw(0, count)
    log_joint = target.log_joint(u)
    unsolved = (log_joint.isnan() & u.isfinite().all(0)).double().mean(0) > 0.1
    log_ratio = (log_joint - log_reference).nan_to_num(-math.inf, -math.inf, -math.inf)
    power, log_evidence = torch.zeros_like(log_ratio[0]), torch.zeros_like(log_ratio[:_ISLANDS])
    k_hat, is_alive = torch.zeros_like(power), log_ratio.isfinite().any(0)
    movers = [_Mover(reference, part.chart) for part in reference.parts]
    for _ in range(stages if is_alive.any() else 0):
        is_rising = power < 1
        rise = temper(log_ratio, _KEPT_EFFICIENCY * log_ratio.isfinite().sum(0), (1 - power).clamp(min=1e-300))
        power = torch.where(rise >= 1 - power, 1.0, power + rise)
        log_weights = rise * log_ratio
        k_hat = torch.where(is_rising, weigh(log_weights).k_hat, k_hat)
        by_island = log_weights.unflatten(0, shape).transpose(0, 1)
        log_evidence = log_evidence + by_island.logsumexp(0) - math.log(shape[1])
        chosen = resample(by_island.softmax(0), shape[1]).transpose(0, 1)
        u = u.unflatten(1, shape).take_along_dim(chosen[None], 2).flatten(1, 2)
        has_arrived = bool(((power == 1) | ~is_alive).all())
        shares = log_evidence.isfinite().repeat_interleave(shape[1], 0).double()
        for _ in range(_FINAL_MOVES if has_arrived else _MOVES):
            for mover in movers:
                u, log_ratio = mover.move(u, power, shares / shares.sum(0))
            u, log_ratio = _hop(reference, u, log_ratio, power)
        if has_arrived:
            break
    return _Run(u.unflatten(1, shape), log_evidence, k_hat, (power == 1) & is_alive, unsolved)


def _hop(reference: Mixture, u: Tensor, log_ratio: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
    """An independence move, which lets a particle change modes."""
    new_u, log_reference = reference.draw(0, u.shape[1])
    new_log_ratio = reference.target.log_joint(new_u) - log_reference
    accepted = new_log_ratio.isfinite() & (torch.rand_like(log_ratio).log() < power * (new_log_ratio - log_ratio))
    return torch.where(accepted, new_u, u), torch.where(accepted, new_log_ratio, log_ratio)


class _Mover:
    """Hamiltonian Monte Carlo in one chart, with the particles' covariance as its metric."""

    def __init__(self, reference: Mixture, chart: Chart) -> None:
        self.reference, self.chart, self.target = reference, chart, reference.target
        self.log_step = torch.full_like(reference.log_shares[:, 0], math.log(0.6) - math.log(self.target.nodes) / 4)

    def move(self, u: Tensor, power: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The new particles, and their log ratio of posterior to reference."""
        x = self.chart.from_latents(u, self.target)[0]
        is_dense = len(x) <= MOST_DENSE
        covariance = moments(x.permute(2, 0, 1), shares.nan_to_num(0).T[:, None], is_dense)[1][:, 0]
        if is_dense:
            root = torch.linalg.cholesky_ex(
                covariance + 1e-9 * torch.diag_embed(covariance.diagonal(0, 1, 2))
            ).L.nan_to_num(0)
        else:
            root = covariance.sqrt()

        def times(matrix: Tensor, vector: Tensor) -> Tensor:
            return (
                torch.einsum("sij,jds->ids", matrix, vector)
                if is_dense
                else matrix.reshape(len(matrix), -1).T[:, None] * vector
            )

        # A third of the particles take much shorter steps, which suit narrow modes and necks.
        is_careful = torch.rand_like(x[0]) < 1 / 3
        step = (self.log_step - torch.rand_like(x[0]) * torch.where(is_careful, 5.0, 0.7)).exp()
        energy, gradient, _, log_ratio = self._evaluate(x, power)
        momentum = torch.randn_like(x)
        before = energy - 0.5 * momentum.square().sum(0)
        for _ in range(_LEAPS):
            momentum = momentum + step / 2 * times(root.mT, gradient)
            x = x + step * times(root, momentum)
            energy, gradient, new_u, new_log_ratio = self._evaluate(x, power)
            momentum = momentum + step / 2 * times(root.mT, gradient)
        chance = (energy - 0.5 * momentum.square().sum(0) - before).exp().nan_to_num(0).clamp(max=1)
        self.log_step += 2 * ((chance * ~is_careful).sum(0) / (~is_careful).sum(0) - _ACCEPTANCE)
        accepted = torch.rand_like(chance) < chance
        return torch.where(accepted, new_u, u), torch.where(accepted, new_log_ratio, log_ratio)

    def _evaluate(self, x: Tensor, power: Tensor) -> list[Tensor]:
        def evaluate(x: Tensor) -> list[Tensor]:
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                u = self.chart.to_latents(x, self.target)
                log_joint = self.target.instance.log_joint(u, self.target.data).nan_to_num(-math.inf, neginf=-math.inf)
                log_reference = self.reference.log_density(u if (power < 1).any() else u.detach())
                energy = power * log_joint + (1 - power) * log_reference + self.chart.from_latents(u, self.target)[1]
                (gradient,) = torch.autograd.grad(energy.sum(), x)
            return [energy.detach(), gradient.nan_to_num(0, 0, 0), u.detach(), (log_joint - log_reference).detach()]

        return in_pieces(evaluate, x, self.target.instance.elements + self.reference.elements)
