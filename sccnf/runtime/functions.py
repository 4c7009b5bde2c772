"""Kernels of the compiler's primitives.

Every tensor in the runtime is float64 and has the program's axes first, then two more: draws and data
sets. Either has length 1 where the value does not vary along it. With the long axes last, each small
operation vectorises, and whatever depends on the data alone is computed once for all draws.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sccnf import elementary
from sccnf.compiler.frontend.primitives import PRIMITIVES

LAST = -3  # the program's last axis
_SHORT = 16


def to_back(x: Tensor, axes: int) -> Tensor:
    """Move the program's last ``axes`` behind draws and data sets, where torch expects an event."""
    return x.movedim((-2, -1), (-2 - axes, -1 - axes)) if axes else x


def from_back(x: Tensor, axes: int) -> Tensor:
    return x.movedim((-2 - axes, -1 - axes), (-2, -1)) if axes else x


def softplus(x: Tensor) -> Tensor:
    if x.requires_grad:  # the formula below has no proper slope at 0
        return torch.nn.functional.softplus(x, threshold=40)  # the default of 20 is too early for float64
    return elementary.log1p(elementary.exp(-x.abs())).add_(x.clamp(min=0))


def log_sigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)


def ndtr(x: Tensor) -> Tensor:
    return torch.erfc(x * -math.sqrt(0.5)) * 0.5  # torch's own is 0 from -9 down


def cholesky(matrix: Tensor) -> Tensor:
    """Of the last two axes; NaN for a matrix that is not symmetric and positive definite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    spread = matrix.diagonal(0, -2, -1).abs().sqrt()
    skewed = ((matrix - matrix.mT).abs() > 1e-6 * spread[..., None] * spread[..., None, :]).flatten(-2).any(-1)
    return factor.masked_fill(((failed != 0) | skewed)[..., None, None], math.nan)


def solve_lower(factor: Tensor, vector: Tensor) -> Tensor:
    """Forward substitution in the runtime's layout. Short vectors go element by element, for all draws at once."""
    if vector.shape[LAST] > _SHORT:
        if factor.shape[-2:] == (1, 1):
            solved = torch.linalg.solve_triangular(factor[..., 0, 0], vector.flatten(-2), upper=False)
            return solved.unflatten(-1, vector.shape[-2:])
        solved = torch.linalg.solve_triangular(to_back(factor, 2), to_back(vector, 1)[..., None], upper=False)
        return from_back(solved[..., 0], 1)
    parts = []
    for k, column in enumerate(factor.unbind(LAST)):
        parts.append(vector[..., :1, :, :] / column[..., k : k + 1, :, :])
        vector = vector[..., 1:, :, :] - column[..., k + 1 :, :, :] * parts[-1]
    return torch.cat(torch.broadcast_tensors(*parts), LAST)


def _inverse(matrix: Tensor) -> Tensor:
    inverse, failed = torch.linalg.inv_ex(matrix)
    return inverse.masked_fill((failed != 0)[..., None, None], math.nan)


def _on_matrices(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: from_back(function(to_back(x, 2).contiguous()), 2)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-2:] == (1, 1):
        return (left[..., 0, 0] @ right.flatten(-3)).unflatten(-1, right.shape[-3:])
    return torch.einsum("...ikds,...kjds->...ijds", left, right)


def _choose(candidates: Tensor, index: Tensor) -> Tensor:
    index = index.unsqueeze(LAST)
    exists = (index >= 0) & (index < candidates.shape[LAST]) & (index == index.floor())
    chosen = torch.take_along_dim(candidates, torch.where(exists, index, 0).long(), LAST)
    return torch.where(exists, chosen, math.nan).squeeze(LAST)


def _exprel(x: Tensor) -> Tensor:
    if not x.requires_grad:  # only 0 itself is then a problem
        nonzero = x.abs().clamp_(min=1e-300).copysign_(x)
        return elementary.expm1(nonzero).div_(nonzero)
    is_small = x.abs() < 1e-8
    safe = torch.where(is_small, 1.0, x)
    return torch.where(is_small, 1 + x / 2, safe.expm1() / safe)


def _as_number(predicate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: predicate(*operands).to(operands[0].dtype)


_PREDICATES: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "not_equal": torch.ne,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_not": torch.logical_not,
}

KERNELS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in PRIMITIVES if hasattr(torch, name)},
    **{name: getattr(torch.special, name) for name in PRIMITIVES if hasattr(torch.special, name)},
    **{name: _as_number(predicate) for name, predicate in _PREDICATES.items()},
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "sinh", "tanh")},
    "power": torch.pow,
    "mod": torch.remainder,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "exprel": _exprel,
    "log_expit": log_sigmoid,
    "softplus": softplus,
    "ndtr": ndtr,
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "sum": lambda x: x.sum(LAST),
    "prod": lambda x: x.prod(LAST),
    "mean": lambda x: x.mean(LAST),
    "max": lambda x: x.amax(LAST),
    "min": lambda x: x.amin(LAST),
    "var": lambda x: x.var(LAST, correction=0),
    "std": lambda x: x.std(LAST, correction=0),
    "logsumexp": lambda x: x.logsumexp(LAST),
    "cumsum": lambda x: x.cumsum(LAST),
    "cumprod": lambda x: x.cumprod(LAST),
    "softmax": lambda x: x.softmax(LAST),
    "log_softmax": lambda x: x.log_softmax(LAST),
    "sort": lambda x: x.sort(LAST).values,
    "matmul": _matmul,
    "cholesky": _on_matrices(cholesky),
    "inv": _on_matrices(_inverse),
    "expm": _on_matrices(lambda x: torch.linalg.matrix_exp(x.nan_to_num(0, 0, 0)) + 0 * x.sum((-2, -1), True)),
    "det": lambda x: torch.linalg.det(to_back(x, 2)),
    "choose": _choose,
}
