"""Forward, backward and symmetric KL.

With w = log p(z, x) - log q(z | x), a simulated z and draws z' from q, the forward KL is E w(z) - log p(x)
and the backward KL is log p(x) - E w(z'). The evidence cancels in their sum.

The symmetric KL's gradient comes from comparing p with q on the few points z, z'₁ … z'ₖ of each data set,
each normalised over those points. With the draws fresh, that is the true gradient, with the other points as a
baseline. It vanishes point by point as q reaches p, so the noise dies out with the error. It needs no
gradient of the model, and stays consistent when the draws are a few steps old.

That needs z to hold q in place. The backward KL alone would let q collapse onto its best draws, so it
differentiates through fresh draws and the model instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_WORST_LOG_RATIO = 3.0  # more lowers the backward KL further, but at the cost of the forward one
_OVERLAP_POWER = 8
_EDGE_PENALTY = 10.0


def forward_loss(log_q: Tensor) -> Tensor:
    """Plain maximum likelihood, for when there are no draws. One row far in a tail must not rule a batch."""
    loss = -log_q[0]
    typical = loss.detach().median()
    return (loss / ((loss.detach() - typical) / 20).clamp(min=1)).mean()


def contrastive_loss(log_q: Tensor, log_p: Tensor, log_proposal: Tensor, objective: str) -> Tensor:
    """Arguments are (1 + draws, sets), the simulated point first. ``log_proposal`` is log q when drawn."""
    with torch.no_grad():
        target, moved = log_p - log_proposal, log_q - log_proposal
        # The baseline helps only as far as q and p overlap. And stale draws that q has since left must
        # not be pushed down further, or q runs away from them all.
        q_weights, p_weights = moved.softmax(0), target.softmax(0)
        freshness = moved[1:].exp().mean(0).clamp(max=1)
        overlap = (q_weights * p_weights).nan_to_num(0).sqrt().sum(0).mean() ** _OVERLAP_POWER
        slope = (overlap * freshness * q_weights - p_weights) / (1 - overlap / len(log_q))
        slope[0] /= ((log_q[1:].mean(0) - log_q[0]) / 20).clamp(min=1)
        if objective == "symmetric":
            # A draw with no density at all counts as merely very bad, so the loss stays finite.
            weights, error = moved[1:].softmax(0), (log_q - log_p)[1:].nan_to_num(1e30, 1e30)
            error = (error - error.amin(0)).clamp(max=_WORST_LOG_RATIO)
            slope[1:] += freshness * weights * (error - (weights * error).sum(0)) * len(error) / (len(error) - 1)
    return (slope.nan_to_num(0) * log_q).sum(0).mean()


def backward_loss(log_q: Tensor, log_p: Tensor, log_q_in_place: Callable[[], Tensor]) -> Tensor:
    """For draws that move with the weights. ``log_q_in_place`` gives log q with the draws held still."""
    is_possible = (log_q - log_p).isfinite()
    loss = torch.where(is_possible, log_q - log_p, 0).mean()
    if is_possible.all():
        return loss
    # No slope leads back from where the density is zero, so such draws are made less likely instead.
    penalty = _EDGE_PENALTY * (~is_possible).to(log_q.dtype)
    return loss + ((penalty - penalty.mean()) * log_q_in_place()).mean()


def trimmed_mean(values: Tensor, share: float = 0.02) -> float:
    """Heavy tails and data that cut the support make single terms wild or infinite."""
    ordered = values.flatten().nan_to_num(50, 50, -50).clamp(-1e6, 1e6).sort().values
    cut = int(share * len(ordered))
    return float(ordered[cut : len(ordered) - cut].mean())
