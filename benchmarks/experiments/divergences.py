"""How far a guide is from the posterior, on held-out data sets, through the public interface.

With w = log p(z, x) - log q(z | x), the forward KL is w's mean under the posterior less log p(x), and the
backward KL is log p(x) less w's mean under q. A figure is the mean over data sets without the highest and
the lowest 5%, since a single draw far from a narrow posterior can cost a million nats.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import trim_mean
from torch import Tensor

import sccnf
from benchmarks.experiments.study import Run

Values = Mapping[str, Tensor]
HELD_OUT_SEED = 1234


def over_sets(values: Tensor) -> float:
    """The mean over data sets, without 5% at each end."""
    return float(trim_mean(values.cpu().numpy(), 0.05))


def log_weights(guide: sccnf.Guide, data: Values, draws: Values) -> Tensor:
    """w for ``draws`` shaped (sets, draws, ...); the result is (sets, draws)."""
    sets, count = next(iter(draws.values())).shape[:2]
    values = {name: x.cpu().repeat_interleave(count, 0) for name, x in data.items()}
    values |= {name: x.cpu().flatten(0, 1) for name, x in draws.items()}
    return (guide.model.log_prob(values) - guide.log_prob(values).cpu()).view(sets, count)


def own_log_weights(guide: sccnf.Guide, data: Values, draws: int) -> Tensor:
    """The log importance weights of the guide's own draws."""
    return log_weights(guide, data, guide.sample(data, draws, seed=0))


def symmetric_kl(guide: sccnf.Guide, simulated: Values, draws: int) -> float:
    """From simulations alone, since the evidence cancels."""
    truths = {name: simulated[name][:, None] for name in guide.model.result_names}
    return over_sets(log_weights(guide, simulated, truths)[:, 0] - own_log_weights(guide, simulated, draws).mean(1))


@dataclass(frozen=True)
class Reference:
    """Data sets with their evidence, and draws from their posteriors shaped (sets, draws, ...)."""

    data: Values
    log_evidence: Tensor
    draws: Values

    @staticmethod
    def checked(guide: sccnf.Guide, data: Values, ess: int, draws: int) -> "Reference":
        """By checked inference. A data set that gets no answer is left out."""
        result = guide.infer(data, ess=ess)
        is_ok = (result.summary["verdict"] == "ok").to_numpy(copy=True)
        if not is_ok.any():
            raise sccnf.SccnfError("no held-out data set got a checked answer, so there is nothing to compare with")
        chosen = np.random.default_rng(0).permutation(ess)[:draws]
        return Reference(
            {name: x[torch.tensor(is_ok)] for name, x in data.items()},
            torch.tensor(result.summary["log_evidence"].to_numpy()[is_ok]),
            {name: torch.tensor(x[is_ok][:, chosen]) for name, x in result.draws.items()},
        )

    def compare(self, guide: sccnf.Guide, draws: int) -> Run:
        """The three divergences, and the effective share of ``draws`` draws."""
        own = own_log_weights(guide, self.data, draws)
        forward = log_weights(guide, self.data, self.draws).mean(1) - self.log_evidence
        backward = self.log_evidence - own.mean(1)
        return {
            "forward KL": over_sets(forward),
            "backward KL": over_sets(backward),
            "symmetric KL": over_sets(forward + backward),
            "untrimmed": float((forward + backward).mean()),
            "ESS": over_sets((1 / own.softmax(1).square().sum(1)).nan_to_num(0) / draws),
        }
