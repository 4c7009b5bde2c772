"""Kernels of the distributions that wrap another."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sccnf.compiler.frontend.program import Shape
from sccnf.runtime.discrete import draw_index
from sccnf.runtime.functions import LAST
from sccnf.runtime.kernel import Kernel, standard_uniform
from sccnf.runtime.supports import Region
from sccnf.runtime.tails import log1mexp

_REJECTION_ROUNDS = 6
_SIGN_BIT = -(2**63)


def log_tail(kernel: Kernel, x: Tensor, upper: bool) -> Tensor:
    """log P(X <= x), or log P(X > x) if ``upper``, for any x."""
    region = kernel.region
    x = x.floor() if region.kind == "integer" else x
    low, high = (-math.inf if region.low is None else region.low), (math.inf if region.high is None else region.high)
    is_below, is_above = (x < low if region.kind == "integer" else x <= low), x >= high
    inner = torch.zeros_like(x)  # the formulas only ever see points inside, which keeps gradients finite
    inner = inner + low if region.kind == "integer" else region.constrain(inner)
    tail = (kernel.log_sf if upper else kernel.log_cdf)(torch.where(is_below | is_above, inner, x))
    return torch.where(is_above if upper else is_below, -math.inf, torch.where(is_below | is_above, 0.0, tail))


def _just_below(kernel: Kernel, x: Tensor) -> Tensor:
    return x.ceil() - 1 if kernel.region.kind == "integer" else x


def _log_between(kernel: Kernel, low: Tensor | None, high: Tensor | None) -> Tensor:
    """log P(low < X <= high), from whichever tail does not round to 1."""
    if low is None or high is None:
        end = high if low is None else low
        assert end is not None
        return log_tail(kernel, end, upper=high is None)
    below_low, below_high = log_tail(kernel, low, upper=False), log_tail(kernel, high, upper=False)
    above_low, above_high = log_tail(kernel, low, upper=True), log_tail(kernel, high, upper=True)
    use_lower = below_high < above_low
    larger, smaller = torch.where(use_lower, below_high, above_low), torch.where(use_lower, below_low, above_high)
    return larger + log1mexp((smaller - larger).nan_to_num(0.0))


class _Wrapper(Kernel):
    @property
    def is_open(self) -> bool:
        return self.base.is_open

    def from_base(self, x: Tensor, base_log_prob: Tensor) -> Tensor:
        """The density, given the base's at ``for_base(x)``."""
        raise NotImplementedError

    def for_base(self, x: Tensor) -> Tensor:
        return x

    def log_prob(self, x: Tensor) -> Tensor:
        return self.from_base(x, self.base.log_prob(self.for_base(x)))

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        """A Gamma or Beta of small shape has much of its mass where the value rounds to its bound."""
        base = self.base
        if not base.is_open or not base.is_plain:
            return super().log_prob_unconstrained(u, x)
        low, high = (None if end is None else self.for_base(end) for end in (self.region.low, self.region.high))
        own = Region(self.region.kind, low, high).coordinates_in(base.region, self.for_base(u))
        log_prob = base.log_prob_unconstrained(own, self.for_base(x)) - base.region.log_jacobian(own)
        return self.from_base(x, log_prob) + self.sum_event(self.region.log_jacobian(u), x)


class Truncated(_Wrapper):
    def contains(self, x: Tensor) -> Tensor:
        return self.region.contains(x) & self.base.contains(x)

    def _ends(self) -> tuple[Tensor | None, Tensor | None]:
        low = self.parameters.get("low")
        return None if low is None else _just_below(self, low), self.parameters.get("high")

    def _log_mass(self) -> Tensor:
        mass = _log_between(self.base, *self._ends())
        return mass.masked_fill(mass == -math.inf, math.nan)

    def from_base(self, x: Tensor, base_log_prob: Tensor) -> Tensor:
        return base_log_prob - self._log_mass()

    def log_cdf(self, x: Tensor) -> Tensor:
        return _log_between(self.base, self._ends()[0], x) - self._log_mass()

    def log_sf(self, x: Tensor) -> Tensor:
        return _log_between(self.base, x, self._ends()[1]) - self._log_mass()

    def sample(self, shape: Shape) -> Tensor:
        """By rejection where that works at once, and elsewhere by inverting the distribution function."""
        x = self.base.sample(shape)
        for _ in range(_REJECTION_ROUNDS):
            x = torch.where(self.region.contains(x), x, self.base.sample(shape))
        if (missed := ~self.region.contains(x)).any():
            rest = _restricted(self, lambda value: value.expand(missed.shape)[missed])
            x = x.masked_scatter(missed, _invert_cdf(rest, x[missed]))
        return x

    def proxy(self) -> tuple[Tensor, Tensor] | None:
        return self.base.proxy()


def _restricted(kernel: Kernel, pick: Callable[[Tensor], Tensor]) -> Kernel:
    """A scalar distribution at some of its elements."""
    low, high = (None if end is None else pick(end) for end in (kernel.region.low, kernel.region.high))
    base = _restricted(kernel.base, pick) if isinstance(kernel, Truncated) else None
    parameters = {name: pick(value) for name, value in kernel.parameters.items()}
    return type(kernel)(parameters, Region(kernel.region.kind, low, high), 0, base)


def _invert_cdf(kernel: Kernel, like: Tensor) -> Tensor:
    """Bisection on the bit patterns of floats, which sort like the floats, so it needs no bracket or scale."""

    def flip_negatives(bits: Tensor) -> Tensor:
        return torch.where(bits < 0, _SIGN_BIT - bits, bits)

    level = standard_uniform(tuple(like.shape), like).log()
    high = torch.full_like(like, 1e300).view(torch.int64)
    low = -high
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reached = log_tail(kernel, flip_negatives(middle).view(torch.float64), upper=False) >= level
        low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
    x = flip_negatives(high).view(torch.float64)
    return x.masked_fill(~kernel.log_prob(x).isfinite(), math.nan)


class Censored(_Wrapper):
    """A value at or past a limit stands for all the mass there."""

    def recorded(self, x: Tensor) -> Tensor:
        """The value as an instrument with these limits would record it."""
        for name, clip in (("low", torch.maximum), ("high", torch.minimum)):
            x = clip(x, self.parameters[name]) if name in self.parameters else x
        return x

    def contains(self, x: Tensor) -> Tensor:
        inside = self.base.contains(x)
        for name, is_past in (("low", torch.le), ("high", torch.ge)):
            inside = inside | is_past(x, self.parameters[name]) if name in self.parameters else inside
        return inside

    def log_prob(self, x: Tensor) -> Tensor:
        density = self.base.log_prob(self.recorded(x))
        for name, compare in (("low", torch.le), ("high", torch.ge)):
            if name in self.parameters and (is_past := compare(x, self.parameters[name])).any():
                density = self._with_tails(density, is_past, name)
        return density

    def _with_tails(self, density: Tensor, is_past: Tensor, side: str) -> Tensor:
        """Tails are slow to compute, and most cells are not censored. So take those that are, with all their draws."""
        by_cell = density.mT.clone(memory_format=torch.preserve_format)
        cells = is_past.any(-2).expand(by_cell.shape[:-1]).nonzero(as_tuple=True)

        def pick(value: Tensor) -> Tensor:
            return value.mT.expand(*by_cell.shape[:-1], -1)[cells]

        base, limit = _restricted(self.base, pick), pick(self.parameters[side])
        tail = log_tail(base, limit if side == "low" else _just_below(self, limit), upper=side == "high")
        by_cell[cells] = torch.where(pick(is_past), tail, by_cell[cells])
        return by_cell.mT

    def sample(self, shape: Shape) -> Tensor:
        return self.recorded(self.base.sample(shape))

    def proxy(self) -> tuple[Tensor, Tensor] | None:
        return self.base.proxy()


class Ordered(_Wrapper):
    def from_base(self, x: Tensor, base_log_prob: Tensor) -> Tensor:
        return base_log_prob.sum(LAST) + math.lgamma(x.shape[LAST] + 1)

    def sample(self, shape: Shape) -> Tensor:
        return self.base.sample(shape).sort(LAST).values


class Mixture(_Wrapper):
    """The component axis follows the axes that ``weights`` has before its own."""

    @property
    def _axis(self) -> int:
        return self.weights.ndim - 3

    def _log_weights(self) -> Tensor:
        return self.weights.log().log_softmax(LAST)

    def for_base(self, x: Tensor) -> Tensor:
        return x.unsqueeze(self._axis)

    def from_base(self, x: Tensor, base_log_prob: Tensor) -> Tensor:
        x = self.for_base(x)
        inside = self.base.sum_event(~self.base.contains(x), x) == 0
        terms = torch.where(inside, base_log_prob, -math.inf)
        by_component = terms.reshape(*terms.shape[: self._axis + 1], -1, *terms.shape[-2:]).sum(LAST)
        return (by_component + self._log_weights()).logsumexp(LAST)

    def sample(self, shape: Shape) -> Tensor:
        axis = self._axis
        draws = self.base.sample((*shape[:axis], self.weights.shape[LAST], *shape[axis:]))
        chosen = draw_index(self._log_weights(), shape[:axis] + shape[-2:])
        chosen = chosen.reshape(*shape[:axis], *[1] * (len(shape) - axis - 1), *shape[-2:])
        return (torch.take_along_dim(draws, chosen.nan_to_num(0).long(), axis) + 0 * chosen).squeeze(axis)
