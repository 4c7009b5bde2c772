"""sccnf with its default settings, from CSV to CSV."""

import os
import shutil
import signal
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

import pandas as pd

import sccnf
from benchmarks import common
from benchmarks.peers.jobs import Record
from benchmarks.peers.speed.cases import ESS, Study
from sccnf.batch.answerer import Answerer

_WARM_UP_SHARE = 0.1


def train(study: Study, job: str) -> Record:
    """`sccnf train`, for the guide of the jobs below."""
    model, output = common.model_path(study.case.model), _guide(study)
    options = ("--data", study.table(), "--seconds", study.guide_seconds, "-o", output)
    return {"seconds": _seconds_of(_kernels(study), "train", model, *options)}


def whole_job(study: Study, job: str, rows: int | None = None) -> Record:
    """`sccnf infer MODEL.ppl` with no compiled code at hand: start-up, compiling and training are all charged."""
    kernels = study.folder / f"{job}-kernels"
    shutil.rmtree(kernels, ignore_errors=True)
    try:
        return _infer(study, job, common.model_path(study.case.model), study.table(rows), kernels)
    finally:
        shutil.rmtree(kernels, ignore_errors=True)


def trained_command(study: Study, job: str) -> Record:
    """`sccnf infer GUIDE.sccnf`, start-up included, with the compiled code that the earlier jobs left."""
    return _infer(study, job, _guide(study), study.table(), _kernels(study))


def trained(study: Study, job: str) -> Record:
    """The same without start-up."""
    os.environ["SCCNF_CACHE"] = str(_kernels(study))
    guide = sccnf.load(_guide(study))
    assert isinstance(guide, sccnf.Guide)
    return answered(study, job, guide)


def without_flow(study: Study, job: str) -> Record:
    """As ``trained``, but the samplers get no flow."""
    with flow_switched_off():
        return trained(study, job)


def answered(study: Study, job: str, guide: sccnf.Guide) -> Record:
    """Time the table in this process, once a tenth of it has been answered so that its kernels are loaded."""
    table = study.table()
    guide.infer(study.table(max(1, int(_WARM_UP_SHARE * study.rows))), ess=ESS, draws=False)
    with common.timed() as clock:
        guide.infer(table, ess=ESS, draws=False).save(study.summary(job))
    return _record(study.summary(job), clock.cpu_seconds)


def flow_switched_off() -> AbstractContextManager[object]:
    """Within this, ``stages.answer`` gets no flow, and the guide's network never runs. No option does that."""
    return mock.patch.object(Answerer, "_flow", return_value=None)


def _guide(study: Study) -> Path:
    return study.folder / "guide.sccnf"


def _kernels(study: Study) -> Path:
    return study.folder / "kernels"


def _infer(study: Study, job: str, model: Path, table: Path, kernels: Path) -> Record:
    summary = study.summary(job)
    shutil.rmtree(f"{summary}.checkpoint", ignore_errors=True)  # an interrupted run would be taken up
    return _record(summary, _seconds_of(kernels, "infer", model, table, "--ess", ESS, "-o", summary))


def _seconds_of(kernels: Path, *arguments: object) -> float:
    with common.timed() as clock:
        process = subprocess.run(common.command(*arguments), env=os.environ | {"SCCNF_CACHE": str(kernels)})
    if process.returncode == -signal.SIGKILL:  # at the job's limit
        raise TimeoutError
    process.check_returncode()
    return clock.cpu_seconds


def _record(summary: Path, seconds: float) -> Record:
    rows = pd.read_csv(summary, usecols=["verdict", "method"])
    methods = rows["method"][rows["verdict"] == "ok"]
    return {"seconds": seconds, "rows": len(rows), "ok": len(methods), "methods": methods.value_counts().to_dict()}
