"""One node of the staged flow in native code, from its network's outputs onwards. All of it is in float32.

The outputs are the shift, the log scale, then m for each sinh-arcsinh layer, then each log w, then each s. A layer is
u' = u + (a' - a) / w, where a = w (u - m) and sinh a' = exp(s) sinh a. Its inverse has -s.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sccnf.backends.native import grid, single
from sccnf.backends.native.emit import FLOATS, Value, Variable, fma, where
from sccnf.backends.native.formulas import at_least, at_most
from sccnf.backends.native.grid import Arguments, Point, Rows

#: For sizes of a beyond this a layer is a pure shift, to within 1e-9.
LINEAR_BEYOND = 15.0

Number = TypeVar("Number", Value, Tensor)


@dataclass(frozen=True)
class Move(Generic[Number]):
    """What a layer's derivatives are made of, in native code or in torch: du'/du, w, a, a' - a, tanh a and tanh a'.

    In the methods, ``by_x`` is the derivative of a loss with respect to x.
    """

    slope: Number
    w: Number
    a: Number
    change: Number
    old_tanh: Number
    new_tanh: Number

    def by_a(self, by_log_slope: Number) -> Number:
        """By way of the slope alone. With it, by_u = by_moved · slope + by_a · w, and by_m = by_moved - by_u."""
        return (self.old_tanh - self.slope * self.new_tanh) * by_log_slope

    def by_log_w(self, by_moved: Number, by_a: Number) -> Number:
        return by_moved / self.w * ((self.slope - 1) * self.a - self.change) + by_a * self.a

    def by_s(self, by_moved: Number, by_log_slope: Number) -> Number:
        return by_moved / self.w * self.new_tanh + (1 - self.new_tanh * self.new_tanh) * by_log_slope


@dataclass(frozen=True)
class Layers:
    """The map v = shift + scale · layers(noise), whose parameters lie in ``outputs``."""

    point: Point
    outputs: Rows
    count: int
    is_clamped: bool = False

    def bound(self) -> None:
        """Turn each output x but the shift into lowest + width · sigmoid(4 x / width), with tables of those names.

        If it ``is_clamped``, the sigmoid gives way to its tangent at 0, cut off at 0 and 1.
        """
        free = self.outputs.starting_at(1)
        with self.point.function.loop(0, 1 + 3 * self.count) as row:
            lowest, width = self.point.look_up("lowest", row), self.point.look_up("widths", row)
            if self.is_clamped:
                free[row] = at_most(at_least(free[row] + fma(width, 0.5, lowest), lowest), lowest + width)
            else:
                free[row] = single.times_sigmoid(width, free[row] * (4 / width)) + lowest

    def from_noise(self, noise: Value) -> tuple[Value, Value]:
        """v and log dv/dnoise."""
        x, log_slope = self._through(noise, is_inverse=False)
        return fma(x, single.exp(self.outputs[1]), self.outputs[0]), self.outputs[1] + log_slope

    def to_noise(self, v: Value, entering: Rows | None = None) -> tuple[Value, Value]:
        """The noise and log dv/dnoise. What enters each layer is kept in ``entering``, if that is given."""
        x = (v - self.outputs[0]) * single.exp(-self.outputs[1])
        noise, log_slope = self._through(x, is_inverse=True, entering=entering)
        return noise, self.outputs[1] - log_slope

    def differentiate(self, entering: Rows, by_noise: Value, by_log_det: Value, by_outputs: Rows) -> Value:
        """Go back through ``to_noise`` and ``bound``. Fills ``by_outputs``, and returns the derivative by v."""
        function, by_x = self.point.function, Variable(by_noise)
        with function.loop(0, self.count) as layer:
            _, move = self._move(entering[layer], layer, is_inverse=True)
            by_moved, by_a = by_x.get(), move.by_a(-by_log_det)
            by_x.set(fma(by_moved, move.slope, by_a * move.w))
            m, log_w, s = self._rows_of(layer)
            by_outputs[m] = by_moved - by_x.get()
            by_outputs[log_w] = move.by_log_w(by_moved, by_a)
            by_outputs[s] = -move.by_s(by_moved, -by_log_det)
        by_v = by_x.get() * single.exp(-self.outputs[1])
        by_outputs[0] = -by_v
        by_outputs[1] = by_log_det - by_x.get() * entering[self.count - 1]
        with function.loop(0, 1 + 3 * self.count) as row:
            lowest, width = self.point.look_up("lowest", row), self.point.look_up("widths", row)
            bounded, by_bounded = self.outputs[row + 1], by_outputs[row + 1]
            if self.is_clamped:
                by_outputs[row + 1] = where((bounded > lowest) & (bounded < lowest + width), by_bounded, 0)
            else:
                sigmoid = (bounded - lowest) / width
                by_outputs[row + 1] = by_bounded * (4 * sigmoid * (1 - sigmoid))
        return by_v

    def _rows_of(self, layer: Value) -> list[Value]:
        """Where m, log w and s lie."""
        return [layer + (2 + k * self.count) for k in range(3)]

    def _move(self, u: Value, layer: Value, is_inverse: bool) -> tuple[Value, Move[Value]]:
        m, log_w, s = (self.outputs[row] for row in self._rows_of(layer))
        w, growth = single.exp(log_w), single.exp(-s if is_inverse else s)
        a = single.clamp((u - m) * w, LINEAR_BEYOND)
        old_sinh, old_cosh = single.sinh_and_cosh(a)
        new_sinh = old_sinh * growth
        new_a, new_cosh = single.arcsinh_and_cosh(new_sinh)
        move = Move(growth * old_cosh / new_cosh, w, a, new_a - a, old_sinh / old_cosh, new_sinh / new_cosh)
        return fma(move.change, 1 / w, u), move

    def _through(self, x: Value, is_inverse: bool, entering: Rows | None = None) -> tuple[Value, Value]:
        function = self.point.function
        current, slope = Variable(x), Variable(function.constant(FLOATS, 1))
        with function.loop(0, self.count) as step:
            layer = self.count - 1 - step if is_inverse else step
            if entering is not None:
                entering[layer] = current.get()
            moved, move = self._move(current.get(), layer, is_inverse)
            current.set(moved)
            slope.set(slope.get() * move.slope)
        return current.get(), single.log(slope.get())


def layers_to_noise(v: Tensor, outputs: Tensor, lowest: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """The noise and log dv/dnoise, both shaped like ``v``, with gradients for it and for the outputs.

    Args:
        v: Latents standardised by the base distribution, (nodes, draws, sets).
        outputs: Of the network, before they are bounded, (nodes, outputs, draws, sets).
        lowest, widths: The range of each output but the first.
    """
    noise, log_det = _ToNoise.apply(v.flatten(1), outputs.flatten(2), lowest, widths)
    return noise.view_as(v), log_det.view_as(v)


@dataclass(frozen=True)
class _Program:
    """Its grid is nodes by points. Given derivatives by its results, it repeats its work and goes back through it."""

    layers: int

    def write(self, point: Point) -> None:
        function, count = point.function, 2 + 3 * self.layers
        layers = Layers(point, point.rows("float"), self.layers)
        by_outputs, entering = point.rows("float", count), point.rows("float", 2 * count)
        with function.loop(0, count) as row:
            layers.outputs[row] = point.load("outputs", row)
        layers.bound()
        noise, log_det = layers.to_noise(point.load("v"), entering)
        if not point.has("by_noise"):
            point.store(noise, "noise")
            point.store(log_det, "log_det")
            return
        by_v = layers.differentiate(entering, point.load("by_noise"), point.load("by_log_det"), by_outputs)
        point.store(by_v, "by_v")
        with function.loop(0, count) as row:
            point.store(by_outputs[row], "by_outputs", row)


def _run(v: Tensor, outputs: Tensor, lowest: Tensor, widths: Tensor, **others: Tensor) -> None:
    layers = (len(widths) - 1) // 3
    arrays = {"v": v, "outputs": outputs.transpose(0, 1), **others}
    tables, scratch = {"lowest": lowest, "widths": widths}, {torch.float32: 2 * (1 + len(widths)) + layers}
    grid.run(_Program(layers), Arguments((v.shape[0], v.shape[1]), arrays, tables, scratch=scratch))


class _ToNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, outputs: Tensor, lowest: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        noise, log_det = v.new_empty(v.shape), v.new_empty(v.shape)
        _run(v, outputs, lowest, widths, noise=noise, log_det=log_det)
        ctx.save_for_backward(v, outputs, lowest, widths)
        return noise, log_det

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_noise: Tensor, by_log_det: Tensor) -> tuple[Tensor, Tensor, None, None]:
        v, outputs, lowest, widths = ctx.saved_tensors
        by_v, by_outputs = v.new_empty(v.shape), outputs.new_empty(outputs.shape)
        given = {"by_noise": by_noise, "by_log_det": by_log_det}
        _run(v, outputs, lowest, widths, **given, by_v=by_v, by_outputs=by_outputs.transpose(0, 1))
        return by_v, by_outputs, None, None
