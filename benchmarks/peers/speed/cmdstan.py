"""CmdStan's NUTS for many data sets: one chain each, compiled once, run until its ESS suffices."""

import io
import json
import math
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.speed.nuts_table import MOST_DRAWS, bulk_ess

_BUILD = (
    "O=3",
    "STANCFLAGS=--O1",
    "CXXFLAGS_OPTIM=-march=native -fno-math-errno",
    "STAN_NO_RANGE_CHECKS=true",
    "PRECOMPILED_HEADERS=true",
)
_MARGIN = 1.1  # on the draws that a chain seems to need, since each restart has its cost


def build(source: Path, folder: Path) -> tuple[Path, float]:
    """Compile a program with the CmdStan that `CMDSTAN` names. Returns the executable and the CPU seconds.

    CmdStan's main object and precompiled header serve every model, so they are made first and are not counted.
    """
    main, executable = folder / "main.o", folder / source.stem
    make = ["make", "-C", os.environ["CMDSTAN"], *_BUILD, f"CMDSTAN_MAIN_O={main}"]
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, folder / source.name)
    if not main.exists():
        subprocess.run([*make, executable], check=True)
    executable.unlink(missing_ok=True)
    with common.timed() as clock:
        subprocess.run([*make, executable], check=True)
    return executable, clock.cpu_seconds


def stan_data(row: Arrays) -> dict[str, Any]:
    """One data set for JSON. The last array is the observed one.

    If that is a vector, its blanks are dropped from every vector, `N` counts the rest, and `place` has their places.
    """
    observed = [*row.values()][-1]
    if observed.ndim == 1:
        place = np.flatnonzero(~np.isnan(observed))
        row = {name: x[place] if x.ndim else x for name, x in row.items()} | {"N": np.array(len(place)), "place": place}
    return {name: (x.astype(int) if (x % 1 == 0).all() else x).tolist() for name, x in row.items()}


@dataclass(frozen=True)
class Tuning:
    """How a chain begins. Adaptation starts from ``inverse_metric``, a vector or a matrix, and ``step_size``."""

    warm_up: int
    first_draws: int
    inverse_metric: Any
    step_size: float = 1.0


@dataclass(frozen=True)
class Chain:
    """``draws`` is shaped (draws, latent elements), and ``adapted`` is where the warm-up ended."""

    draws: Any
    ess: float
    adapted: Tuning


class Sampler:
    """Runs an executable from the ``start``, with its files in ``scratch``.

    Attributes:
        launches: The processes that it has started.
        own_seconds: What Python has spent on starting them, writing their inputs and parsing their draws.
    """

    def __init__(self, executable: Path, scratch: Path, latents: Sequence[str], start: Mapping[str, Any]) -> None:
        self._executable, self._scratch, self._latents, self._start = executable, scratch, latents, start
        self.launches, self.own_seconds = 0, 0.0

    def chain(self, row: Arrays, seed: int, tuning: Tuning, ess: int) -> Chain:
        """A chain that falls short of ``ess`` goes on from its last draw, with the metric that it had adapted."""
        self._write("data", stan_data(row))
        draws, last = self._run(seed, tuning, self._start)
        metric, step_size = self._adapted()
        while (reached := float(bulk_ess(draws[None])[0])) < ess and len(draws) < MOST_DRAWS:
            wanted = min(_MARGIN * len(draws) * ess / max(reached, 1), 3 * len(draws), MOST_DRAWS)
            going_on = Tuning(0, 2 * math.ceil((wanted - len(draws)) / 2), metric, step_size)
            more, last = self._run(seed * MOST_DRAWS + len(draws), going_on, last)
            draws = np.concatenate([draws, more])
        return Chain(draws, reached, Tuning(tuning.warm_up, len(draws), metric, step_size))

    def dimensions(self, row: Arrays) -> int:
        """The number of unconstrained parameters, from the metric of a very short run."""
        self._write("data", stan_data(row))
        self._write("init", self._start)
        self._execute("sample num_warmup=1 num_samples=0 adapt save_metric=1", seed=0)
        return len(self._adapted()[0])

    def launch_seconds(self, tuning: Tuning, repeats: int = 100) -> float:
        """The CPU time of a process that draws nothing, on the latest data set."""
        self._write("init", self._start)
        started = time.process_time()
        with common.timed() as clock:
            for _ in range(repeats):
                self._launch(0, Tuning(0, 0, tuning.inverse_metric))
        return (clock.cpu_seconds - (time.process_time() - started)) / repeats

    def _run(self, seed: int, tuning: Tuning, start: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The latents' draws, and the last values of all variables."""
        started = time.process_time()
        self._write("init", start)
        self._launch(seed, tuning)
        header, _, body = (self._scratch / "draws.csv").read_text().partition("\nlp__")[2].partition("\n")
        headings, values = np.array(f"lp__{header}".split(",")), np.loadtxt(io.StringIO(body), delimiter=",")
        stems = np.strings.partition(headings, ".")[0]
        last = {
            name: values[-1, stems == name].tolist() if name not in headings else values[-1, stems == name].item()
            for name in set(stems.tolist())
        }
        self.own_seconds += time.process_time() - started
        return np.concatenate([values[:, stems == name] for name in self._latents], 1), last

    def _launch(self, seed: int, tuning: Tuning) -> None:
        self._write("metric", {"inv_metric": tuning.inverse_metric.tolist()})
        warm_up = tuning.warm_up
        # The metric that it starts from is close, so the first stage is short.
        stages = f"init_buffer={warm_up // 10} window={warm_up // 5} term_buffer={warm_up // 4} save_metric=1"
        self._execute(
            f"sample num_warmup={warm_up} num_samples={tuning.first_draws} adapt {stages if warm_up else 'engaged=0'} "
            f"algorithm=hmc metric={'dense_e' if tuning.inverse_metric.ndim == 2 else 'diag_e'} "
            f"metric_file=metric.json stepsize={tuning.step_size}",
            seed,
        )

    def _execute(self, method: str, seed: int) -> None:
        arguments = f"{method} data file=data.json init=init.json random seed={seed} output file=draws.csv refresh=0"
        subprocess.run([self._executable, *arguments.split()], cwd=self._scratch, capture_output=True, check=True)
        self.launches += 1

    def _adapted(self) -> tuple[Any, float]:
        """The inverse metric and the step size that the latest warm-up ended with."""
        found = json.loads((self._scratch / "draws_metric.json").read_text())
        return np.array(found["inv_metric"]), found["stepsize"]

    def _write(self, name: str, values: Mapping[str, Any]) -> None:
        (self._scratch / f"{name}.json").write_text(json.dumps(values))
