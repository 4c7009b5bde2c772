"""Supports, and their bijections from unconstrained space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.transforms import CorrCholeskyTransform

from sccnf.compiler.frontend.program import Expr, Support
from sccnf.elementary import exp
from sccnf.runtime.functions import LAST, cholesky, from_back, log_sigmoid, to_back

_TINY = 1e-300
_SUM_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Region:
    """A support whose bounds have been computed.

    Unconstrained coordinates are shaped like the value, except that a simplex has one fewer and a
    correlation matrix has a vector of them. Log Jacobians are of value by coordinate, and are not yet
    summed over the event, except for those two.
    """

    kind: str = "real"
    low: Tensor | None = None
    high: Tensor | None = None

    @staticmethod
    def of(support: Support, values: Mapping[Expr, Tensor]) -> "Region":
        low, high = (None if end is None else values[end] for end in (support.low, support.high))
        return Region(support.kind, low, high)

    def constrain(self, u: Tensor) -> Tensor:
        match self.kind:
            case "integer":
                return u
            case "simplex":
                return log_simplex(u).exp().clamp(min=_TINY)
            case "correlation_factor":
                return from_back(CorrCholeskyTransform()(to_back(u, 1)), 2)
            case "correlation":
                factor = CorrCholeskyTransform()(to_back(u, 1))
                return from_back(factor @ factor.mT, 2)
        u = _increasing(u) if self.kind == "ordered" else u
        if self.low is not None and self.high is not None:
            return torch.lerp(self.low, self.high, torch.sigmoid(u).clamp(_TINY, 1 - 2**-53))
        if self.low is not None:
            return self.low + exp(u).clamp(min=_TINY)
        return u if self.high is None else self.high - exp(-u).clamp(min=_TINY)

    def unconstrain(self, x: Tensor) -> Tensor:
        match self.kind:
            case "integer":
                return x
            case "simplex":
                return simplex_coordinates(x.clamp(min=_TINY).log())
            case "correlation_factor":
                return from_back(CorrCholeskyTransform().inv(to_back(x, 2)), 1)
            case "correlation":
                return from_back(CorrCholeskyTransform().inv(cholesky(to_back(x, 2))), 1)
        u = x if self.low is None and self.high is None else torch.zeros_like(x)
        if self.low is not None:
            u = u + (x - self.low).clamp(min=_TINY).log()
        if self.high is not None:
            u = u - (self.high - x).clamp(min=_TINY).log()
        if self.kind == "ordered":
            return torch.cat([u.narrow(LAST, 0, 1), u.diff(dim=LAST).clamp(min=_TINY).log()], LAST)
        return u

    def coordinates_in(self, wider: "Region", u: Tensor) -> Tensor:
        """The same values in the coordinates of a wider interval, without rounding them on the way."""
        u, total = _increasing(u) if self.kind == "ordered" else u, torch.zeros_like(u)
        log_width = None if self.low is None or self.high is None else (self.high - self.low).log()
        for sign, own, other in ((1, self.low, wider.low), (-1, self.high, wider.high)):
            if own is not None and other is not None:
                inside = sign * u if log_width is None else log_width + log_sigmoid(sign * u)
                total = total + sign * torch.logaddexp((sign * (own - other)).log(), inside)
        return total

    def log_jacobian(self, u: Tensor) -> Tensor:
        match self.kind:
            case "integer":
                return torch.zeros_like(u)
            case "simplex":
                return log_simplex(u).sum(LAST, keepdim=True)
            case "correlation" | "correlation_factor":
                transform = CorrCholeskyTransform()
                factor = transform(to_back(u, 1))
                total = transform.log_abs_det_jacobian(to_back(u, 1), factor)
                if self.kind == "correlation":
                    powers = torch.arange(factor.shape[-1] - 1, -1, -1, device=u.device)
                    total = total + (powers * factor.diagonal(0, -2, -1).log()).sum(-1)
                return total.unsqueeze(LAST)
            case "ordered":
                gaps = torch.cat([torch.zeros_like(u.narrow(LAST, 0, 1)), u[..., 1:, :, :]], LAST)
                return gaps + Region("real", self.low, self.high).log_jacobian(_increasing(u))
        if self.low is not None and self.high is not None:
            return (self.high - self.low).log() + 2 * log_sigmoid(u) - u
        return u if self.low is not None else torch.zeros_like(u) if self.high is None else -u

    def contains(self, x: Tensor, is_open: bool = False) -> Tensor:
        """Element by element. A fault of a whole vector or matrix marks all of its elements."""
        inside = x.isfinite()
        if self.low is not None:
            inside = inside & (x > self.low if is_open else x >= self.low)
        if self.high is not None:
            inside = inside & (x < self.high if is_open and self.kind == "real" else x <= self.high)
        match self.kind:
            case "integer":
                return inside & (x == x.floor())
            case "ordered":
                return inside & (x.diff(dim=LAST) >= 0).all(LAST, keepdim=True)
            case "simplex":
                return inside & ((x.sum(LAST, keepdim=True) - 1).abs() < _SUM_TOLERANCE)
            case "correlation" | "correlation_factor":
                factor = cholesky(to_back(x, 2)) if self.kind == "correlation" else to_back(x, 2)
                return inside & constraints.corr_cholesky.check(factor)[..., None, None, :, :]
        return inside

    def describe(self, low: float, high: float, is_open: bool) -> str:
        """In words, given the bounds of one element."""
        if self.kind in ("simplex", "correlation", "correlation_factor"):
            return {
                "simplex": "part of a positive vector that sums to 1",
                "correlation": "part of a correlation matrix",
                "correlation_factor": "part of the Cholesky factor of a correlation matrix",
            }[self.kind]
        noun = {"real": "a finite number", "integer": "a whole number", "ordered": "in rising order"}[self.kind]
        if math.isfinite(low) and math.isfinite(high):
            return f"{noun} {'strictly ' * is_open}between {low:g} and {high:g}"
        if math.isfinite(low):
            return f"{noun} above {low:g}" if is_open else f"{noun}, {low:g} or more"
        return f"{noun}, {high:g} or less" if math.isfinite(high) else noun


def log_simplex(u: Tensor) -> Tensor:
    """Stick breaking in log space, so that tiny components keep their size."""
    zero = torch.zeros_like(u.sum(LAST, keepdim=True))
    return torch.cat([log_sigmoid(u), zero], LAST) + torch.cat([zero, log_sigmoid(-u).cumsum(LAST)], LAST)


def simplex_coordinates(log_weights: Tensor) -> Tensor:
    rest = log_weights.flip(LAST).logcumsumexp(LAST).flip(LAST)
    return log_weights[..., :-1, :, :] - rest[..., 1:, :, :]


def _increasing(u: Tensor) -> Tensor:
    return torch.cat([u.narrow(LAST, 0, 1), u[..., 1:, :, :].exp()], LAST).cumsum(LAST)
