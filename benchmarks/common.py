"""What the benchmarks share: example models, their designs, and printing."""

import argparse
import os
import platform
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import sccnf

Arrays = dict[str, Any]
MODELS = Path(__file__).parent / "models"


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--device", default="cpu")
    options.add_argument("--reference", type=Path, default=os.environ.get("SCCNF_REFERENCE"), help="published answers")
    return options


def begin(options: argparse.Namespace) -> None:
    """Set the number of threads, and print the hardware."""
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore", sccnf.SccnfWarning)
    hardware = torch.cuda.get_device_name() if options.device.startswith("cuda") else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {options.threads} thread(s)\n", flush=True)


def model_path(name: str) -> Path:
    """The file of an example model, or of one named `folder/name` among the benchmarks' own."""
    return (MODELS if "/" in name else Path(str(files("sccnf.models")))) / f"{name}.ppl"


def example(name: str, **consts: Any) -> sccnf.Model:
    """Compile an example model by its name."""
    return sccnf.compile(model_path(name), consts)


@dataclass
class Clock:
    """The wall time and the processor time of a ``timed`` block."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0


def cpu_time() -> float:
    """Of this process and of the children that it has waited for."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


@contextmanager
def timed() -> Iterator[Clock]:
    """Time a block, including the GPU work that it queued. The clock is filled in at its end."""
    clock, started, cpu_started = Clock(), time.perf_counter(), cpu_time()
    yield clock
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    clock.seconds, clock.cpu_seconds = time.perf_counter() - started, cpu_time() - cpu_started


def print_row(*cells: object, is_header: bool = False) -> None:
    """Print one row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
    if is_header:
        print("|---" * len(cells) + "|")


def designs(name: str, count: int, seed: int) -> Sequence[Mapping[str, Any]] | None:
    """Sizes, inputs and blanks as studies of this kind have them; ``None`` for a model that needs none."""
    rng = np.random.default_rng(seed)

    def dose_response() -> Arrays:
        x = np.repeat(np.log10(rng.choice([1e-5, 3e-5]) / 3.0 ** np.arange(10)), 2)
        return {"x": x.round(3), "y": np.where(rng.random(20) < rng.uniform(0, 0.1), np.nan, 1.0)}

    def pharmacokinetics() -> Arrays:
        planned = np.sort(rng.choice([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24], rng.integers(3, 11), replace=False))
        time = (planned * rng.uniform(0.9, 1.1, len(planned))).round(2)
        return {"dose": rng.choice([100, 200, 400]), "weight": rng.integers(45, 121), "time": time}

    def psychometric() -> Arrays:
        levels = rng.integers(5, 10)
        return {"x": np.sort(rng.uniform(-2.5, 0, levels)).round(2), "n": rng.integers(10, 61, levels)}

    def radial_velocity() -> Arrays:
        nights = rng.uniform(0, 1000, 400)
        t = np.sort(nights[(nights + rng.uniform(0, 365)) % 365.25 < 240][: rng.integers(6, 41)])
        return {"t": t.round(3), "d": rng.uniform(1, 5, len(t)).round(1)}

    makers = {maker.__name__: maker for maker in (dose_response, pharmacokinetics, psychometric, radial_velocity)}
    return [makers[name]() for _ in range(count)] if name in makers else None


def simulated(model: sccnf.Model, name: str, count: int, seed: int) -> Arrays:
    """Data sets with their true latents, on designs of their own."""
    return model.simulate(count, seed=seed, data=designs(name, max(count, 64) if count < 5000 else 5000, seed))


def wide_frame(arrays: Mapping[str, Any], first_id: int = 0) -> pd.DataFrame:
    """One row for each data set, with an id and a column for each element."""
    columns = {"id": first_id + np.arange(len(next(iter(arrays.values()))))}
    for name, values in arrays.items():
        array = np.asarray(values)
        for index in np.ndindex(array.shape[1:]):
            columns[f"{name}[{','.join(map(str, index))}]" if index else name] = array[(slice(None), *index)]
    return pd.DataFrame(columns)


def data_of(model: sccnf.Model, values: Mapping[str, Any]) -> Arrays:
    """The inputs and observations among simulated values."""
    return {name: np.asarray(values[name]) for name in model.data_names}


def command(*arguments: object) -> list[str]:
    """The `sccnf` command, in this interpreter."""
    return [sys.executable, "-m", "sccnf", *map(str, arguments)]


def train_for(name: str, **budget: Any) -> sccnf.Guide:
    """A guide for an example model, trained on simulated designs if it needs any."""
    model = example(name)
    table = None if designs(name, 1, 0) is None else data_of(model, simulated(model, name, 2000, seed=0))
    return sccnf.train(model, data=table, **budget)
