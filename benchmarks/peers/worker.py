"""One job on one model, in a process of its own on one core."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

import sccnf
from benchmarks import common
from benchmarks.peers.jobs import JOBS
from benchmarks.peers.study import Budget, Study

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_XLA_FLAGS = "--xla_cpu_multi_thread_eigen=false"


def launch(job: str, study: Study, timeout: float) -> None:
    """Run the job, keep what it prints in a log, and store its record or its failure."""
    study.folder.mkdir(parents=True, exist_ok=True)
    study.write(job, {"failure": "interrupted"})
    command = [sys.executable, "-m", __name__, job, study.name, str(study.root), json.dumps(asdict(study.budget))]
    environment = {"KERAS_BACKEND": "jax", **os.environ, **_ONE_THREAD, "JAX_PLATFORMS": "cpu"}
    environment["XLA_FLAGS"] = f"{_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    log, failure = study.folder / f"{job}.log", None
    with common.timed() as clock, log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        try:
            if status := process.wait(timeout):
                failure = f"exit status {status}: see {log}"
        except subprocess.TimeoutExpired:
            failure = f"no result in {timeout:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    record = {"failure": failure} if failure else study.read(job)
    study.write(job, record | {"process": asdict(clock), "budget": asdict(study.budget)})
    outcome = record.get("failure", "done")
    print(f"{job} on {study.name}: {outcome} ({clock.cpu_seconds:.0f} CPU s in {clock.seconds:.0f} s)", file=sys.stderr)


def main() -> None:
    job, name, root, budget = sys.argv[1:]
    study = Study(name, Path(root), Budget(**json.loads(budget)))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", sccnf.SccnfWarning)
    measure = getattr(importlib.import_module(f"benchmarks.peers.{JOBS[job].module}"), JOBS[job].function)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # sbi logs to the working folder
        study.write(job, measure(study))


if __name__ == "__main__":
    main()
