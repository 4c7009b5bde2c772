"""The closed form of du/dt = (s / w) tanh(w (u - m)) over one unit of time.

With a = w (u - m), sinh a grows by the factor exp(s): a' = asinh(exp(s) sinh a). The inverse has -s.
"""

from typing import Any

import torch
from torch import Tensor

from sccnf.cnf.activations import exp, tanh

_LINEAR_BEYOND = 15.0  # out there the map is a pure shift, to within 1e-9


def _move(u: Tensor, m: Tensor, w: Tensor, growth: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The new u and du'/du, then a, a' - a and sinh a' / cosh a' for the gradient."""
    a = ((u - m) * w).clamp_(-_LINEAR_BEYOND, _LINEAR_BEYOND)
    rising = exp(a)
    falling = growth / rising
    rising = rising.mul_(growth)
    twice_sinh = rising - falling
    twice_cosh = (twice_sinh * twice_sinh).add_(4).sqrt_()
    change = twice_sinh.abs().add_(twice_cosh).mul_(0.5).log_().copysign_(a).sub_(a)
    return (torch.addcdiv(u, change, w), rising.add_(falling).div_(twice_cosh), a, change, twice_sinh.div_(twice_cosh))


def apply_triples(u: Tensor, m: Tensor, log_w: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Apply each triple along axis 1 of the parameters in turn. Returns the result and log du'/du."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in (u, m, log_w, s)):
        return _Triples.apply(u, m, log_w, s)
    slope = torch.ones_like(u)
    for triple in zip(m.unbind(1), exp(log_w).unbind(1), exp(s).unbind(1), strict=True):
        u, step_slope = _move(u, *triple)[:2]
        slope = slope.mul_(step_slope)
    return u, slope.log_()


class _Triples(torch.autograd.Function):
    """Written out, the gradient takes a few operations for all triples, where autograd takes thirty for each."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, m: Tensor, log_w: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        w, kept = exp(log_w), []
        for triple in zip(m.unbind(1), w.unbind(1), exp(s).unbind(1), strict=True):
            u, *parts = _move(u, *triple)
            kept.append(parts)
        slopes, *rest = (torch.stack(parts, 1) for parts in zip(*kept, strict=True))
        ctx.save_for_backward(w, slopes, *rest)
        return u, slopes.prod(1).log()

    @staticmethod
    def backward(ctx: Any, by_u: Tensor, by_log_slope: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        w, slopes, a, change, new_tanh = ctx.saved_tensors
        by_log_slope = by_log_slope.unsqueeze(1)
        by_a = (tanh(a) - slopes * new_tanh) * by_log_slope
        chain = [by_u]
        for slope, direct in zip(slopes.unbind(1)[::-1], (by_a * w).unbind(1)[::-1], strict=True):
            chain.append(torch.addcmul(direct, chain[-1], slope))
        stacked = torch.stack(chain[::-1], 1)
        before, after = stacked[:, :-1], stacked[:, 1:]
        per_w = after / w
        by_log_w = per_w * ((slopes - 1) * a - change) + by_a * a
        return (chain[-1], after - before, by_log_w, per_w * new_tanh + (1 - new_tanh * new_tanh) * by_log_slope)
