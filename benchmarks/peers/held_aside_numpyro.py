"""The held-aside models written again for NumPyro."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.nuts import observe

ENERGY = 4 + 0.2 * np.arange(24)


def held_aside_1(present: Any, exposure: Any, counts: Any) -> None:
    """Photon counts from a power-law continuum and a Gaussian line."""
    continuum = numpyro.sample("continuum", dist.LogNormal(0, 0.7))
    slope, flux = numpyro.sample("slope", dist.Normal(1.8, 0.4)), numpyro.sample("flux", dist.LogNormal(np.log(3), 0.8))
    centre = numpyro.sample("centre", dist.Normal(6.4, 0.25))
    width = numpyro.sample("width", dist.LogNormal(np.log(0.25), 0.35))
    line = 0.2 * flux * jnp.exp(dist.Normal(centre, width).log_prob(ENERGY))
    rate = exposure * (continuum * jnp.exp(-slope * np.log(ENERGY / 6)) + line)
    observe(dist.Poisson(rate).log_prob(counts), present)


def held_aside_2(present: Any, celsius: Any, voltage: Any, hours: Any) -> None:
    """An accelerated life test: Weibull times to failure, censored at 2,000 hours."""
    life = numpyro.sample("life", dist.LogNormal(np.log(1000), 0.7))
    activation = numpyro.sample("activation", dist.LogNormal(np.log(0.6), 0.3))
    exponent = numpyro.sample("exponent", dist.Normal(3, 1))
    shape = numpyro.sample("shape", dist.LogNormal(np.log(2), 0.4))
    coldness = 11604.5 * (1 / (celsius + 273.15) - 1 / 398.15)
    log_hazard = shape * (jnp.log(hours / life) - activation * coldness + exponent * jnp.log(voltage))  # cumulative
    observe(jnp.where(hours >= 2000, 0, jnp.log(shape / hours) + log_hazard) - jnp.exp(log_hazard), present)
