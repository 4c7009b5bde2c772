"""What is run for each model, in order. A job is a function from a study to a record, run in a process of its own."""

import math
from dataclasses import dataclass

from benchmarks.peers.study import Study


@dataclass(frozen=True)
class Job:
    """A function of a module, which measures one contender."""

    contender: str
    module: str
    function: str


JOBS = {
    "sbi-nsf": Job("sbi-nsf", "with_sbi", "nsf"),
    "sbi-fmpe": Job("sbi-fmpe", "with_sbi", "fmpe"),
    "bayesflow": Job("bayesflow", "with_bayesflow", "coupling_flow"),
    "nuts": Job("nuts", "with_nuts", "table"),
    "sccnf-reach": Job("sccnf", "with_sccnf", "reach"),
    "sccnf-table": Job("sccnf", "with_sccnf", "table"),
    "sccnf-whole": Job("sccnf", "with_sccnf", "whole_job"),
}
NEURAL = ("sbi-nsf", "sbi-fmpe", "bayesflow")


def best_peer(study: Study) -> str | None:
    """The neural peer with the lowest held-out -log q so far."""
    losses = {job: study.read(job).get("loss", math.inf) for job in NEURAL}
    return min((job for job in NEURAL if math.isfinite(losses[job])), key=losses.__getitem__, default=None)
