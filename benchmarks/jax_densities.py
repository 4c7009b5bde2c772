"""The densities of ``densities.py``, written by hand in JAX.

Each takes the unconstrained latents of one draw in order of declaration, and one data set's arrays by name.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.special import gammaln, log_ndtr, ndtr
from scipy.special import betaln

Array = Any
Data = Mapping[str, Array]

_B_VALUES = np.array([0, 10, 20, 40, 60, 80, 100, 150, 200, 400, 600, 800.0])
_ODE_TOLERANCE = 1e-6
# The tableau of Dormand and Prince (1980). Its last row gives the solution.
_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def _normal(x: Array, loc: Array, log_scale: Array) -> Array:
    return -0.5 * ((x - loc) * jnp.exp(-log_scale)) ** 2 - log_scale - 0.5 * math.log(2 * math.pi)


def _prior(u: Array, loc: Array, scale: float) -> Array:
    return _normal(u, loc, math.log(scale))


def _logit_beta(u: Array, a: float, b: float) -> Array:
    return (a + b) * log_sigmoid(u) - b * u - betaln(a, b)


def _binomial(k: Array, n: Array, p: Array) -> Array:
    successes = k * jnp.log(jnp.where(k > 0, p, 1))
    failures = (n - k) * jnp.log1p(-jnp.where(k < n, p, 0))
    return gammaln(n + 1.0) - gammaln(k + 1) - gammaln(n - k + 1) + successes + failures


def diffusion_mri(u: Array, data: Data) -> Array:
    prior = _prior(u[0], 0, 0.3) + _logit_beta(u[1], 2, 10) + _prior(u[2], math.log(0.001), 0.5)
    prior += _prior(u[3], math.log(0.02), 0.8) + _prior(u[4], math.log(0.03), 0.5)
    fraction, slow = sigmoid(u[1]), jnp.exp(u[2])
    fast = slow + jnp.exp(u[3])
    signal = jnp.exp(u[0]) * (fraction * jnp.exp(-_B_VALUES * fast) + (1 - fraction) * jnp.exp(-_B_VALUES * slow))
    return prior + _normal(data["y"], signal, u[4]).sum()


def dose_response(u: Array, data: Data) -> Array:
    top, bottom, middle, log_slope, log_sigma = u
    prior = _prior(top, 100, 10) + _prior(bottom, 0, 20) + _prior(middle, -6, 1.5)
    prior += _prior(log_slope, 0, 0.4) + _prior(log_sigma, math.log(6), 0.5)
    curve = bottom + (top - bottom) / (1 + jnp.exp(math.log(10) * jnp.exp(log_slope) * (data["x"] - middle)))
    z = (jnp.nan_to_num(data["y"]) - curve) * jnp.exp(-log_sigma)
    terms = math.log(3 / 8) - log_sigma - 2.5 * jnp.log1p(z * z / 4)
    return prior + jnp.where(jnp.isnan(data["y"]), 0, terms).sum()


def pharmacokinetics(u: Array, data: Data) -> Array:
    log_size, time, y = jnp.log(data["weight"] / 70), data["time"], data["y"]
    prior = _prior(u[0], math.log(1.2), 0.7) + _prior(u[1], math.log(3) + 0.75 * log_size, 0.4)
    prior += _prior(u[2], math.log(35) + log_size, 0.3) + _prior(u[3], math.log(0.15), 0.3)
    ka, ke = jnp.exp(u[0]), jnp.exp(u[1] - u[2])
    gap = -abs(ka - ke) * time
    curve = time * jnp.exp(-jnp.minimum(ka, ke) * time) * jnp.expm1(gap) / gap
    log_level = jnp.log(data["dose"] * ka * jnp.exp(-u[2]) * curve)
    # Without the barrier, XLA computes the level again in each branch of `log_ndtr`.
    log_level, z = jax.lax.optimization_barrier((log_level, (math.log(0.5) - log_level) * jnp.exp(-u[3])))
    censored = log_ndtr(z)
    return prior + jnp.where(y <= 0.5, censored, _normal(jnp.log(y), log_level, u[3]) - jnp.log(y)).sum()


def psychometric(u: Array, data: Data) -> Array:
    prior = _prior(u[0], -1.3, 0.5) + _prior(u[1], math.log(0.2), 0.5) + _logit_beta(u[2], 1.5, 40)
    chance = 0.5 + 0.5 * sigmoid(-u[2]) * ndtr((data["x"] - u[0]) * jnp.exp(-u[1]))
    return prior + _binomial(data["k"], data["n"], chance).sum()


def q_learning(u: Array, data: Data) -> Array:
    rate, temperature = sigmoid(u[0]), 5 * sigmoid(u[1])

    def trial(state: tuple[Array, ...], row: tuple[Array, Array]) -> tuple[tuple[Array, ...], None]:
        first, second, total = state
        choice, outcome = row
        total += log_sigmoid(temperature * (2 * choice - 1) * (second - first))
        first += rate * (1 - choice) * (outcome - first)
        second += rate * choice * (outcome - second)
        return (first, second, total), None

    state, _ = jax.lax.scan(trial, (0.0, 0.0, 0.0), (data["choice"], data["outcome"]))
    return _logit_beta(u[0], 1, 1) + _logit_beta(u[1], 1, 1) + state[2]


def sir(u: Array, data: Data) -> Array:
    population, (beta, gamma) = 1e6, jnp.exp(u)

    def slope(y: Array) -> Array:
        return jnp.stack([-beta * y[0] / population, beta * y[0] / population - gamma]) * y[1]

    infected = _solve(slope, jnp.array([population - 1, 1]), 17.0 * np.arange(10))[:, 1]
    prior = _prior(u[0], math.log(0.4), 0.5) + _prior(u[1], math.log(0.125), 0.2)
    return prior + _binomial(data["x"], 1000, jnp.clip(infected / population, 0, 1)).sum()


def _solve(slope: Callable[[Array], Array], start: Array, times: Array) -> Array:
    """Adaptive Dormand-Prince from t = 0, landing on each time. The last slope of a step is the first of the next."""

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        t, step, y, first, goal = state
        lands = goal - t <= 1.01 * step
        length, stages = jnp.where(lands, goal - t, step), [first]
        for weights in _WEIGHTS:
            ahead = y + length * sum(weight * stage for weight, stage in zip(weights, stages, strict=True))
            stages.append(slope(ahead))
        size = jnp.maximum(abs(y), abs(ahead))
        error = length * sum(weight * stage for weight, stage in zip(_ERROR, stages, strict=True))
        error = jax.lax.stop_gradient((abs(error) / (size + 1e-9 * start.max())).max() / _ODE_TOLERANCE)
        accepted = error <= 1
        proposed = length * jnp.clip(0.9 * jnp.exp(-0.2 * jnp.log(error)), 0.1, 5)
        step = jnp.where(accepted & lands, jnp.maximum(proposed, step), proposed)
        t = jnp.where(accepted, jnp.where(lands, goal, t + length), t)
        return t, step, jnp.where(accepted, ahead, y), jnp.where(accepted, stages[-1], first), goal

    def interval(state: tuple[Array, ...], goal: Array) -> tuple[tuple[Array, ...], Array]:
        state = jax.lax.while_loop(lambda state: state[0] < state[4], attempt, (*state, goal))[:4]
        return state, state[2]

    return jax.lax.scan(interval, (0.0, times[-1] / 100, start, slope(start)), times)[1]


DENSITIES = {x.__name__: x for x in (diffusion_mri, dose_response, pharmacokinetics, psychometric, q_learning, sir)}


def batched(name: str, with_gradient: bool, options: Mapping[str, str]) -> Any:
    """The compiled function of latents shaped (latents, draws, sets), and arrays that end in the axis of sets."""
    function = DENSITIES[name]

    def forwards(u: Array, data: Data) -> tuple[Array, Array]:
        gradient, value = jax.jacfwd(lambda u: (function(u, data),) * 2, has_aux=True)(u)
        return value, gradient

    one = function
    if with_gradient:  # JAX cannot run an adaptive loop backwards
        one = forwards if function is sir else jax.value_and_grad(function)
    return jax.jit(jax.vmap(jax.vmap(one, (-1, -1), -1), (1, None), -2), compiler_options=dict(options))
