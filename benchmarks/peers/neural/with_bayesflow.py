"""BayesFlow's basic workflow with its default coupling flow, and a deep set where rows are exchangeable."""

import math
from typing import Any

import bayesflow
import keras
import numpy as np

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.neural import peer
from benchmarks.peers.neural.study import Study

_BATCH, _BATCHES_AN_EPOCH = 128, 25
_SIMULATIONS_A_SECOND = 3000  # of training, so that it meets each only a few times
_RATE, _CLIP_NORM, _WARM_UP = 5e-4, 1.5, 0.05  # the workflow's own


class _Replay:
    """Stands in for a simulator, so that simulating costs nothing."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._rng = arrays, np.random.default_rng(0)

    def sample(self, count: int) -> Arrays:
        rows = self._rng.integers(len(self._arrays["u"]), size=count)
        return {name: x[rows] for name, x in self._arrays.items()}


class CouplingFlow:
    """BayesFlow's coupling flow, behind the interface that ``peer.measure`` uses."""

    def train(self, u: Any, conditions: Any, seconds: float) -> Record:
        """Its cosine schedule runs by the clock, which starts once the training step is compiled."""
        is_set = conditions.ndim == 3
        self._workflow = bayesflow.BasicWorkflow(
            simulator=_Replay({"u": u, **_named(conditions)}),
            inference_network=bayesflow.networks.CouplingFlow(),
            summary_network=bayesflow.networks.DeepSet() if is_set else None,
            optimizer=(optimizer := keras.optimizers.Adam(0.1 * _RATE, clipnorm=_CLIP_NORM)),
            inference_variables=["u"],
            **{"summary_variables" if is_set else "inference_conditions": ["x"]},
        )
        ends: list[float] = []

        def follow_schedule(epoch: int, logs: object) -> None:
            ends.append(common.cpu_time())
            share = (ends[-1] - ends[0]) / seconds
            optimizer.learning_rate = _RATE * min(0.1 + 0.9 * share / _WARM_UP, (1 + math.cos(math.pi * share)) / 2)
            self._workflow.approximator.stop_training = share >= 1

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=follow_schedule)]
        self._workflow.fit_online(10**6, _BATCHES_AN_EPOCH, _BATCH, callbacks=callbacks, verbose=0)
        return {"steps": len(ends) * _BATCHES_AN_EPOCH, "backend": keras.backend.backend()}

    def log_prob(self, u: Any, conditions: Any) -> Any:
        return self._workflow.log_prob({"u": u, **_named(conditions)})

    def sample(self, conditions: Any) -> Any:
        return self._workflow.sample(num_samples=1, conditions=_named(conditions))["u"][:, 0]


def _named(conditions: Any) -> Arrays:
    """The deep set takes no mask, so padding is zeros and a further feature marks it."""
    if conditions.ndim == 3:
        conditions = np.concatenate([np.nan_to_num(conditions), ~np.isnan(conditions[..., :1])], -1)
    return {"x": conditions}


def coupling_flow(study: Study, job: str, seconds: float) -> Record:
    """Train and score BayesFlow's coupling flow."""
    keras.utils.set_random_seed(0)
    return peer.measure(CouplingFlow(), study, seconds, _SIMULATIONS_A_SECOND)
