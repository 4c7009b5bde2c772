"""The flow of Weilbach et al. (2020): FFJORD whose every layer is masked and gated by time."""

import torch
from torch import Tensor, nn

from sccnf.cnf.gated import GatedLayer, GatedVelocity
from sccnf.cnf.solve import Solver, integrate
from sccnf.cnf.velocity import Divergence
from sccnf.compiler.analysis.plates import Layout
from sccnf.guide.flow import Context, Flow
from sccnf.guide.settings import Settings


class Ffjord(Flow):
    """All latents move at once, from noise at t = 0 to the start's whitened coordinates at t = 1.

    Steps are adaptive, in training too: on a fixed grid, training learns to exploit the grid.
    With no mask it is plain FFJORD: the layers have a single node, whose channels are all the latents.
    """

    conditioning_gain = 0.4

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__()
        self.copies, self.mask = 1 + settings.augment, settings.mask
        families, slots, moving = len(layout.families), 1 + layout.width, self.copies
        if self.mask == "dense":
            slots = families
        elif self.mask == "none":
            families, slots, moving = 1, 1, families * self.copies
        self.sizes = [*[settings.channels] * settings.depth, moving]
        self.layers = nn.ModuleList(
            GatedLayer(families, slots * size, settings.channels, gain=0.5) for size in [moving, *self.sizes[:-2]]
        )
        self.layers.append(GatedLayer(families, slots * settings.channels, moving, gain=0.01))
        self.conditioning_channels = sum(self.sizes)
        #: For answers; for draws and scores during training; and for gradients, which bear the most error.
        self.solver, self.training_solver = Solver(tolerance=1e-5), Solver(tolerance=3e-4, first_step=0.2)
        self.learning_solver = Solver(tolerance=3e-3, first_step=0.25)
        #: Hutchinson's estimate is noisy, so weights never use it, and training only where the exact one is dear.
        is_dear = self.mask in ("dense", "none") and settings.depth != 2
        self.learning_divergence: Divergence = "hutchinson" if is_dear else "exact"

    def velocity(self, context: Context, draws: int) -> tuple[GatedVelocity, list[Tensor]]:
        """The ODE on rows (draws × sets, dimensions), and its context."""
        indices = context.indices
        nodes = torch.arange(len(context.conditioning), device=context.conditioning.device)[:, None]
        is_triangular = self.mask not in ("dense", "none")
        slots = torch.cat([nodes, indices.parents], 1) if is_triangular else (nodes + nodes.T) % len(nodes)
        conditionings = [conditioning.repeat(1, 1, draws) for conditioning in context.conditioning.split(self.sizes, 1)]
        return GatedVelocity(self.layers, indices.all_families, slots, is_triangular), conditionings

    def from_noise(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        indices, start = context.indices, context.start
        v, log_det = self._solve(noise, (0.0, 1.0), context)
        u = start.colour(v[: len(indices)], indices.mask.levels, context.parents)
        return torch.cat([u, v[len(indices) :]]), log_det + start.whiten(u, context.parents[-1])[1]

    def to_noise(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        nodes, start = len(context.indices), context.start
        v, log_stretch = start.whiten(u[:nodes], context.parents[-1])
        v = torch.cat([v.nan_to_num(1e6).clamp(-1e6, 1e6), u[nodes:]])
        noise, log_det = self._solve(v, (1.0, 0.0), context)
        return noise, log_stretch - log_det

    def _solve(self, z: Tensor, times: tuple[float, float], context: Context) -> tuple[Tensor, Tensor]:
        is_learning = torch.is_grad_enabled() and self.training
        solver = self.solver
        if is_learning:
            solver = self.learning_solver
        elif self.training:
            solver = self.training_solver
        velocity, conditionings = self.velocity(context, z.shape[1])
        solution = integrate(
            velocity,
            z.flatten(1).T.to(context.conditioning.dtype),
            times,
            conditionings,
            solver=solver,
            divergence=self.learning_divergence if is_learning else "exact",
        )
        self.evaluations = solution.evaluations
        return solution.z.T.reshape(z.shape).double(), solution.log_det.view(z.shape[1:]).double()
