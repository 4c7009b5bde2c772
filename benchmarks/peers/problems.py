"""The models of the comparison."""

from typing import Any

import numpy as np
from torch.distributions.transforms import AffineTransform, ComposeTransform

from benchmarks.peers import held_aside
from benchmarks.peers.problem import POSITIVE, REAL, UNIT, Problem


def _points_in_order(x: Any) -> list[Any]:
    """SLCP's four points are exchangeable, so sorting them loses nothing."""
    points = x.reshape(-1, 4, 2)
    return [np.arcsinh(np.take_along_axis(points, points[..., :1].argsort(1), 1) / 3)]


PROBLEMS = {
    "diffusion_mri": Problem(
        "diffusion_mri",
        {"S0": POSITIVE, "f": UNIT, "D": POSITIVE, "delta": POSITIVE, "sigma": POSITIVE},
        lambda y: [y],
        guide_seconds=30,
        has_kl=True,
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
    "psychometric": Problem(
        "psychometric",
        {"alpha": REAL, "s": POSITIVE, "lapse": UNIT},
        lambda x, n, k: [x, np.log(n), k / n, np.log((k + 0.5) / (n - k + 0.5))],
        is_set=True,
    ),
    "circuit": Problem(
        "circuit", {f"z{i}": REAL for i in range(6)}, lambda x0, x1: [x0, x1], is_costly=True, guide_seconds=10
    ),
    "eight_schools": Problem(
        "eight_schools",
        {"mu": REAL, "tau": POSITIVE, "theta": lambda z: AffineTransform(z["mu"][:, None], z["tau"][:, None])},
        lambda y: [np.arcsinh(y / 20)],
        is_costly=True,
        guide_seconds=10,
    ),
    "slcp": Problem(
        "sbibm/slcp",
        {"theta": ComposeTransform([UNIT, AffineTransform(-3.0, 6.0)])},
        _points_in_order,
        is_costly=True,
        guide_seconds=10,
    ),
    **held_aside.PROBLEMS,
}
