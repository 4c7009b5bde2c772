"""The curves that small models are built from, each written once as model text and once in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.audit.quadrature import Array


@dataclass(frozen=True)
class Role:
    """What a curve asks of a latent. A periodic one needs a prior of a few periods, or its modes are countless."""

    knots: Array
    is_positive: bool = False
    is_periodic: bool = False


@dataclass(frozen=True)
class Term:
    """A function of the design `t`, which lies in (0, 1], and of a latent `x` or two latents `x` and `z`."""

    name: str
    text: str
    function: Callable[..., Array]
    roles: tuple[Role, ...]


REAL = Role(np.array([-100.0, -10, -2, 0, 2, 10, 100, 1000]))
POSITIVE = Role(np.array([1e-4, 0.01, 0.3, 3, 30, 1000, 1e4]), is_positive=True)
KINK = Role(np.array([-100.0, -10, -2, -0.2, 0, 0.05, 0.1, 0.3, 2, 10, 100, 1000]))
PLACE = Role(np.concatenate([[-100, -10], np.arange(-3.0, 8), [15, 100, 1000]]))
ANGLE = Role(np.arange(-60.0, 61, 3), is_periodic=True)
FREQUENCY = Role(np.arange(0.0, 60), is_positive=True, is_periodic=True)

SINGLE = (
    Term("line", "{x} * t", lambda t, x: x * t, (REAL,)),
    Term("tanh", "tanh({x} * t)", lambda t, x: np.tanh(x * t), (REAL,)),
    Term("step", "tanh(4 * t - {x})", lambda t, x: np.tanh(4 * t - x), (PLACE,)),
    Term("decay", "exp(-{x} * t)", lambda t, x: np.exp(-x * t), (POSITIVE,)),
    Term("saturation", "t / ({x} + t)", lambda t, x: t / (x + t), (POSITIVE,)),
    Term("square", "{x} ** 2 * t", lambda t, x: x * x * t, (REAL,)),
    Term("distance", "abs({x} - 0.1 * t)", lambda t, x: np.abs(x - 0.1 * t), (KINK,)),
    Term("cubic", "({x} ** 3 - 3 * {x}) * t", lambda t, x: (x * x - 3) * x * t, (REAL,)),
    Term("peak", "exp(-4 * (4 * t - {x}) ** 2)", lambda t, x: np.exp(-4 * (4 * t - x) ** 2), (PLACE,)),
    Term("phase", "sin({x} + 3 * t)", lambda t, x: np.sin(x + 3 * t), (ANGLE,)),
    Term("frequency", "cos(4 * {x} * t)", lambda t, x: np.cos(4 * x * t), (FREQUENCY,)),
)
DOUBLE = (
    Term("plane", "{x} + {z} * (1 + 0.1 * t)", lambda t, x, z: x + z * (1 + 0.1 * t), (REAL, REAL)),
    Term("product", "{x} * {z} * t", lambda t, x, z: x * z * t, (REAL, REAL)),
    Term("scaled product", "{x} * ({z} + 0.1 * t)", lambda t, x, z: x * (z + 0.1 * t), (POSITIVE, REAL)),
    Term("banana", "({z} + {x} ** 2) * t", lambda t, x, z: (z + x * x) * t, (REAL, REAL)),
    Term("ring", "({x} ** 2 + {z} ** 2) * t", lambda t, x, z: (x * x + z * z) * t, (REAL, REAL)),
    Term("scaled decay", "{z} * exp(-{x} * t)", lambda t, x, z: z * np.exp(-x * t), (POSITIVE, POSITIVE)),
    Term("scaled saturation", "{z} * t / ({x} + t)", lambda t, x, z: z * t / (x + t), (POSITIVE, POSITIVE)),
    Term("sloped step", "tanh({z} * t - {x})", lambda t, x, z: np.tanh(z * t - x), (REAL, POSITIVE)),
    Term("wave", "{z} * sin({x} + 3 * t)", lambda t, x, z: z * np.sin(x + 3 * t), (ANGLE, POSITIVE)),
)


@dataclass(frozen=True)
class Switch:
    """A discrete latent `k`, and the factor that it puts on the curve."""

    name: str
    prior: str
    probabilities: tuple[float, ...]
    text: str
    function: Callable[[Array, Array], Array]


SWITCHES = (
    Switch("sign", "Bernoulli(0.8)", (0.2, 0.8), "(2 * k - 1)", lambda t, k: 2 * k - 1),
    Switch("multiple", "Binomial(2, 0.3)", (0.49, 0.42, 0.09), "(1 + k)", lambda t, k: 1 + k),
    Switch(
        "change point",
        "Categorical([0.4, 0.3, 0.2, 0.1])",
        (0.4, 0.3, 0.2, 0.1),
        "where(4 * t < k, 0.5, 1)",
        lambda t, k: np.where(4 * t < k, 0.5, 1),
    ),
)
