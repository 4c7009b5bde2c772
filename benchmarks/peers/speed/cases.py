"""The models that are timed, with their tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers import jobs
from sccnf.files.atomic import replacing

ESS = 400
SHORT_TABLES = (1, 200)
_MOST_DESIGNS = 5000


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        model: As ``common.example`` names it.
        latents: Those that NUTS samples and summarises.
        design: Draws one data set's sizes, inputs and blanks, where ``common.designs`` has none.
        is_large: Whether there are too many latents for a dense mass matrix.
        is_curved: Whether the posterior bends so much that NumPyro does better with a diagonal one.
    """

    model: str
    latents: Sequence[str]
    rows: int
    design: Callable[[np.random.Generator], Arrays] | None = None
    is_large: bool = False
    is_curved: bool = False

    def simulate(self, count: int, seed: int) -> Arrays:
        model = common.example(self.model)
        if self.design is None:
            values = common.simulated(model, self.model, count, seed)
        else:
            rng = np.random.default_rng(seed)
            values = model.simulate(count, seed=seed, data=[self.design(rng) for _ in range(min(count, _MOST_DESIGNS))])
        return {name: x.numpy() for name, x in values.items()}


def _cloudy_year(rng: np.random.Generator) -> Arrays:
    return {"ndvi": np.where(rng.random(46) < rng.uniform(0.05, 0.35), np.nan, 1.0)}


def _gauge(rng: np.random.Generator) -> Arrays:
    years = rng.integers(20, 61)
    return {"decade": -np.arange(years) / 10, "oscillation": rng.normal(size=years).round(2)}


def _trials(rng: np.random.Generator) -> Arrays:
    return {"outcome": rng.choice([1, -1], 100, p=[0.6, 0.4])}


# Tuning must not look at the held-aside models, so that they show whether its gains carry over.
CASES = {
    "diffusion_mri": Case("diffusion_mri", ("S0", "f", "D", "delta", "sigma"), 10_000),
    "dose_response": Case("dose_response", ("top", "bottom", "m", "h", "sigma"), 10_000),
    "pharmacokinetics": Case("pharmacokinetics", ("ka", "clearance", "volume", "sigma"), 10_000),
    "psychometric": Case("psychometric", ("alpha", "s", "lapse"), 10_000),
    "held_aside_1": Case("held_aside/first", ("baseline", "treatment", "genotype", "interaction", "precision"), 10_000),
    "held_aside_2": Case(
        "held_aside/second", ("winter", "amplitude", "green_up", "season", "pace", "sigma"), 10_000, _cloudy_year
    ),
    "held_aside_3": Case("held_aside/third", ("typical", "spread", "trend", "climate"), 10_000, _gauge),
    "q_learning": Case("recursions/q_learning", ("A", "tau"), 1000, _trials),
    "change_point": Case("recursions/change_point", ("a", "b"), 1000),
    "sir": Case("sbibm/sir", ("theta",), 1000),
    "circuit": Case("circuit", ("z0", "z1", "z2", "z3", "z4", "z5"), 1000, is_curved=True),
    "slcp": Case("sbibm/slcp", ("theta",), 1000),
    "stochastic_volatility": Case("large/stochastic_volatility", ("mu", "phi", "sigma", "h"), 200, is_large=True),
    "varying_intercepts": Case("large/varying_intercepts", ("mu", "tau", "slope", "a"), 200, is_large=True),
    "long_chain": Case("large/long_chain", ("q", "x"), 200, lambda _: {"y": np.ones(1000)}, is_large=True),
    "diffusion_tensor": Case("imaging/diffusion_tensor", ("S0", "diagonal", "off", "sigma"), 1000),
}


@dataclass(frozen=True)
class Study(jobs.Study):
    """
    Attributes:
        nuts_seconds: How long each NUTS works through the table.
        guide_seconds: How long the guide is trained that later answers the table.
        most_rows: Cuts every table short.
    """

    nuts_seconds: float = 10
    guide_seconds: float = 20
    most_rows: int = 10_000

    @property
    def case(self) -> Case:
        return CASES[self.name]

    @property
    def rows(self) -> int:
        return min(self.case.rows, self.most_rows)

    def table(self, rows: int | None = None) -> Path:
        """The first ``rows`` of the model's one table, which is simulated when first asked for and then kept."""
        whole, part = (self.folder / f"table-{count}.csv" for count in (self.case.rows, rows or self.rows))
        if not whole.exists():
            data = common.data_of(common.example(self.case.model), self.case.simulate(self.case.rows, seed=2))
            with replacing(whole) as file:
                file.write(common.wide_frame(data).to_csv(index=False, float_format="%.8g").encode())
        if not part.exists():
            with replacing(part) as file:
                file.writelines(whole.read_bytes().splitlines(keepends=True)[: 1 + (rows or self.rows)])
        return part

    def summary(self, job: str) -> Path:
        """The CSV file that a job writes."""
        return self.folder / f"{job}.csv"
