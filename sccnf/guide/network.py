"""q(latents | data) for one model at every signature."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sccnf.backends.batching import in_pieces, sets_at_once, slices
from sccnf.backends.runtime import Runtime
from sccnf.compiler.analysis.plates import Layout
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.guide.encoder import Encoder
from sccnf.guide.ffjord import Ffjord
from sccnf.guide.flow import Context, Flow
from sccnf.guide.indices import GraphIndices
from sccnf.guide.plain import PlainEncoder
from sccnf.guide.preparation import Preparation, Prepared
from sccnf.guide.settings import Settings
from sccnf.guide.staged import Staged

_FEWEST_SUMMARY_CHANNELS = 32
_FEWEST_SETS = 16


class GuideNetwork(nn.Module):
    """Works in unconstrained space, on the latents that are neither discrete nor barren.

    ``reference`` is the largest signature that training sees. A flow with augmenting dimensions a returns
    them after the nodes, and its density is q(u, a) / r(a), which keeps importance weights exact.
    """

    def __init__(
        self, runtime: Runtime, reference: ShapeSignature, settings: Settings, has_blanks: bool, layout: Layout
    ) -> None:
        super().__init__()
        settings = settings.resolved(layout.width)
        self.runtime, self.reference, self.settings = runtime, reference, settings
        self.layout = layout
        indices, channels = self.indices(reference), settings.channels
        self.preparation = Preparation(layout, indices, settings.start, has_blanks)
        encoder, nodes = (PlainEncoder, 1) if settings.mask == "none" else (Encoder, len(layout.families))
        self.encoder = encoder(self.preparation, indices, max(channels, _FEWEST_SUMMARY_CHANNELS))
        self.flow: Flow = Staged(layout, settings)
        if settings.flow == "ffjord":
            self.flow = Ffjord(layout, settings)
        self.conditioning = self.flow.conditioning_layer(nodes, self.encoder.outputs)
        self.to(runtime.device)

    @property
    def ignores_blank_rows(self) -> bool:
        """Whether a data set's flow stays the same if rows with blank observations are added."""
        return all(pool.is_exchangeable and pool.values for pool in self.layout.pools.values())

    def indices(self, signature: ShapeSignature) -> GraphIndices:
        instance = self.runtime.at(signature)
        return instance.once(self.layout, lambda: GraphIndices(instance, self.layout))

    def prepare(self, signature: ShapeSignature, data: Tensor) -> Prepared:
        return self.preparation(self.indices(signature), data)

    def condition(self, prepared: Prepared) -> Context:
        """Run the encoder, once for each data set."""
        indices, prior = prepared.indices, self.preparation.latents
        parents = [*indices.parents_by_level, indices.parents]
        if not len(indices):  # every latent is discrete or barren
            return Context(
                indices,
                prepared.start,
                prepared.data.new_zeros(0, 1, len(prepared)),
                parents,
                prior.centre[:0],
                prior.spread[:0],
            )
        if self.preparation.has_laplace_start:
            parents = [*indices.curvature.parents_by_level, indices.curvature.parents]
        conditioning = self._conditioning_of(prepared)
        return Context(
            indices,
            prepared.start,
            conditioning,
            parents,
            prior.centre[indices.families],
            prior.spread[indices.families],
        )

    def _conditioning_of(self, prepared: Prepared) -> Tensor:
        """Without gradients, large graphs go a few data sets at a time, as fresh memory costs more than arithmetic."""
        indices = prepared.indices
        most = max(_FEWEST_SETS, sets_at_once(8 * len(indices) * self.encoder.outputs, prepared.data.device))
        if torch.is_grad_enabled() or len(prepared) <= most:
            return self.conditioning(self.encoder(prepared), indices.all_families)
        return torch.cat([self._conditioning_of(prepared[sets]) for sets in slices(len(prepared), most)], -1)

    def from_noise(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        moving = context.indices.widest_level if isinstance(self.flow, Staged) else len(noise)
        return self._through(self.flow.from_noise, noise, context, moving)

    def to_noise(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return self._through(self.flow.to_noise, u, context, 1 if torch.is_grad_enabled() else len(u))

    def _through(
        self, function: Callable[[Tensor, Context], tuple[Tensor, Tensor]], x: Tensor, context: Context, moving: int
    ) -> tuple[Tensor, Tensor]:
        """``moving`` is the most nodes that the function handles at once."""
        if not len(x):
            return x, x.sum(0)
        if isinstance(self.flow, Staged) and self.flow.runs_natively(x, context):
            return function(x, context)
        moved, log_det = in_pieces(lambda piece: function(piece, context), x, (1 + moving) * self.settings.channels)
        return moved, log_det

    def noise(self, context: Context, draws: int) -> Tensor:
        shape = (len(context.indices) * self.flow.copies, draws, context.conditioning.shape[-1])
        return torch.randn(shape, device=context.conditioning.device).double()  # float64 normals cost five times more

    @torch.no_grad()
    def transport(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The draws that ``noise`` leads to, and log q there."""
        u, log_det = self.from_noise(noise, context)
        return u, log_normal(noise) - log_det - log_normal(u[len(context.indices) :])

    def sample(self, context: Context, draws: int) -> tuple[Tensor, Tensor]:
        return self.transport(self.noise(context, draws), context)

    def augmented(self, u: Tensor) -> Tensor:
        """Add fresh augmenting dimensions to the nodes' values."""
        return torch.cat([u, *(torch.randn_like(u) for _ in range(self.flow.copies - 1))])

    def log_prob(self, u: Tensor, context: Context) -> Tensor:
        """``u`` includes any augmenting dimensions."""
        noise, log_det = self.to_noise(u, context)
        return log_normal(noise) - log_det - log_normal(u[len(context.indices) :])


def log_normal(x: Tensor) -> Tensor:
    return -0.5 * ((x * x).sum(0) + len(x) * math.log(2 * math.pi))
