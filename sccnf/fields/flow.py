"""What training, sampling and likelihood ask of a method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sccnf.fields.kernel import Kernel

DATA_SCALE = 0.5  # the standard deviation that all data is brought to

# (input, a code for each row's noise level, each row's condition) to an output shaped like the input.
Network = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Batch:
    """Clean data for one step.

    Attributes:
        points: The rows to perturb, followed by any further references.
        condition: The network's conditioning for the rows to perturb, shape ``(rows, conditions)``.
        alike: Which points share each of those rows' condition, shape ``(rows, points)``; None for all.
        with_references: Regress on the posterior mean over all the points, not on each row's own source.
    """

    points: Tensor
    condition: Tensor
    alike: Tensor | None = None
    with_references: bool = False

    @property
    def sources(self) -> Tensor:
        return self.points[: len(self.condition)]


class Flow(Protocol):
    """A method together with its network: an ODE that carries data to a prior, on two clocks.

    In the method's own time t it is dx/dt = ``velocity``, which adaptive solvers follow. Fixed grids use
    the noise *level* σ/α instead, and u = x/α. There every method reads du/dlevel = (u - E[y | u]) / level,
    whose paths are nearly straight. In both, the context is ``(condition,)``.
    """

    @property
    def kernel(self) -> Kernel: ...

    @property
    def prior_scale(self) -> float:
        """The prior is the kernel about 0 with this σ."""

    @property
    def times(self) -> Sequence[float]:
        """From the data to the prior, with any time at which the velocity jumps."""

    @property
    def levels(self) -> Sequence[float]:
        """The same span as noise levels, kept positive and finite."""

    def grid(self, points: int, multistep: bool = False) -> list[float]:
        """Falling levels for a fixed-step sampler: as published, or as best suits iPNDM."""

    def velocity(self, t: Tensor, x: Tensor, context: Sequence[Tensor], /) -> Tensor:
        """dx/dt."""

    def slope(self, level: Tensor, u: Tensor, context: Sequence[Tensor], /) -> Tensor:
        """du/dlevel."""

    def denoise(self, x: Tensor, context: Sequence[Tensor]) -> Tensor:
        """E[y | x] at the first of ``times``."""

    def loss(self, batch: Batch) -> Tensor:
        """The training loss, with fresh noise."""
