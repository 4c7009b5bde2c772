"""Forward, backward and symmetric KL.

With w = log p(z, x) - log q(z | x), a simulated z and draws z' from q, the forward KL is E w(z) - log p(x)
and the backward KL is log p(x) - E w(z'). The evidence cancels in their sum.

Both gradients come from comparing p with q on the few points z, z'₁ … z'ₖ of each data set, each normalised
over those points. With the draws fresh, these are the true gradients up to a factor, with the other points
as a baseline. They vanish point by point as q reaches p, so the noise dies out with the error. They need
no gradient of the model, and stay consistent when the draws are a few steps old.
"""

import torch
from torch import Tensor

_WORST_LOG_RATIO = 3.0
_OVERLAP_POWER = 8


def forward_loss(log_q: Tensor) -> Tensor:
    """Plain maximum likelihood, for when there are no draws. One row far in a tail must not rule a batch."""
    loss = -log_q[0]
    typical = loss.detach().median()
    return (loss / ((loss.detach() - typical) / 20).clamp(min=1)).mean()


def contrastive_loss(log_q: Tensor, log_p: Tensor, log_proposal: Tensor, objective: str) -> Tensor:
    """Arguments are (1 + draws, sets), the simulated point first. ``log_proposal`` is log q when drawn."""
    with torch.no_grad():
        target, moved = log_p - log_proposal, log_q - log_proposal
        slope = torch.zeros_like(log_q)
        if objective != "backward":
            # The baseline helps only as far as q and p overlap. And stale draws that q has since left must
            # not be pushed down further, or q runs away from them all.
            shares, wanted = moved.softmax(0), target.softmax(0)
            overlap = (shares * wanted).nan_to_num(0).sqrt().sum(0).mean() ** _OVERLAP_POWER
            slope += (overlap * moved[1:].exp().mean(0).clamp(max=1) * shares - wanted) / (1 - overlap / len(log_q))
            slope[0] /= ((log_q[1:].mean(0) - log_q[0]) / 20).clamp(min=1)
        if objective != "forward":
            # A draw with no density at all counts as merely very bad, so the loss stays finite.
            shares, error = moved[1:].softmax(0), (log_q - log_p)[1:].nan_to_num(1e30, 1e30)
            error = (error - error.amin(0)).clamp(max=_WORST_LOG_RATIO)
            slope[1:] += shares * (error - (shares * error).sum(0)) * len(error) / (len(error) - 1)
    return (slope.nan_to_num(0) * log_q).sum(0).mean()


def trimmed_mean(values: Tensor, share: float = 0.02) -> float:
    """Heavy tails and data that cut the support make single terms wild or infinite."""
    ordered = values.flatten().nan_to_num(50, 50, -50).clamp(-1e6, 1e6).sort().values
    cut = int(share * len(ordered))
    return float(ordered[cut : len(ordered) - cut].mean())
