"""What the runtime needs of a distribution. Pyro's of the same name supplies whatever is not overridden."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions
import torch
from torch import Tensor

from sccnf.compiler.frontend.families import FAMILIES
from sccnf.compiler.frontend.program import Shape
from sccnf.runtime.functions import from_back, to_back
from sccnf.runtime.supports import Region

KERNELS: dict[str, type["Kernel"]] = {}


class Kernel:
    """A distribution with its parameters computed. Shapes end in draws and data sets, as everywhere in the runtime.

    Densities may be anything outside the support or for invalid parameters: the caller masks them.
    """

    # Fisher information of the log of the proxy's scale.
    scale_information: ClassVar[float] = 2.0

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            KERNELS[cls.__name__] = cls

    def __init__(
        self, parameters: Mapping[str, Tensor], region: Region, event_axes: int, base: "Kernel | None"
    ) -> None:
        self.parameters, self.region, self.event_axes, self._base = parameters, region, event_axes, base

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self.__dict__["parameters"][name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def base(self) -> "Kernel":
        assert self._base is not None
        return self._base

    @property
    def is_open(self) -> bool:
        return FAMILIES[type(self).__name__].is_open

    @cached_property
    def pyro(self) -> Any:
        domains = FAMILIES[type(self).__name__].parameters
        moved = {name: to_back(value, domains[name].axes) for name, value in self.parameters.items()}
        return getattr(pyro.distributions, type(self).__name__)(**moved, validate_args=False)

    def contains(self, x: Tensor) -> Tensor:
        """Which elements are in the support."""
        return self.region.contains(x, self.is_open)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.pyro.log_prob(to_back(x, self.event_axes))

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        """The density of the coordinates ``u`` of the value ``x``."""
        if self.region.kind == "real" and self.region.low is None and self.region.high is None:
            return self.log_prob(x)
        return self.log_prob(x) + self.sum_event(self.region.log_jacobian(u), x)

    def sum_event(self, terms: Tensor, x: Tensor) -> Tensor:
        """Add up terms of the value ``x`` or of its coordinates, for each draw of the distribution."""
        batch_axes = x.ndim - 2 - self.event_axes
        return terms.flatten(batch_axes, -3).sum(-3) if self.event_axes else terms

    def sample(self, shape: Shape) -> Tensor:
        batch = shape[: len(shape) - 2 - self.event_axes] + shape[-2:]
        return from_back(self.pyro.expand(torch.Size(batch)).sample(), self.event_axes)

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        return self.region.unconstrain(self.sample(shape))

    def log_cdf(self, x: Tensor) -> Tensor:
        """log P(X <= x), for x in the support."""
        raise NotImplementedError

    def log_sf(self, x: Tensor) -> Tensor:
        """log P(X > x), for x in the support."""
        raise NotImplementedError

    def proxy(self) -> tuple[Tensor, Tensor] | None:
        """Location and scale of a Gaussian with about the same Fisher information, in unconstrained space.

        It only shapes the guide's starting point, so it need not be exact. ``None`` if there is none.
        """
        return None

    def information_root(self) -> Tensor | None:
        """For a distribution without a proxy: a vector whose squared change is the Fisher information of a change."""
        return None

    def tail_weight(self, x: Tensor) -> Tensor | None:
        """For a heavy-tailed distribution, the share of the proxy's information that this value carries.

        Without it a climb that starts far out in the tail would see next to no slope, and stop.
        """
        return self._base.tail_weight(x) if self._base is not None and not self.event_axes and self.proxy() else None

    def proxy_at(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """A proxy for each element of the value ``x``, which may depend on the elements before it."""
        return self.proxy()

    @property
    def is_plain(self) -> bool:
        """Whether the proxy describes this distribution's own unconstrained coordinates."""
        return self._base is None and self.region.kind == "real"

    def whiten(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates in which the distribution is about standard, and the log of each one's scale."""
        proxy = self.proxy() if self.is_plain else None
        return (u, torch.zeros_like(u)) if proxy is None else ((u - proxy[0]) / proxy[1], proxy[1].log())

    def colour(self, innovations: Tensor) -> Tensor:
        """The inverse of ``whiten``."""
        proxy = self.proxy() if self.is_plain else None
        return innovations if proxy is None else torch.addcmul(proxy[0], proxy[1], innovations)


def standard_normal(shape: Shape, like: Tensor) -> Tensor:
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def standard_uniform(shape: Shape, like: Tensor) -> Tensor:
    """In (0, 1]."""
    return 1 - torch.rand(shape, dtype=like.dtype, device=like.device)


def log_gamma_draws(concentration: Tensor, shape: Shape) -> Tensor:
    """Logarithms of Gamma(concentration, 1) draws, which for small shapes underflow unless drawn so."""
    larger = torch.distributions.Gamma((concentration + 1).expand(shape), 1.0, validate_args=False).sample()
    return larger.log() + standard_uniform(shape, larger).log() / concentration
