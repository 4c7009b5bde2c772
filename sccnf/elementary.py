"""Elementary functions, each from the library that is fastest for its argument.

torch sends these to MKL, which leaves AVX-512 unused on processors other than Intel's. NumPy's are three
to five times faster there, and agree to rounding. They serve large CPU tensors that need no gradient.
"""

import math
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_IS_NUMPY_VECTORISED = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _fastest(
    in_torch: Callable[[Tensor], Tensor], in_numpy: np.ufunc, fewest: int = 4096
) -> Callable[[Tensor], Tensor]:
    """With ``fewest`` elements, crossing over starts to pay."""

    def function(x: Tensor) -> Tensor:
        if x.numel() < fewest or not x.is_cpu or (x.requires_grad and torch.is_grad_enabled()):
            return in_torch(x)
        with np.errstate(all="ignore"):
            return torch.from_numpy(in_numpy(x.detach().numpy()))

    return function if _IS_NUMPY_VECTORISED else in_torch


def _asinh_by_logarithm(x: Tensor) -> Tensor:
    size = x.abs()
    return torch.copysign((size + (size * size + 1).sqrt()).log(), x)


def rough_exp(x: Tensor) -> Tensor:
    """For networks: faster still, with or without a gradient, but it loses a digit for large arguments."""
    return torch.exp2(x * math.log2(math.e))


exp, expm1 = _fastest(torch.exp, np.exp), _fastest(torch.expm1, np.expm1)
log, log1p = _fastest(torch.log, np.log), _fastest(torch.log1p, np.log1p)
sinh, tanh = _fastest(torch.sinh, np.sinh), _fastest(torch.tanh, np.tanh)
#: Exact to an absolute rounding error, for sizes up to 1e15. torch's own is not vectorised.
rough_asinh = _fastest(_asinh_by_logarithm, np.arcsinh, fewest=2)
