"""The models of the comparison, each with what a careful user would tell a neural peer about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.distributions import Transform
from torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    identity_transform,
)

import sccnf
from benchmarks import common
from benchmarks.common import Arrays

REAL, POSITIVE, UNIT = identity_transform, ExpTransform(), SigmoidTransform()


@dataclass(frozen=True)
class Problem:
    """
    Attributes:
        model: As ``common.example`` names it.
        latents: The bijection onto each one's support.
        features: The data as networks read them best, in arrays shaped (data sets, ...). NaN marks a blank.
        is_set: Whether the features are exchangeable rows of varying number, each shaped (data sets, rows or 1).
    """

    model: str
    latents: Mapping[str, Transform]
    features: Callable[..., Sequence[Any]]
    is_set: bool = False

    def compile(self) -> sccnf.Model:
        return common.example(self.model)

    def simulate(self, count: int, seed: int) -> Arrays:
        return {name: x.numpy() for name, x in common.simulated(self.compile(), self.model, count, seed).items()}


def _points_in_order(x: Any) -> list[Any]:
    """SLCP's four points are exchangeable, so sorting them loses nothing."""
    points = x.reshape(-1, 4, 2)
    return [np.arcsinh(np.take_along_axis(points, points[..., :1].argsort(1), 1) / 3)]


PROBLEMS = {
    "diffusion_mri": Problem(
        "diffusion_mri", {"S0": POSITIVE, "f": UNIT, "D": POSITIVE, "delta": POSITIVE, "sigma": POSITIVE}, lambda y: [y]
    ),
    "dose_response": Problem(
        "dose_response",
        {"top": REAL, "bottom": REAL, "m": REAL, "h": POSITIVE, "sigma": POSITIVE},
        lambda x, y: [x[:, 0], y, np.isnan(y)],  # the top dose fixes the others
    ),
    "pharmacokinetics": Problem(
        "pharmacokinetics",
        dict.fromkeys(("ka", "clearance", "volume", "sigma"), POSITIVE),
        lambda dose, weight, time, y: [np.log(dose), np.log(weight), np.log(time), np.log(y / dose[:, None]), y <= 0.5],
        is_set=True,
    ),
    "slcp": Problem("sbibm/slcp", {"theta": ComposeTransform([UNIT, AffineTransform(-3.0, 6.0)])}, _points_in_order),
}
