"""Convolutions, as a rearrangement and a matrix product: their dependencies are then exact.

Arguments mean what they do in ``torch.nn.functional``, for one image without a batch axis. An image and
a filter may both leave out their channel axes.
"""

import math

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend import arrays
from sccnf.compiler.frontend.program import Expr, Ints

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
    """Lay out the patch under each output, and multiply these by the filter."""
    strides, paddings = _per_axis(stride, rank, 1, span), _per_axis(padding, rank, 0, span)
    image, filters = _with_channels(rank, input, weight, 1, span)
    channels, *lengths = image.shape
    index = np.arange(channels).reshape(-1, *[1] * 2 * rank)
    inside = np.ones_like(index, dtype=bool)
    for axis, (length, taps) in enumerate(zip(lengths, filters.shape[2:], strict=True)):
        outputs = _count((length + 2 * paddings[axis] - taps) // strides[axis] + 1, taps, span)
        source = _along(axis, outputs * strides[axis] + np.arange(taps)[:, None] - paddings[axis], index, span)
        index, inside = index * length + source, inside & (source >= 0) & (source < length)

    size = math.prod(filters.shape[1:])
    patches = arrays.take([arrays.constant(0), image], np.where(inside, index + 1, 0).reshape(1, size, -1))
    result = arrays.matmul(arrays.reshape(filters, (filters.shape[0], size)), patches, span)
    return _finish(result, bias, index.shape[1 + rank :], len(input.shape) > rank, span)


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
    """Multiply each pixel by each tap, and add up the few products that land on each output."""
    strides, paddings = _per_axis(stride, rank, 1, span), _per_axis(padding, rank, 0, span)
    extras = _per_axis(output_padding, rank, 0, span)
    image, filters = _with_channels(rank, input, weight, 0, span)
    (channels, *lengths), out_channels = image.shape, filters.shape[1]
    tap_index = np.arange(out_channels).reshape(-1, *[1] * 2 * rank)
    pixel_index, inside = np.zeros_like(tap_index), np.ones_like(tap_index, dtype=bool)
    for axis, (length, taps) in enumerate(zip(lengths, filters.shape[2:], strict=True)):
        outputs = _count((length - 1) * strides[axis] - 2 * paddings[axis] + taps + extras[axis], taps, span)
        source, between = np.divmod(outputs + paddings[axis] - np.arange(taps)[:, None], strides[axis])
        lands = (between == 0) & (source >= 0) & (source < length)
        tap = np.argsort(~lands, 0, stable=True)[: max(1, lands.sum(0).max())]
        tap, source, lands = (
            _along(axis, x, tap_index, span) for x in (tap, *(np.take_along_axis(x, tap, 0) for x in (source, lands)))
        )
        tap_index, pixel_index, inside = tap_index * taps + tap, pixel_index * length + source, inside & lands

    pixels, shape = math.prod(lengths), tap_index.shape[1 + rank :]
    by_tap = arrays.move_axis(arrays.reshape(filters, (channels, math.prod(filters.shape[1:]))), 0, 1)
    products = arrays.matmul(by_tap, arrays.reshape(image, (channels, pixels)), span)
    index = np.where(inside, tap_index * pixels + pixel_index + 1, 0).reshape(1, out_channels, -1, math.prod(shape))
    result = arrays.along_axis("sum", arrays.take([arrays.constant(0), products], index.swapaxes(2, 3)), -1, span)
    return _finish(result, bias, shape, len(input.shape) > rank, span)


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


def _with_channels(rank: int, image: Expr, weight: Expr, read_axis: int, span: Span) -> tuple[Expr, Expr]:
    """``read_axis`` is the filter's axis for the image's channels."""
    if len(image.shape) == len(weight.shape) == rank:
        image, weight = arrays.with_axes(image, rank + 1), arrays.with_axes(weight, rank + 2)
    if (len(image.shape), len(weight.shape)) != (rank + 1, rank + 2) or image.shape[0] != weight.shape[read_axis]:
        raise CompileError(
            "the image and the filter of this convolution do not fit together",
            span,
            f"give the image one channel axis and the filter two before their {rank} of space, or neither any",
        )
    return image, weight


def _along(axis: int, table: np.ndarray, index: Ints, span: Span) -> np.ndarray:
    """Place one axis's (taps, outputs) table among the axes of ``index``: channels, all taps, all outputs."""
    rank = index.ndim // 2
    table = np.expand_dims(table, [k for k in range(index.ndim) if k not in (1 + axis, 1 + rank + axis)])
    limits.check_size(np.broadcast_shapes(index.shape, table.shape), span)
    return table


def _finish(result: Expr, bias: Expr | None, outputs: tuple[int, ...], has_channels: bool, span: Span) -> Expr:
    """``result`` is (channels, outputs)."""
    channels = result.shape[0]
    if bias is not None:
        result = arrays.elementwise("add", [result, arrays.reshape(bias, (math.prod(bias.shape), 1))], span)
    return arrays.reshape(result, (channels, *outputs) if has_channels else outputs)
