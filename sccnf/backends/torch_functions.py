"""The IR's scalar and matrix functions in torch. Tensors end in the axes of draws and data sets."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.frontend.primitives import PRIMITIVES

_LINEAR = ("add", "subtract", "negative")
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, filling with zeros."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def _mixed(bits: Tensor) -> Tensor:
    """The finaliser of SplitMix64 (Steele et al. 2014)."""
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def uniform(seed: Tensor, counter: Tensor) -> Tensor:
    """A random number strictly between 0 and 1 that depends only on the bits of two float64s, as in native code."""
    bits = _mixed(_mixed(seed.detach().view(torch.int64) + _GOLDEN_RATIO) ^ counter.detach().view(torch.int64))
    return (_shifted(bits, 12).double() + 0.5) * 2.0**-52


def _softplus(x: Tensor) -> Tensor:
    return torch.nn.functional.softplus(x, threshold=40)  # the default of 20 is too early for float64


def _exprel(x: Tensor) -> Tensor:
    is_small = x.abs() < 1e-8
    safe = torch.where(is_small, 1.0, x)
    return torch.where(is_small, 1 + x / 2, torch.where(x == math.inf, x, safe.expm1() / safe))


def _times(a: Tensor, b: Tensor) -> Tensor:
    product = a * b
    if product.is_cpu and not product.sum().isnan():
        return product
    return torch.where((a == 0) | (b == 0), 0.0, product)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Most conditions are guards that hold everywhere. A CPU finds that out sooner than it selects."""
    if condition.is_cpu and not (a.requires_grad or b.requires_grad):
        count = int(condition.count_nonzero())
        if count in (0, condition.numel()):
            return a if count else b
    return torch.where(condition.bool(), a, b)


_SCALAR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in PRIMITIVES if hasattr(torch, name)},
    **{name: getattr(torch.special, name) for name in PRIMITIVES if hasattr(torch.special, name)},
    "equal": torch.eq,
    "power": torch.pow,
    "mod": torch.remainder,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "exprel": _exprel,
    "log_expit": lambda x: -_softplus(-x),
    "softplus": _softplus,
    "ndtr": lambda x: 0.5 * torch.erfc(x * -math.sqrt(0.5)),  # torch's own is 0 from -9 down
    "trigamma": lambda x: torch.special.polygamma(1, x),
    "times": _times,
    "stop_gradient": Tensor.detach,
    "uniform": uniform,
}


def call_scalar(name: str, operands: Sequence[Tensor]) -> Tensor:
    """Conditions stay boolean until arithmetic needs them."""
    if name == "where":
        return _where(operands[0], operands[1].double(), operands[2].double())
    if name.startswith("logical_"):
        return _SCALAR_FUNCTIONS[name](*operands)
    function, numbers = _SCALAR_FUNCTIONS[name], [x.double() for x in operands]
    if name in _LINEAR or not torch.is_grad_enabled() or not any(x.requires_grad for x in numbers):
        return function(*numbers)
    return _without_stray_nan(function, numbers)


def _without_stray_nan(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """A term that the result does not use, as on the other side of a `where`, adds 0 to autograd's gradient.

    Torch would multiply that 0 by the term's own derivative, which may be infinite or NaN.
    """
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    views, is_unused = [x.expand(shape) for x in operands], list[Tensor]()

    def note(gradient: Tensor | None) -> None:
        is_unused[:] = [] if gradient is None else [gradient == 0]

    def mend(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.masked_fill(is_unused[0] & gradient.isnan(), 0)

    result = function(*views)
    if result.requires_grad:
        result.register_hook(note)
        for view in views:
            if view.requires_grad:
                view.register_hook(mend)
    return result


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-2:] == (1, 1):  # one product for all draws and data sets
        return (left[..., 0, 0] @ right.flatten(-3)).unflatten(-1, right.shape[-3:])
    if len(left) == 1 and left.shape[-2] == 1:  # one for each data set, with all else as its columns
        columns = right.permute(4, 1, 0, 2, 3)
        product = left[0, :, :, 0].permute(2, 0, 1).contiguous() @ columns.flatten(2).contiguous()
        return product.unflatten(2, columns.shape[2:]).permute(2, 1, 3, 4, 0)
    return _on_matrices(torch.matmul)(left, right)


def _solve_lower(factor: Tensor, right: Tensor) -> Tensor:
    if factor.shape[-2:] == (1, 1):
        solved = torch.linalg.solve_triangular(factor[..., 0, 0], right.flatten(-3), upper=False)
        return solved.unflatten(-1, right.shape[-3:])
    return _on_matrices(lambda a, b: torch.linalg.solve_triangular(a, b, upper=False))(factor, right)


def _on_matrices(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch wants the axes of a matrix last."""

    def moved(*operands: Tensor) -> Tensor:
        return function(*(x.movedim((1, 2), (-2, -1)).contiguous() for x in operands)).movedim((-2, -1), (1, 2))

    return moved


def _undefined_on_failure(result: Tensor, failed: Tensor) -> Tensor:
    return result.masked_fill((failed != 0)[..., None, None], math.nan)


def _expm(matrix: Tensor) -> Tensor:
    return torch.linalg.matrix_exp(matrix.nan_to_num(0, 0, 0)) + 0 * matrix.sum((-2, -1), keepdim=True)


#: Operands and results are (items, rows, columns, draws, sets).
MATRIX_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "solve_lower": _solve_lower,
    "cholesky": _on_matrices(lambda x: _undefined_on_failure(*torch.linalg.cholesky_ex(x))),
    "inv": _on_matrices(lambda x: _undefined_on_failure(*torch.linalg.inv_ex(x))),
    "det": _on_matrices(lambda x: torch.linalg.det(x)[..., None, None]),
    "expm": _on_matrices(_expm),
    "argsort": lambda x: x.argsort(dim=2, stable=True).double(),
}
