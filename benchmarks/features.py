"""The time of every feature, small and large, from Python and from the command line (start-up included)."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sccnf
from benchmarks import common

COLUMNS = ("feature", "case", "Python, s", "command, s", "outcome")
MRI = "diffusion_mri"
PK = "pharmacokinetics"
SIR = "sbibm/sir"
VOLATILITY = "large/stochastic_volatility"
_TRAINED_STEPS = 600


@dataclass(frozen=True)
class Case:
    """The same work both ways. Whatever it needs has been made beforehand, off the clock."""

    description: str
    call: Callable[[], object]
    command: Sequence[object] = ()


@dataclass(frozen=True)
class Workshop:
    """Makes the files that the cases need, once each."""

    folder: Path

    def data(self, name: str, rows: int) -> common.Arrays:
        model = common.example(name)
        return common.data_of(model, common.simulated(model, name, rows, seed=1))

    def table(self, name: str, rows: int, form: str = "csv") -> Path:
        return self._once(f"{name}-{rows}.{form}", lambda path: _WRITERS[form](self.data(name, rows), path))

    def guide(self, name: str, steps: int) -> Path:
        return self._once(f"{name}-{steps}.sccnf", lambda path: common.train_for(name, steps=steps).save(path))

    def points(self, shape: tuple[int, ...]) -> Path:
        """Noise will do, since no time here depends on what a field has learned."""
        return self._once(f"{shape}.npy", lambda path: np.save(path, np.random.default_rng(0).random((1000, *shape))))

    def field(self, shape: tuple[int, ...]) -> Path:
        train = partial(sccnf.train_field, self.points(shape), steps=2, progress=False)
        return self._once(f"{shape}.sccnf", lambda path: train().save(path))

    def _once(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.folder / Path(name).name).exists():
            make(path)
        return path


def _write_long(data: common.Arrays, path: Path) -> None:
    rows, places = np.nonzero(~np.isnan([*data.values()][-1]))
    columns = {name: x[rows, places] if x.ndim == 2 else x[rows] for name, x in data.items()}
    pd.DataFrame({"id": rows, **columns}).to_csv(path, index=False)


_WRITERS: dict[str, Callable[[common.Arrays, Path], object]] = {
    "csv": lambda data, path: common.wide_frame(data).to_csv(path, index=False),
    "long.csv": _write_long,
    "parquet": lambda data, path: common.wide_frame(data).to_parquet(path, index=False),
    "xlsx": lambda data, path: common.wide_frame(data).to_excel(path, index=False),
    "json": lambda data, path: pd.DataFrame({k: x.tolist() for k, x in data.items()}).to_json(path, orient="records"),
    "npz": lambda data, path: np.savez(path, **data),
}


def _load(path: Path) -> Any:
    return sccnf.load(path)


def start_up(shop: Workshop, code: str, *command: object) -> Case:
    """Starting Python with some ``code``, and starting a command."""
    shown = " ".join(x.name if isinstance(x, Path) else str(x) for x in command)
    return Case(f"`{code}`; `sccnf {shown}`", partial(_run, [sys.executable, "-c", code]), command)


def compiling(shop: Workshop, name: str, **consts: int) -> Case:
    """Compiling a model."""
    path, given = common.model_path(name), [f"{key}={value}" for key, value in consts.items()]
    command = ["compile", path, *(f"--set={x}" for x in given)]
    return Case(" ".join([path.stem, *given]), lambda: repr(sccnf.compile(path, consts)), command)


def simulating(shop: Workshop, name: str, rows: int) -> Case:
    """Simulating ``rows`` data sets."""
    path = common.model_path(name)
    command = ["simulate", path, "-n", rows, "-o", shop.folder / "simulated.npz"]
    return Case(f"{rows:,} of {path.stem}", partial(sccnf.compile(path).simulate, rows, seed=0), command)


def training(shop: Workshop, name: str, steps: int, flow: str = "staged") -> Case:
    """Training a guide for some ``steps``."""
    path = common.model_path(name)
    command = ["train", path, "--steps", steps, "--flow", flow, "-o", shop.folder / "trained.sccnf"]
    call = partial(sccnf.train, sccnf.compile(path), steps=steps, flow=flow)
    return Case(f"{steps:,} steps on {path.stem}, {flow}", call, command)


def answering(shop: Workshop, name: str, rows: int, steps: int = _TRAINED_STEPS, ess: int = 400) -> Case:
    """Answering a table with a trained guide."""
    guide, table = shop.guide(name, steps), shop.table(name, rows)
    command = ["infer", guide, table, "--ess", ess, "-o", shop.folder / "summary.csv"]
    description = f"{rows:,} of {Path(name).name} at ESS {ess:,}, after {steps} steps"
    return Case(description, partial(_load(guide).infer, table, ess=ess, draws=False), command)


def whole_job(shop: Workshop, name: str, rows: int) -> Case:
    """Training for a table and answering it."""
    path, table = common.model_path(name), shop.table(name, rows)
    command = ["infer", path, table, "-o", shop.folder / "summary.csv"]
    return Case(f"{rows:,} of {path.stem}, training included", lambda: sccnf.infer(sccnf.compile(path), table), command)


def reading(shop: Workshop, form: str, rows: int, has_command: bool = True) -> Case:
    """Simulating one data set on a table's designs reads and binds all of it, and does little else."""
    name = PK if form == "long.csv" else MRI
    path, table = common.model_path(name), shop.table(name, rows, form)
    command = ["simulate", path, "-n", 1, "--data", table] if has_command else []
    return Case(f"{rows:,} of {name}", partial(sccnf.compile(path).simulate, 1, data=table), command)


def writing(shop: Workshop, file: str, rows: int, has_command: bool = True) -> Case:
    """The command also reads the table and draws from the flow."""
    guide, table, path = shop.guide(MRI, _TRAINED_STEPS), shop.table(MRI, rows, "npz"), shop.folder / file
    is_draws = path.stem == "draws"
    ess = 400 if is_draws else 2
    result = _load(guide).infer(table, raw=True, ess=ess, draws=is_draws)
    command = ["infer", guide, table, "--raw", "--ess", ess, "--draws" if is_draws else "-o", path]
    call = partial(result.save_draws if is_draws else result.save, path)
    return Case(f"{rows:,} of {MRI}", call, command if has_command else [])


def checking(shop: Workshop, name: str, rows: int) -> Case:
    """Checking a guide against a table."""
    guide, table, report = shop.guide(name, _TRAINED_STEPS), shop.table(name, rows), shop.folder / "report.html"
    call = partial(_load(guide).check, table)
    return Case(f"{name} with a table of {rows:,}", call, ["check", guide, "--data", table, "-o", report])


def field_training(shop: Workshop, shape: tuple[int, ...], steps: int) -> Case:
    """Training a field on rows of ``shape``."""
    points = shop.points(shape)
    command = ["field", "train", points, "--steps", steps, "-o", shop.folder / "field.sccnf"]
    call = partial(sccnf.train_field, points, steps=steps, progress=False)
    return Case(f"{steps:,} steps on rows of {'×'.join(map(str, shape))}", call, command)


def field_sampling(shop: Workshop, shape: tuple[int, ...], count: int) -> Case:
    """Drawing ``count`` samples from a field."""
    field = shop.field(shape)
    command = ["field", "sample", field, "-n", count, "-o", shop.folder / "samples.npy"]
    return Case(f"{count:,} rows of {'×'.join(map(str, shape))}", partial(_load(field).sample, count), command)


def _small_and_large(make: Callable[..., Case], kind: str, large: int) -> list[Callable[[Workshop], Case]]:
    """The small case's command would only time start-up again."""
    return [lambda shop: make(shop, kind, 10, has_command=False), lambda shop: make(shop, kind, large)]


def _case(make: Callable[..., Case], *arguments: object, **options: object) -> Callable[[Workshop], Case]:
    return lambda shop: make(shop, *arguments, **options)


# Each feature's first case is the small one. No option picks a stage, so the outcome says which ones answered.
FEATURES = {
    "start-up": [
        _case(start_up, "import sccnf", "--help"),
        _case(start_up, "from sccnf import train", "simulate", common.model_path("circle"), "-n", 1),
    ],
    "compile": [_case(compiling, MRI), _case(compiling, VOLATILITY, T=2000)],
    "simulate": [_case(simulating, MRI, 100), _case(simulating, MRI, 1_000_000)],
    "train": [_case(training, MRI, 10), _case(training, MRI, 300), _case(training, MRI, 5, "ffjord")],
    "latency": [_case(answering, MRI, 1), _case(whole_job, MRI, 1)],
    "trained": [_case(answering, MRI, 20), _case(answering, MRI, 2000)],
    "untrained": [_case(answering, MRI, 5, steps=1), _case(answering, MRI, 100, steps=1)],
    "several-modes": [_case(answering, "circuit", 5, steps=1), _case(answering, "circuit", 20, steps=1)],
    "ode": [_case(simulating, SIR, 1000), _case(training, SIR, 5), _case(answering, SIR, 2, steps=5)],
    "recursion": [
        _case(answering, "state_space", 100, steps=10),
        _case(training, VOLATILITY, 10),
        _case(answering, "large/gaussian_chain", 10, steps=5),
    ],
    **{
        f"read-{form}": _small_and_large(reading, form, {"xlsx": 5000, "json": 20_000}.get(form, 50_000))
        for form in _WRITERS
    },
    **{f"write-{file}": _small_and_large(writing, file, 20_000) for file in ("summary.csv", "summary.parquet")},
    **{f"write-draws.{form}": _small_and_large(writing, f"draws.{form}", 500) for form in ("npz", "parquet", "nc")},
    "check": [_case(checking, MRI, 10), _case(checking, MRI, 50_000)],
    "field-train": [_case(field_training, (4,), 200), _case(field_training, (28, 28), 3)],
    "field-sample": [_case(field_sampling, (4,), 1000), _case(field_sampling, (28, 28), 16)],
}


def _run(command: Sequence[str]) -> None:
    finished = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stderr.strip().rpartition("\n")[2])


def _timed(call: Callable[[], object]) -> tuple[float | str, str]:
    """CPU seconds and a word on the outcome. A failure costs one cell."""
    try:
        with common.timed() as clock:
            result = call()
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    if not isinstance(result, sccnf.Result):
        return clock.cpu_seconds, ""
    summary = result.summary
    ends = summary["method"].where(summary["verdict"] == "ok", summary["verdict"]).value_counts()
    return clock.cpu_seconds, ", ".join(f"{count:,} {end}" for end, count in ends.items())


def measure(feature: str, make: Callable[[Workshop], Case], shop: Workshop, with_command: bool) -> None:
    """Time one case from Python and from the command line, and print its row."""
    try:
        case = make(shop)
    except Exception as error:
        common.print_row(feature, "could not be set up", "", "", f"{type(error).__name__}: {error}")
        return
    in_python, outcome = _timed(case.call)
    has_command = with_command and case.command
    as_command, failure = _timed(partial(_run, common.command(*case.command))) if has_command else ("", "")
    common.print_row(feature, case.description, in_python, as_command, "; ".join(filter(None, (outcome, failure))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"features, or the starts of their names: {', '.join(FEATURES)}")
    parser.add_argument("--small", action="store_true", help="only the first case of each feature")
    parser.add_argument("--python-only", action="store_true", help="leave out the command line")
    options = parser.parse_args()
    if unknown := [name for name in options.names if not any(feature.startswith(name) for feature in FEATURES)]:
        parser.error(f"no feature starts with {', '.join(unknown)}")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the commands inherit it
    common.begin(argparse.Namespace(threads=1, device="cpu"))
    print("CPU seconds on one core. The first use of a feature from Python pays for its imports.\n")
    common.print_row(*COLUMNS, is_header=True)
    with tempfile.TemporaryDirectory() as folder:
        for feature, cases in FEATURES.items():
            if feature.startswith(tuple(options.names or [""])):
                for make in cases[: 1 if options.small else None]:
                    measure(feature, make, Workshop(Path(folder)), not options.python_only)


if __name__ == "__main__":
    main()
