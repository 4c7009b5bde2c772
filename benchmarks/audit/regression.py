"""A small model, y ~ family(a * switch(k) * term(x, z) + b, sigma), as text and as a density in NumPy."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from benchmarks.audit.priors import Prior, Units
from benchmarks.audit.problem import Axis, Normals, Problem, Values
from benchmarks.audit.quadrature import Array
from benchmarks.audit.terms import Switch, Term

DEGREES = 4  # of freedom of Student-t noise


@dataclass(frozen=True)
class Regression:
    """`priors` has `x`, and any of `z`, `sigma`, `a` and `b`. The last two need Normal priors and Normal noise.

    Without `sigma`, the noise's scale is `noise`. `trials` is the exposure of a Poisson or the total of a Binomial.
    Arrays over observations have them on the first of three axes.
    """

    term: Term
    priors: dict[str, Prior]
    t: Array
    family: str = "Normal"
    noise: float = 1.0
    trials: int = 1
    switch: Switch | None = None
    units: Units = field(default_factory=Units)

    def text(self) -> str:
        names = {name: prior.units.to_natural(name) for name, prior in self.priors.items()}
        lines = [f"const t = {self.t.tolist()}"]
        lines += [f"{name} ~ {prior.text}" for name, prior in self.priors.items()]
        curve = self.term.text.format(**names)
        if self.switch:
            lines.append(f"k ~ {self.switch.prior}")
            curve = f"{self.switch.text} * ({curve})"
        if "a" in names:
            curve = f"{names['a']} * ({curve})"
        if "b" in names:
            curve = f"{curve} + {names['b']}"
        loc = self.units.from_natural(curve)
        scale = Units(self.units.unit).from_natural(names.get("sigma", repr(self.noise)))
        observation = {
            "Normal": f"Normal({loc}, {scale})",
            "StudentT": f"StudentT({DEGREES}, {loc}, {scale})",
            "Poisson": f"Poisson({self.trials} * (0.01 + softplus(3 * ({curve}))))",
            "Binomial": f"Binomial({self.trials}, logits=3 * ({curve}))",
            "Bernoulli": f"Bernoulli(logits=3 * ({curve}))",
        }[self.family]
        return "\n".join([*lines, f"observe y ~ {observation}", ""])

    def curve(self, values: Values) -> Array:
        """The curve without `a` and `b`."""
        t = self.t[:, None, None]
        curve = self.term.function(t, *(values[name] for name in "xz"[: len(self.term.roles)]))
        return curve * self.switch.function(t, values["k"]) if self.switch else curve

    def rate(self, curve: Array) -> Array:
        return self.trials * (0.01 + softplus(3 * curve))

    def simulate(self, values: Values, rng: np.random.Generator) -> Array:
        """Observations in natural units, given every latent."""
        loc = values.get("a", 1) * self.curve(values) + values.get("b", 0)
        scale = values.get("sigma", self.noise)
        if self.family == "Normal":
            return rng.normal(loc, scale)
        if self.family == "StudentT":
            return loc + scale * rng.standard_t(DEGREES, loc.shape)
        if self.family == "Poisson":
            return rng.poisson(np.minimum(self.rate(loc), 1e15)).astype(float)
        return rng.binomial(self.trials, special.expit(3 * loc)).astype(float)

    def log_likelihood(self, y: Array, values: Values) -> Array:
        """log p(y | x, z, sigma, k) in natural units."""
        if self.family == "Normal":
            return self.linear_gaussian(y, values)[0]
        curve = self.curve(values)
        if self.family == "StudentT":
            scale = values.get("sigma", self.noise)
            constant = -special.betaln(DEGREES / 2, 0.5) - np.log(np.sqrt(DEGREES) * scale)
            return len(y) * constant - (DEGREES + 1) / 2 * np.log(1 + ((y - curve) / scale) ** 2 / DEGREES).sum(0)
        if self.family == "Poisson":
            rate = self.rate(curve)
            return (y * np.log(rate) - rate - special.gammaln(y + 1)).sum(0)
        failures = self.trials - y
        log_choices = -np.log(self.trials + 1) - special.betaln(y + 1, failures + 1)
        logit = 3 * curve
        linear = y * np.minimum(logit, 0) - failures * np.maximum(logit, 0)
        return (log_choices + linear - self.trials * np.log(1 + np.exp(-np.abs(logit)))).sum(0)

    def linear_gaussian(self, y: Array, values: Values) -> tuple[Array, Normals]:
        """The log likelihood with `a` and `b` integrated out, and their Normal posteriors.

        The intercept only adds variance along the vector of ones. Shrinking that component of the residuals and of
        the curve leaves a regression on one coefficient. No step subtracts two large sums of squares.
        """
        count = len(self.t)
        variance = np.asarray(values.get("sigma", self.noise)) ** 2
        a_mean, a_variance = self.normal_prior("a", absent=1.0)
        b_mean, b_variance = self.normal_prior("b", absent=0.0)
        curve = self.curve(values)
        residual = y - b_mean
        log_determinant = count * np.log(2 * np.pi * variance)
        normals = {}
        if b_variance:
            kept = variance / (variance + count * b_variance)
            residual_mean, curve_mean = residual.mean(0), curve.mean(0)
            residual = residual - residual_mean + np.sqrt(kept) * residual_mean
            curve = curve - curve_mean + np.sqrt(kept) * curve_mean
            log_determinant = log_determinant - np.log(kept)
        a, a_left, penalty = np.full(1, a_mean), np.zeros(1), np.zeros(1)
        if a_variance:
            a_left = 1 / (1 / a_variance + (curve * curve).sum(0) / variance)
            a = a_left * (a_mean / a_variance + (curve * residual).sum(0) / variance)
            penalty = (a - a_mean) ** 2 / a_variance
            log_determinant = log_determinant + np.log(a_variance / a_left)
            normals["a"] = (a, a_left)
        residual = residual - a * curve
        if b_variance:
            b_left = b_variance * kept + ((1 - kept) * curve_mean) ** 2 * a_left
            normals["b"] = (b_mean + (1 - kept) * (residual_mean - a * curve_mean), b_left)
        return -((residual * residual).sum(0) / variance + penalty + log_determinant) / 2, normals

    def normal_prior(self, name: str, absent: float) -> tuple[float, float]:
        """The prior mean and variance of `a` or `b`; one that is not a latent is the constant `absent`."""
        if name not in self.priors:
            return absent, 0.0
        mean, sd = self.priors[name].distribution.args
        return mean, sd**2

    def problem(self, kind: str, y: Array) -> Problem:
        """This model with a table of shape (row, observation), in the text's units."""
        natural = np.ascontiguousarray((y.T - self.units.shift) / self.units.unit)
        axes = [Axis(name, self.priors[name], role.knots) for name, role in zip("xz", self.term.roles, strict=False)]
        if "sigma" in self.priors:
            axes.append(Axis("sigma", self.priors["sigma"]))
        gaussian = {name: self.priors[name].units for name in "ab" if name in self.priors}

        def conditionals(rows: Array, values: Values) -> Normals:
            return self.linear_gaussian(natural[:, rows], values)[1] if gaussian else {}

        return Problem(
            kind=kind,
            text=self.text(),
            y=y,
            axes=tuple(axes),
            log_likelihood=lambda rows, values: self.log_likelihood(natural[:, rows], values),
            conditionals=conditionals,
            gaussian=gaussian,
            probabilities=self.switch.probabilities if self.switch else (1.0,),
            log_jacobian=-len(self.t) * np.log(self.units.unit),
        )


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x)))
