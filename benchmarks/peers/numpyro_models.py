"""Every model of the comparison for NumPyro."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import LocScaleReparam

from benchmarks import nuts
from benchmarks.peers.held_aside_numpyro import held_aside_1, held_aside_2

SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def circuit(present: Any, x0: Any, x1: Any) -> None:
    """The model of `circuit.ppl`."""
    z0, z1 = numpyro.sample("z0", dist.Laplace(5, 1)), numpyro.sample("z1", dist.Laplace(-2, 1))
    numpyro.sample("z2", dist.Normal(jnp.tanh(z0 + z1 - 2.8), 0.1))
    z3, z4 = numpyro.sample("z3", dist.Normal(z0 * z1, 0.1)), numpyro.sample("z4", dist.Normal(7, 2))
    z5 = numpyro.sample("z5", dist.Normal(jnp.tanh(z3 + z4), 0.1))
    nuts.observe(dist.Normal(z3, 0.1).log_prob(x0) + dist.Normal(z5, 0.1).log_prob(x1), present)


def eight_schools(present: Any, y: Any) -> None:
    """The model of `eight_schools.ppl`."""
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(SCHOOL_ERRORS)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
    nuts.observe(dist.Normal(theta, SCHOOL_ERRORS).log_prob(y), present)


def slcp(present: Any, x: Any) -> None:
    """The bivariate normal as a marginal and a conditional, which spares a Cholesky factorisation at each step."""
    theta = numpyro.sample("theta", dist.Uniform(-3, 3).expand([5]).to_event(1))
    sd = theta[2:4] ** 2
    variance, covariance = sd**2 + 1e-6, jnp.tanh(theta[4]) * sd[0] * sd[1]
    slope = covariance / variance[0]
    first = dist.Normal(theta[0], jnp.sqrt(variance[0]))
    second = dist.Normal(theta[1] + slope * (x[::2] - theta[0]), jnp.sqrt(variance[1] - slope * covariance))
    nuts.observe(first.log_prob(x[::2]) + second.log_prob(x[1::2]), present[::2])


MODELS: dict[str, Callable[..., None]] = nuts.MODELS | {
    f.__name__: f for f in (circuit, eight_schools, slcp, held_aside_1, held_aside_2)
}
NON_CENTRED = {"circuit": ("z2", "z5"), "eight_schools": ("theta",)}


def for_sampling(name: str) -> Any:
    """A model by its name, non-centred where that helps NUTS."""
    return numpyro.handlers.reparam(MODELS[name], {site: LocScaleReparam(0) for site in NON_CENTRED.get(name, ())})
