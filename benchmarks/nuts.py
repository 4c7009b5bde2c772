"""Four of the example models written again for NumPyro, as an independent check."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, ndtr
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, NUTS, init_to_sample

numpyro.enable_x64()
B = np.array([0, 10, 20, 40, 60, 80, 100, 150, 200, 400, 600, 800])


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


MODELS: dict[str, Callable[..., None]] = {
    f.__name__: f for f in (diffusion_mri, dose_response, pharmacokinetics, psychometric)
}


def masked(data: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a model here, with blanks and padding filled in. The last array is observed."""
    return {key: np.nan_to_num(x, nan=1.0) for key, x in data.items()} | {"present": ~np.isnan([*data.values()][-1])}


def moments(name: str, data: Mapping[str, Any], chains: int = 4, draws: int = 5000) -> dict[str, Any]:
    """For each latent, an array (data sets, 5): mean, sd, kurtosis, ESS and R-hat."""
    kernel = NUTS(MODELS[name], target_accept_prob=0.95, dense_mass=True, init_strategy=init_to_sample)

    def run(key: Any, arrays: Any) -> Any:
        sampler = MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False)
        sampler.run(key, **arrays)
        return sampler.get_samples()

    compiled = jax.jit(run)
    found: dict[str, list[list[float]]] = {}
    for row, values in enumerate(zip(*data.values(), strict=True)):
        arrays = masked(dict(zip(data, values, strict=True)))
        runs = [compiled(jax.random.PRNGKey(row * chains + chain), arrays) for chain in range(chains)]
        for latent in runs[0]:
            x = np.stack([samples[latent] for samples in runs])
            kurtosis = ((x - x.mean()) ** 4).mean() / x.var() ** 2
            found.setdefault(latent, []).append(
                [x.mean(), x.std(), kurtosis, effective_sample_size(x), split_gelman_rubin(x)]
            )
    return {latent: np.array(rows) for latent, rows in found.items()}
