"""What the experiments share: their options, the data, fields that are trained once, and tables."""

import argparse
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sccnf.devices import choose_device
from sccnf.errors import SccnfError
from sccnf.fields import Evaluation, FeatureNetwork, Field, Sampler, train_field
from sccnf.fields.data import Dataset, load_dataset
from sccnf.fields.features import train_classifier
from sccnf.fields.units import Units

EXTRA_DIMS = (16, 128, 2048, math.inf)
_SMALL = {"preset": "small", "steps": 1500, "samples": 1000}
_FULL = {"preset": "cifar10", "steps": 200_000_000 // 512, "samples": 50_000}  # as published


@dataclass(frozen=True)
class Study:
    """The options, data and trained fields that the experiments share."""

    data: str | None
    labels: str | None
    preset: str
    steps: int
    samples: int
    seed: int
    device: str
    out: Path

    @cached_property
    def images(self) -> Dataset:
        if self.data is not None:
            return load_dataset(self.data, self.labels)
        if not (reference := os.environ.get("SCCNF_REFERENCE")):
            raise SccnfError("give --data, or set SCCNF_REFERENCE to a folder that holds mnist/")
        folder = Path(reference, "mnist")
        return load_dataset(folder / "t10k-images-idx3-ubyte.gz", folder / "t10k-labels-idx1-ubyte.gz")

    def part(self, held_out: bool) -> Dataset:
        """Every tenth image, which no field is trained on, or all the others."""
        values, labels = self.images.values, self.images.labels
        rows = [row for row in range(len(values)) if (row % 10 == 0) == held_out]
        return Dataset(self.images.source, values[rows], None if labels is None else labels[rows])

    @cached_property
    def judge(self) -> FeatureNetwork:
        return train_classifier(self.images, Units.of(self.images), choose_device(self.device))

    def field(self, method: str = "pfgm++", **options: Any) -> Field:
        """Train a field on the images, unless it is in ``out`` already. An unfinished run is resumed."""
        defaults: dict[str, Any] = {"conditional": False, "preset": self.preset, "steps": self.steps, "seed": self.seed}
        options = defaults | ({"D": 128} if method == "pfgm++" else {}) | options
        key = hashlib.sha256(repr(sorted(options.items())).encode() + self.images.values.tobytes())
        path = self.out / f"{method}-{key.hexdigest()[:12]}.sccnf"
        if path.exists():
            return Field.load(path, self.device)
        return train_field(self.part(False), method=method, output=path, resume=True, device=self.device, **options)

    def evaluate(self, field: Field, sampler: str | Sampler = "ipndm", samples: int | None = None) -> Evaluation:
        return field.evaluate(
            self.images, n=samples or self.samples, features=self.judge, sampler=sampler, seed=self.seed
        )


def run(*experiments: Callable[[Study], None]) -> None:
    parser = argparse.ArgumentParser(description=experiments[0].__doc__ if len(experiments) == 1 else None)
    parser.add_argument("--full", action="store_true", help="the published scale, which takes GPU-days a field")
    parser.add_argument("--data", help="images to use (default: the MNIST test set under $SCCNF_REFERENCE)")
    parser.add_argument("--labels", help="their classes")
    parser.add_argument("--preset", help="the size of the networks")
    parser.add_argument("--steps", type=int, help="of training, for each field")
    parser.add_argument("--samples", type=int, help="for each figure")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out/fields"), help="for fields and pictures")
    options = vars(parser.parse_args())
    for name, value in (_FULL if options.pop("full") else _SMALL).items():
        options[name] = value if options[name] is None else options[name]
    study = Study(**options)
    study.out.mkdir(parents=True, exist_ok=True)
    try:
        for experiment in experiments:
            print(f"\n{experiment.__doc__}\n", flush=True)
            experiment(study)
    except SccnfError as error:
        raise SystemExit(error.report()) from error


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time."""

    def show(cells: Sequence[object]) -> None:
        texts = (
            format(cell, ".3g" if abs(cell) < 100 else ".0f") if isinstance(cell, float) else str(cell)
            for cell in cells
        )
        print("|", " | ".join(texts), "|", flush=True)

    show(header)
    show(["---"] * len(header))
    for row in rows:
        show(row)
