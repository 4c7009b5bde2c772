"""Inverting a generator of digits: reconstructions, and completions with half of the pixels missing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import sccnf
from benchmarks import common
from benchmarks.experiments import figures
from benchmarks.experiments.digits import SIDE, load_digits
from benchmarks.experiments.divergences import HELD_OUT_SEED, over_sets, own_log_weights, symmetric_kl
from benchmarks.experiments.generator import SOURCE, trained_constants
from benchmarks.experiments.study import Run, Study, cells, command, parser

GUIDES: dict[str, dict[str, Any]] = {
    "faithful": {"start": "prior"},
    "dense": {"start": "prior", "mask": "dense"},
    "default": {},
}
VIEWS = ("whole", "lower half missing", "random half missing")
_PICTURED = 16
_COLUMNS = ("symmetric KL", "ELBO", *VIEWS, "parameters", "ms a step", "draws a second")


def views_of(digits: Tensor) -> dict[str, Tensor]:
    """The digits whole, without their lower half, and without a random half of their pixels."""
    lower = (torch.arange(SIDE) >= SIDE // 2)[:, None]
    scattered = torch.rand(digits.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return dict(zip(VIEWS, (digits, *(digits.masked_fill(x, torch.nan) for x in (lower, scattered))), strict=True))


def pixel_error(guesses: Tensor, digits: Tensor, seen: Tensor) -> float:
    """Root mean square, over the missing pixels if there are any."""
    squares = (guesses - digits).square()
    return float((squares[seen.isnan()] if seen.isnan().any() else squares).mean().sqrt())


def draw(model: sccnf.Model, digits: Tensor, run: Run) -> Figure:
    """The figure: the inverse graph above the reconstructions and completions."""
    figure = Figure(figsize=(11, 6.8), layout="constrained")
    upper, lower = figure.subplots(2, 1, height_ratios=(2, 5))
    figures.draw_inverse(upper, model.graph())
    views, pictures = views_of(digits), run["pictures"]
    rows = {
        "held-out digit": views[VIEWS[0]],
        "reconstruction": pictures[VIEWS[0]]["mean"],
        VIEWS[2]: views[VIEWS[2]],
        "completion": pictures[VIEWS[2]]["mean"],
        VIEWS[1]: views[VIEWS[1]],
        "completion ": pictures[VIEWS[1]]["mean"],
        "one draw of it": pictures[VIEWS[1]]["draw"],
    }
    figures.picture_rows(lower, {name: np.asarray(x)[:_PICTURED] for name, x in rows.items()})
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--seconds", type=float, help="of training, for each guide (default 50)")
    study = Study("mnist", options.parse_args(arguments))
    training, held_out = load_digits(study)
    model = sccnf.compile(SOURCE, dict(np.load(trained_constants(study, training))))
    digits = held_out[:: study.sized(10, 10)]
    views, simulated = views_of(digits), model.simulate(len(digits), seed=HELD_OUT_SEED)
    table = {"image": torch.cat(list(views_of(training[:: study.sized(9, 60)]).values()))}

    def measure(guide: sccnf.Guide) -> Run:
        run: Run = {"pictures": {}, "parameters": guide.parameter_count}
        for view, seen in views.items():
            with common.timed() as clock:
                draws = guide.sample({"image": seen}, study.sized(32, 2), seed=0)["clean"].cpu()
            run[view], run["draws a second"] = (
                pixel_error(draws.mean(1), digits, seen),
                draws[..., 0, 0].numel() / clock.seconds,
            )
            shown = {"mean": draws.mean(1), "draw": draws[:, 0]}
            run["pictures"][view] = {name: x[:_PICTURED].round(decimals=2).tolist() for name, x in shown.items()}
        elbo = over_sets(own_log_weights(guide, {"image": digits}, 2).mean(1))
        return run | {"symmetric KL": symmetric_kl(guide, simulated, 2), "ELBO": elbo, "start": guide.settings.start}

    seconds = study.options.seconds or study.sized(50, 0.05)
    runs = {name: study.over_seeds("digits", model, measure, table, seconds=seconds, **x) for name, x in GUIDES.items()}
    rows = [[name, *cells(runs[name], _COLUMNS, with_spread=_COLUMNS[:2])] for name in GUIDES]
    blind = (f"{pixel_error(training.mean(0), digits, seen):.2g}" for seen in views.values())
    rows.append(["the mean digit", "", "", *blind, "", "", ""])
    title = f"{len(digits)} held-out digits, after {seconds:g} s of training. Under each view, the error of a pixel."
    study.table(title, ["guide", *_COLUMNS], rows)
    figures.save(draw(model, digits, runs["default"][0]), study.path(".png"))


if __name__ == "__main__":
    command(main)
