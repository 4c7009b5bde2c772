"""What every NUTS shares: reading the table, the rule to stop by, and writing the summary."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from scipy import special, stats

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.speed.cases import ESS, Study

MOST_DRAWS = 5000
_STATISTICS = ("mean", "sd", "q5", "q50", "q95")

# From some data sets and the number of the first, each one's draws, shaped (draws, latent elements), and their ESS.
Sample = Callable[[Arrays, int], Sequence[tuple[Any, float]]]


def bulk_ess(draws: Any) -> Any:
    """The least over the latents, for draws shaped (chains, draws, latents). Vehtari et al. (2021), on split chains."""
    chains, length, latents = draws.shape
    scores = special.ndtri((stats.rankdata(draws, axis=1) - 3 / 8) / (length + 1 / 4))
    with np.errstate(invalid="ignore", divide="ignore"):  # a chain that never moved
        ess = effective_sample_size(scores.reshape(chains, 2, length // 2, latents).transpose(1, 2, 0, 3))
    most = length * np.log10(length)  # Stan's bound, for chains so antithetic that the estimate breaks down
    return np.nan_to_num(np.where(ess < 0, most, np.minimum(ess, most))).min(-1)


def import_seconds(*modules: str) -> float:
    """The start-up of a script that needs only these modules."""
    with common.timed() as clock:
        subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)
    return clock.cpu_seconds


class Table:
    """A study's table as arrays with the data set on the first axis, and NaN for blanks and padding."""

    def __init__(self, study: Study) -> None:
        self._study, self._path = study, study.table()
        self._names = common.example(study.case.model).data_names
        self.simulated = study.case.simulate(200, seed=3)
        latents = {name: self.simulated[name] for name in study.case.latents}
        self._headings = [f"{name}.{x}" for name in common.wide_frame(latents).columns[1:] for x in _STATISTICS]

    def head(self, rows: int) -> Arrays:
        return self._arrays(pd.read_csv(self._path, nrows=rows))

    def answer(self, job: str, sample: Sample, block: int) -> Record:
        """Work from CSV to CSV, ``block`` rows at a time, for as long as the study allows.

        A row is `ok` once its bulk ESS suffices. Divergences and lost modes are not held against it.
        """
        rows: list[Any] = []
        with common.timed() as clock, pd.read_csv(self._path, chunksize=block) as frames:
            deadline = common.cpu_time() + self._study.nuts_seconds
            for frame in frames:
                for draws, ess in sample(self._arrays(frame), len(rows)):
                    estimates = [draws.mean(0), draws.std(0), *np.quantile(draws, [0.05, 0.5, 0.95], axis=0)]
                    rows.append(np.concatenate([[ess, len(draws)], np.transpose(estimates).ravel()]))
                if common.cpu_time() > deadline:
                    break
            summary = pd.DataFrame(np.array(rows), columns=["ess", "draws", *self._headings])
            summary.to_csv(self._study.summary(job), index_label="id", float_format="%.6g")
        counts = {"rows": len(rows), "ok": int((summary["ess"] >= ESS).sum()), "draws": summary["draws"].mean()}
        return {"seconds": clock.cpu_seconds, **counts}

    def _arrays(self, frame: pd.DataFrame) -> Arrays:
        values, stems = frame.to_numpy(float), np.array([heading.partition("[")[0] for heading in frame.columns])
        arrays = {}
        for name in self._names:
            shape = self.simulated[name].shape[1:]  # the first length may differ, by padding
            arrays[name] = values[:, stems == name].reshape((len(frame), -1, *shape[1:]) if shape else len(frame))
        return arrays
