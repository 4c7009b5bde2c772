"""Rounding weights to a few bits, to see how much error a field tolerates."""

from torch import Tensor


def quantise(weight: Tensor, bits: int) -> Tensor:
    """Round to 2^bits evenly spaced values that span the tensor's range and include 0."""
    low, high, top = weight.min(), weight.max(), 2**bits - 1
    if low == high:
        return weight.clone()
    low, high = low.clamp(max=0), high.clamp(min=0)
    spacing = (high - low) / top
    zero = (-low / spacing).clamp(0, top).floor()
    return spacing * ((zero + weight / spacing).clamp(0, top).round() - zero)
