"""Two models that tuning must not look at, so that they show whether its gains carry over."""

import numpy as np

from benchmarks.common import Arrays
from benchmarks.peers.problem import POSITIVE, REAL, Problem


def _life_tests(count: int, seed: int) -> list[Arrays]:
    rng = np.random.default_rng(seed)
    return [
        {"celsius": rng.choice([105, 125, 150], units), "voltage": rng.choice([1, 1.25, 1.5], units)}
        for units in rng.integers(8, 17, count)
    ]


PROBLEMS = {
    "held_aside_1": Problem(
        "held_aside/first",
        {"continuum": POSITIVE, "slope": REAL, "flux": POSITIVE, "centre": REAL, "width": POSITIVE},
        lambda exposure, counts: [np.log(exposure), np.log((counts + 0.5) / exposure[:, None])],
    ),
    "held_aside_2": Problem(
        "held_aside/second",
        {"life": POSITIVE, "activation": POSITIVE, "exponent": REAL, "shape": POSITIVE},
        lambda celsius, voltage, hours: [1 / (celsius + 273.15), np.log(voltage), np.log(hours), hours >= 2000],
        is_set=True,
        designs=_life_tests,
    ),
}
