"""What the audit needs of a model: its text and a table for sccnf, and a density in NumPy for the truth."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from benchmarks.audit.priors import Prior, Units
from benchmarks.audit.quadrature import Array

Values = Mapping[str, Array]
Normals = dict[str, tuple[Array, Array]]  # each latent's mean and variance


@dataclass(frozen=True)
class Axis:
    """A latent that is integrated numerically. Between its `knots`, the model's functions are nearly polynomial."""

    name: str
    prior: Prior
    knots: Array = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True)
class Problem:
    """A model and its table `y`, of shape (row, observation).

    There are one or two `axes`, and perhaps a discrete latent `k` with the `probabilities` of 0, 1 and so on. Given
    these, the latents in `gaussian` are Normal. Both functions take row numbers and the natural values of the axes
    and of `k`, all of two dimensions that broadcast together. `log_likelihood` has the Normal latents integrated out,
    and lacks the constant `log_jacobian` of the observations' units. `conditionals` gives their posteriors.
    """

    kind: str
    text: str
    y: Array
    axes: tuple[Axis, ...]
    log_likelihood: Callable[[Array, Values], Array]
    conditionals: Callable[[Array, Values], Normals] = lambda rows, values: {}
    gaussian: Mapping[str, Units] = field(default_factory=dict)
    probabilities: tuple[float, ...] = (1.0,)
    log_jacobian: float = 0.0

    @property
    def units(self) -> dict[str, Units]:
        """Those of every latent that is judged."""
        units = {axis.name: axis.prior.units for axis in self.axes} | dict(self.gaussian)
        if len(self.probabilities) > 1:
            units["k"] = Units()
        return units
