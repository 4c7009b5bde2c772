"""From data to latents: encoding, density and interpolation."""

import torch
from torch import Tensor

from sccnf.cnf.solve import Solution, Solver, integrate
from sccnf.cnf.velocity import Divergence
from sccnf.fields.flow import Flow
from sccnf.fields.kernel import per_row


def encode(
    flow: Flow, x: Tensor, condition: Tensor, tolerance: float, divergence: Divergence | None = None
) -> Solution:
    """Integrate rows ``x``, (rows, ...), from the data to the latents, with the change in log density if asked."""
    solver = Solver(tolerance=tolerance)
    return integrate(flow.velocity, x, flow.times, (condition,), solver=solver, divergence=divergence)


def log_density(flow: Flow, encoded: Solution) -> Tensor:
    """log p of the rows that were encoded with a divergence, in float64."""
    latents = encoded.z.flatten(1).double()
    scale = latents.new_tensor(flow.prior_scale)
    return flow.kernel.log_density(latents.square().sum(1), scale, latents.shape[1]) + encoded.log_det


def between(first: Tensor, last: Tensor, shares: Tensor) -> Tensor:
    """Latents on the way from one to another, shape ``(len(shares), ...)``.

    The direction turns at an even pace and the log radius is linear. A straight line would cut through
    small radii, where a prior in many dimensions has no mass; it is used only if the two are parallel.
    """
    a, b = first.double()[None], last.double()[None]
    share = per_row(shares.double(), a)
    cosine = (a * b).sum() / (a.norm() * b.norm())
    if not cosine.abs() < 1 - 1e-9:
        return torch.lerp(a, b, share).to(first.dtype)
    angle = cosine.acos()
    direction = (((1 - share) * angle).sin() * a / a.norm() + (share * angle).sin() * b / b.norm()) / angle.sin()
    return (a.norm() ** (1 - share) * b.norm() ** share * direction).to(first.dtype)
