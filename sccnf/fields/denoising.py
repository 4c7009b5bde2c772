"""Score matching, flow matching and PFGM++: one denoiser, on different paths and under different losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sccnf.devices import HOST
from sccnf.fields.flow import DATA_SCALE, Batch, Network
from sccnf.fields.kernel import Kernel, per_row
from sccnf.fields.paths import Coefficients, Path

_LOWEST_LEVEL, _HIGHEST_LEVEL = 0.002, 160.0  # for paths on which σ/α reaches 0 or ∞


class Split(NamedTuple):
    """x = α ``clean`` + σ ``noise``. Keeping both spares dividing by α or σ, which vanish at the ends."""

    clean: Tensor
    noise: Tensor

    def velocity(self, at: Coefficients) -> Tensor:
        return at.alpha_rate * self.clean + at.sigma_rate * self.noise


Denoiser = Callable[[Tensor, Coefficients, Tensor], Split]


def preconditioned(network: Network) -> Denoiser:
    """EDM's preconditioning for any α: unit variance in and out, and an output of 0 suits Gaussian data."""

    def denoise(x: Tensor, at: Coefficients, condition: Tensor) -> Split:
        alpha, sigma, s = at.alpha, at.sigma, DATA_SCALE
        c_in = ((alpha * s) ** 2 + sigma**2).rsqrt()
        c_noise = (sigma / alpha).clamp(1e-4, 1e4).log().flatten().expand(len(x)) / 4
        unit = c_in * x
        output = network(unit, c_noise, condition)
        return Split(c_in * s * (alpha * s * unit + sigma * output), c_in * (sigma * unit - alpha * s * output))

    return denoise


# What each objective regresses on. All are linear in the split, so they share their minimiser.
OBJECTIVES: dict[str, Callable[[Split, Coefficients], Tensor]] = {
    "score": lambda split, at: -split.noise,  # σ times the score
    "flow": Split.velocity,
    "denoiser": lambda split, at: split.clean * ((at.alpha / at.sigma) ** 2 + DATA_SCALE**-2).sqrt(),  # ŷ / c_out
}


@dataclass(frozen=True)
class DenoisingFlow:
    """The ``Flow`` whose marginal at time t is that of α y + σ·noise, with the noise from ``kernel``."""

    path: Path
    kernel: Kernel
    objective: str
    denoiser: Denoiser

    @property
    def prior_scale(self) -> float:
        return self.path.prior_scale

    @property
    def times(self) -> Sequence[float]:
        return self.path.start, self.path.end

    @cached_property
    def levels(self) -> Sequence[float]:
        at = self.path.at(torch.tensor(self.times, dtype=torch.float64, device=HOST))
        return (at.sigma / at.alpha).clamp(_LOWEST_LEVEL, _HIGHEST_LEVEL).tolist()

    def grid(self, points: int, multistep: bool = False) -> list[float]:
        """Even in a root of the level: EDM's seventh, or one with fewer steps at the extremes of noise."""
        bottom, power = (max(self.levels[0], 0.01), 12) if multistep else (self.levels[0], 7)
        high, low = self.levels[-1] ** (1 / power), bottom ** (1 / power)
        return [(high + k / (points - 1) * (low - high)) ** power for k in range(points)]

    def velocity(self, t: Tensor, x: Tensor, context: Sequence[Tensor], /) -> Tensor:
        at = self.path.at(t)
        return self.denoiser(x, at, *context).velocity(at)

    def slope(self, level: Tensor, u: Tensor, context: Sequence[Tensor], /) -> Tensor:
        at = self.path.at(self.path.time_of(level))
        return self.denoiser(at.alpha * u, at, *context).noise

    def denoise(self, x: Tensor, context: Sequence[Tensor]) -> Tensor:
        return self.denoiser(x, self.path.at(x.new_tensor(self.path.start)), *context).clean

    def loss(self, batch: Batch) -> Tensor:
        y = batch.sources
        at = self.path.at(per_row(self.path.training_times(y.new_empty(len(y))), y))
        x, target = self.perturb(batch, at)
        quantity = OBJECTIVES[self.objective]
        return (quantity(self.denoiser(x, at, batch.condition), at) - quantity(target, at)).square().mean()

    def perturb(self, batch: Batch, at: Coefficients) -> tuple[Tensor, Split]:
        """Noisy rows, and an unbiased target for their split."""
        y = batch.sources
        noise = self.kernel.noise(y)
        x = at.alpha * y + at.sigma * noise
        if not batch.with_references:
            return x, Split(y, noise)
        mean = self.kernel.posterior_mean(x, batch.points, at.sigma, at.alpha, batch.alike)
        return x, Split(mean.to(y.dtype), noise + (at.alpha / at.sigma * (y - mean)).to(y.dtype))
