"""The distributions that wrap another."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Operand, lift
from sccnf.compiler.ir.distributions.base import Formulas, LocationScale
from sccnf.compiler.ir.functions import where
from sccnf.compiler.ir.random import Random
from sccnf.compiler.ir.repeat import repeat
from sccnf.compiler.ir.tails import log1mexp

_REJECTION_ROUNDS = 12
_BISECTIONS = 66  # one for the sign, 11 for the exponent, and the rest for the digits of a float64
_TINY, _HUGE = 1e-300, 1e300


def log_tail(formulas: Formulas, x: Array, upper: bool) -> Array:
    """log P(X <= x), or log P(X > x) if ``upper``, for any x."""
    constraint = formulas.constraint
    low = lift(-math.inf) if constraint.low is None else constraint.low
    high = lift(math.inf) if constraint.high is None else constraint.high
    if constraint.kind == "integer":
        x = fn.floor(x)
        is_below, inner = x < low, low
    else:
        is_below, inner = x <= low, constraint.constrain(lift(0))
    is_above = x >= high
    inside = where(is_below | is_above, inner, x)  # the formulas see only points inside, so that gradients stay finite
    tail = formulas.log_sf(inside) if upper else formulas.log_cdf(inside)
    return where(is_above if upper else is_below, -math.inf, where(is_below | is_above, 0.0, tail))


def _just_below(formulas: Formulas, x: Array) -> Array:
    return fn.ceil(x) - 1 if formulas.constraint.kind == "integer" else x


def _log_between(formulas: Formulas, low: Array | None, high: Array | None) -> Array:
    """log P(low < X <= high), from whichever tail does not round to 1."""
    if low is None or high is None:
        end = high if low is None else low
        assert end is not None
        return log_tail(formulas, end, upper=high is None)
    below_low, below_high = (log_tail(formulas, end, upper=False).stored() for end in (low, high))
    above_low, above_high = (log_tail(formulas, end, upper=True).stored() for end in (low, high))
    use_lower = below_high < above_low
    larger, smaller = where(use_lower, below_high, above_low), where(use_lower, below_low, above_high)
    return larger + log1mexp(where(larger > -math.inf, smaller - larger, 0.0))


class _Wrapper(Formulas):
    @property
    def is_open(self) -> bool:
        return self.base.is_open

    def from_base(self, x: Array, base_log_prob: Array) -> Array:
        """The log density, given the base's at ``for_base(x)``."""
        raise NotImplementedError

    def for_base(self, x: Array) -> Array:
        return x

    def log_prob(self, x: Array) -> Array:
        return self.from_base(x, self.base.log_prob(self.for_base(x)))

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        """A Gamma or Beta of small shape has much of its mass where the value rounds to its bound."""
        base, own = self.base, self.constraint
        if not base.is_open or not base.is_plain:
            return super().log_prob_unconstrained(u, x)
        low, high = (None if end is None else self.for_base(end) for end in (own.low, own.high))
        inner = replace(own, low=low, high=high).coordinates_in(base.constraint, self.for_base(u)).stored()
        log_prob = base.log_prob_unconstrained(inner, self.for_base(x)) - base.constraint.log_jacobian(inner)
        return self.from_base(x, log_prob) + self.log_jacobian(u, x)


class Truncated(_Wrapper):
    def contains(self, x: Array) -> Array:
        return self.constraint.contains(x) & self.base.contains(x)

    def _ends(self) -> tuple[Array | None, Array | None]:
        low = self.parameters.get("low")
        return None if low is None else _just_below(self, low), self.parameters.get("high")

    def _log_mass(self) -> Array:
        mass = _log_between(self.base, *self._ends())
        return where(mass > -math.inf, mass, math.nan)

    def from_base(self, x: Array, base_log_prob: Array) -> Array:
        return base_log_prob - self._log_mass()

    def log_cdf(self, x: Array) -> Array:
        return _log_between(self.base, self._ends()[0], x) - self._log_mass()

    def log_sf(self, x: Array) -> Array:
        return _log_between(self.base, x, self._ends()[1]) - self._log_mass()

    def sample(self, random: Random, shape: Shape) -> Array:
        """By rejection where that works soon, and elsewhere by inverting the distribution function."""
        arrays: list[Array] = []
        self.mapped(lambda x: arrays.append(x) or x)  # type: ignore[func-returns-value]

        def of_one_item(fixed: Sequence[Array]) -> "Truncated":
            own = iter(fixed)
            return self.mapped(lambda _: next(own))

        def reject(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
            rounds_left, seed, _ = state
            own, stream = of_one_item(fixed), Random(seed)
            x = own.base.sample(stream, ()).stored()
            return [where(own.constraint.contains(x), 0, rounds_left - 1), stream.uniform(()), x]

        def bisect(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
            rounds_left, low, high = state
            middle = _between(low, high).stored()
            reached = log_tail(of_one_item(fixed[1:]), middle, upper=False) >= fixed[0]
            return [rounds_left - 1, where(reached, low, middle), where(reached, middle, high)]

        x = repeat(reject, [_REJECTION_ROUNDS, random.uniform(shape), 0.0], arrays, items=shape)[2]
        is_inside, level = self.constraint.contains(x), fn.log(random.uniform(shape))
        found = repeat(bisect, [where(is_inside, 0, _BISECTIONS), -_HUGE, _HUGE], [level, *arrays], items=shape)[2]
        if self.constraint.kind == "integer":
            found = fn.floor(found)
        return where(is_inside, x, where(fn.isfinite(self.log_prob(found)), found, math.nan))

    def proxy(self) -> LocationScale | None:
        return self.base.proxy()


def _between(low: Array, high: Array) -> Array:
    """A point that halves the floats between two others, so that bisection needs no bracket or scale."""
    near, far = fn.maximum(fn.minimum(abs(low), abs(high)), _TINY), fn.maximum(abs(low), abs(high))
    middle = where(far > 2 * near, fn.sign(low + high) * fn.sqrt(near) * fn.sqrt(far), 0.5 * (low + high))
    return where((low < 0) & (high > 0), 0, middle)


class Censored(_Wrapper):
    """A value at or past a limit stands for all the mass there."""

    def recorded(self, x: Array) -> Array:
        """The value as an instrument with these limits would record it."""
        return fn.clip(x, self.parameters.get("low", -math.inf), self.parameters.get("high", math.inf))

    def contains(self, x: Array) -> Array:
        inside = self.base.contains(x)
        if "low" in self.parameters:
            inside = inside | (x <= self.low)
        if "high" in self.parameters:
            inside = inside | (x >= self.high)
        return inside

    def log_prob(self, x: Array) -> Array:
        density = self.base.log_prob(self.recorded(x))
        if "low" in self.parameters:
            density = where(x <= self.low, log_tail(self.base, self.low, upper=False), density)
        if "high" in self.parameters:
            density = where(x >= self.high, log_tail(self.base, _just_below(self, self.high), upper=True), density)
        return density

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.recorded(self.base.sample(random, shape))

    def proxy(self) -> LocationScale | None:
        return self.base.proxy()


class Ordered(_Wrapper):
    """The order statistics of independent, identical draws."""

    def from_base(self, x: Array, base_log_prob: Array) -> Array:
        shape = np.broadcast_shapes(base_log_prob.shape, x.shape)
        return base_log_prob.broadcast_to(shape).sum() + math.lgamma(x.shape[-1] + 1)

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.constraint.algebra.sort(self.base.sample(random, shape).stored())


class Mixture(_Wrapper):
    """In the base, the axis of the components comes just before those of an event."""

    def for_base(self, x: Array) -> Array:
        return x.rearranged(lambda cells: np.expand_dims(cells, self.weights.ndim - 1))

    def from_base(self, x: Array, base_log_prob: Array) -> Array:
        terms = where(self.base.sum_event(~self.base.contains(self.for_base(x))), -math.inf, base_log_prob)
        own_axes = tuple(range(self.weights.ndim, terms.ndim))
        by_component = terms.sum(own_axes) if own_axes else terms
        return fn.logsumexp(by_component + fn.log_softmax(fn.log(self.weights)))

    def sample(self, random: Random, shape: Shape) -> Array:
        axis = self.weights.ndim - 1
        draws = self.base.sample(random, (*shape[:axis], self.weights.shape[-1], *shape[axis:]))
        chosen = random.index(fn.log(self.weights), shape[:axis])
        return fn.choose(draws.moveaxis(axis, -1), chosen.reshape(*shape[:axis], *[1] * self.event_axes))
