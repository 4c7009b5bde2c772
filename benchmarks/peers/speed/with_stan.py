"""CmdStan's NUTS from CSV to CSV, on the first data sets of the table, after a pilot that tunes it for them."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.speed.cases import ESS, Study
from benchmarks.peers.speed.cmdstan import Sampler, Tuning, build
from benchmarks.peers.speed.nuts_table import Table, import_seconds

_WARM_UPS = (150, 300)
_PILOT_ROWS, _BLOCK = 24, 16
_PILOT_SHARE = 0.1  # of the study's time for NUTS, for each tuning that is tried


def _rows(data: Arrays) -> list[Arrays]:
    return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]


def _pooled(sampler: Sampler, rows: Sequence[Arrays], first: Tuning, seconds: float) -> tuple[Tuning, int]:
    """The typical metric, step size and length of the chains that fit in ``seconds``, and their number."""
    chains, deadline = [], common.cpu_time() + seconds
    for seed, row in enumerate(rows):
        chains.append(sampler.chain(row, seed, first, ESS))
        if common.cpu_time() > deadline:
            break
    metrics = np.stack([chain.adapted.inverse_metric for chain in chains])
    if metrics.ndim == 3:  # the median of each element need not be positive definite
        sds = np.sqrt(np.diagonal(metrics, axis1=1, axis2=2))
        metric = (metrics / sds[:, None] / sds[:, :, None]).mean(0) * np.outer(*[np.median(sds, 0)] * 2)
        metric = (metric + metric.T) / 2
    else:
        metric = np.median(metrics, 0)
    # The lower quartile, since a chain that is too short can go on, and one that is too long has wasted draws.
    needed = np.quantile([len(chain.draws) * ESS / max(chain.ess, ESS) for chain in chains], 0.25)
    step_size = float(np.median([chain.adapted.step_size for chain in chains]))
    return Tuning(first.warm_up, 2 * int(needed / 2), metric, step_size), len(chains)


def _best_tuning(sampler: Sampler, rows: Sequence[Arrays], is_large: bool, seconds: float) -> Tuning:
    """A pilot for each shape of metric gives the candidates, which are then timed on the same rows."""
    ones = np.ones(sampler.dimensions(rows[0]))
    units = [ones] if is_large else [ones, np.diag(ones)]
    pilots = [_pooled(sampler, rows, Tuning(max(_WARM_UPS), ESS, unit), seconds) for unit in units]
    count = max(count for _, count in pilots)

    def cost(tuning: Tuning) -> float:
        with common.timed() as clock:
            for seed, row in enumerate(rows[:count]):
                sampler.chain(row, seed, tuning, ESS)
        return clock.cpu_seconds

    return min((replace(pooled, warm_up=n) for n in _WARM_UPS for pooled, _ in pilots), key=cost)


def measure(study: Study, job: str) -> Record:
    """The pilot is not charged. Nor is starting processes and parsing their files, which an interface could spare."""
    if "CMDSTAN" not in os.environ:
        return {"failure": "set CMDSTAN to the folder of CmdStan's makefile"}
    table, case = Table(study), study.case
    executable, compile_seconds = build(common.MODELS / "stan" / f"{study.name}.stan", study.root / "stan")
    medians = {name: np.median(table.simulated[name], 0).tolist() for name in case.latents}
    with tempfile.TemporaryDirectory() as scratch:
        sampler = Sampler(executable, Path(scratch), case.latents, medians)
        tuning = _best_tuning(sampler, _rows(table.head(_PILOT_ROWS)), case.is_large, _PILOT_SHARE * study.nuts_seconds)

        def sample(data: Arrays, first_id: int) -> list[tuple[Any, float]]:
            chains = [sampler.chain(row, seed, tuning, ESS) for seed, row in enumerate(_rows(data), first_id)]
            return [(chain.draws, chain.ess) for chain in chains]

        launch_seconds = sampler.launch_seconds(tuning)
        sampler.launches, sampler.own_seconds = 0, 0.0
        record = table.answer(job, sample, 1 if case.is_large else _BLOCK)
    spared = launch_seconds * sampler.launches + sampler.own_seconds
    return record | {
        "seconds": record["seconds"] - spared,
        "spared_seconds": spared,
        "compile_seconds": compile_seconds,
        "start_up_seconds": import_seconds("pandas", "scipy.stats"),
        "form": f"{'dense' if tuning.inverse_metric.ndim == 2 else 'diagonal'}, {tuning.warm_up} warm-up steps",
    }
