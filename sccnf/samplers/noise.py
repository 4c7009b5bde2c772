"""Quasi-random noise: scrambled Sobol points, shifted at random for each data set (Cranley and Patterson 1976).

The points fill the space more evenly than independent ones, so means and evidences have far less error than their
effective sample size suggests. Each point is still uniform, so importance weights stay exact.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import apply
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI
from sccnf.compiler.ir.queries import Arrays

# Over the fourth root of the dimensions, so that it costs a perfect flow about a seventh of its ESS in any. On the
# example models it needs the fewest draws: thin tails fail the check of coverage, which is far dearer.
_TAIL_STRETCH = 0.8


def stretch_for(dimensions: int) -> float:
    """The a for which sinh(a z) / a has tails heavier than those that a flow was trained on."""
    return _TAIL_STRETCH / max(1, dimensions) ** 0.25


def sobol_noise(target: Target, dimensions: int, start: int, stop: int, stretch: float = 0.0) -> dict[str, Tensor]:
    """Points ``start`` to ``stop``: Gaussian `noise`, (dimensions, draws, sets), whose tails may be stretched;
    its `log_density`; and one more `uniform` number for each."""
    points = _sobol_points(dimensions + 1, start, stop, target.device)
    return target.instance.run(_shifted, {"points": points}, {"key": target.keys}, stretch)


def noise_log_density(noise: Tensor, stretch: float) -> Tensor:
    z = torch.asinh(stretch * noise) / stretch
    return (-0.5 * z * z - 0.5 * torch.log1p((stretch * noise).square()) - LOG_ROOT_TWO_PI).sum(0)


@lru_cache(maxsize=32)
def _sobol_points(dimensions: int, start: int, stop: int, device: torch.device) -> Tensor:
    """Shaped (dimensions, draws, 1). Past the dimensions that have direction numbers, they are independent."""
    most = torch.quasirandom.SobolEngine.MAXDIM
    engine = torch.quasirandom.SobolEngine(min(dimensions, most), scramble=True, seed=0).fast_forward(start)
    rest = np.random.default_rng(start).random((max(0, dimensions - most), stop - start))
    return torch.cat([engine.draw(stop - start, dtype=torch.float64).T, torch.from_numpy(rest)]).to(device)[..., None]


def _shifted(_: Density, given: Arrays, stretch: float) -> Arrays:
    moved = given["points"] + apply("uniform", given["key"], -1.0 - np.arange(len(given["points"])))
    uniform = fn.maximum(moved - fn.floor(moved), 2.0**-53).stored()
    z = fn.ndtri(uniform[1:]).stored()
    if not stretch:
        return {"noise": z, "uniform": uniform[0], "log_density": (-0.5 * z * z - LOG_ROOT_TWO_PI).sum()}
    growth = fn.exp(stretch * z).stored()
    terms = -0.5 * z * z - fn.log(growth + 1 / growth) + (math.log(2) - LOG_ROOT_TWO_PI)
    return {"noise": (growth - 1 / growth) * (0.5 / stretch), "uniform": uniform[0], "log_density": terms.sum()}
