"""The flow of Weilbach et al. (2020): FFJORD whose every layer is masked and gated by time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sccnf.cnf.activations import tanh
from sccnf.cnf.masked import MaskedLayer, read, with_spare
from sccnf.cnf.solve import Solver, integrate
from sccnf.cnf.velocity import Divergence, autograd_divergence
from sccnf.compiler.plates import Layout
from sccnf.guide.board import Board
from sccnf.guide.flow import Context, Flow


class MaskedVelocity(nn.Module):
    """dz/dt for rows of (nodes × copies). Each layer reads a node's own channels, then its ``slots``'.

    With a triangular mask, a node's velocity depends on the node itself only through its own channels.
    So one tangent pass along those gives the whole diagonal of the Jacobian, and the exact divergence.
    """

    def __init__(self, layers: nn.ModuleList, board: Board, is_triangular: bool) -> None:
        super().__init__()
        self.layers, self.families, self.is_triangular = layers, board.all_families, is_triangular
        nodes = torch.arange(len(board), device=board.parents.device)[:, None]
        self.slots = torch.cat([nodes, board.parents], 1) if is_triangular else (nodes + nodes.T) % len(board)

    def forward(self, t: Tensor, z: Tensor, context: Sequence[Tensor]) -> Tensor:
        return self._run(t, z, context[0], with_tangent=False)[0]

    def with_divergence(self, t: Tensor, z: Tensor, context: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if not self.is_triangular:
            return autograd_divergence(self, t, z, context, None)
        velocity, tangent = self._run(t, z, context[0], with_tangent=True)
        assert tangent is not None
        return velocity, tangent.diagonal(0, 1, 2).sum((0, -1)).flatten()

    def _run(self, t: Tensor, z: Tensor, drive: Tensor, with_tangent: bool) -> tuple[Tensor, Tensor | None]:
        h = z.T.reshape(-1, len(self.slots), len(z) // drive.shape[-1], drive.shape[-1]).transpose(0, 1)
        tangent = None
        if with_tangent:
            identity = torch.eye(h.shape[1], dtype=z.dtype, device=z.device)
            tangent = identity[None, :, :, None, None].expand(len(h), -1, -1, 1, 1)
        drives = drive[:, :, None].split([layer.get_parameter("bias").shape[1] for layer in self.layers], 1)
        for layer, own_drive in zip(self.layers, drives, strict=True):
            assert isinstance(layer, MaskedLayer)
            h, tangent = layer.with_tangent(read(with_spare(h), self.slots), tangent, self.families, own_drive, t)
        return h.transpose(0, 1).reshape(z.shape[::-1]).T, tangent


class Ffjord(Flow):
    """All latents move at once, from noise at t = 0 to the start's whitened coordinates at t = 1.

    Steps are adaptive, in training too: on a fixed grid, training learns to exploit the grid.
    """

    def __init__(self, layout: Layout, channels: int, depth: int, augment: int, is_dense: bool) -> None:
        super().__init__()
        families, self.copies, self.is_dense = len(layout.families), 1 + augment, is_dense
        slots = families if is_dense else 1 + layout.width
        sizes = [self.copies, *[channels] * depth]
        self.layers = nn.ModuleList(
            MaskedLayer(families, slots * size, channels, tanh, gated=True) for size in sizes[:-1]
        )
        self.layers.append(MaskedLayer(families, slots * channels, self.copies, None, gain=0.01, gated=True))
        self.drive_channels = depth * channels + self.copies
        self.solver, self.training_solver = Solver(tolerance=1e-5), Solver(tolerance=1e-3)
        #: Hutchinson's estimate is noisy, so weights never use it.
        self.training_divergence: Divergence = "hutchinson" if is_dense else "exact"

    def velocity(self, context: Context) -> MaskedVelocity:
        return MaskedVelocity(self.layers, context.board, not self.is_dense)

    def from_noise(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        board, start = context.board, context.start
        v, log_det = self._solve(noise, (0.0, 1.0), context)
        u = start.colour(v[: len(board)], board.mask.levels, context.parents)
        return torch.cat([u, v[len(board) :]]), log_det + start.whiten(u, context.parents[-1])[1]

    def to_noise(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        nodes, start = len(context.board), context.start
        v, log_stretch = start.whiten(u[:nodes], context.parents[-1])
        v = torch.cat([v.nan_to_num(1e6).clamp(-1e6, 1e6), u[nodes:]])
        noise, log_det = self._solve(v, (1.0, 0.0), context)
        return noise, log_stretch - log_det

    def _solve(self, z: Tensor, times: tuple[float, float], context: Context) -> tuple[Tensor, Tensor]:
        is_learning = torch.is_grad_enabled() and self.training
        solver = self.training_solver if self.training else self.solver
        solution = integrate(
            self.velocity(context),
            z.flatten(1).T.to(context.drive.dtype),
            times,
            [context.drive],
            solver=replace(solver, adjoint=solver.adjoint and is_learning),
            divergence=self.training_divergence if is_learning else "exact",
        )
        return solution.z.T.reshape(z.shape).double(), solution.log_det.view(z.shape[1:]).double()
