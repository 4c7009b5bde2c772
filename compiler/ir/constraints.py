"""Supports, and their bijections from unconstrained space. They are those of Stan's reference manual."""

import math
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Const, apply, lift, zeros
from sccnf.compiler.ir.functions import exp, log, log_expit, maximum, where
from sccnf.compiler.ir.matrices import Algebra, diagonal

_TINY = 1e-300  # keeps a value off its bound
_SUM_TOLERANCE = 1e-6  # data that are printed to six digits still count as a simplex or a correlation matrix
_CORRELATIONS = ("correlation", "correlation_factor")


@dataclass(frozen=True)
class Constraint:
    """A support whose bounds have been computed.

    Unconstrained coordinates are shaped like the value, except that a simplex has one fewer and a
    correlation matrix has a vector of them.
    """

    algebra: Algebra
    kind: str = "real"
    low: Array | None = None
    high: Array | None = None

    def constrain(self, u: Array) -> Array:
        """The value that has the coordinates ``u``."""
        if self.kind == "integer":
            return u
        if self.kind == "simplex":
            return maximum(exp(log_simplex(u)), _TINY)
        if self.kind in _CORRELATIONS:
            factor = _correlation_factor(u)
            return self.algebra.matmul(factor, factor.transposed()) if self.kind == "correlation" else factor
        u = self._increasing(u)
        if self.low is not None and self.high is not None:
            # From the nearer end, so that a value close to a bound keeps its distance from it.
            gap = (self.high - self.low) * maximum(fn.expit(where(u < 0, u, -u)), where(u < 0, _TINY, 2**-53))
            return where(u < 0, self.low + gap, self.high - gap)
        if self.low is not None:
            return self.low + maximum(exp(u), _TINY)
        return u if self.high is None else self.high - maximum(exp(-u), _TINY)

    def unconstrain(self, x: Array) -> Array:
        """The inverse of ``constrain``."""
        if self.kind == "integer":
            return x
        if self.kind == "simplex":
            return simplex_coordinates(log(maximum(x, _TINY)))
        if self.kind in _CORRELATIONS:
            factor = self._factor(x)
            rows, columns = np.tril_indices(x.shape[-1], -1)
            remaining = fn.cumsum(fn.square(factor[..., ::-1]))[..., ::-1]
            return apply("arctanh", factor[..., rows, columns] / fn.sqrt(remaining[..., rows, columns]))
        u = x if self.low is None and self.high is None else lift(0)
        if self.low is not None:
            u = u + log(maximum(x - self.low, _TINY))
        if self.high is not None:
            u = u - log(maximum(self.high - x, _TINY))
        if self.kind == "ordered":
            return fn.concatenate([u[..., :1], log(maximum(u[..., 1:] - u[..., :-1], _TINY))])
        return u

    def coordinates_in(self, wider: "Constraint", u: Array) -> Array:
        """The same values in the coordinates of a wider interval, without rounding them on the way."""
        u, total = self._increasing(u), lift(0)
        for sign, own, other in ((1, self.low, wider.low), (-1, self.high, wider.high)):
            if own is not None and other is not None:
                inside = sign * u
                if self.low is not None and self.high is not None:
                    inside = log(self.high - self.low) + log_expit(inside)
                total = total + sign * fn.logaddexp(log(sign * (own - other)), inside)
        return total

    def log_jacobian(self, u: Array) -> Array:
        """Terms, shaped like ``u`` or broadcasting to it, that add up to log |d value / d u|."""
        if self.kind == "integer":
            return lift(0)
        if self.kind == "simplex":  # a break's log Jacobian is that of its share, plus the log of all that is left
            return log_expit(u) + log_expit(-u) * np.arange(u.shape[-1], 0, -1)
        if self.kind in _CORRELATIONS:
            size = correlation_size(u)
            rows, columns = np.tril_indices(size, -1)
            last = size - 1 if self.kind == "correlation" else rows
            return log_sech_squared(u) * ((last - columns + 1) / 2)
        gaps = where(np.arange(u.shape[-1]) > 0, u, 0) if self.kind == "ordered" else lift(0)
        u = self._increasing(u)
        if self.low is not None and self.high is not None:
            return gaps + log(self.high - self.low) + (2 * log_expit(u) - u)
        if self.low is not None:
            return gaps + u
        return gaps if self.high is None else gaps - u

    def contains(self, x: Array, is_open: bool = False) -> Array:
        """Element by element. A fault of a whole vector or matrix marks all of its elements."""
        inside = fn.isfinite(x)
        if self.low is not None:
            inside = inside & (x > self.low if is_open else x >= self.low)
        if self.high is not None:
            inside = inside & (x < self.high if is_open and self.kind == "real" else x <= self.high)
        if self.kind == "integer":
            return inside & x.equals(fn.floor(x))
        if self.kind == "ordered":
            return inside & fn.all_of(x[..., 1:] >= x[..., :-1])[..., None]
        if self.kind == "simplex":
            return inside & (abs(x.sum() - 1) < _SUM_TOLERANCE)[..., None]
        if self.kind in _CORRELATIONS:
            factor = self._factor(x)
            is_unit = abs(fn.sqrt(fn.square(factor).sum()) - 1) < _SUM_TOLERANCE * x.shape[-1]
            is_factor = fn.all_of(is_unit & (diagonal(factor) > 0)) & is_lower_triangular(factor)
            return inside & is_factor[..., None, None]
        return inside

    def _increasing(self, u: Array) -> Array:
        if self.kind != "ordered":
            return u
        return fn.cumsum(fn.concatenate([u[..., :1], exp(u[..., 1:])]))

    def _factor(self, x: Array) -> Array:
        return self.algebra.cholesky(x) if self.kind == "correlation" else x


def is_lower_triangular(matrix: Array) -> Array:
    rows, columns = np.triu_indices(matrix.shape[-1], 1)
    return fn.all_of(matrix[..., rows, columns].equals(0))


def log_simplex(u: Array) -> Array:
    """Stick breaking in log space, so that tiny components keep their size."""
    logs = zeros((*u.shape[:-1], u.shape[-1] + 1))
    logs[..., :-1].add(log_expit(u))
    logs[..., 1:].add(fn.cumsum(log_expit(-u)))
    return logs


def simplex_coordinates(log_weights: Array) -> Array:
    """The inverse of ``log_simplex``. The weights need not sum to 1."""
    rest = fn.scan(fn.logaddexp, log_weights[..., ::-1])[..., ::-1]
    return log_weights[..., :-1] - rest[..., 1:]


def correlation_size(u: Array) -> int:
    """The side of the correlation matrix that has these coordinates."""
    return (1 + math.isqrt(1 + 8 * u.shape[-1])) // 2


def log_sech_squared(u: Array) -> Array:
    """log(1 - tanh² u), without cancellation."""
    return 2 * (math.log(2) - u + log_expit(2 * u))


def _correlation_factor(u: Array) -> Array:
    """tanh u are canonical partial correlations: each takes that share of what is left of its row's unit length."""
    size = correlation_size(u)
    rows, columns = np.tril_indices(size, -1)
    partial, log_left = zeros((*u.shape[:-1], size, size)), zeros((*u.shape[:-1], size, size))
    partial[..., rows, columns].add(fn.tanh(u))
    log_left[..., rows, columns + 1].add(log_sech_squared(u))
    return ((partial + Const(np.eye(size))) * exp(0.5 * fn.cumsum(log_left))).stored()
