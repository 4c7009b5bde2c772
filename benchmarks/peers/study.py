"""The sizes of a run, and its folder: the data that all contenders share, and what each measured."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.problem import Problem
from benchmarks.peers.problems import PROBLEMS
from sccnf.files.atomic import replacing

Record = dict[str, Any]
ESS = 400


def _option(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Budget:
    """The simulations and seconds that each contender gets. Every field is also an option."""

    nsf_simulations: int = _option(15_000, "for sbi's NSF: few enough that it can stop by its own rule")
    simulations: int = _option(100_000, "for FMPE and BayesFlow")
    nsf_seconds: float = _option(170.0, "the cap on training sbi's NSF")
    fmpe_seconds: float = _option(45.0, "the cap on training sbi's FMPE")
    bayesflow_seconds: float = _option(50.0, "the length of BayesFlow's schedule, after compiling")
    nuts_seconds: float = _option(8.0, "how long NUTS works through the table")
    reach_seconds: float = _option(12.0, "sccnf misses the peers' -log q if a try of this length does not reach it")
    guide_scale: float = _option(1.0, "multiplies the training time of the guide that answers the table")
    held_out: int = _option(2000, "simulations that -log q is measured on")
    kl_sets: int = _option(100, "data sets that the backward KL is measured on")
    rows: int = _option(10_000, "data sets in the table")
    costly_rows: int = _option(200, "the same for the circuit, eight schools and SLCP")


QUICK = Budget(600, 600, 0.5, 0.5, 0.5, 0.2, 0.2, 0.02, 100, 2, 32, 4)


@dataclass(frozen=True)
class Study:
    """One model's part of a run. Data are simulated when first asked for, and then kept."""

    name: str
    root: Path
    budget: Budget

    @property
    def problem(self) -> Problem:
        return PROBLEMS[self.name]

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def rows(self) -> int:
        return self.budget.costly_rows if self.problem.is_costly else self.budget.rows

    def simulations(self, count: int) -> Arrays:
        return self._stored("training", count, seed=0)

    def held_out(self) -> Arrays:
        return self._stored("held-out", self.budget.held_out, seed=1)

    def table(self) -> Path:
        if not (path := self.folder / f"table-{self.rows}.csv").exists():
            frame = common.wide_frame(self.problem.data(self.problem.simulate(self.rows, seed=2)))
            with replacing(path) as file:
                file.write(frame.to_csv(index=False, float_format="%.8g").encode())
        return path

    def read(self, job: str) -> Record:
        path = self.folder / f"{job}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def write(self, job: str, record: Record) -> None:
        with replacing(self.folder / f"{job}.json") as file:
            file.write(json.dumps(record, indent=1).encode())

    def _stored(self, role: str, count: int, seed: int) -> Arrays:
        if not (path := self.folder / f"{role}-{count}.npz").exists():
            with replacing(path) as file:
                np.savez(file, **self.problem.simulate(count, seed))
        with np.load(path) as arrays:
            return dict(arrays)
