"""The Laplace approximation of each data set's posterior, with Fisher information for its curvature.

Any fixed function of the data is a valid base distribution for a flow, so a climb does not have to converge.
Each one stops on its own, and so ends in the same place whatever else is in its batch.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from sccnf.cnf.masked import with_spare
from sccnf.laplace import scoring
from sccnf.laplace.curvature import Curvature, Factor
from sccnf.laplace.gaussian import Gaussian


@dataclass(frozen=True)
class Laplace:
    """Where climbs ended, (nodes, climbs), with the curvature and the log density there."""

    centre: Tensor
    factor: Factor
    log_prob: Tensor

    def gaussian(self, curvature: Curvature) -> Gaussian:
        offset = self.centre - (self.factor.slopes * with_spare(self.centre)[curvature.parents]).sum(1)
        return Gaussian(offset, self.factor.slopes, self.factor.variances.sqrt())


def fit_laplace(
    curvature: Curvature, data: Tensor, u: Tensor, prior_spread: Tensor, iterations: int, prior_power: float = 1.0
) -> Laplace:
    """Climb from ``u``, (nodes, starts, sets). The result has starts and sets flattened together.

    ``prior_spread`` is (nodes, 1), and the continuous latents' priors are raised to the ``prior_power``.
    """
    numbers = {"iterations": u.new_tensor([iterations]), "power": u.new_tensor([prior_power])}
    fixed = {"data": data, "spread": prior_spread, **numbers}
    found = curvature.instance.rough.run(scoring.climb, {"u": u}, fixed)
    centre, variances, slopes, log_prob = (
        found[key].flatten(-2) for key in ("centre", "variances", "slopes", "log_prob")
    )
    return Laplace(centre, Factor(variances, slopes), log_prob)


def with_funnels(gaussian: Gaussian, curvature: Curvature, data: Tensor, centre: Tensor) -> Gaussian:
    """Let each node that is drawn after its prior's parents follow the scale that they give it."""
    if not curvature.has_scales:
        return gaussian
    fixed = {"centre": centre, "scale": gaussian.scale, "data": data}
    found = curvature.instance.rough.run(scoring.funnels, {}, fixed)
    share, offsets, slopes = (found[key][..., 0, :] for key in ("share", "offsets", "slopes"))
    return replace(gaussian, prior_share=share, prior_offsets=offsets, prior_slopes=slopes)
