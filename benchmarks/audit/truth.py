"""The exact value of each column of the summary, and the band of estimates that count as right.

A band is about five Monte Carlo errors of 400 independent draws:

| column | band |
|---|---|
| `log_evidence` | within 0.15 |
| `mean` | within 0.25 sd |
| `sd` | from 0.75 of the sd without the outer 0.1% of each tail, to sd (1 + max(0.25, 5 √((kurtosis - 1) / 1600))) |
| `q5`, `q50`, `q95` | between the exact quantiles at 0.8 and 10.5%, 37.5 and 62.5%, 89.5 and 99.2% |

A discrete latent's mean and sd may also be off by what five stray draws would do. Where the variance does not exist,
only the quantiles are judged.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.audit.posterior import Grid, Marginal, Posterior, solve
from benchmarks.audit.problem import Problem
from benchmarks.audit.quadrature import Accuracy, Array

DRAWS = 400
QUANTILES = {"q5": (0.05, 0.008, 0.105), "q50": (0.5, 0.375, 0.625), "q95": (0.95, 0.895, 0.992)}
Band = tuple[Array, Array, Array]  # the exact value, and the least and the greatest that pass


@dataclass(frozen=True)
class Settings:
    accuracy: Accuracy = Accuracy()  # noqa: RUF009 (it is frozen)
    points: int = 4096  # that stand for a marginal in its quantiles; four times as many with two axes
    log_evidence_error: float = 0.005  # by which the two passes may differ
    moment_error: float = 0.01  # in sds
    quantile_error: float = 0.5  # in Monte Carlo errors of DRAWS draws


def lattice(count: int) -> Array:
    """Points in the unit cube, shaped (3, count): a regular grid, and multiples of two badly approximable numbers."""
    index = np.arange(count) + 0.5
    return np.stack([index / count, index * (np.sqrt(5) - 1) / 2 % 1, index * (np.sqrt(2) - 1) % 1])


def quantile(points: Array, level: float) -> Array:
    """Of sorted points of shape (row, point), each at the middle of its share of the probability."""
    below, fraction = divmod(level * points.shape[1] - 0.5, 1)
    return points[:, int(below)] + fraction * (points[:, int(below) + 1] - points[:, int(below)])


def bands(marginal: Marginal, span: float) -> dict[str, Band]:
    """The band of each statistic. `span` is the range of a discrete latent, and 0 for a continuous one."""
    points, mean, sd = marginal.points, marginal.mean, marginal.sd
    tail = int(np.ceil(0.001 * points.shape[1]))
    strays = 5 / DRAWS
    reach = np.maximum(0.25 * sd, strays * span)
    least = 0.75 * points[:, tail:-tail].std(1) - np.sqrt(strays) * span
    least[np.isnan(sd)] = np.nan
    rise = np.maximum(0.25, 5 * np.sqrt(np.maximum(marginal.kurtosis - 1, 0) / (4 * DRAWS)))
    found = {"mean": (mean, mean - reach, mean + reach), "sd": (sd, least, sd * (1 + rise) + np.sqrt(strays) * span)}
    margin = 1 / points.shape[1]  # so that a band which ends in a gap between modes takes in the gap
    for name, (level, low, high) in QUANTILES.items():
        found[name] = (quantile(points, level), quantile(points, low - margin), quantile(points, high + margin))
    return found


def agree(first: Marginal, second: Marginal, settings: Settings, with_quantiles: bool) -> Array:
    """In which rows two estimates of a marginal agree."""
    allowed = settings.moment_error * first.sd + 1e-12
    agrees = ~(np.abs(first.mean - second.mean) > allowed) & ~(np.abs(first.sd - second.sd) > allowed)
    if with_quantiles:
        for level in np.ravel(list(QUANTILES.values())):
            error = settings.quantile_error * np.sqrt(level * (1 - level) / DRAWS)
            value = quantile(first.points, level)
            agrees &= quantile(second.points, level - error) <= value
            agrees &= value <= quantile(second.points, level + error)
    return agrees


def misses_by_chance(marginal: Marginal, found: dict[str, Band], rng: np.random.Generator) -> Array:
    """In which rows DRAWS independent draws from the exact marginal fall outside a band."""
    index = np.sort(rng.integers(marginal.points.shape[1], size=(len(marginal.points), DRAWS)))
    draws = np.take_along_axis(marginal.points, index, 1)
    estimates = {"mean": draws.mean(1), "sd": draws.std(1)}
    estimates |= {name: quantile(draws, levels[0]) for name, levels in QUANTILES.items()}
    return np.any([(x < found[name][1]) | (x > found[name][2]) for name, x in estimates.items()], axis=0)


def tabulate(problem: Problem, rows: Array, passes: list[Posterior], settings: Settings) -> pd.DataFrame:
    first, second = passes
    rng = np.random.default_rng(rows)
    converged = first.is_resolved & second.is_resolved
    converged &= np.abs(first.log_evidence - second.log_evidence) < settings.log_evidence_error
    by_chance = np.zeros(len(rows), bool)
    columns = {"log_evidence": (first.log_evidence, first.log_evidence - 0.15, first.log_evidence + 0.15)}
    kurtoses = {}
    axes = [axis.name for axis in problem.axes]
    for name, units in problem.units.items():
        # On a thin ridge an inner latent's quantiles are coarse, so each comes from the pass that has it outside.
        marginal, other = first.marginals[name], second.marginals[name]
        if name in axes[1:]:
            marginal, other = other, marginal
        converged &= agree(marginal, other, settings, with_quantiles=len(axes) == 1 or name not in axes)
        found = bands(marginal, span=len(problem.probabilities) - 1 if name == "k" else 0)
        by_chance |= misses_by_chance(marginal, found, rng)
        for statistic, band in found.items():
            exact, low, high = (units.unit * x if statistic == "sd" else units.apply(x) for x in band)
            columns[f"{name}.{statistic}"] = (exact, low, high)
        kurtoses[f"kurtosis {name}"] = marginal.kurtosis

    table = {"converged": converged, "by_chance": by_chance} | kurtoses
    for column, (exact, low, high) in columns.items():
        table |= {f"exact {column}": exact, f"low {column}": low, f"high {column}": high}
    return pd.DataFrame(table, index=rows)


def compute(problem: Problem, settings: Settings) -> pd.DataFrame:
    """The truth of each row, with `exact`, `low` and `high` for each column of the summary, as in `low x.sd`.

    Every row is integrated twice, from different panels and with the axes in opposite orders, and has `converged`
    if the two agree. `by_chance` says whether one sample of an exact sampler fell outside a band.
    """
    if len(problem.axes) == 1:
        parts, batch, levels = 8, 32, lattice(settings.points)
    else:
        parts, batch, levels = 1, 4, lattice(4 * settings.points)
    grids = [
        Grid(problem.axes, np.linspace(-12, 12, 7), 0.0, parts),
        Grid(problem.axes[::-1], np.linspace(-11, 11, 8), 0.37, parts),
    ]
    tables = []
    for start in range(0, len(problem.y), batch):
        rows = np.arange(start, min(start + batch, len(problem.y)))
        passes = [solve(problem, rows, grid, settings.accuracy, levels) for grid in grids]
        tables.append(tabulate(problem, rows, passes, settings))
    return pd.concat(tables)


def cached(problem: Problem, settings: Settings, folder: Path, version: int) -> pd.DataFrame:
    """`compute`, kept on disk under the generator's version and a hash of the model, its table and the settings."""
    digest = hashlib.sha256(f"{problem.text}{settings}".encode() + problem.y.tobytes()).hexdigest()
    path = folder / f"{version}-{digest[:24]}.parquet"
    if path.exists():
        return pd.read_parquet(path)
    truth = compute(problem, settings)
    folder.mkdir(parents=True, exist_ok=True)
    truth.to_parquet(path.with_suffix(".part"))
    path.with_suffix(".part").replace(path)
    return truth
