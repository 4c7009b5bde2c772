"""The perturbation kernel that all methods share, and its exact posterior over a finite set of points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value for each row, or one for all, so that it broadcasts against ``like``."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def row_norm(x: Tensor) -> Tensor:
    """The Euclidean norm of each row, shaped to broadcast against ``x``."""
    return per_row(x.flatten(1).norm(dim=1), x)


@dataclass(frozen=True)
class Kernel:
    """x = y + σ n / √G, with n ~ Normal(0, I) and G ~ Gamma(D/2, rate D/2).

    This Student-t is the PFGM++ kernel (|x - y|² + r²)^(-(N + D)/2) at r = σ√D. With D = 1 extra
    dimension it is the Poisson kernel of PFGM, and with D = ∞ it is Gaussian.
    """

    extra_dims: float = math.inf

    @property
    def is_gaussian(self) -> bool:
        return self.extra_dims == math.inf

    def noise(self, like: Tensor) -> Tensor:
        """Draw (x - y) / σ for each row of ``like``."""
        normal = torch.randn_like(like)
        if self.is_gaussian:
            return normal
        half = like.new_full((len(like),), self.extra_dims / 2, dtype=torch.float64)
        mixing = torch.distributions.Gamma(half, half, validate_args=False).sample()
        return normal * per_row(mixing.rsqrt(), like).to(like.dtype)

    def log_density(self, squared_distance: Tensor, sigma: Tensor, dims: int) -> Tensor:
        """log p_σ(x | y) from |x - y|², in float64."""
        n, d, variance = dims, self.extra_dims, sigma.double().square()
        if self.is_gaussian:
            return squared_distance.double() / (-2 * variance) - n / 2 * (2 * math.pi * variance).log()
        constant = math.lgamma((n + d) / 2) - math.lgamma(d / 2) - n / 2 * (math.pi * d * variance).log()
        return constant - (n + d) / 2 * (squared_distance.double() / (d * variance)).log1p()

    def posterior_mean(
        self, x: Tensor, points: Tensor, sigma: Tensor, alpha: Tensor | None = None, allowed: Tensor | None = None
    ) -> Tensor:
        """E[y | x] in float64, when x = α y + σ·noise and y is one of ``points``: the Stable Target Field.

        Args:
            x: Shape ``(rows, ...)``.
            points: Shape ``(points, ...)``.
            sigma: One for each row, or one for all; so is ``alpha``, which is 1 if left out.
            allowed: Which points each row may have come from, shape ``(rows, points)``.
        """
        # In float32 this expansion of |x - αy|² would move the logits by about 100 at the lowest noise.
        rows, y = x.flatten(1).double(), points.flatten(1).double()
        a = 1.0 if alpha is None else per_row(alpha, rows).double()
        squares = (rows.square().sum(1, keepdim=True) + a * a * y.square().sum(1)).addmm_(-2 * a * rows, y.T)
        logits = self.log_density(squares.clamp_(min=0), per_row(sigma, rows), y.shape[1])
        if allowed is not None:
            logits = logits.masked_fill_(~allowed, -math.inf)
        return (logits.softmax(1) @ y).view(x.shape)
