"""Two functions that flows spend much of their time in.

torch sends its own `exp` and `tanh` to MKL, which on processors other than Intel's is four to eight times
slower than torch's `exp2` and `sigmoid`.
"""

import math

import torch
from torch import Tensor


def exp(x: Tensor) -> Tensor:
    return torch.exp2(x * math.log2(math.e))


def tanh(x: Tensor) -> Tensor:
    return torch.sigmoid(x + x) * 2 - 1
