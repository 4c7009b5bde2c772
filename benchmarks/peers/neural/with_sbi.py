"""sbi's NPE with a neural spline flow, and its FMPE, with their default networks and training."""

import math
from typing import Any

import torch
from sbi.inference import FMPE, NPE
from sbi.inference.potentials.vector_field_potential import VectorFieldBasedPotential
from sbi.neural_nets import FlowMatchingConfig, NSFConfig
from sbi.neural_nets.embedding_nets import FCEmbedding, PermutationInvariantEmbedding

from benchmarks import common
from benchmarks.peers.jobs import Record
from benchmarks.peers.neural import peer
from benchmarks.peers.neural.study import Study

_NSF_SIMULATIONS, _FMPE_SIMULATIONS = 500, 1500  # for each second of training, so that it has several epochs
_ROW_EMBEDDING = 40
_ODE_TOLERANCE, _ODE_BATCH = 1e-4, 500


class _Sbi:
    estimator: Any

    def trainer(self, **network: Any) -> Any:
        raise NotImplementedError

    def train(self, u: Any, conditions: Any, seconds: float) -> Record:
        """sbi caps epochs, not time, so the second epoch is timed to say how many more will fit.

        It uses all its time rather than stop early, and ends with the weights that validated best.
        """
        deadline = common.cpu_time() + seconds
        trainer = self.trainer(embedding_net=_embedding(conditions), z_score_condition="none")
        trainer.append_simulations(torch.tensor(u), torch.tensor(conditions), exclude_invalid_x=False)
        trainer.train(max_num_epochs=1)
        with common.timed() as epoch:
            trainer.train(max_num_epochs=2, resume_training=True)
        epochs = 2 + max(0, math.ceil((deadline - common.cpu_time()) / epoch.cpu_seconds))
        self.estimator = trainer.train(max_num_epochs=epochs, stop_after_epochs=epochs, resume_training=True).eval()
        return {"epochs": trainer.summary["epochs_trained"][-1]}


class SplineFlow(_Sbi):
    """sbi's neural posterior estimation with a neural spline flow."""

    def trainer(self, **network: Any) -> Any:
        return NPE(density_estimator=NSFConfig(**network), show_progress_bars=False)

    def log_prob(self, u: Any, conditions: Any) -> Any:
        with torch.no_grad():
            return self.estimator.log_prob(torch.tensor(u)[None], torch.tensor(conditions))[0].numpy()

    def sample(self, conditions: Any) -> Any:
        with torch.no_grad():
            return self.estimator.sample((1,), torch.tensor(conditions))[0].numpy()


class FlowMatching(_Sbi):
    """Scored by the ODE behind sbi's posterior, with its exact divergence, but for many data sets at once."""

    def trainer(self, **network: Any) -> Any:
        return FMPE(vf_estimator=FlowMatchingConfig(**network), show_progress_bars=False)

    def log_prob(self, u: Any, conditions: Any) -> Any:
        parts = zip(self._flows(conditions), torch.tensor(u).split(_ODE_BATCH), strict=True)
        with torch.no_grad():
            return torch.cat([flow.log_prob(part) for flow, part in parts]).numpy()

    def sample(self, conditions: Any) -> Any:
        with torch.no_grad():
            return torch.cat([flow.sample() for flow in self._flows(conditions)]).numpy()

    def _flows(self, conditions: Any) -> list[Any]:
        ode = VectorFieldBasedPotential(self.estimator, None).neural_ode
        return [ode(x, atol=_ODE_TOLERANCE, rtol=_ODE_TOLERANCE) for x in torch.tensor(conditions).split(_ODE_BATCH)]


def _embedding(conditions: Any) -> Any:
    if conditions.ndim == 2:
        return torch.nn.Identity()
    row_network = FCEmbedding(conditions.shape[-1], _ROW_EMBEDDING)
    return PermutationInvariantEmbedding(row_network, _ROW_EMBEDDING, aggregation_fn="mean")


def nsf(study: Study, job: str, seconds: float) -> Record:
    """Train and score sbi's neural spline flow."""
    return peer.measure(SplineFlow(), study, seconds, _NSF_SIMULATIONS)


def fmpe(study: Study, job: str, seconds: float) -> Record:
    """Train and score sbi's flow matching."""
    return peer.measure(FlowMatching(), study, seconds, _FMPE_SIMULATIONS)
