"""The network that a node of the staged flow runs for each draw, in native code and float32.

It reads the node's parents and gives the outputs that ``sinh_arcsinh.Layers`` takes. Its weights are either
shared by all data sets, or generated for each one by the encoder, as in a hypernetwork (Ha et al. 2017).
"""

from collections.abc import Callable
from dataclasses import dataclass

from sccnf.backends.native import single
from sccnf.backends.native.emit import Operand, Value, Variable, fma, where
from sccnf.backends.native.formulas import at_least, at_most
from sccnf.backends.native.grid import Point, Rows

#: On a generated network's hidden channels, so that a step on all its weights moves an output like one on its bias.
HIDDEN_GAIN = 0.3

#: Does something with the number of an input and its value.
Visit = Callable[[Operand, Value], None]
#: Writes a loop over a layer's inputs.
Inputs = Callable[[Visit], None]


@dataclass(frozen=True)
class Shape:
    """All that the code of a staged flow depends on.

    Attributes:
        channels, depth: The width and the number of the hidden layers.
        layers: The sinh-arcsinh layers of each node.
        frames: In how many standardisations a network reads each parent.
        is_generated: Whether each data set has weights of its own. The depth is then 1.
    """

    channels: int
    depth: int
    layers: int
    frames: int
    is_generated: bool

    @property
    def outputs(self) -> int:
        return 2 + 3 * self.layers

    def conditioning(self, slots: int) -> int:
        """How many numbers the encoder gives a node that has so many slots for parents."""
        if self.is_generated:
            return (1 + self.channels) * self.outputs + (1 + slots * self.frames) * self.channels
        return self.channels


class Shared:
    """Weights come from the tables, by the node's family. The ``conditioning`` is added in the first layer."""

    def __init__(self, point: Point, shape: Shape, node: Value, conditioning: Rows, hidden: Rows) -> None:
        self._point, self._shape, self._conditioning, self._hidden = point, shape, conditioning, hidden
        self._family = point.look_up("families", node)

    def apply(self, parents: Inputs, outputs: Rows) -> None:
        function, channels = self._point.function, self._shape.channels
        hidden, spare = self._hidden, self._hidden.starting_at(channels)
        self._layer(0, parents, self._point.sizes["slots"] * self._shape.frames, hidden, channels)
        with function.loop(0, channels) as channel:
            hidden[channel] = hidden[channel] + self._conditioning[channel]
        for layer in range(1, self._shape.depth + 1):
            with function.loop(0, channels) as channel:
                hidden[channel] = single.times_sigmoid(hidden[channel], hidden[channel])
            if layer < self._shape.depth:
                self._layer(layer, _all_of(hidden, channels), channels, spare, channels)
                hidden, spare = spare, hidden
        self._layer(self._shape.depth, _all_of(hidden, channels), channels, outputs, self._shape.outputs)

    def _layer(self, layer: int, inputs: Inputs, columns: Operand, results: Rows, count: int) -> None:
        point, top = self._point, self._family * count

        def bias(row: Operand) -> Value:
            return point.look_up(f"bias{layer}", top + row).wide()

        def weight(row: Operand, column: Operand) -> Value:
            return point.look_up(f"weight{layer}", (top + row) * columns + column)

        _dense(bias, weight, inputs, results, count)


class Generated:
    """The ``conditioning`` is the last layer and then the first: the biases, and then each input's weights."""

    def __init__(self, point: Point, shape: Shape, node: Value, conditioning: Rows, hidden: Rows) -> None:
        self._function, self._shape, self._weights = point.function, shape, conditioning
        self._hidden, self._sums = hidden, hidden.starting_at(shape.channels)

    def apply(self, parents: Inputs, outputs: Rows) -> None:
        channels = self._shape.channels
        first, last = self._layers(self._weights)
        _dense(first.bias, first.weight, parents, self._sums, channels)
        with self._function.loop(0, channels) as channel:
            self._hidden[channel] = self._sums[channel] * _gate(self._sums[channel])
        _dense(last.bias, last.weight, _all_of(self._hidden, channels), outputs, last.outputs)

    def differentiate(self, parents: Inputs, by_outputs: Rows, by_conditioning: Rows) -> None:
        """Go back through the latest ``apply``, and add to the derivatives by the conditioning."""
        channels, last = self._shape.channels, self._layers(self._weights)[1]
        by_first, by_last = self._layers(by_conditioning)
        by_last.add_outer_product(_all_of(self._hidden, channels), by_outputs)
        with self._function.loop(0, channels) as channel:
            by_hidden = by_outputs[0] * last.weight(0, channel)
            for row in range(1, last.outputs):
                by_hidden = fma(by_outputs[row], last.weight(row, channel), by_hidden)
            x = self._sums[channel]
            self._sums[channel] = by_hidden * (_gate(x) + where(abs(x) < 3, x * (HIDDEN_GAIN / 6), 0))
        by_first.add_outer_product(parents, self._sums)

    def _layers(self, rows: Rows) -> tuple["_Matrix", "_Matrix"]:
        channels, outputs = self._shape.channels, self._shape.outputs
        return _Matrix(rows.starting_at((1 + channels) * outputs), channels), _Matrix(rows, outputs)


@dataclass(frozen=True)
class _Matrix:
    """One layer of a generated network, or the derivatives by it."""

    rows: Rows
    outputs: int

    def bias(self, row: Operand) -> Value:
        return self.rows[row]

    def weight(self, row: Operand, column: Operand) -> Value:
        return self.rows.starting_at((column + 1) * self.outputs)[row]

    def add_outer_product(self, inputs: Inputs, by_results: Rows) -> None:
        with self.rows.address.function.loop(0, self.outputs) as row:
            self.rows[row] = self.rows[row] + by_results[row]

        def add(column: Operand, x: Value) -> None:
            own = self.rows.starting_at((column + 1) * self.outputs)
            for row in range(self.outputs):
                own[row] = fma(x, by_results[row], own[row])

        inputs(add)


def _gate(x: Value) -> Value:
    """x times this is the hard swish (Howard et al. 2019), times the gain."""
    return at_most(at_least(fma(x, HIDDEN_GAIN / 6, HIDDEN_GAIN / 2), 0), HIDDEN_GAIN)


def _all_of(rows: Rows, count: int) -> Inputs:
    def visit_each(visit: Visit) -> None:
        with rows.address.function.loop(0, count) as row:
            visit(row, rows[row])

    return visit_each


def _dense(
    bias: Callable[[Operand], Value],
    weight: Callable[[Operand, Operand], Value],
    inputs: Inputs,
    results: Rows,
    count: int,
) -> None:
    """W x + b. A few of the ``count`` results at a time stay in registers while all inputs pass by."""
    function = results.address.function

    def block(first: Operand, size: int) -> None:
        sums = [Variable(bias(first + row)) for row in range(size)]

        def add(column: Operand, x: Value) -> None:
            for row, total in enumerate(sums):
                total.set(fma(x, weight(first + row, column), total.get()))

        inputs(add)
        for row, total in enumerate(sums):
            results[first + row] = total.get()

    most = 5 if function.module.target.lanes == 16 else 10  # what the registers hold
    at_once = -(-count // -(-count // most))
    whole = count - count % at_once
    with function.loop(0, whole, at_once) as first:
        block(first, at_once)
    if whole < count:
        block(whole, count - whole)
