"""The sizes of a run, and the simulations that all tools share."""

from dataclasses import dataclass

import numpy as np

from benchmarks.common import Arrays
from benchmarks.peers import jobs
from benchmarks.peers.neural.problems import PROBLEMS, Problem
from sccnf.files.atomic import replacing

_FEWEST_SIMULATIONS = 1000


@dataclass(frozen=True)
class Study(jobs.Study):
    """
    Attributes:
        held_out_sets: Simulations that -log q is measured on.
        ess_sets: The first of those, which ESS is measured on.
    """

    held_out_sets: int = 2000
    ess_sets: int = 50

    @property
    def problem(self) -> Problem:
        return PROBLEMS[self.name]

    def training(self, count: float) -> Arrays:
        return self.problem.simulate(max(int(count), _FEWEST_SIMULATIONS), seed=0)

    def held_out(self) -> Arrays:
        """Simulated when first asked for, and then kept."""
        if not (path := self.folder / f"held-out-{self.held_out_sets}.npz").exists():
            with replacing(path) as file:
                np.savez(file, **self.problem.simulate(self.held_out_sets, seed=1))
        with np.load(path) as arrays:
            return dict(arrays)


def job_name(tool: str, seconds: float) -> str:
    """That of a tool's training for so many CPU seconds."""
    return f"{tool}-{seconds:g}s"
