"""Measurements that run in processes of their own on one core, and the folder that keeps their records."""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import sccnf
from sccnf.files.atomic import replacing

Record = dict[str, Any]

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


@dataclass(frozen=True)
class Study:
    """One model's folder: the data that all tools share, and a record and a log for each job."""

    name: str
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / self.name

    def read(self, job: str) -> Record:
        """Empty if the job has not been run."""
        path = self.folder / f"{job}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def write(self, job: str, record: Record) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / f"{job}.json") as file:
            file.write(json.dumps(record, indent=1).encode())


def has_result(record: Record) -> bool:
    """Whether the job was run and ended well."""
    return bool(record) and "failure" not in record


def add_options(parser: argparse.ArgumentParser, models: Collection[str], jobs: Collection[str], out: Path) -> None:
    """Add the options that choose what is measured, and where it is kept."""

    def model(name: str) -> str:
        if name not in models:
            raise argparse.ArgumentTypeError(f"unknown model {name}: use {', '.join(models)}")
        return name

    parser.add_argument("names", nargs="*", type=model, metavar="MODEL", help=f"default: all of {', '.join(models)}")
    parser.add_argument("--only", action="append", choices=jobs, help="measure this again and keep the rest")
    parser.add_argument("--report", action="store_true", help="measure nothing: print the stored results")
    parser.add_argument("--out", type=Path, default=out, help=f"the folder of data and results (default {out})")
    parser.add_argument("--limit", type=int, default=1800, metavar="S", help="CPU seconds for a job (default 1800)")


def keep_to_one_core() -> None:
    """Set what the jobs inherit. They are forked from a server that has already imported sccnf."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("KERAS_BACKEND", "jax")
    multiprocessing.set_forkserver_preload([__name__, "benchmarks.common", "sccnf.api"])


def run(study: Study, job: str, function: str, *arguments: object, limit: int) -> None:
    """Store the record that `module:function` returns for the study, job and arguments, or why it failed."""
    study.write(job, {"failure": "interrupted"})
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_measure, args=(study, job, function, arguments, limit))
    process.start()
    process.join()
    if process.exitcode == -signal.SIGKILL:
        study.write(job, _killed(limit))
    elif process.exitcode:
        study.write(job, {"failure": f"see {study.folder / job}.log"})
    print(f"{job} on {study.name}: {study.read(job).get('failure', 'done')}", file=sys.stderr)


def _measure(study: Study, job: str, function: str, arguments: tuple[object, ...], limit: int) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))  # the commands that it starts inherit this
    with (study.folder / f"{job}.log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", sccnf.SccnfWarning)
    module, name = function.split(":")
    try:
        study.write(job, getattr(importlib.import_module(module), name)(study, job, *arguments))
    except TimeoutError:
        study.write(job, _killed(limit))


def _killed(limit: int) -> Record:
    return {"failure": f"killed, under a limit of {limit} CPU seconds"}
