"""A seed gives a model and a table of data sets for it."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from benchmarks.audit import gaussian, terms
from benchmarks.audit.priors import Prior, Units, positive_prior, real_prior
from benchmarks.audit.problem import Problem
from benchmarks.audit.quadrature import Array
from benchmarks.audit.regression import Regression

VERSION = 2  # raise it with any change to a density, the quadrature or the bands: it names the cached truths
T = TypeVar("T")

# The latents of each structure, how often it is drawn, and its share of the rows: less where the truth is dear.
STRUCTURES = (
    ("x", 0.27, 1.0),
    ("x a", 0.14, 1.0),
    ("x b", 0.05, 1.0),
    ("x k", 0.07, 1.0),
    ("x a b", 0.08, 0.5),
    ("x a k", 0.03, 0.5),
    ("x sigma", 0.09, 0.06),
    ("x z", 0.12, 0.06),
    ("x a sigma", 0.04, 0.03),
    ("x b sigma", 0.02, 0.03),
    ("x z k", 0.02, 0.02),
    ("hierarchy", 0.04, 0.04),
    ("chain", 0.03, 0.02),
)
SCALE_FAMILIES = ("HalfNormal", "HalfCauchy", "Exponential", "LogNormal")


def pick(rng: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def draw_units(rng: np.random.Generator, is_odd: bool) -> Units:
    if not is_odd:
        return Units()
    return pick(rng, [Units(), Units(1e-6), Units(1e9), Units(1.0, 1e6), Units(3600.0, 1.7e9)])


def draw_prior(rng: np.random.Generator, role: terms.Role, units: Units) -> Prior:
    """A tight, a moderate or a vague prior that suits the role."""
    if role.is_periodic and role.is_positive:
        return positive_prior(pick(rng, ["HalfNormal", "Gamma", "Uniform"]), pick(rng, [1.0, 3.0]), units.unit)
    if role.is_periodic:
        return real_prior(pick(rng, ["Normal", "Uniform"]), pick(rng, [0.0, 1.0]), pick(rng, [0.5, 1.5, 4.0]), units)
    if role.is_positive:
        family = pick(rng, [*SCALE_FAMILIES, "Gamma", "Uniform", "Beta"])
        return positive_prior(family, pick(rng, [0.3, 1.0, 3.0, 10.0, 100.0]), units.unit)
    family = pick(rng, ["Normal", "Normal", "Normal", "Laplace", "StudentT", "Cauchy", "Uniform"])
    return real_prior(family, pick(rng, [0.0, 0.5, 2.0, 3.0]), pick(rng, [0.2, 1.0, 1.0, 3.0, 30.0]), units)


def draw_regression(rng: np.random.Generator, latents: list[str]) -> Regression:
    is_odd = rng.random() < 0.3
    term = pick(rng, terms.DOUBLE if "z" in latents else terms.SINGLE)
    priors = {}
    for name, role in zip("xz", term.roles, strict=False):
        priors[name] = draw_prior(rng, role, draw_units(rng, is_odd))
    families = ["Normal", "Normal", "Normal", "StudentT", "Poisson", "Binomial", "Bernoulli"]
    counts = [1, 2, 4, 6]
    noise = pick(rng, [0.01, 0.05, 0.2, 0.5])
    if "sigma" in latents:
        family = pick(rng, SCALE_FAMILIES)
        priors["sigma"] = positive_prior(family, noise * pick(rng, [1, 1, 20]), draw_units(rng, is_odd).unit)
        families, counts = families[:4], [5, 8]
    for name in ("a", "b"):
        if name in latents:
            scale = pick(rng, [0.3, 1.0, 10.0, 1000.0])
            priors[name] = real_prior("Normal", pick(rng, [0.0, 1.0, 2.0]), scale, draw_units(rng, is_odd))
            families = ["Normal"]

    family = pick(rng, families)
    count = 12 if family == "Bernoulli" else pick(rng, counts)
    t = ((np.arange(count) + rng.uniform(0.3, 1, count)) / count).round(3)
    trials = 1 if family == "Bernoulli" else pick(rng, [5, 30, 1000])
    switch = pick(rng, terms.SWITCHES) if "k" in latents else None
    units = draw_units(rng, is_odd and family in ("Normal", "StudentT"))
    return Regression(term, priors, t, family, noise, trials, switch, units)


def draw_latents(rng: np.random.Generator, priors: dict[str, Prior], source: str, count: int) -> dict[str, Array]:
    """Latents from the prior; from a corner of it; or, in half of the rows, with one of them 3 to 7 sds outside it."""
    outlier = rng.integers(2 * len(priors), size=count)
    values = {}
    for index, (name, prior) in enumerate(priors.items()):
        score = rng.normal(size=count)
        if source == "outside":
            far = rng.uniform(3, 7, count) * rng.choice([-1, 1], count)
            if prior.is_heavy_tailed:
                far /= 2  # a Cauchy's quantile is then already a thousand scales out
            if name in ("sigma", "tau"):
                far = np.maximum(far, -3)
            score = np.where(outlier == index, far, score)
        values[name] = prior.at_score(score)
        if source == "corner":
            # Values of order one, where the curves bend, if a vague prior has them; else one of its tails.
            low, high = prior.distribution.cdf([0.02, 0.2] if name == "sigma" else [0.2, 2.0])
            if not 1e-4 < high - low < 0.3:
                low, high = pick(rng, [(0.002, 0.03), (0.97, 0.998)])
            values[name] = prior.distribution.ppf(rng.uniform(low, high, count))
    return values


def draw_table(rng: np.random.Generator, model: Regression, source: str, count: int) -> Array:
    """Rows of shape (count, observation), less those with more digits of signal than an instrument would give."""
    table = np.zeros((0, len(model.t)))
    while len(table) < count:
        values = {name: x[None] for name, x in draw_latents(rng, model.priors, source, count).items()}
        if model.switch:
            values["k"] = rng.choice(len(model.switch.probabilities), (1, count), p=model.switch.probabilities)
        y = model.simulate(values, rng)[:, 0].T
        noise = np.ravel(values.get("sigma", model.noise)) if model.family in ("Normal", "StudentT") else 1
        table = np.concatenate([table, y[np.abs(y).max(1) < 1e7 * noise]])
        source = source if len(table) else "prior"  # a whole corner may be too extreme
    return model.units.apply(table[:count])


def draw_gaussian(rng: np.random.Generator, structure: str) -> gaussian.ScaledGaussian:
    family = pick(rng, SCALE_FAMILIES)
    if structure == "chain":
        prior = positive_prior(family, pick(rng, [0.3, 1.0]), 1.0)
        return gaussian.chain(prior, pick(rng, [15, 40, 100]), pick(rng, [0.5, 0.9, 1.0]), pick(rng, [0.1, 0.5, 1.0]))
    prior = positive_prior(family, pick(rng, [1.0, 5.0]), 1.0)
    errors = (pick(rng, [0.5, 3.0, 10.0]) * rng.uniform(0.4, 2, pick(rng, [5, 8, 30, 60]))).round(2)
    return gaussian.hierarchy(prior, errors, pick(rng, [5.0, 100.0]), is_centred=rng.random() < 0.6)


def generate(seed: int, rows: int) -> Problem:
    """The model of this seed, with `rows` data sets or its structure's share of them, but at least four."""
    rng = np.random.default_rng(seed)
    structure, _, share = STRUCTURES[rng.choice(len(STRUCTURES), p=[chance for _, chance, _ in STRUCTURES])]
    count = max(round(share * rows), 4)
    source = pick(rng, ["prior", "corner", "outside"])
    if structure in ("hierarchy", "chain"):
        large = draw_gaussian(rng, structure)
        tau = draw_latents(rng, {"tau": large.prior}, source, count)["tau"]
        return large.problem(f"{structure} of {len(large.noise)}, {source}", large.simulate(tau, rng))
    model = draw_regression(rng, structure.split())
    kind = f"{model.term.name} ({structure}), {model.family}, {source}"
    return model.problem(kind, draw_table(rng, model, source, count))
