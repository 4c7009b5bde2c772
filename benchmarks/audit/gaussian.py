"""Larger models that are Gaussian given one scale: hierarchies and state space chains."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from benchmarks.audit.priors import Prior, Units
from benchmarks.audit.problem import Axis, Normals, Problem, Values
from benchmarks.audit.quadrature import Array


@dataclass(frozen=True)
class ScaledGaussian:
    """Latents with mean 0 and covariance `fixed + tau² scaled`, of which the last are observed with sds `noise`."""

    text: str
    prior: Prior
    fixed: Array
    scaled: Array
    noise: Array
    judged: dict[str, int]  # the names and places of the latents whose summaries are checked

    def simulate(self, tau: Array, rng: np.random.Generator) -> Array:
        """One row of observations for each scale."""
        origin = np.zeros(len(self.fixed))
        fixed = rng.multivariate_normal(origin, self.fixed, len(tau), method="eigh")
        scaled = rng.multivariate_normal(origin, self.scaled, len(tau), method="eigh")
        return rng.normal((fixed + tau[:, None] * scaled)[:, -len(self.noise) :], self.noise)

    def problem(self, kind: str, y: Array) -> Problem:
        """In the basis of a generalised eigenproblem, the observations are independent with variances 1 + tau² λ."""
        seen = slice(-len(self.noise), None)
        base = self.fixed[seen, seen] + np.diag(self.noise**2)
        eigenvalues, basis = linalg.eigh(self.scaled[seen, seen], base)
        eigenvalues = np.maximum(eigenvalues, 0)
        rotated = y @ basis
        constant = np.linalg.slogdet(2 * np.pi * base).logabsdet

        def log_likelihood(rows: Array, values: Values) -> Array:
            variances = 1 + values["tau"][..., None] ** 2 * eigenvalues
            return -((rotated[rows] ** 2 / variances + np.log(variances)).sum(-1) + constant) / 2

        def conditionals(rows: Array, values: Values) -> Normals:
            square = values["tau"] ** 2
            precisions = 1 / (1 + square[..., None] * eigenvalues)
            weighted = precisions * rotated[rows]
            normals = {}
            for name, place in self.judged.items():
                fixed, scaled = self.fixed[place, seen] @ basis, self.scaled[place, seen] @ basis
                explained = precisions @ fixed**2 + square * (precisions @ (2 * fixed * scaled))
                explained += square**2 * (precisions @ scaled**2)
                variance = self.fixed[place, place] + square * self.scaled[place, place] - explained
                normals[name] = (weighted @ fixed + square * (weighted @ scaled), np.maximum(variance, 0))
            return normals

        gaussian = dict.fromkeys(self.judged, Units())
        return Problem(kind, self.text, y, (Axis("tau", self.prior),), log_likelihood, conditionals, gaussian)


def hierarchy(prior: Prior, errors: Array, mean_sd: float, is_centred: bool) -> ScaledGaussian:
    """Group effects theta ~ Normal(mu, tau), each measured once with a known standard error."""
    groups = len(errors)
    lines = [f"const se = {errors.tolist()}", f"mu ~ Normal(0, {mean_sd!r})", f"tau ~ {prior.text}"]
    if is_centred:
        lines.append(f"theta ~ Normal(mu * ones({groups}), tau)")
    else:
        lines += [f"eta ~ Normal(zeros({groups}), 1)", "report theta = mu + tau * eta"]
    text = "\n".join([*lines, "observe y ~ Normal(theta, se)", ""])
    fixed = np.full((groups + 1, groups + 1), mean_sd**2)
    scaled = np.diag([0.0] + [1.0] * groups)
    return ScaledGaussian(text, prior, fixed, scaled, errors, {"mu": 0, "theta[0]": 1, f"theta[{groups - 1}]": groups})


def chain(prior: Prior, steps: int, persistence: float, noise: float) -> ScaledGaussian:
    """An autoregression with innovations of scale tau, observed with noise: the model of a Kalman filter."""
    lines = [
        f"tau ~ {prior.text}",
        "x[0] ~ Normal(0, 1)",
        f"for t in range(1, {steps}) {{ x[t] ~ Normal({persistence!r} * x[t - 1], tau) }}",
        f"observe y ~ Normal(x, {noise!r})",
        "",
    ]
    response = np.tril(linalg.toeplitz(persistence ** np.arange(steps)))  # of each state to each innovation
    fixed = np.outer(response[:, 0], response[:, 0])
    scaled = response[:, 1:] @ response[:, 1:].T
    judged = {f"x[{step}]": step for step in (0, steps // 2, steps - 1)}
    return ScaledGaussian("\n".join(lines), prior, fixed, scaled, np.full(steps, noise), judged)
