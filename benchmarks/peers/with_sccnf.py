"""sccnf with its default settings, through its public interface."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import sccnf
from benchmarks import common
from benchmarks.common import Arrays
from benchmarks.peers import scores
from benchmarks.peers.jobs import best_peer
from benchmarks.peers.problem import by_size, head
from benchmarks.peers.study import ESS, Record, Study

_DESIGNS, _FIRST_STEPS = 2000, 25
_KL_DRAWS, _EVIDENCE_ESS = 2000, 20_000


def _designs(study: Study) -> Arrays | None:
    """Where the model leaves sizes and inputs open, some of the peers' training data supply them."""
    simulations = study.simulations(study.budget.nsf_simulations)
    return study.problem.data(head(simulations, _DESIGNS)) if "N" in simulations else None


def _loss(guide: sccnf.Guide, study: Study) -> Record:
    return scores.held_out_loss(by_size(guide.log_prob, study.held_out()))


def _try(study: Study, designs: Arrays | None, steps: int) -> Record:
    with common.timed() as clock:
        guide = sccnf.train(study.problem.compile(), data=designs, steps=steps)
    return {"steps": steps, "seconds": clock.cpu_seconds, **_loss(guide, study)}


def reach(study: Study) -> Record:
    """Train from nothing with doubling budgets, each in a new process so that none profits from the last."""
    if (best := best_peer(study)) is None:
        return {"failure": "no neural peer has been measured"}
    designs, tries = _designs(study), list[Record]()
    for steps in itertools.chain([0], (_FIRST_STEPS * 2**power for power in itertools.count())):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            tries.append(process.submit(_try, study, designs, steps).result())
        if tries[-1]["loss"] <= study.read(best)["loss"] or tries[-1]["seconds"] >= study.budget.reach_seconds:
            break
    return {"tries": tries}


def _counts(result: sccnf.Result) -> Record:
    answered = result.summary[result.summary["verdict"] == "ok"]
    methods = {str(method): int(count) for method, count in answered["method"].value_counts().items()}
    return {"rows": len(result.summary), "ok": len(answered), "ess": float(answered["ess"].sum()), "methods": methods}


def _backward_kl(guide: sccnf.Guide, data: Arrays) -> Record:
    draws = {name: x.flatten(0, 1).numpy() for name, x in guide.sample(data, _KL_DRAWS, seed=0).items()}
    drawn: dict[str, Any] = scores.repeated(data, _KL_DRAWS) | draws
    return {
        "lower_bounds": scores.lower_bounds(guide.model, drawn, guide.log_prob(drawn).numpy(), _KL_DRAWS),
        "log_evidence": guide.infer(data, ess=_EVIDENCE_ESS, draws=False).summary["log_evidence"].tolist(),
    }


def table(study: Study) -> Record:
    """Time the answering of the table with a trained guide."""
    problem, path, seconds = study.problem, study.table(), study.problem.guide_seconds * study.budget.guide_scale
    guide = sccnf.train(problem.compile(), data=_designs(study), seconds=seconds)
    with common.timed() as clock:
        result = guide.infer(path, ess=ESS, draws=False)
        result.save(study.folder / "sccnf-summary.csv")
    record = {"seconds": clock.cpu_seconds, "guide_seconds": seconds, **_counts(result), **_loss(guide, study)}
    if problem.has_kl:
        record |= _backward_kl(guide, problem.data(head(study.held_out(), study.budget.kl_sets)))
    return record


def whole_job(study: Study) -> Record:
    """Time training and answering together."""
    path = study.table()
    with common.timed() as clock:
        result = sccnf.infer(study.problem.compile(), path, ess=ESS, draws=False)
        result.save(study.folder / "sccnf-whole-summary.csv")
    return {"seconds": clock.cpu_seconds, **_counts(result)}
