"""A model together with what a careful user would tell a neural peer about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.distributions import Transform
from torch.distributions.transforms import ExpTransform, SigmoidTransform, identity_transform

import sccnf
from benchmarks import common
from benchmarks.common import Arrays

Bijection = Transform | Callable[[Arrays], Transform]  # onto a latent's support; it may depend on earlier latents
REAL, POSITIVE, UNIT = identity_transform, ExpTransform(), SigmoidTransform()


@dataclass(frozen=True)
class Problem:
    """
    Attributes:
        model: As ``common.example`` names it.
        features: The data as networks read them best, in arrays shaped (data sets, ...). NaN marks a blank.
        is_set: Whether the features are exchangeable rows of varying number, each shaped (data sets, rows or 1).
        designs: Sizes, inputs and blanks for a count and a seed, where ``common.designs`` has none.
        is_costly: Whether its table is the small one.
        guide_seconds: How long the guide that answers the table is trained.
        has_kl: Whether the backward KL is measured on it.
    """

    model: str
    latents: Mapping[str, Bijection]
    features: Callable[..., Sequence[Any]]
    is_set: bool = False
    designs: Callable[[int, int], Sequence[Mapping[str, Any]]] | None = None
    is_costly: bool = False
    guide_seconds: float = 20
    has_kl: bool = False

    def compile(self) -> sccnf.Model:
        return common.example(self.model)

    def simulate(self, count: int, seed: int) -> Arrays:
        model = self.compile()
        if self.designs is None:
            values = common.simulated(model, self.model, count, seed)
        else:
            values = model.simulate(count, seed=seed, data=self.designs(min(count, 5000), seed))
        return {name: x.numpy() for name, x in values.items()}

    def data(self, values: Arrays) -> Arrays:
        return common.data_of(self.compile(), values)


def head(values: Arrays, count: int) -> Arrays:
    """The first ``count`` data sets."""
    return {name: x[:count] for name, x in values.items()}


def by_size(function: Callable[[Arrays], Any], values: Arrays) -> Any:
    """Apply a function that needs data sets of one size to padded ones. Only arrays over the size N may be padded."""
    if "N" not in values:
        return np.asarray(function(values))
    results = np.empty(len(values["N"]))
    for size in np.unique(values["N"]).astype(int):
        rows = values["N"] == size
        results[rows] = function({name: x[rows, :size] if x.ndim > 1 else x[rows] for name, x in values.items()})
    return results
