"""Logarithms of tail probabilities that stay accurate where the probabilities underflow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_MAX_TERMS = 20_000
_FLOOR = 1e-300


def log1mexp(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x <= 0."""
    x = x.clamp(max=0)
    return torch.where(x > -math.log(2), (-x.expm1()).log(), (-x.clamp(max=-0.5).exp()).log1p())


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def log_incomplete_beta(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """log I_x(a, b), given both x and y = 1 - x. The continued fraction is DLMF 8.17.22."""
    flipped = x > (a + 1) / (a + b + 2)
    a, b, x, y = (torch.where(flipped, other, own) for own, other in ((a, b), (b, a), (x, y), (y, x)))

    def term(n: int) -> tuple[Tensor, float]:
        m = n // 2
        top = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        return top * x / ((a + n - 1) * (a + n)), 1.0

    front = a * x.log() + b * y.log() - a.log() - log_beta(a, b)
    small = front - _continued_fraction(torch.ones_like(x), term).log()
    return torch.where(flipped, log1mexp(small), small)


def log_incomplete_gamma(a: Tensor, x: Tensor, upper: bool) -> Tensor:
    """log P(a, x), or log Q(a, x) if ``upper``. The continued fractions are DLMF 8.9.1 and Legendre's."""
    x = x.clamp(max=1e300)
    is_low = x < a + 1

    def term(n: int) -> tuple[Tensor, Tensor]:
        low_top = -(a + n // 2) * x if n % 2 else n // 2 * x
        return torch.where(is_low, low_top, n * (a - n)), torch.where(is_low, a + n, x - a + 2 * n + 1)

    small = a * x.log() - x - a.lgamma() - _continued_fraction(torch.where(is_low, a, x - a + 1), term).log()
    return torch.where(is_low == upper, log1mexp(small), small)


def _continued_fraction(first: Tensor, term: Callable[[int], tuple[Tensor, Tensor | float]]) -> Tensor:
    """first + a1 / (b1 + a2 / (b2 + ...)) by Lentz's method; NaN where it has not converged."""
    value, forward, backward = first, first, torch.zeros_like(first)
    for n in range(1, _MAX_TERMS):
        top, bottom = term(n)
        backward, forward = 1 / (bottom + top * backward + _FLOOR), bottom + top / forward + _FLOOR
        change = backward * forward
        value = value * change
        if n % 8 == 7:
            moving = (change - 1).abs() > 1e-13
        elif n % 8 == 0 and not (moving := moving | ((change - 1).abs() > 1e-13)).any():
            return value
    return value.masked_fill(moving, math.nan)
