"""Posterior approximation as a task for the training loop."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.designs import Designs
from sccnf.guide.examples import Contrast, Examples, contrast, own_examples, simulated_examples
from sccnf.guide.network import GuideNetwork, log_normal
from sccnf.guide.objective import backward_loss, contrastive_loss, forward_loss, trimmed_mean
from sccnf.guide.preparation import Prepared

_FEWEST_POINTS, _MOST_POINTS = 4, 32  # of a data set in one step: its posterior draw, and draws from the guide
_SETS = {"shared": 128, "generated": 64, "ffjord": 64}
_MORE_ON_A_GPU = 8
_STEPS_PER_BLOCK = 8
_REUSE = 4
_SHUFFLED_BLOCKS = 3  # so that consecutive steps see different signatures
_KEPT_BLOCKS = 32
_OWN_SHARE, _FORWARD_SHARE = 0.3, 0.75
_NODES_IN_A_BATCH, _ROWS_IN_A_BATCH = 8192, 16_384
_HELD_OUT_SETS, _HELD_OUT_DRAWS = 384, 7
_WORST_SCORE = 30.0


@dataclass
class _Held:
    examples: Examples
    weight: float


class GuideTask:
    """Works through *blocks* of data sets, each of one signature and good for several steps.

    Simulating, finding modes and drawing then run on large batches, and their cost is shared. A block that
    was costly to make is used several times, each time with new draws.
    """

    def __init__(self, network: GuideNetwork, designs: Designs) -> None:
        self.network, self.designs = network, designs
        self.has_density = network.runtime.example.has_density
        self.objective = network.settings.objective if self.has_density else "forward"
        self.score_name = "symmetric KL" if self.has_density else "-log q"
        self.simulations = 0
        self._sets = _SETS[network.settings.kind]
        self._points = _points_for(network)
        self._reuse = 1
        if network.preparation.has_laplace_start:
            self._reuse *= _REUSE
        if network.runtime.at(network.reference).ode_states:
            self._reuse *= _REUSE
        self._kept: deque[Examples] = deque(maxlen=_KEPT_BLOCKS)
        self._own: list[Examples] = []
        self._batches: list[Contrast] = []
        self._blocks = 0
        self._held_out: list[_Held] = []

    def loss(self, done: float) -> Tensor:
        while not self._batches:
            for _ in range(_SHUFFLED_BLOCKS if self.designs.ranges or self.designs.groups else 1):
                self._batches += self._next_block(done)
            self._batches = [self._batches[k] for k in torch.randperm(len(self._batches)).tolist()]
        batch = self._batches.pop()
        if self.objective == "backward":
            return self._backward_loss(batch.prepared)
        log_q = self.network.log_prob(batch.u, self.network.condition(batch.prepared))
        if len(log_q) == 1:
            return forward_loss(log_q)
        return contrastive_loss(log_q, batch.log_p, batch.log_proposal, self.objective)

    def score(self) -> float:
        total = 0.0
        for held in self.hold_out():
            if self.has_density:
                try:
                    terms = contrast(self.network, held.examples, _HELD_OUT_DRAWS).symmetric_kl()
                except SolverError:
                    return float("inf")
                terms = terms.clamp(max=_WORST_SCORE + len(held.examples.prepared.indices))
            else:
                assert held.examples.u is not None
                terms = -self.network.log_prob(held.examples.u, self.network.condition(held.examples.prepared))
            total += held.weight * trimmed_mean(terms)
        return total / sum(held.weight for held in self._held_out)

    def _backward_loss(self, prepared: Prepared) -> Tensor:
        network, indices = self.network, prepared.indices
        context = network.condition(prepared)
        noise = network.noise(context, 1)
        u, log_det = network.from_noise(noise, context)
        u.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        return backward_loss(
            log_normal(noise) - log_det - log_normal(u[len(indices) :]),
            indices.instance.rough.log_joint(u[: len(indices)], prepared.data),
            lambda: network.log_prob(u.detach().nan_to_num(0, 0, 0), context),
        )

    def _batch_sets(self, signature: ShapeSignature, points: int) -> int:
        indices = self.network.indices(signature)
        points = min(points, _FEWEST_POINTS)  # more are taken only where they cost little
        sets = self._sets * _FEWEST_POINTS // points
        if self.network.runtime.device.type == "cuda":
            sets *= _MORE_ON_A_GPU
        rows = sum(map(len, indices.rows))
        return max(
            2,
            min(sets, max(16, _NODES_IN_A_BATCH // (max(1, len(indices)) * points)), _ROWS_IN_A_BATCH // max(1, rows)),
        )

    def hold_out(self) -> list[_Held]:
        """The data sets that ``score`` uses, made at the first call. In a process group, call it before training."""
        designs, held = self.designs, self._held_out
        if held:
            return held
        count = 4 if len(designs.groups) > 1 or any(designs.ranges.values()) else 1
        for _ in range(count):
            signature, group = designs.choose()
            sets = max(4, min(_HELD_OUT_SETS, 4 * self._batch_sets(signature, self._points)) // count)
            held.append(_Held(simulated_examples(self.network, designs, signature, group, sets), 1 - _OWN_SHARE))
            if group is not None and group.is_observed and self.has_density:
                held.append(_Held(own_examples(self.network, group, max(4, sets // 4)), _OWN_SHARE))
        return held

    def _next_block(self, done: float) -> list[Contrast]:
        # With no Laplace start, simulations are cheap and q is far off, so the truths alone teach faster at first.
        is_early = (
            self.objective == "symmetric" and not self.network.preparation.has_laplace_start and done < _FORWARD_SHARE
        )
        draws = self._points - 1
        if self.objective == "forward" or is_early:
            draws = 0
        elif self.objective == "backward":
            draws = 1
        examples = self._next_examples(1 + draws)
        if not len(examples.prepared.indices):  # an empty plate has left nothing to learn
            return []
        if draws > 1 or examples.u is None:
            block = contrast(self.network, examples, self._points - 1)
            examples.u = block.refresh()
        else:
            block = Contrast(examples.prepared, examples.u, *torch.zeros_like(examples.u[:1]).expand(2, -1, -1))
        size = -(-len(examples.prepared) // _STEPS_PER_BLOCK)
        return [block[start : start + size] for start in range(0, len(examples.prepared), size)]

    def _next_examples(self, points: int) -> Examples:
        designs = self.designs
        if designs.groups and all(x.is_observed for x in designs.groups) and points > 1 and torch.rand(()) < _OWN_SHARE:
            # These are kept for good, so that each one's draw has time to find its posterior.
            rows = sum(len(group.rows) for group in designs.groups)
            if len(self._own) < min(_KEPT_BLOCKS, len(designs.groups) + rows // (self._sets * _STEPS_PER_BLOCK)):
                own = designs.choose_group()
                sets = _STEPS_PER_BLOCK * self._batch_sets(own.signature, points)
                self._own.append(own_examples(self.network, own, sets))
            self._own.append(self._own.pop(0))
            return self._own[-1]
        self._blocks += 1
        if len(self._kept) < 2 or self._blocks % self._reuse == 0:
            signature, group = designs.choose()
            sets = _STEPS_PER_BLOCK * self._batch_sets(signature, points)
            self._kept.append(simulated_examples(self.network, designs, signature, group, sets))
            self.simulations += sets
            return self._kept[-1]
        return self._kept[int(torch.randint(len(self._kept), ()))]


def _points_for(network: GuideNetwork) -> int:
    """At how many points of each data set a step compares q with p.

    A generated network leaves nearly all the work to the encoder, which runs once for a data set. So more points lower
    the gradient's noise almost for free, unless the model's density takes far more work than reading its data does.
    """
    if network.settings.network != "generated":
        return _FEWEST_POINTS
    instance = network.runtime.at(network.reference)
    affordable = _FEWEST_POINTS * _MOST_POINTS * (len(instance.graph.data) + len(instance.mask)) // instance.work
    return max(_FEWEST_POINTS, min(_MOST_POINTS, affordable))
