"""The tasks of Lueckmann et al. (2021), scored by C2ST against their reference draws; 0.5 is perfect.

The score is the 5-fold cross-validated accuracy of a classifier with two ReLU layers of 10 × dimension.
"""

import json
import multiprocessing
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier

import sccnf
from benchmarks import common

MODELS = Path(__file__).parent / "models" / "sbibm"
UNCORRECTED = 2  # of the five observations are also scored without correction


def c2st(reference: Any, draws: Any) -> float:
    """The classifier two-sample test: cross-validated accuracy in telling ``draws`` from the ``reference``."""
    if np.isnan(draws).any():
        return float("nan")
    points = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    labels, width = np.repeat([0, 1], [len(reference), len(draws)]), 10 * points.shape[1]
    classifier = MLPClassifier((width, width), max_iter=10_000, random_state=1)
    return float(
        cross_val_score(classifier, points.astype(np.float32), labels, cv=KFold(5, shuffle=True, random_state=1)).mean()
    )


def solve(name: str, folder: Path, seconds: float) -> tuple[list[Any], tuple[object, ...]]:
    """Checked and uncorrected draws. So many are asked for that few repeat, as repeats inflate the score."""
    torch.set_num_threads(1)
    constants = folder / "constants.json"
    model = sccnf.compile(MODELS / f"{name}.ppl", json.loads(constants.read_text()) if constants.exists() else None)
    guide = sccnf.train(model, seconds=seconds)
    with common.timed() as clock:
        checked = guide.infer(folder / "observations.csv", ess=100_000)
    raw = guide.infer(folder / "observations.csv", ess=10_000, raw=True)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in checked.verdicts.items())
    return [checked.draws["theta"][:, :10_000], raw.draws["theta"][:UNCORRECTED]], (
        f"{guide.simulations:,}",
        clock.seconds,
        verdicts,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in MODELS.glob("*.ppl")))
    parser.add_argument("--seconds", type=float, default=30, help="of training, on one core")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    common.begin(options)
    common.print_row(
        "task", "checked", "its worst", "flow alone", "simulations", "seconds to answer", "verdicts", is_header=True
    )
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        folders = {name: options.reference / "sbibm" / name for name in options.names}
        solving = {name: pool.submit(solve, name, folder, options.seconds) for name, folder in folders.items()}
        scoring: dict[str, list[list[Future[float]]]] = {}
        for name, folder in folders.items():
            reference = np.load(folder / "posterior.npz")["theta"]
            scoring[name] = [
                [pool.submit(c2st, *pair) for pair in zip(reference, draws, strict=False)]
                for draws in solving[name].result()[0]
            ]
        for name, futures in scoring.items():
            checked, raw = (np.array([future.result() for future in group]) for group in futures)
            common.print_row(
                name, *(f"{x:.3f}" for x in (checked.mean(), checked.max(), raw.mean())), *solving[name].result()[1]
            )


if __name__ == "__main__":
    main()
