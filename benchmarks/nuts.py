"""The models that are timed against NUTS, written again for NumPyro as a careful user would."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln, i0e, log_ndtr, logsumexp, ndtr
from numpyro.infer.reparam import LocScaleReparam

numpyro.enable_x64()
B = np.array([0, 10, 20, 40, 60, 80, 100, 150, 200, 400, 600, 800])
_RUNGE_KUTTA_STEPS = 8  # between two observations of an epidemic
_TAYLOR_TERMS, _SQUARINGS = 6, 4  # of a matrix exponential


def observe(log_prob: Any, present: Any) -> None:
    """Add the log likelihood of the observations that are ``present``."""
    numpyro.factor("y", jnp.where(present, log_prob, 0).sum())


def diffusion_mri(present: Any, y: Any) -> None:
    """The model of `diffusion_mri.ppl`."""
    signal, f = numpyro.sample("S0", dist.LogNormal(0, 0.3)), numpyro.sample("f", dist.Beta(2, 10))
    slow, delta = (
        numpyro.sample("D", dist.LogNormal(np.log(0.001), 0.5)),
        numpyro.sample("delta", dist.LogNormal(np.log(0.02), 0.8)),
    )
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log(0.03), 0.5))
    observe(
        dist.Normal(signal * (f * jnp.exp(-B * (slow + delta)) + (1 - f) * jnp.exp(-B * slow)), sigma).log_prob(y),
        present,
    )


def dose_response(present: Any, x: Any, y: Any) -> None:
    """The model of `dose_response.ppl`."""
    top, bottom = numpyro.sample("top", dist.Normal(100, 10)), numpyro.sample("bottom", dist.Normal(0, 20))
    m, h = numpyro.sample("m", dist.Normal(-6, 1.5)), numpyro.sample("h", dist.LogNormal(0, 0.4))
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log(6), 0.5))
    observe(
        dist.StudentT(4, bottom + (top - bottom) * jax.nn.sigmoid(np.log(10) * h * (m - x)), sigma).log_prob(y), present
    )


def pharmacokinetics(present: Any, dose: Any, weight: Any, time: Any, y: Any) -> None:
    """The model of `pharmacokinetics.ppl`."""
    ka = numpyro.sample("ka", dist.LogNormal(np.log(1.2), 0.7))
    clearance = numpyro.sample("clearance", dist.LogNormal(jnp.log(3 * (weight / 70) ** 0.75), 0.4))
    volume = numpyro.sample("volume", dist.LogNormal(jnp.log(35 * weight / 70), 0.3))
    sigma, ke = numpyro.sample("sigma", dist.LogNormal(np.log(0.15), 0.3)), clearance / volume
    loc = jnp.log(dose * ka / (volume * (ka - ke)) * (jnp.exp(-ke * time) - jnp.exp(-ka * time)))
    observe(jnp.where(y <= 0.5, log_ndtr((np.log(0.5) - loc) / sigma), dist.LogNormal(loc, sigma).log_prob(y)), present)


def psychometric(present: Any, x: Any, n: Any, k: Any) -> None:
    """The model of `psychometric.ppl`."""
    alpha, s = (numpyro.sample("alpha", dist.Normal(-1.3, 0.5)), numpyro.sample("s", dist.LogNormal(np.log(0.2), 0.5)))
    lapse = numpyro.sample("lapse", dist.Beta(1.5, 40))
    observe(dist.Binomial(n, 0.5 + 0.5 * (1 - lapse) * ndtr((x - alpha) / s)).log_prob(k), present)


def held_aside_1(present: Any, depth: Any, counts: Any) -> None:
    """The model of `held_aside/first.ppl`."""
    treated, mutant = np.tile(np.repeat([0, 1], 6), 2), np.repeat([0, 1], 12)
    log_mean = numpyro.sample("baseline", dist.Normal(4, 1.8))
    log_mean += numpyro.sample("treatment", dist.Normal(0, 0.8)) * treated
    log_mean += numpyro.sample("genotype", dist.Normal(0, 0.8)) * mutant
    log_mean += numpyro.sample("interaction", dist.Normal(0, 0.4)) * treated * mutant
    precision = numpyro.sample("precision", dist.LogNormal(np.log(10), 0.8))
    odds = depth * jnp.exp(log_mean) / precision
    ways = gammaln(counts + precision) - gammaln(precision) - gammaln(counts + 1)
    observe(ways + counts * jnp.log(odds) - (counts + precision) * jnp.log1p(odds), present)


def held_aside_2(present: Any, ndvi: Any) -> None:
    """The model of `held_aside/second.ppl`."""
    winter = numpyro.sample("winter", dist.Normal(0.25, 0.08))
    amplitude = numpyro.sample("amplitude", dist.LogNormal(np.log(0.4), 0.3))
    elapsed = 1 + 8 * np.arange(46) - numpyro.sample("green_up", dist.Normal(125, 18))
    season = numpyro.sample("season", dist.LogNormal(np.log(160), 0.12))
    pace = numpyro.sample("pace", dist.LogNormal(np.log(10), 0.35))
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log(0.04), 0.35))
    canopy = jax.nn.sigmoid(elapsed / pace) - jax.nn.sigmoid((elapsed - season) / pace)
    observe(dist.Normal(winter + amplitude * canopy, sigma).log_prob(ndvi), present)


def held_aside_3(present: Any, decade: Any, oscillation: Any, peak: Any) -> None:
    """The model of `held_aside/third.ppl`."""
    typical = numpyro.sample("typical", dist.LogNormal(np.log(200), 0.8))
    spread = numpyro.sample("spread", dist.LogNormal(np.log(0.3), 0.3))
    trend, climate = numpyro.sample("trend", dist.Normal(0, 0.05)), numpyro.sample("climate", dist.Normal(0, 0.15))
    log_mode = jnp.log(typical) + trend * decade + climate * oscillation
    observe(dist.Gumbel(1, spread).log_prob(peak * jnp.exp(-log_mode)) - log_mode, present)


def q_learning(present: Any, outcome: Any, choice: Any) -> None:
    """The model of `q_learning.ppl`."""
    rate, tau = numpyro.sample("A", dist.Beta(1, 1)), numpyro.sample("tau", dist.Uniform(0, 5))

    def learn(values: Any, trial: Any) -> Any:
        (first, second), (reward, chosen) = values, trial
        learned = first + rate * (1 - chosen) * (reward - first), second + rate * chosen * (reward - second)
        return learned, second - first

    advantage = jax.lax.scan(learn, (0.0, 0.0), (outcome, choice))[1]
    observe(dist.Bernoulli(logits=tau * advantage).log_prob(choice), present)


def change_point(present: Any, k: Any) -> None:
    """The model of `change_point.ppl`, summed over the change point."""
    a, b = numpyro.sample("a", dist.Gamma(2, 0.5)), numpyro.sample("b", dist.Gamma(2, 0.5))
    times, before = np.arange(20), jnp.cumsum(k) - k
    each = before * jnp.log(a) - times * a + (k.sum() - before) * jnp.log(b) - (20 - times) * b
    numpyro.factor("k", logsumexp(each) - np.log(20) - gammaln(k + 1).sum())


def sir(present: Any, x: Any) -> None:
    """The model of `sir.ppl`. Fixed Runge-Kutta steps on the logs of the shares are far cheaper than `odeint`."""
    beta, gamma = numpyro.sample("theta", dist.LogNormal(np.log([0.4, 0.125]), np.array([0.5, 0.2])).to_event(1))
    length = 17 / _RUNGE_KUTTA_STEPS

    def slope(y: Any) -> Any:
        return jnp.stack([-beta * jnp.exp(y[1]), beta * jnp.exp(y[0]) - gamma])

    def step(y: Any, _: None) -> Any:
        k1 = slope(y)
        k2 = slope(y + length / 2 * k1)
        k3 = slope(y + length / 2 * k2)
        k4 = slope(y + length * k3)
        return y + length / 6 * (k1 + 2 * k2 + 2 * k3 + k4), y[1]

    log_infected = jax.lax.scan(step, np.log([1 - 1e-6, 1e-6]), length=9 * _RUNGE_KUTTA_STEPS + 1)[1]
    observe(dist.Binomial(1000, jnp.exp(log_infected[::_RUNGE_KUTTA_STEPS])).log_prob(x), present)


def circuit(present: Any, x0: Any, x1: Any) -> None:
    """The model of `circuit.ppl`."""
    z0, z1 = numpyro.sample("z0", dist.Laplace(5, 1)), numpyro.sample("z1", dist.Laplace(-2, 1))
    numpyro.sample("z2", dist.Normal(jnp.tanh(z0 + z1 - 2.8), 0.1))
    z3, z4 = numpyro.sample("z3", dist.Normal(z0 * z1, 0.1)), numpyro.sample("z4", dist.Normal(7, 2))
    z5 = numpyro.sample("z5", dist.Normal(jnp.tanh(z3 + z4), 0.1))
    observe(dist.Normal(z3, 0.1).log_prob(x0) + dist.Normal(z5, 0.1).log_prob(x1), present)


def slcp(present: Any, x: Any) -> None:
    """The bivariate normal as a marginal and a conditional, which spares a Cholesky factorisation at each step."""
    theta = numpyro.sample("theta", dist.Uniform(-3, 3).expand([5]).to_event(1))
    sd = theta[2:4] ** 2
    variance, covariance = sd**2 + 1e-6, jnp.tanh(theta[4]) * sd[0] * sd[1]
    slope = covariance / variance[0]
    first = dist.Normal(theta[0], jnp.sqrt(variance[0]))
    second = dist.Normal(theta[1] + slope * (x[::2] - theta[0]), jnp.sqrt(variance[1] - slope * covariance))
    observe(first.log_prob(x[::2]) + second.log_prob(x[1::2]), present[::2])


def _autoregression(coefficient: Any, shocks: Any) -> Any:
    """x[t] = coefficient x[t - 1] + shocks[t], from x[0] = shocks[0]."""
    return jax.lax.scan(lambda x, shock: (coefficient * x + shock,) * 2, 0.0, shocks)[1]


def stochastic_volatility(present: Any, y: Any) -> None:
    """The model of `stochastic_volatility.ppl`, non-centred."""
    mu, phi = numpyro.sample("mu", dist.Normal(-1, 1)), numpyro.sample("phi", dist.Beta(20, 1.5))
    sigma = numpyro.sample("sigma", dist.LogNormal(np.log(0.25), 0.4))
    shocks = sigma * numpyro.sample("shock", dist.Normal().expand(y.shape).to_event(1))
    h = numpyro.deterministic("h", mu + _autoregression(phi, shocks.at[0].divide(jnp.sqrt(1 - phi**2))))
    observe(-0.5 * (h + y**2 * jnp.exp(-h) + np.log(2 * np.pi)), present)


def varying_intercepts(present: Any, x: Any, y: Any) -> None:
    """The model of `varying_intercepts.ppl`."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, 1.5)), numpyro.sample("tau", dist.HalfNormal(1))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    with numpyro.plate("groups", len(x)):
        a = numpyro.sample("a", dist.Normal(mu, tau))
    observe(dist.Bernoulli(logits=a[:, None] + slope * x).log_prob(y), present)


def long_chain(present: Any, y: Any) -> None:
    """The model of `long_chain.ppl`, non-centred."""
    q = numpyro.sample("q", dist.LogNormal(np.log(0.3), 0.5))
    shock = numpyro.sample("shock", dist.Normal().expand(y.shape).to_event(1))
    x = numpyro.deterministic("x", _autoregression(0.9, jnp.where(np.arange(len(y)) > 0, q, 1) * shock))
    observe(dist.Normal(x, 0.5).log_prob(y), present)


def _expm(matrix: Any) -> Any:
    """By scaling and squaring with fixed counts, which XLA fuses, as it cannot JAX's own."""

    def product(a: Any, b: Any) -> Any:
        return (a[:, :, None] * b).sum(1)

    result = identity = np.eye(len(matrix))
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identity + product(matrix / (term * 2**_SQUARINGS), result)
    for _ in range(_SQUARINGS):
        result = product(result, result)
    return result


def diffusion_tensor(present: Any, y: Any) -> None:
    """The model of `diffusion_tensor.ppl`."""
    height, angle = (np.arange(64) + 0.5) / 64, np.pi * (3 - np.sqrt(5)) * np.arange(64)
    g = np.column_stack([np.sqrt(1 - height**2) * np.cos(angle), np.sqrt(1 - height**2) * np.sin(angle), height])
    design = np.vstack([np.zeros(9), (g[:, :, None] * g[:, None]).reshape(64, 9)])

    unweighted = numpyro.sample("S0", dist.LogNormal(0, 0.3))
    diagonal = numpyro.sample("diagonal", dist.Normal(np.log(0.8), 0.5).expand([3]).to_event(1))
    off = numpyro.sample("off", dist.Normal(0, 0.25).expand([3]).to_event(1))
    precision = numpyro.sample("sigma", dist.LogNormal(np.log(0.05), 0.4)) ** -2
    tensor = _expm(jnp.concatenate([diagonal, off])[np.array([[0, 3, 4], [3, 1, 5], [4, 5, 2]])])
    signal = unweighted * jnp.exp(-(design * tensor.ravel()).sum(1))
    observe(jnp.log(y * precision * i0e(y * signal * precision)) - 0.5 * precision * (y - signal) ** 2, present)


MODELS: dict[str, Callable[..., None]] = {
    model.__name__: model
    for model in (
        *(diffusion_mri, dose_response, pharmacokinetics, psychometric, held_aside_1, held_aside_2, held_aside_3),
        *(q_learning, change_point, sir, circuit, slcp),
        *(stochastic_volatility, varying_intercepts, long_chain, diffusion_tensor),
    )
}
_NON_CENTRED = {"circuit": ("z2", "z5"), "varying_intercepts": ("a",)}


def for_sampling(name: str) -> Any:
    """A model by its name, non-centred where that helps NUTS."""
    return numpyro.handlers.reparam(MODELS[name], {site: LocScaleReparam(0) for site in _NON_CENTRED.get(name, ())})


def masked(data: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a model here, with blanks and padding filled in. The last array is observed."""
    return {key: np.nan_to_num(x, nan=1.0) for key, x in data.items()} | {"present": ~np.isnan([*data.values()][-1])}
