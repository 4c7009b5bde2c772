"""PFGM (Xu et al. 2022): data as charges on the plane z = 0, followed back along their field lines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sccnf.fields.flow import DATA_SCALE, Batch, Network
from sccnf.fields.kernel import Kernel, per_row, row_norm

GAMMA = 5.0  # softens the normalisation of the field near the charges
_GROWTH = 1.03  # 1 + τ
_Z_MIN = 1e-3
_KERNEL = Kernel(extra_dims=1)


@dataclass(frozen=True)
class Reach:
    """How far training perturbs the data: from σ0 = ``sigma`` to σ0 (1 + τ)^M, with M = ``exponent``."""

    exponent: int
    dims: int
    sigma: float

    @classmethod
    def by_rule_of_thumb(cls, mean_norm: float, dims: int, sigma: float) -> "Reach":
        ratio = mean_norm**2 / (2 * math.sqrt(dims) * sigma**2)
        return cls(math.floor(0.75 * math.log(ratio) / math.log(_GROWTH)) + 1, dims, sigma)

    @property
    def z_max(self) -> float:
        return math.sqrt(2 / math.pi) * self.sigma * _GROWTH**self.exponent

    @property
    def clip_radius(self) -> float:
        return math.sqrt(self.dims) * self.sigma * _GROWTH**self.exponent

    def perturb(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Lift each row off the plane, to (x, z). |ε_x| times a uniform direction is ε_x itself."""
        height = per_row(y.new_empty(len(y)).normal_(0, self.sigma).abs(), y)
        limit = torch.where(height < self.sigma / 2, math.floor(0.7 * self.exponent), self.exponent)
        stretch = _GROWTH ** (limit * torch.rand_like(height))
        return y + self.sigma * stretch * torch.randn_like(y), (height * stretch).clamp(min=1e-10)


class Force(NamedTuple):
    """The normalised field f, which points at the data: N components along the plane, and one across it."""

    along: Tensor
    across: Tensor


ForceField = Callable[[Tensor, Tensor, Tensor], Force]  # of x, z and the condition


def normalised(offset: Tensor, z: Tensor) -> Force:
    """f = -√N Ê / (|Ê| + γ) for the field Ê = (``offset``, z), where the offset is x - E[y | x, z]."""
    factor = -math.sqrt(offset[0].numel()) / (torch.hypot(row_norm(offset), z) + GAMMA)
    return Force(factor * offset, factor * z)


def empirical_force(x: Tensor, z: Tensor, charges: Tensor, allowed: Tensor | None = None) -> Force:
    """The normalised field that point ``charges`` on the plane z = 0 make at the points (``x``, ``z``)."""
    mean = _KERNEL.posterior_mean(x, charges, z, allowed=allowed)
    return normalised((x - mean).to(x.dtype), z)


def substitute(along: Tensor, z: Tensor) -> Tensor:
    """The component across the plane that ``along`` implies: the exact inverse of ``normalised``."""
    root_n = math.sqrt(along[0].numel())
    q = (row_norm(along) / root_n).clamp(max=1 - 1e-6)
    distance = q * (GAMMA + ((q * GAMMA) ** 2 + (1 - q**2) * z**2).sqrt()) / (1 - q**2)
    return -root_n * z / (torch.hypot(distance, z) + GAMMA)


def preconditioned_force(network: Network) -> ForceField:
    """Let a network with one spare output channel correct the field of a single charge at the origin.

    The prior is so heavy-tailed that half its draws lie beyond anything seen in training. Out there that
    field is already right, so neither sampling nor likelihood has to clip the prior.
    """

    def force(x: Tensor, z: Tensor, condition: Tensor) -> Force:
        s, mean_square = DATA_SCALE, per_row(x.square().flatten(1).mean(1), x)
        c_in = (s**2 + z**2 + mean_square).rsqrt()
        c_skip = 1 / (1 + (z / s) ** 2 + (mean_square / (8 * s**2)) ** 2)
        output = network(c_in * x, z.clamp(min=_Z_MIN / 10).log().flatten().expand(len(x)) / 4, condition)
        along, across = normalised((1 - c_skip) * x - s * output[:, :-1], z)
        return Force(along, across * per_row(output[:, -1:].flatten(1).mean(1).tanh().exp(), x))

    return force


@dataclass(frozen=True)
class PoissonFlow:
    """The ``Flow`` dx/dz = f_x / f_z. Its time is log z and its level is z.

    Below ``substitute_below`` f_z is tiny and poorly learned, so it is rebuilt from f_x.
    """

    reach: Reach
    substitute_below: float
    force: ForceField
    kernel: Kernel = _KERNEL

    @property
    def prior_scale(self) -> float:
        return self.reach.z_max

    @property
    def times(self) -> Sequence[float]:
        return [math.log(z) for z in self.levels]

    @property
    def levels(self) -> Sequence[float]:
        jumps = [self.substitute_below] if _Z_MIN < self.substitute_below < self.reach.z_max else []
        return _Z_MIN, *jumps, self.reach.z_max

    def grid(self, points: int, multistep: bool = False) -> list[float]:
        """Even in log z for every sampler: with so heavy-tailed a prior, a row may take shape at any z."""
        top = self.reach.z_max
        return [top * (_Z_MIN / top) ** (k / (points - 1)) for k in range(points)]

    def velocity(self, t: Tensor, x: Tensor, context: Sequence[Tensor], /) -> Tensor:
        # exp() may round a time just beside the jump onto its other side, so compare before it.
        return t.exp() * self._drift(x, t.exp(), t < math.log(max(self.substitute_below, 1e-30)), context)

    def slope(self, z: Tensor, x: Tensor, context: Sequence[Tensor], /) -> Tensor:
        return self._drift(x, z, z < self.substitute_below, context)

    def denoise(self, x: Tensor, context: Sequence[Tensor]) -> Tensor:
        return x - _Z_MIN * self.slope(x.new_tensor(_Z_MIN), x, context)

    def loss(self, batch: Batch) -> Tensor:
        x, z = self.reach.perturb(batch.sources)
        if batch.with_references:
            target = empirical_force(x, z, batch.points, batch.alike)
        else:
            target = normalised(x - batch.sources, z)
        along, across = self.force(x, z, batch.condition)
        error = (along - target.along).square().sum() + (across - target.across).square().sum()
        return error / (along.numel() + across.numel())

    def _drift(self, x: Tensor, z: Tensor, near: Tensor, context: Sequence[Tensor]) -> Tensor:
        along, across = self.force(x, z, *context)
        across = torch.where(near, substitute(along, z), across)
        return along / across.clamp(max=-1e-20)
