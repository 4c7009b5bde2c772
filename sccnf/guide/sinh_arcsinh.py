"""Sinh-arcsinh layers: the closed form of du/dt = (s / w) tanh(w (u - m)) over one unit of time.

With a = w (u - m), sinh a grows by the factor exp(s): a' = asinh(exp(s) sinh a). The inverse has -s.
"""

from typing import Any

import torch
from torch import Tensor

from sccnf.backends.native.sinh_arcsinh import LINEAR_BEYOND, Move
from sccnf.guide.scaling import arcsinh


def _move(u: Tensor, m: Tensor, w: Tensor, growth: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The new u, then a, a' - a, sinh a and sinh a'."""
    a = ((u - m) * w).clamp_(-LINEAR_BEYOND, LINEAR_BEYOND)
    old = a.sinh()
    new = old * growth
    change = arcsinh(new).sub_(a)
    return torch.addcdiv(u, change, w), a, change, old, new


def apply_sinh_arcsinh(u: Tensor, m: Tensor, log_w: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Apply each layer along axis 1 of the parameters in turn. Returns the result and log du'/du."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in (u, m, log_w, s)):
        return _SinhArcsinh.apply(u, m, log_w, s)
    ratio, one = torch.ones_like(u), u.new_ones(())
    for layer in zip(m.unbind(1), log_w.exp().unbind(1), s.exp().unbind(1), strict=True):
        u, _, _, old, new = _move(u, *layer)
        ratio.mul_(torch.addcmul(one, old, old).div_(torch.addcmul(one, new, new)))  # cosh² a / cosh² a'
    return u, torch.add(s.sum(1), ratio.log(), alpha=0.5)


class _SinhArcsinh(torch.autograd.Function):
    """Written out, the gradient takes a few operations for all layers, where autograd takes thirty for each."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, m: Tensor, log_w: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        w, growth, kept, one = log_w.exp(), s.exp(), [], u.new_ones(())
        for layer in zip(m.unbind(1), w.unbind(1), growth.unbind(1), strict=True):
            u, *parts = _move(u, *layer)
            kept.append(parts)
        a, change, old, new = (torch.stack(parts, 1) for parts in zip(*kept, strict=True))
        old_sech, new_sech = torch.addcmul(one, old, old).rsqrt_(), torch.addcmul(one, new, new).rsqrt_()
        slopes = growth * new_sech / old_sech
        ctx.save_for_backward(slopes, w, a, change, old.mul_(old_sech), new.mul_(new_sech))
        return u, slopes.prod(1).log()

    @staticmethod
    def backward(ctx: Any, by_u: Tensor, by_log_slope: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        moves, by_log_slope = Move(*ctx.saved_tensors), by_log_slope.unsqueeze(1)
        by_a = moves.by_a(by_log_slope)
        chain = [by_u]
        for slope, direct in zip(moves.slope.unbind(1)[::-1], (by_a * moves.w).unbind(1)[::-1], strict=True):
            chain.append(torch.addcmul(direct, chain[-1], slope))
        stacked = torch.stack(chain[::-1], 1)
        before, after = stacked[:, :-1], stacked[:, 1:]
        return chain[-1], after - before, moves.by_log_w(after, by_a), moves.by_s(after, by_log_slope)
