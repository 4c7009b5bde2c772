"""The staged flow as native kernels, which take a few draws of each data set through all nodes in turn.

They compute what ``sccnf.guide.staged.Staged`` does in torch. Only the latents, the base distribution's mean and scale,
and the sum of the log determinant are in float64. A kernel is compiled for a network's shape, and for no model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.native import exponential, grid, single
from sccnf.backends.native.emit import Value, Variable, fma, where
from sccnf.backends.native.formulas import is_nan, sqrt
from sccnf.backends.native.grid import Arguments, Point, Rows
from sccnf.backends.native.networks import Generated, Shape, Shared, Visit
from sccnf.backends.native.sinh_arcsinh import Layers

#: The most that a funnel may change the log of a prior's scale.
WIDEST_RESCALING = 12.0
#: In scales of the base distribution: a latent that lies farther out counts as lying here.
FARTHEST = 1e8
#: The largest size whose square is safe in float32.
LARGEST_INPUT = 1e15

_MOST_REPEATS = 64
_MOST_KEPT_LATENTS = 1 << 15  # for each lane


@dataclass(frozen=True)
class StagedFlow:
    """The tensors that define the flow for some data sets. Each node comes after its parents.

    Attributes:
        weights, biases: Of each layer of a shared network, (families, outputs, inputs) and (families, outputs).
        lowest, widths: The range of each output but the first.
        families: Of each node, (nodes,).
        parents: That each node's network reads, (nodes, slots). An empty slot holds the number of nodes.
        roles: For each node, how many parents it has and how many children, (nodes, 2).
        conditioning: What the encoder gives each node's network, (nodes, channels, sets).
        frames: Centres and spreads, (nodes, sets or 1). A network reads each parent standardised by each pair.
        base: The fields of the base distribution, a ``Gaussian``.
        base_parents: Like ``parents``, for the slopes of the base distribution.
    """

    shape: Shape
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    lowest: Tensor
    widths: Tensor
    families: Tensor
    parents: Tensor
    roles: Tensor
    conditioning: Tensor
    frames: Sequence[tuple[Tensor, Tensor]]
    base: Mapping[str, Tensor | None]
    base_parents: Tensor

    def from_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The latents, (nodes, draws, sets), and log |d latents / d noise|, (draws, sets)."""
        return self._move(noise, is_inverse=False)

    def to_noise(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The noise, (nodes, draws, sets), and log |d latents / d noise|, (draws, sets)."""
        return self._move(u, is_inverse=True)

    def gradient(self, u: Tensor, by_noise: Tensor, by_log_det: Tensor) -> Tensor:
        """A loss's derivative by a generated network's ``conditioning``, given those by the results of ``to_noise``."""
        # Lanes along the draws would each write a whole gradient, to be summed afterwards.
        arguments = self._arguments(u, {"by_noise": by_noise, "by_log_det": by_log_det}, may_use_draws_as_lanes=False)
        found = self.conditioning.new_empty(*self.conditioning.shape[:2], *arguments.shape)
        grid.run(_Gradient(self.shape), replace(arguments, arrays={**arguments.arrays, "by_conditioning": found}))
        return found[:, :, 0] if found.shape[2] == 1 else found.sum(2)

    def standardise(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The part of ``to_noise`` that has no weights, for training a shared network.

        Returns:
            The latents standardised by the base distribution, v, (nodes, draws, sets); log |du/dv|, (draws, sets);
            and the latents as networks read them, (nodes + 1, frames, draws, sets), with zeros for the last node.
        """
        points = self._points(u)
        v, log_det = u.new_empty(len(u), *points, dtype=torch.float32), u.new_empty(points, dtype=torch.float64)
        inputs = v.new_zeros(len(u) + 1, len(self.frames), *points)
        grid.run(_Standardising(self.shape), self._arguments(u, {"moved": v, "log_det": log_det, "inputs": inputs}))
        return v, log_det, inputs

    def _move(self, x: Tensor, is_inverse: bool) -> tuple[Tensor, Tensor]:
        points = self._points(x)
        moved, log_det = x.new_empty(len(x), *points, dtype=torch.float64), x.new_empty(points, dtype=torch.float64)
        grid.run(_Moving(self.shape, is_inverse), self._arguments(x, {"moved": moved, "log_det": log_det}))
        return moved, log_det

    def _points(self, x: Tensor) -> tuple[int, int]:
        return x.shape[1], max(x.shape[2], self.conditioning.shape[2])

    def _arguments(self, x: Tensor, by_draw: Mapping[str, Tensor], may_use_draws_as_lanes: bool = True) -> Arguments:
        """The draws are split in two: some lie along the grid, and the kernel repeats each point for the others."""
        nodes, (draws, sets), slots = len(x), self._points(x), self.parents.shape[1]
        channels, shape = self.conditioning.shape[1], self.shape
        fits_weights = not self.weights or self.weights[0].shape[2] == slots * shape.frames
        if nodes != len(self.families) or channels != shape.conditioning(slots) or not fits_weights:
            raise ValueError(f"a tensor of shape {tuple(x.shape)} does not fit this flow, or the flow its network")
        repeats = _repeats(nodes, draws, sets, x.device, may_use_draws_as_lanes)
        arrays = {"x": x.double(), **by_draw}
        arrays = {name: tensor.unflatten(-2, (repeats, draws // repeats)) for name, tensor in arrays.items()}

        by_set = {name: tensor.double() for name, tensor in self.base.items() if tensor is not None}
        for frame, (centre, spread) in enumerate(self.frames):
            by_set |= {f"centre{frame}": centre.double(), f"spread{frame}": spread.double()}
        by_set["conditioning"] = self.conditioning.float()
        arrays |= {name: tensor.unsqueeze(-2) for name, tensor in by_set.items()}

        tables = {"lowest": self.lowest, "widths": self.widths, "families": self.families, "roles": self.roles}
        tables |= {"parents": self.parents, "base_parents": self.base_parents}
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            tables |= {f"weight{layer}": weight, f"bias{layer}": bias}
        base_slots = self.base_parents.shape[1]
        sizes = {"nodes": nodes, "slots": slots, "base_slots": base_slots, "channels": channels, "repeats": repeats}
        # As ``_Node`` lays them out.
        floats = 2 * (shape.channels + shape.outputs + channels) + shape.layers + nodes * repeats * shape.frames
        scratch = {torch.float32: floats, torch.float64: 3 * base_slots + (1 + nodes) * repeats}
        return Arguments((draws // repeats, sets), arrays, tables, sizes, scratch)


def _repeats(nodes: int, draws: int, sets: int, device: torch.device, may_use_draws_as_lanes: bool) -> int:
    """How many draws share one fetch of a node's parameters: many, as long as enough points are left for the lanes."""
    if device.type != "cpu":
        return 1
    lanes = grid.lanes(device)
    most = min(_MOST_REPEATS, _MOST_KEPT_LATENTS // nodes, draws)
    leaves_lanes_empty = 8 * sets < 7 * lanes * -(-sets // lanes)
    if may_use_draws_as_lanes and leaves_lanes_empty and draws >= lanes:
        most = min(most, draws // lanes)
    return next((count for count in range(most, 1, -1) if draws % count == 0), 1)


class _Node:
    """One node while a kernel is written. Making it fetches all that the draws of a data set have in common."""

    def __init__(self, point: Point, shape: Shape, index: Value) -> None:
        self.point, self.shape, self.index = point, shape, index
        channels, slots = point.sizes["channels"], point.sizes["base_slots"]
        self.layers = Layers(point, point.rows("float"), shape.layers, is_clamped=shape.is_generated)
        self.by_outputs = self.layers.outputs.starting_at(shape.outputs)
        self.entering = self.by_outputs.starting_at(shape.outputs)
        self._hidden = self.entering.starting_at(shape.layers)
        self._conditioning = self._hidden.starting_at(2 * shape.channels)
        self.by_conditioning = self._conditioning.starting_at(channels)
        self._inputs = self.by_conditioning.starting_at(channels)
        self._slopes = point.rows("double", point.sizes["repeats"])
        self._latents = self._slopes.starting_at(3 * slots)

        self._is_funnel = point.has("prior_share")
        self._offsets, self._scale = [point.load("offset", index)], point.load("scale", index)
        self._log_scale = exponential.log(self._scale)
        with point.function.loop(0, slots) as slot, point.function.only_if(self._base_parent(slot) < self._nodes):
            self._slopes[3 * slot] = point.load("slopes", index, slot)
            if self._is_funnel:
                for k in range(2):
                    self._slopes[3 * slot + 1 + k] = point.load("prior_slopes", index, k, slot)
        if self._is_funnel:
            self._offsets += [point.load("prior_offsets", index, k) for k in range(2)]
            self._share = point.load("prior_share", index).to("float")
        self._frames = [
            (point.load(f"centre{frame}", index), 0.5 / point.load(f"spread{frame}", index))
            for frame in range(shape.frames)
        ]

    @property
    def _nodes(self) -> Value:
        return self.point.sizes["nodes"]

    def network(self) -> Shared | Generated:
        channels = self.point.sizes["channels"]
        conditioning = self.point.fetch("conditioning", self.index, count=channels, room=self._conditioning)
        kind = Generated if self.shape.is_generated else Shared
        return kind(self.point, self.shape, self.index, conditioning, self._hidden)

    def has_parents(self) -> Value:
        return self.point.look_up("roles", 2 * self.index) > 0

    def visit_parents(self, draw: Value, visit: Visit) -> None:
        """Each input of the network."""
        point, slots, frames = self.point, self.point.sizes["slots"], self.shape.frames
        with point.function.loop(0, slots) as slot:
            parent = point.look_up("parents", self.index * slots + slot)
            with point.function.only_if(parent < self._nodes):
                for frame in range(frames):
                    visit(slot * frames + frame, self._inputs[self._place(parent, draw) * frames + frame])

    def conditional(self, draw: Value) -> tuple[Value, Value, Value]:
        """The base distribution's mean, scale and log scale given the parents, as in ``Gaussian.conditional``."""
        function, totals = self.point.function, [Variable(offset) for offset in self._offsets]
        with function.loop(0, self.point.sizes["base_slots"]) as slot:
            parent = self._base_parent(slot)
            with function.only_if(parent < self._nodes):
                for k, total in enumerate(totals):
                    total.set(fma(self._slopes[3 * slot + k], self._latents[self._place(parent, draw)], total.get()))
        if not self._is_funnel:
            return totals[0].get(), self._scale, self._log_scale
        mean, prior_mean, log_ratio = (total.get() for total in totals)
        growth = single.exp(single.clamp(log_ratio.to("float"), WIDEST_RESCALING) * -2)
        added = self._share * (growth - 1)
        kept = 1 / fma(self._share, growth, 1 - self._share)
        drawn, shrinkage = prior_mean - mean, sqrt(kept)
        mean = where(
            added < 1, fma((added * kept).to("double"), drawn, mean), fma(-kept.to("double"), drawn, prior_mean)
        )
        return mean, self._scale * shrinkage.to("double"), self._log_scale + single.log(shrinkage).to("double")

    def keep(self, u: Value, draw: Value) -> None:
        """Make the latent known to later nodes. Networks read 2 asinh(x / 2) of it standardised, and 0 for NaN."""
        point, place = self.point, self._place(self.index, draw)
        self._latents[place] = u
        with point.function.only_if(point.look_up("roles", 2 * self.index + 1) > 0):
            for frame, (centre, factor) in enumerate(self._frames):
                half = ((u - centre) * factor).to("float")
                x = single.arcsinh_and_cosh(single.clamp(where(is_nan(half), 0, half), LARGEST_INPUT))[0] * 2
                self._inputs[place * self.shape.frames + frame] = x
                if point.has("inputs"):
                    point.store(x, "inputs", self.index, frame, draw)

    def _place(self, node: Value, draw: Value) -> Value:
        return node * self.point.sizes["repeats"] + draw

    def _base_parent(self, slot: Value) -> Value:
        return self.point.look_up("base_parents", self.index * self.point.sizes["base_slots"] + slot)


@dataclass(frozen=True)
class _Moving:
    shape: Shape
    is_inverse: bool

    def write(self, point: Point) -> None:
        function, log_det = point.function, _zeros(point)
        with function.loop(0, point.sizes["nodes"]) as index:
            node = _Node(point, self.shape, index)
            network = node.network()
            with function.loop(0, point.sizes["repeats"]) as draw:
                x = point.load("x", index, draw)
                with function.only_if(node.has_parents() | draw.equals(0)):
                    network.apply(lambda visit: node.visit_parents(draw, visit), node.layers.outputs)
                    node.layers.bound()
                mean, scale, log_scale = node.conditional(draw)
                if self.is_inverse:
                    noise, log_slope = node.layers.to_noise(_whiten(x, mean, scale))
                    u, moved = x, noise.to("double")
                else:
                    v, log_slope = node.layers.from_noise(x.to("float"))
                    u = moved = fma(scale, v.to("double"), mean)
                log_det[draw] = log_det[draw] + log_slope.to("double") + log_scale
                node.keep(u, draw)
                point.store(moved, "moved", index, draw)
        _store_log_det(point, log_det)


@dataclass(frozen=True)
class _Gradient:
    """Repeats ``to_noise`` and goes back through each node at once, since no other node depends on its weights."""

    shape: Shape

    def write(self, point: Point) -> None:
        function = point.function
        with function.loop(0, point.sizes["nodes"]) as index:
            node = _Node(point, self.shape, index)
            network, layers = node.network(), node.layers
            assert isinstance(network, Generated)
            with function.loop(0, point.sizes["channels"]) as channel:
                node.by_conditioning[channel] = 0
            with function.loop(0, point.sizes["repeats"]) as draw:
                u = point.load("x", index, draw)
                network.apply(lambda visit: node.visit_parents(draw, visit), layers.outputs)
                layers.bound()
                layers.to_noise(_whiten(u, *node.conditional(draw)[:2]), node.entering)
                by_noise, by_log_det = point.load("by_noise", index, draw), point.load("by_log_det", draw)
                layers.differentiate(node.entering, by_noise.to("float"), by_log_det.to("float"), node.by_outputs)
                network.differentiate(
                    lambda visit: node.visit_parents(draw, visit), node.by_outputs, node.by_conditioning
                )
                node.keep(u, draw)
            with function.loop(0, point.sizes["channels"]) as channel:
                point.store(node.by_conditioning[channel], "by_conditioning", index, channel)


@dataclass(frozen=True)
class _Standardising:
    shape: Shape

    def write(self, point: Point) -> None:
        function, log_det = point.function, _zeros(point)
        with function.loop(0, point.sizes["nodes"]) as index:
            node = _Node(point, self.shape, index)
            with function.loop(0, point.sizes["repeats"]) as draw:
                u, (mean, scale, log_scale) = point.load("x", index, draw), node.conditional(draw)
                point.store(_whiten(u, mean, scale), "moved", index, draw)
                log_det[draw] = log_det[draw] + log_scale
                node.keep(u, draw)
        _store_log_det(point, log_det)


def _zeros(point: Point) -> Rows:
    """A sum for each repeat, in the rows that ``_Node`` leaves free."""
    sums = point.rows("double")
    with point.function.loop(0, point.sizes["repeats"]) as draw:
        sums[draw] = 0
    return sums


def _store_log_det(point: Point, log_det: Rows) -> None:
    with point.function.loop(0, point.sizes["repeats"]) as draw:
        point.store(log_det[draw], "log_det", draw)


def _whiten(u: Value, mean: Value, scale: Value) -> Value:
    return single.clamp((u - mean) / scale, FARTHEST).to("float")
