"""The staged flow: a neural ODE whose gates are steps, so that it has a closed form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import hardswish, silu

from sccnf.backends.native.flow import FARTHEST, StagedFlow
from sccnf.backends.native.networks import HIDDEN_GAIN, Shape
from sccnf.backends.native.sinh_arcsinh import layers_to_noise
from sccnf.cnf.masked import Families, MaskedLayer, read, with_spare
from sccnf.cnf.velocity import Velocity
from sccnf.compiler.analysis.plates import Layout
from sccnf.devices import prefers_native_code
from sccnf.guide.flow import Context, Flow
from sccnf.guide.scaling import squash
from sccnf.guide.settings import Settings
from sccnf.guide.sinh_arcsinh import apply_sinh_arcsinh

_LARGEST_ROW_GRADIENT = 10  # times the typical one
# For each kind of network, the sinh-arcsinh layers and how far out they are centred at first.
_LAYERS = {"shared": (6, 1.8), "generated": (3, 1.0)}
_LIMITS = {"log_scale": 15.0, "m": 6.0, "log_w": 3.0, "s": 5.0}


class Staged(Flow):
    """The levels of the inverse graph move one after another.

    While a latent moves its parents stand still, so the masked layers run once and give it a shift, a
    scale and some sinh-arcsinh layers. Each of those acts for one unit of time, and the shift and scale for one more.

    Those layers run for every draw. Either they are shared by all data sets, and the encoder's conditioning is a bias,
    or they are far fewer and the conditioning is all their weights.
    """

    lowest: Tensor
    widths: Tensor

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__()
        families, channels, is_generated = len(layout.families), settings.channels, settings.network == "generated"
        layers, reach = _LAYERS[settings.network]
        frames = 2 if settings.start == "anchor" and not is_generated else 1  # see `_frames`
        self.shape = Shape(channels, settings.depth, layers, frames, is_generated)
        self.conditioning_channels = self.shape.conditioning(layout.width)
        self._shared: list[MaskedLayer] = []
        if not is_generated:
            self.first = MaskedLayer(families, layout.width * frames, channels, _silu)
            self.hidden = nn.ModuleList(
                MaskedLayer(families, channels, channels, _silu, gain=1.5) for _ in range(settings.depth - 1)
            )
            self.last = MaskedLayer(families, channels, self.shape.outputs, None, gain=0.01)
            self._shared = [layer for layer in self.modules() if isinstance(layer, MaskedLayer)]
        limits = [_LIMITS["log_scale"], *(_LIMITS[name] for name in ("m", "log_w", "s") for _ in range(layers))]
        resting = torch.zeros(len(limits))
        resting[1 : 1 + layers] = torch.linspace(-reach, reach, layers)
        self.register_buffer("widths", 2 * torch.tensor(limits)[:, None, None], persistent=False)
        self.register_buffer("lowest", resting[:, None, None] - self.widths / 2, persistent=False)

    def conditioning_layer(self, families: int, inputs: int) -> MaskedLayer:
        """A generated network starts out the same for all data sets: random in its first layer, and 0 in its last."""
        if not self.shape.is_generated:
            return super().conditioning_layer(families, inputs)
        layer = MaskedLayer(families, inputs, self.conditioning_channels, None, gain=0.0)
        first, _ = self._generated(layer.bias.detach())
        first.normal_(0, 1.5 / first.shape[1] ** 0.5)
        return layer

    def runs_natively(self, x: Tensor, context: Context) -> bool:
        """Whether one native kernel does the work, which it does if the device prefers it and no gradient is needed."""
        return self._has_kernels(x) and not _needs_gradient(x, context, context.conditioning, *self.parameters())

    def native(self, context: Context) -> StagedFlow:
        return StagedFlow(
            shape=self.shape,
            weights=[layer.weight for layer in self._shared],
            biases=[layer.bias for layer in self._shared],
            lowest=self.lowest,
            widths=self.widths,
            families=context.indices.families,
            parents=context.indices.parents,
            roles=context.indices.roles,
            conditioning=context.conditioning,
            frames=self._frames(context),
            base=vars(context.start),
            base_parents=context.parents[-1],
        )

    def to_noise(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self.runs_natively(u, context):
            return self.native(context).to_noise(u)
        if self._has_kernels(u) and not _needs_gradient(u, context):
            return self._to_noise_for_training(u, context)
        indices, dtype = context.indices, self.widths.dtype
        inputs = read(with_spare(self._as_inputs(u, context, slice(None))), indices.parents)
        shift, log_scale, m, log_w, s = self._parameters_of(inputs, indices.all_families, context.conditioning)
        v, log_stretch = context.start.whiten(u, context.parents[-1])
        v = v.clamp(-FARTHEST, FARTHEST).to(dtype)
        noise, log_slope = apply_sinh_arcsinh((v - shift) * torch.exp(-log_scale), m.flip(1), log_w.flip(1), -s.flip(1))
        return noise.double(), (log_scale - log_slope).sum(0, dtype=u.dtype) + log_stretch

    def from_noise(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self.runs_natively(noise, context):
            return self.native(context).from_noise(noise)
        indices, start, dtype = context.indices, context.start, self.widths.dtype
        u = noise.new_zeros(len(indices) + 1, *noise.shape[1:])
        known = noise.new_zeros(len(u), self.shape.frames, *noise.shape[1:], dtype=dtype)
        log_det = noise.new_zeros(noise.shape[1:])
        for level, (nodes, families) in enumerate(indices.levels):
            # The first level has no parents, so its layers run once for all draws.
            inputs = read(known if level else known[:, :, :1], indices.parents[nodes])
            shift, log_scale, *layers = self._parameters_of(inputs, families, context.conditioning[nodes])
            x, log_slope = apply_sinh_arcsinh(noise[nodes].to(dtype), *layers)
            v = torch.addcmul(shift, x, torch.exp(log_scale))
            mean, scale = start.conditional(u, context.parents[level], nodes)
            u[nodes] = torch.addcmul(mean, scale, v)
            if level + 1 < len(indices.levels):
                known[nodes] = self._as_inputs(u[nodes], context, nodes)
            log_det = log_det + (log_scale + log_slope).sum(0, dtype=u.dtype) + scale.log().sum(0)
        return u[:-1], log_det

    def velocity(self, context: Context) -> tuple[Velocity, list[float]]:
        """The same flow as an ODE on rows (draws × sets, nodes), and the times at which its gates switch."""
        indices, start, sets = context.indices, context.start, context.conditioning.shape[-1]
        layers = self.shape.layers

        def velocity(t: Tensor, z: Tensor, _: Sequence[Tensor]) -> Tensor:
            level, stage = divmod(int(t), layers + 1)
            (nodes, families), u = indices.levels[level], z.T.unflatten(1, (-1, sets))
            inputs = read(with_spare(self._as_inputs(u, context, slice(None))), indices.parents[nodes])
            shift, log_scale, m, log_w, s = self._parameters_of(inputs, families, context.conditioning[nodes])
            moving = torch.zeros_like(u)
            if stage < layers:
                w = log_w[:, stage].exp()
                moving[nodes] = s[:, stage] / w * torch.tanh(w * (u[nodes] - m[:, stage]))
            else:
                mean, scale = start.conditional(with_spare(u), context.parents[level], nodes)
                shift = mean + scale * shift
                moving[nodes] = shift + (log_scale + scale.log()) * (u[nodes] - shift * (t - int(t)))
            return moving.flatten(1).T

        return velocity, [float(time) for time in range(len(indices.levels) * (layers + 1) + 1)]

    def _has_kernels(self, x: Tensor) -> bool:
        return prefers_native_code(x.device) and self.widths.dtype == torch.float32

    def _to_noise_for_training(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Autograd sees at most a shared network. What comes before it is one kernel, and what follows another."""
        if self.shape.is_generated:
            return _GeneratedToNoise.apply(self._clipped(context.conditioning), u, self.native(context))
        indices = context.indices
        v, log_stretch, inputs = self.native(context).standardise(u)
        outputs = self._outputs(read(inputs, indices.parents), indices.all_families, context.conditioning)
        noise, log_slope = layers_to_noise(v, outputs, self.lowest, self.widths)
        return noise.double(), log_slope.sum(0, dtype=log_stretch.dtype) + log_stretch

    def _as_inputs(self, u: Tensor, context: Context, nodes: slice) -> Tensor:
        """A latent as its children see it."""
        frames = self._frames(context)
        standard = [
            ((u - centre[nodes, None]) / spread[nodes, None]).to(self.widths.dtype) for centre, spread in frames
        ]
        return squash(torch.stack(standard, 1) * 0.5) * 2

    def _outputs(self, inputs: Tensor, families: Families, conditioning: Tensor) -> Tensor:
        if self.shape.is_generated:
            first, last = self._generated(self._clipped(conditioning))
            return _each_its_own(last, HIDDEN_GAIN * hardswish(_each_its_own(first, inputs)))
        h = self.first(inputs, families, conditioning[:, :, None])
        for layer in self.hidden:
            h = layer(h, families)
        return self._clipped(self.last(h, families))

    def _generated(self, conditioning: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last layer, each (nodes, 1 + inputs, outputs, sets) with its bias first."""
        channels, outputs = self.shape.channels, self.shape.outputs
        last, first = conditioning.tensor_split([(1 + channels) * outputs], 1)
        return first.unflatten(1, (-1, channels)), last.unflatten(1, (-1, outputs))

    def _clipped(self, x: Tensor) -> Tensor:
        """The same numbers, (nodes, channels, ...). In training, their gradient goes through ``_clip_rows``."""
        if x.requires_grad and self.training:
            x = x.view_as(x)
            x.register_hook(_clip_rows)
        return x

    def _frames(self, context: Context) -> list[tuple[Tensor, Tensor]]:
        """The centres and spreads that standardise a latent: its prior's, and the Laplace approximation's if any.

        A generated network needs only the last, as its weights can make up for where a data set's latents lie.
        """
        frames = [(context.centre, context.spread)]
        if context.start.centre is not None and context.start.spread is not None:
            frames.append((context.start.centre, context.start.spread))
        return frames[-self.shape.frames :]

    def _parameters_of(self, inputs: Tensor, families: Families, conditioning: Tensor) -> tuple[Tensor, ...]:
        """Shift and log scale, then m, log w and s with the sinh-arcsinh layers along axis 1."""
        shift, free = self._outputs(inputs, families, conditioning).split([1, len(self.widths)], 1)
        if self.shape.is_generated:
            bounded = (free + (self.lowest + self.widths / 2)).clamp(self.lowest, self.lowest + self.widths)
        else:
            bounded = torch.addcmul(self.lowest, self.widths, torch.sigmoid(free * (4 / self.widths)))
        log_scale, *layers = bounded.split([1, *[self.shape.layers] * 3], 1)
        return shift[:, 0], log_scale[:, 0], *layers


class _GeneratedToNoise(torch.autograd.Function):
    """``to_noise`` as a function of the conditioning, with one kernel for each pass."""

    @staticmethod
    def forward(ctx: Any, conditioning: Tensor, u: Tensor, flow: StagedFlow) -> tuple[Tensor, Tensor]:
        ctx.u, ctx.flow = u, flow
        return flow.to_noise(u)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_noise: Tensor, by_log_det: Tensor) -> tuple[Tensor, None, None]:
        return ctx.flow.gradient(ctx.u, by_noise, by_log_det), None, None


def _needs_gradient(x: Tensor, context: Context, *others: Tensor) -> bool:
    """Whether the points, the base distribution or one of the others needs one."""
    tensors = (x, *vars(context.start).values(), *others)
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _each_its_own(layer: Tensor, x: Tensor) -> Tensor:
    """W x + b with a generated ``layer``, for x shaped (nodes, inputs, draws, sets)."""
    bias, weight = layer.split([1, layer.shape[1] - 1], 1)
    return bias[:, 0, :, None] + torch.einsum("nios,nids->nods", weight, x)


def _silu(x: Tensor) -> Tensor:
    return silu(x, inplace=not x.requires_grad)


def _clip_rows(gradient: Tensor) -> Tensor:
    """One draw deep in a funnel, or not finite at all, must not set the direction of a whole step."""
    gradient = gradient.nan_to_num(0, 0, 0)
    sizes = gradient.abs().sum(1, keepdim=True) + 1e-30
    typical = sizes.sqrt().mean(tuple(range(2, sizes.ndim)), keepdim=True).square()
    return gradient * (_LARGEST_ROW_GRADIENT * typical / sizes).clamp(max=1)
