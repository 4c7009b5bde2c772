"""What the benchmarks share: example models, their designs, and printing."""

import argparse
import os
import platform
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sccnf

Arrays = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--device", default="cpu")
    options.add_argument("--reference", type=Path, default=os.environ.get("SCCNF_REFERENCE"), help="published answers")
    return options


def begin(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore", sccnf.SccnfWarning)
    hardware = torch.cuda.get_device_name() if options.device.startswith("cuda") else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {options.threads} thread(s)\n", flush=True)


def example(name: str, **consts: Any) -> sccnf.Model:
    return sccnf.compile(str(files("sccnf.models") / f"{name}.ppl"), consts)


@dataclass
class Clock:
    seconds: float = 0.0


@contextmanager
def timed() -> Iterator[Clock]:
    clock, started = Clock(), time.perf_counter()
    yield clock
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    clock.seconds = time.perf_counter() - started


def print_row(*cells: object, is_header: bool = False) -> None:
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
