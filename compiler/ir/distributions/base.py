"""What the density needs of a distribution."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar, Self

from sccnf.compiler.frontend.families import FAMILIES
from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, lift
from sccnf.compiler.ir.constraints import Constraint
from sccnf.compiler.ir.random import Random

LocationScale = tuple[Array, Array]


class Formulas:
    """A distribution with its parameters computed, which are its attributes. The axes of an event come last.

    A density may be anything outside the support or for invalid parameters: the caller masks it.
    """

    #: The Fisher information of the log of the proxy's scale.
    scale_information: ClassVar[float] = 2.0

    def __init__(
        self, parameters: Mapping[str, Array], constraint: Constraint, event_axes: int, base: "Formulas | None"
    ) -> None:
        self.parameters, self.constraint, self.event_axes, self._base = parameters, constraint, event_axes, base

    def __getattr__(self, name: str) -> Array:
        try:
            return self.__dict__["parameters"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def base(self) -> "Formulas":
        """The distribution that a wrapper wraps."""
        assert self._base is not None
        return self._base

    @property
    def is_open(self) -> bool:
        """Whether the bounds themselves are impossible."""
        return FAMILIES[type(self).__name__].is_open

    def mapped(self, function: Callable[[Array], Array]) -> Self:
        """The same distribution with a function applied to each array that it holds, always in the same order."""
        low, high = (None if end is None else function(end) for end in (self.constraint.low, self.constraint.high))
        parameters = {name: function(value) for name, value in self.parameters.items()}
        base = None if self._base is None else self._base.mapped(function)
        return type(self)(parameters, replace(self.constraint, low=low, high=high), self.event_axes, base)

    def contains(self, x: Array) -> Array:
        """Which elements are in the support."""
        return self.constraint.contains(x, self.is_open)

    def log_prob(self, x: Array) -> Array:
        raise NotImplementedError

    def masked_log_prob(self, x: Array) -> Array:
        """The log density, which is -inf outside the support."""
        return fn.where(self.sum_event(~self.contains(x)), -math.inf, self.log_prob(x))

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        """The log density of the coordinates ``u`` of the value ``x``."""
        return self.log_prob(x) + self.log_jacobian(u, x)

    def log_jacobian(self, u: Array, x: Array) -> Array:
        """log |dx/du| of each independent draw."""
        terms, axes = self.constraint.log_jacobian(u), self.event_axes - (x.ndim - u.ndim)
        return terms.sum(tuple(range(-axes, 0))) if axes and terms.ndim else terms

    def sum_event(self, terms: Array) -> Array:
        """Add up terms that are shaped like the value, for each independent draw."""
        return terms.sum(tuple(range(-self.event_axes, 0))) if self.event_axes else terms

    def sample(self, random: Random, shape: Shape) -> Array:
        """Values of this ``shape``, which ends in that of an event. A class defines this or the next."""
        return self.constraint.constrain(self.sample_unconstrained(random, shape))

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        """The coordinates of such values. Some distributions have mass where only these can be represented."""
        return self.constraint.unconstrain(self.sample(random, shape).stored())

    def log_cdf(self, x: Array) -> Array:
        """log P(X <= x), for x in the support."""
        raise NotImplementedError

    def log_sf(self, x: Array) -> Array:
        """log P(X > x), for x in the support."""
        raise NotImplementedError

    def proxy(self) -> LocationScale | None:
        """Location and scale of a Gaussian with about the same Fisher information, in unconstrained space.

        It only shapes proposals and steers climbs, so it need not be exact. ``None`` if there is none.
        """
        return None

    def proxy_at(self, x: Array) -> LocationScale | None:
        """A proxy for each element of the value ``x``, which may depend on the elements before it."""
        return self.proxy()

    def information_root(self) -> Array | None:
        """For a distribution without a proxy: a vector whose squared change is the Fisher information of a change."""
        return None

    def tail_weight(self, x: Array) -> Array:
        """For a heavy-tailed distribution, the share of the proxy's information that this value carries.

        Without it a climb that starts far out in the tail would see next to no slope, and stop.
        """
        return lift(1) if self._base is None or self.event_axes else self._base.tail_weight(x)

    @property
    def is_plain(self) -> bool:
        """Whether the proxy describes this distribution's own unconstrained coordinates."""
        return self._base is None and self.constraint.kind == "real"

    def whiten(self, u: Array) -> tuple[Array, Array]:
        """Coordinates in which the distribution is about standard, and the log of each one's scale."""
        proxy = self.proxy() if self.is_plain else None
        return (u, lift(0)) if proxy is None else ((u - proxy[0]) / proxy[1], fn.log(proxy[1]))

    def colour(self, innovations: Array) -> Array:
        """The inverse of ``whiten``."""
        proxy = self.proxy() if self.is_plain else None
        return innovations if proxy is None else proxy[0] + proxy[1] * innovations
