"""sccnf with its default settings, through its public interface."""

import os
import tempfile
from typing import Any

import numpy as np

import sccnf
from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.neural import scores
from benchmarks.peers.neural.study import Study

_DESIGNS = 2000


def guide(study: Study, job: str, seconds: float) -> Record:
    """Compiling and simulating are charged. sccnf trains by the wall clock, so on a busy core it gets less."""
    simulations, latents = study.training(_DESIGNS), study.problem.latents
    # Where the model leaves sizes and inputs open, simulations like the peers' supply them.
    designs = common.data_of(study.problem.compile(), simulations) if "N" in simulations else None
    with tempfile.TemporaryDirectory() as kernels:
        os.environ["SCCNF_CACHE"] = kernels
        with common.timed() as clock:
            trained = sccnf.train(study.problem.compile(), data=designs, seconds=seconds)

        def draw(name: str, values: Arrays) -> Any:
            """The seed is the same for each latent, so together they are one joint draw."""
            return scores.by_size(lambda x: np.asarray(trained.sample(x, 1, seed=0)[name][:, 0]), values)

        record = scores.score(
            study,
            lambda values: scores.by_size(trained.log_prob, values),
            lambda values: {name: draw(name, values) for name in latents},
        )
    return {"seconds": clock.cpu_seconds, "steps": trained.history.steps, **record}
