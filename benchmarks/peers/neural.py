"""Training and scoring a neural peer."""

from typing import Any, Protocol

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers import scores
from benchmarks.peers.encoding import Encoding
from benchmarks.peers.problem import head
from benchmarks.peers.study import Record, Study

_KL_DRAWS = 200


class Peer(Protocol):
    """Arrays are those of ``Encoding``, with one row of coordinates ``u`` for each row of conditions."""

    def train(self, u: Any, conditions: Any, seconds: float) -> Record: ...

    def log_prob(self, u: Any, conditions: Any) -> Any: ...

    def sample(self, conditions: Any) -> Any: ...


def measure(peer: Peer, study: Study, simulations: int, seconds: float) -> Record:
    """Only the peer's own training is timed: not simulating, encoding or scoring."""
    training, held_out, problem = study.simulations(simulations), study.held_out(), study.problem
    encoding = Encoding(problem, training)
    u, conditions = encoding.unconstrain(training)[0], encoding.conditions(training)
    with common.timed() as clock:
        record = peer.train(u, conditions, seconds)

    def log_q(values: Arrays) -> Any:
        u, log_jacobian = encoding.unconstrain(values)
        return peer.log_prob(u, encoding.conditions(values)) - log_jacobian

    record |= {"seconds": clock.cpu_seconds, "simulations": simulations, **scores.held_out_loss(log_q(held_out))}
    if problem.has_kl:
        data = scores.repeated(problem.data(head(held_out, study.budget.kl_sets)), _KL_DRAWS)
        drawn = data | encoding.constrain(peer.sample(encoding.conditions(data)))
        record["lower_bounds"] = scores.lower_bounds(problem.compile(), drawn, log_q(drawn), _KL_DRAWS)
    return record
