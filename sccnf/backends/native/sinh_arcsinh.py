"""One node of the staged flow in native code, from its network's outputs onwards. All of it is in float32.

The outputs are the shift, the log scale, and then m, log w and s for each sinh-arcsinh layer.
"""

from dataclasses import dataclass

from sccnf.backends.native import single
from sccnf.backends.native.emit import FLOATS, Operand, Value, Variable, fma
from sccnf.backends.native.grid import Point, Rows

#: For |w (u - m)| beyond this a layer is a pure shift, to within 1e-9.
LINEAR_BEYOND = 15.0


@dataclass(frozen=True)
class Move:
    """One layer's u' = u + (a' - a) / w, where a = w (u - m) and sinh a' = exp(s) sinh a. ``slope`` is du'/du."""

    moved: Value
    slope: Value
    w: Value
    a: Value
    change: Value
    old: tuple[Value, Value]
    new: tuple[Value, Value]

    @staticmethod
    def of(u: Value, m: Value, log_w: Value, s: Value) -> "Move":
        w, growth = single.exp(log_w), single.exp(s)
        a = single.clamp((u - m) * w, LINEAR_BEYOND)
        old_sinh, old_cosh = single.sinh_and_cosh(a)
        new_sinh = old_sinh * growth
        new_a, new_cosh = single.arcsinh_and_cosh(new_sinh)
        change, slope = new_a - a, growth * old_cosh / new_cosh
        return Move(fma(change, 1 / w, u), slope, w, a, change, (old_sinh, old_cosh), (new_sinh, new_cosh))


@dataclass(frozen=True)
class Layers:
    """The map v = shift + scale · layers(noise), whose parameters lie in ``outputs``."""

    point: Point
    outputs: Rows
    count: int

    def bound(self) -> None:
        """Turn each output x but the shift into lowest + width · sigmoid(4 x / width), with tables of those names."""
        free = self.outputs.starting_at(1)
        with self.point.function.loop(0, 1 + 3 * self.count) as row:
            width = self.point.look_up("widths", row)
            free[row] = single.times_sigmoid(width, free[row] * (4 / width)) + self.point.look_up("lowest", row)

    def from_noise(self, noise: Value) -> tuple[Value, Value]:
        """v and log dv/dnoise."""
        x, log_slope = self._through(noise, is_inverse=False)
        return fma(x, single.exp(self.outputs[1]), self.outputs[0]), self.outputs[1] + log_slope

    def to_noise(self, v: Value) -> tuple[Value, Value]:
        """The noise and log dv/dnoise."""
        noise, log_slope = self._through((v - self.outputs[0]) * single.exp(-self.outputs[1]), is_inverse=True)
        return noise, self.outputs[1] - log_slope

    def _rows_of(self, layer: Operand) -> list[Operand]:
        """Where m, log w and s lie."""
        return [layer + (2 + k * self.count) for k in range(3)]

    def _through(self, x: Value, is_inverse: bool) -> tuple[Value, Value]:
        function = self.point.function
        current, slope = Variable(x), Variable(function.constant(FLOATS, 1))
        with function.loop(0, self.count) as step:
            m, log_w, s = (self.outputs[row] for row in self._rows_of(self.count - 1 - step if is_inverse else step))
            move = Move.of(current.get(), m, log_w, -s if is_inverse else s)
            current.set(move.moved)
            slope.set(slope.get() * move.slope)
        return current.get(), single.log(slope.get())
