"""The staged flow without gradients, as one native kernel that takes each draw through all nodes in turn.

It computes what ``sccnf.guide.staged.Staged`` does in torch: the network and the sinh-arcsinh layers in float32, and
the base distribution and the log determinant in float64. It is compiled for a network's shape, and for no model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.native import exponential, grid, single
from sccnf.backends.native.emit import DOUBLES, Operand, Value, Variable, fma, where
from sccnf.backends.native.formulas import is_nan, sqrt
from sccnf.backends.native.grid import Arguments, Point, Rows
from sccnf.backends.native.sinh_arcsinh import Layers

#: The most that a funnel may change the log of a prior's scale.
WIDEST_RESCALING = 12.0
#: In scales of the base distribution: a latent that lies farther out counts as lying here.
FARTHEST = 1e8
#: The largest size whose square is safe in float32.
LARGEST_INPUT = 1e15


@dataclass(frozen=True)
class StagedFlow:
    """The tensors that define the flow for some data sets. Each node comes after its parents.

    Attributes:
        weights, biases: Of each layer, (families, outputs, inputs) and (families, outputs).
        lowest, widths: The range of each output but the first.
        families: Of each node, (nodes,).
        parents: That each node's network reads, (nodes, slots). An empty slot holds the number of nodes.
        conditioning: The data's contribution to the first layer, (nodes, channels, sets).
        frames: Centres and spreads, (nodes, sets or 1). A network reads each parent standardised by each pair.
        base: The fields of the base distribution, a ``Gaussian``.
        base_parents: Like ``parents``, for the slopes of the base distribution.
    """

    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    lowest: Tensor
    widths: Tensor
    families: Tensor
    parents: Tensor
    conditioning: Tensor
    frames: Sequence[tuple[Tensor, Tensor]]
    base: Mapping[str, Tensor | None]
    base_parents: Tensor

    def from_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The latents, (nodes, draws, sets), and log |d latents / d noise|, (draws, sets)."""
        return self._run(noise, is_inverse=False)

    def to_noise(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The noise, (nodes, draws, sets), and log |d latents / d noise|, (draws, sets)."""
        return self._run(u, is_inverse=True)

    def standardise(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The part of ``to_noise`` that has no weights, for training.

        Returns:
            The latents standardised by the base distribution, v, (nodes, draws, sets); log |du/dv|, (draws, sets);
            and the latents as networks read them, (nodes + 1, frames, draws, sets), with zeros for the last node.
        """
        arguments = self.arguments(u)
        v = u.new_empty(len(u), *arguments.shape, dtype=torch.float32)
        inputs = v.new_zeros(len(u) + 1, len(self.frames), *arguments.shape)
        arrays = {**arguments.arrays, "moved": v, "inputs": inputs}
        grid.run(_Standardising(len(self.frames)), replace(arguments, arrays=arrays))
        return v, arrays["log_det"], inputs

    def program(self, is_inverse: bool) -> grid.Program:
        layers = (len(self.widths) - 1) // 3
        return _Program(self.conditioning.shape[1], len(self.weights) - 1, layers, len(self.frames), is_inverse)

    def arguments(self, x: Tensor) -> Arguments:
        """With room for the results, ``moved`` and ``log_det``."""
        nodes, draws = x.shape[:2]
        channels, sets = self.conditioning.shape[1], max(x.shape[2], self.conditioning.shape[2])
        if nodes != len(self.families) or self.weights[0].shape[2] != self.parents.shape[1] * len(self.frames):
            raise ValueError(f"a tensor of shape {tuple(x.shape)} does not fit this flow, or the flow its network")
        by_set = {name: tensor.double() for name, tensor in self.base.items() if tensor is not None}
        for frame, (centre, spread) in enumerate(self.frames):
            by_set |= {f"centre{frame}": centre.double(), f"spread{frame}": spread.double()}
        by_set["conditioning"] = self.conditioning.float()
        x = x.double()
        arrays = {"x": x, "moved": x.new_empty(nodes, draws, sets), "log_det": x.new_empty(draws, sets)}
        arrays |= {name: tensor.unsqueeze(-2) for name, tensor in by_set.items()}
        tables = {"lowest": self.lowest, "widths": self.widths}
        tables |= {"families": self.families, "parents": self.parents, "base_parents": self.base_parents}
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            tables |= {f"weight{layer}": weight, f"bias{layer}": bias}
        sizes = {"nodes": nodes, "slots": self.parents.shape[1], "base_slots": self.base_parents.shape[1]}
        floats = 2 * channels + 1 + len(self.widths) + nodes * len(self.frames)
        return Arguments((draws, sets), arrays, tables, sizes, {torch.float32: floats, torch.float64: nodes})

    def _run(self, x: Tensor, is_inverse: bool) -> tuple[Tensor, Tensor]:
        arguments = self.arguments(x)
        grid.run(self.program(is_inverse), arguments)
        return arguments.arrays["moved"], arguments.arrays["log_det"]


@dataclass(frozen=True)
class _Program:
    channels: int
    depth: int
    layers: int
    frames: int
    is_inverse: bool

    @property
    def outputs(self) -> int:
        return 2 + 3 * self.layers

    def write(self, point: Point) -> None:
        function, latents = point.function, point.rows("double")
        layers = Layers(point, point.rows("float", 2 * self.channels), self.layers)
        inputs = layers.outputs.starting_at(self.outputs)
        log_det = Variable(function.constant(DOUBLES, 0))
        with function.loop(0, point.sizes["nodes"]) as node:
            self._network(point, node, inputs, layers.outputs)
            layers.bound()
            mean, scale = _conditional(point, node, latents)
            x = point.load("x", node)
            if self.is_inverse:
                noise, log_slope = layers.to_noise(_whiten(x, mean, scale))
                latents[node] = x
                point.store(noise.to("double"), "moved", node)
            else:
                v, log_slope = layers.from_noise(x.to("float"))
                latents[node] = fma(scale, v.to("double"), mean)
                point.store(latents[node], "moved", node)
            log_det.set(log_det.get() + log_slope.to("double") + exponential.log(scale))
            for frame in range(self.frames):
                inputs[node * self.frames + frame] = _as_input(point, latents[node], node, frame)
        point.store(log_det.get(), "log_det")

    def _network(self, point: Point, node: Value, inputs: Rows, outputs: Rows) -> None:
        function, slots = point.function, point.sizes["slots"]
        family = point.look_up("families", node)
        hidden, spare = point.rows("float"), point.rows("float", self.channels)

        def read_parents(add: _Add) -> None:
            with function.loop(0, slots) as slot:
                parent = point.look_up("parents", node * slots + slot)
                with function.only_if(parent < point.sizes["nodes"]):
                    for frame in range(self.frames):
                        add(slot * self.frames + frame, inputs[parent * self.frames + frame])

        def read_hidden(add: _Add) -> None:
            with function.loop(0, self.channels) as channel:
                add(channel, hidden[channel])

        _Dense(point, 0, family, slots * self.frames, self.channels).apply(read_parents, hidden)
        with function.loop(0, self.channels) as channel:
            hidden[channel] = hidden[channel] + point.load("conditioning", node, channel)
        for layer in range(1, self.depth + 1):
            with function.loop(0, self.channels) as channel:
                hidden[channel] = single.times_sigmoid(hidden[channel], hidden[channel])
            if layer < self.depth:
                _Dense(point, layer, family, self.channels, self.channels).apply(read_hidden, spare)
                hidden, spare = spare, hidden
        _Dense(point, self.depth, family, self.channels, self.outputs).apply(read_hidden, outputs)


@dataclass(frozen=True)
class _Standardising:
    frames: int

    def write(self, point: Point) -> None:
        latents, log_det = point.rows("double"), Variable(point.function.constant(DOUBLES, 0))
        with point.function.loop(0, point.sizes["nodes"]) as node:
            mean, scale = _conditional(point, node, latents)
            latents[node] = point.load("x", node)
            point.store(_whiten(latents[node], mean, scale), "moved", node)
            log_det.set(log_det.get() + exponential.log(scale))
            for frame in range(self.frames):
                point.store(_as_input(point, latents[node], node, frame), "inputs", node, frame)
        point.store(log_det.get(), "log_det")


#: Adds one input, times its column of weights, to some outputs.
_Add = Callable[[Value, Value], None]


@dataclass(frozen=True)
class _Dense:
    """One layer's W x + b. A few outputs at a time stay in registers while all inputs pass by."""

    point: Point
    layer: int
    family: Value
    inputs: Operand
    outputs: int

    def apply(self, read: Callable[[_Add], None], results: Rows) -> None:
        """``read`` writes the loop over the inputs."""
        function = self.point.function
        most = 5 if function.module.target.lanes == 16 else 10  # what the registers hold
        at_once = -(-self.outputs // -(-self.outputs // most))
        whole = self.outputs - self.outputs % at_once
        with function.loop(0, whole, at_once) as first:
            self._block(read, results, first, at_once)
        if whole < self.outputs:
            self._block(read, results, whole, self.outputs - whole)

    def _block(self, read: Callable[[_Add], None], results: Rows, first: Operand, count: int) -> None:
        point, top = self.point, self.family * self.outputs + first
        sums = [Variable(point.look_up(f"bias{self.layer}", top + row).wide()) for row in range(count)]
        corner = top * self.inputs

        def add(column: Value, x: Value) -> None:
            start = corner + column
            for row, total in enumerate(sums):
                total.set(fma(x, point.look_up(f"weight{self.layer}", start + row * self.inputs), total.get()))

        read(add)
        for row, total in enumerate(sums):
            results[first + row] = total.get()


def _conditional(point: Point, node: Value, latents: Rows) -> tuple[Value, Value]:
    """The mean and the scale of the base distribution given the parents, as in ``Gaussian.conditional``."""
    function, slots = point.function, point.sizes["base_slots"]

    def linear(offsets: str, slopes: str, *index: int) -> Value:
        total = Variable(point.load(offsets, node, *index))
        with function.loop(0, slots) as slot:
            parent = point.look_up("base_parents", node * slots + slot)
            with function.only_if(parent < point.sizes["nodes"]):
                total.set(fma(point.load(slopes, node, *index, slot), latents[parent], total.get()))
        return total.get()

    mean, scale = linear("offset", "slopes"), point.load("scale", node)
    if not point.has("prior_share"):
        return mean, scale
    prior_mean, log_ratio = (linear("prior_offsets", "prior_slopes", k) for k in range(2))
    added = point.load("prior_share", node) * exponential.expm1(single.clamp(log_ratio, WIDEST_RESCALING) * -2)
    kept, drawn = 1 / (added + 1), prior_mean - mean
    return where(added < 1, fma(added * kept, drawn, mean), fma(-kept, drawn, prior_mean)), scale * sqrt(kept)


def _whiten(u: Value, mean: Value, scale: Value) -> Value:
    return single.clamp((u - mean) / scale, FARTHEST).to("float")


def _as_input(point: Point, u: Value, node: Value, frame: int) -> Value:
    """2 asinh(x / 2) of the standardised latent x, with 0 for NaN."""
    x = ((u - point.load(f"centre{frame}", node)) / point.load(f"spread{frame}", node)).to("float")
    half = single.clamp(where(is_nan(x), 0, x * 0.5), LARGEST_INPUT)
    return single.arcsinh_and_cosh(half)[0] * 2
