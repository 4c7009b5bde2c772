"""Convolutions, as a rearrangement into patches and a matrix product: their dependencies are then exact.

Arguments mean what they do in ``torch.nn.functional``, for one image without a batch axis. An image and
a filter may both leave out their channel axes.
"""

import math
from collections.abc import Callable

import numpy as np

from sccnf.compiler import arrays, limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.program import Expr, Ints

PerAxis = int | tuple[int, ...]


def correlate(
    rank: int,
    span: Span,
    input: Expr,
    weight: Expr,
    bias: Expr | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
) -> Expr:
    strides, paddings = _per_axis(stride, rank, 1, span), _per_axis(padding, rank, 0, span)

    def sources(axis: int, length: int, taps: int) -> Ints:
        outputs = _count((length + 2 * paddings[axis] - taps) // strides[axis] + 1, taps, span)
        return outputs * strides[axis] + np.arange(taps)[:, None] - paddings[axis]

    return _filter(rank, input, weight, bias, sources, span)


def correlate_transposed(
    rank: int,
    span: Span,
    input: Expr,
    weight: Expr,
    bias: Expr | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
) -> Expr:
    strides, paddings = _per_axis(stride, rank, 1, span), _per_axis(padding, rank, 0, span)
    extras = _per_axis(output_padding, rank, 0, span)

    def sources(axis: int, length: int, taps: int) -> Ints:
        outputs = _count((length - 1) * strides[axis] - 2 * paddings[axis] + taps + extras[axis], taps, span)
        source, between = np.divmod(outputs + paddings[axis] - np.arange(taps)[:, None], strides[axis])
        return np.where(between == 0, source, -1)

    weight = arrays.move_axis(weight, 0, 1) if len(weight.shape) == rank + 2 else weight
    return _filter(rank, input, weight, bias, sources, span)


def convolve(span: Span, a: Expr, v: Expr) -> Expr:
    """NumPy's full convolution of two vectors."""
    return correlate_transposed(1, span, a, v)


def _per_axis(setting: PerAxis, rank: int, least: int, span: Span) -> tuple[int, ...]:
    values = (setting,) * rank if isinstance(setting, int) else setting
    if len(values) != rank or min(values) < least:
        hint = f"give one number or {rank}; a stride is at least 1 and padding at least 0"
        raise CompileError(f"{setting} is not a valid stride or padding", span, hint)
    return values


def _count(outputs: int, taps: int, span: Span) -> Ints:
    if outputs < 1:
        raise CompileError("this convolution has no output", span, "use a smaller filter or other padding")
    limits.check_size((taps, outputs), span)
    return np.arange(outputs)


def _filter(
    rank: int, image: Expr, weight: Expr, bias: Expr | None, sources: Callable[[int, int, int], Ints], span: Span
) -> Expr:
    """``sources`` gives, along one axis, the pixel under each tap of each output."""
    plain = len(image.shape) == len(weight.shape) == rank
    if plain:
        image, weight = arrays.with_axes(image, rank + 1), arrays.with_axes(weight, rank + 2)
    if (len(image.shape), len(weight.shape)) != (rank + 1, rank + 2) or image.shape[0] != weight.shape[1]:
        raise CompileError(
            "the image and the filter of this convolution do not fit together",
            span,
            f"give the image one channel axis and the filter two before their {rank} of space, or neither any",
        )
    channels, *lengths = image.shape
    index = np.arange(channels).reshape(-1, *[1] * 2 * rank)
    inside = np.ones_like(index, dtype=bool)
    for axis, length in enumerate(lengths):
        source = sources(axis, length, weight.shape[2 + axis])
        source = np.expand_dims(source, [k for k in range(1 + 2 * rank) if k not in (1 + axis, 1 + rank + axis)])
        limits.check_size(np.broadcast_shapes(index.shape, source.shape), span)
        index, inside = index * length + source, inside & (source >= 0) & (source < length)

    outputs, size = index.shape[1 + rank :], math.prod(weight.shape[1:])
    patches = arrays.take([arrays.constant(0), image], np.where(inside, index + 1, 0).reshape(1, size, -1))
    result = arrays.matmul(arrays.reshape(weight, (weight.shape[0], size)), patches, span)
    if bias is not None:
        result = arrays.elementwise("add", [result, arrays.reshape(bias, (math.prod(bias.shape), 1))], span)
    return arrays.reshape(result, outputs if plain else (weight.shape[0], *outputs))
