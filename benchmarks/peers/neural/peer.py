"""Training and scoring a neural peer."""

import contextlib
import tempfile
from typing import Any, Protocol

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.neural import scores
from benchmarks.peers.neural.encoding import Encoding
from benchmarks.peers.neural.study import Study


class Peer(Protocol):
    """Arrays are those of ``Encoding``, with one row of coordinates ``u`` for each row of conditions."""

    def train(self, u: Any, conditions: Any, seconds: float) -> Record: ...

    def log_prob(self, u: Any, conditions: Any) -> Any: ...

    def sample(self, conditions: Any) -> Any: ...


def measure(peer: Peer, study: Study, seconds: float, simulations_a_second: int) -> Record:
    """Only the peer's own training is timed: not simulating, encoding or scoring."""
    training = study.training(simulations_a_second * seconds)
    encoding = Encoding(study.problem, training)
    u, conditions = encoding.unconstrain(training)[0], encoding.conditions(training)
    # sbi logs to the working folder.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), common.timed() as clock:
        record = peer.train(u, conditions, seconds)

    def log_q(values: Arrays) -> Any:
        u, log_jacobian = encoding.unconstrain(values)
        return peer.log_prob(u, encoding.conditions(values)) - log_jacobian

    def sample(values: Arrays) -> Arrays:
        return encoding.constrain(peer.sample(encoding.conditions(values)))

    return {"seconds": clock.cpu_seconds, "simulations": len(u), **record, **scores.score(study, log_q, sample)}
