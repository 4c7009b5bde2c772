"""Forward, backward and symmetric KL, with both flows, on the paper's four models or on your own."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import sccnf
from benchmarks import common
from benchmarks.experiments import figures
from benchmarks.experiments.divergences import HELD_OUT_SEED, Reference, Values
from benchmarks.experiments.study import Run, Study, cells, command, median, parser
from sccnf.cli.model_options import add_constants, model_of
from sccnf.guide.settings import FLOWS

MODELS = ("gaussian_tree", "circuit", "state_space", "circle")
COLOURS = {"forward": figures.ORANGE, "backward": figures.GREEN, "symmetric": figures.BLUE}
MEASURES = ("forward KL", "backward KL", "symmetric KL", "ESS")
STEPS = {"staged": 1200, "ffjord": 400}
SHARES = (1 / 9, 1 / 3, 1)  # of the steps: each point of a curve is a run of its own, cooled down
_PICTURED = 500


@dataclass
class Outcome:
    """One model and flow. ``curves`` has, for each objective and budget, a run for each seed."""

    curves: dict[str, list[list[Run]]]
    forward_in_equal_time: list[Run]
    default: list[Run]

    def finals(self) -> dict[str, list[Run]]:
        finals = {objective: curve[-1] for objective, curve in self.curves.items()}
        return finals | {"forward, equal time": self.forward_in_equal_time, "default": self.default}


@dataclass
class Problem:
    """One model of the experiment, with the checked posteriors that its guides are measured against."""

    study: Study
    name: str
    model: sccnf.Model
    table: str | None

    @cached_property
    def checked(self) -> Run:
        """The reference as it is stored, with more draws of one data set for the picture."""

        def run() -> Run:
            sets, ess, steps = self.study.sized((100, 2000, 1000), (6, _PICTURED, 30))
            simulated = self.model.simulate(sets, seed=HELD_OUT_SEED, data=self.table)
            guide = sccnf.train(self.model, data=self.table, steps=steps, device=self.study.options.device)
            found = Reference.checked(guide, {name: simulated[name] for name in self.model.data_names}, ess, _PICTURED)
            return {
                "data": {name: x.tolist() for name, x in found.data.items()},
                "log_evidence": found.log_evidence.tolist(),
                "draws": {name: x[:, :20].tolist() for name, x in found.draws.items()},
                "picture": self._pair(found.draws),
            }

        return self.study.once([self.name, "reference"], run)

    @cached_property
    def reference(self) -> Reference:
        stored = self.checked
        data, draws = ({k: _tensor(x) for k, x in stored[part].items()} for part in ("data", "draws"))
        return Reference(data, _tensor(stored["log_evidence"]), draws)

    @cached_property
    def pictured(self) -> list[str]:
        """The first two latent elements, in the order of the model file."""
        graph = self.model.graph()
        return [name for name in graph["parents"] if name in graph["latents"]][:2]

    def outcome(self, flow: str) -> Outcome:
        study, reference = self.study, self.reference
        steps = study.options.steps or study.sized(STEPS[flow], 6)

        def measure(guide: sccnf.Guide) -> Run:
            first = guide.sample({name: x[:1] for name, x in reference.data.items()}, _PICTURED, seed=0)
            return reference.compare(guide, study.sized(50, 10)) | {"picture": self._pair(first)}

        def runs(**settings: Any) -> list[Run]:
            return study.over_seeds(self.name, self.model, measure, self.table, flow=flow, **settings)

        budgets = [max(1, round(share * steps)) for share in study.sized(SHARES, SHARES[1:])]
        curves = {x: [runs(objective=x, start="prior", steps=budget) for budget in budgets] for x in COLOURS}
        seconds = median(curves["symmetric"][-1], "seconds")
        return Outcome(curves, runs(objective="forward", start="prior", seconds=seconds), runs(steps=steps))

    def _pair(self, draws: Values) -> list[list[float]]:
        """The first data set's draws of the pictured elements."""
        columns = []
        for element in self.pictured:
            name, _, index = element.rstrip("]").partition("[")
            place = tuple(int(k) for k in index.split(",") if k)
            columns.append(draws[name][0].movedim(0, -1)[place].tolist())
        return columns


def _tensor(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def draw_curves(outcomes: dict[str, Outcome], flow: str) -> Figure:
    """A column for each measure; for each model, a row against simulations and a row against seconds."""
    figure = Figure(figsize=(12, 0.6 + 3.5 * len(outcomes)), layout="constrained")
    grid = figure.subplots(2 * len(outcomes), len(MEASURES), squeeze=False, sharex="row")
    for (name, outcome), rows in zip(outcomes.items(), grid.reshape(len(outcomes), 2, -1), strict=True):
        for row, cost in zip(rows, ("simulations", "seconds"), strict=True):
            row[0].set_ylabel(name.replace("_", " "), fontweight="bold")
            for axes, measure in zip(row, MEASURES, strict=True):
                for objective, curve in outcome.curves.items():
                    figures.band(axes, curve, cost, measure, COLOURS[objective], label=objective)
                label = "symmetric, default start"
                figures.band(axes, [outcome.default], cost, measure, "black", marker="*", ms=8, ls="", label=label)
                figures.log_axis(axes, "x")
                axes.set_xlabel(cost, labelpad=0)
                if measure == "ESS":
                    axes.set_ylim(0, 1.05)
                else:
                    figures.divergence_axis(axes)
    for axes, measure in zip(grid[0], MEASURES, strict=True):
        axes.set_title("ESS, share of the draws" if measure == "ESS" else f"{measure}, nats")
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False, title=f"{flow} flow, trained by")
    return figure


def draw_posteriors(problems: Sequence[Problem], outcomes: dict[str, dict[str, Outcome]]) -> Figure:
    """The figure: for each model, the checked posterior beside that of each flow and objective."""
    columns = 1 + len(COLOURS) * len(outcomes)
    figure = Figure(figsize=(1.75 * columns + 0.5, 1.85 * len(problems) + 0.5), layout="constrained")
    grid = figure.subplots(len(problems), columns, squeeze=False, sharex="row", sharey="row")
    for problem, row in zip(problems, grid, strict=True):
        panels = [("checked\nposterior", "black", problem.checked["picture"])]
        for flow, by_model in outcomes.items():
            curves = by_model[problem.name].curves
            panels += [(f"{flow}\n{x}", COLOURS[x], curves[x][-1][0]["picture"]) for x in COLOURS]
        for axes, (title, colour, draws) in zip(row, panels, strict=True):
            if len(draws) == 2:
                axes.scatter(*draws, s=2, color=colour, alpha=0.6, linewidths=0)
            else:
                axes.hist(draws[0], 30, color=colour)
            axes.set_title(title if problem is problems[0] else "", fontsize=11)
            axes.set_xlabel(problem.pictured[0], labelpad=0)
            axes.tick_params(labelsize=7)
        for set_limits, exact in zip((row[0].set_xlim, row[0].set_ylim), problem.checked["picture"], strict=False):
            low, high = np.quantile(exact, [0.005, 0.995])
            set_limits(low - 0.4 * (high - low), high + 0.4 * (high - low))
        row[0].set_ylabel("\n".join([problem.name.replace("_", " "), *problem.pictured[1:]]))
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("models", nargs="*", metavar="MODEL.ppl", help="in place of the paper's; fix sizes by --set")
    options.add_argument("--data", metavar="TABLE", help="inputs and blanks that the model leaves open")
    options.add_argument("--flow", choices=FLOWS, help="only this one")
    options.add_argument("--steps", type=int, help="of the longest runs")
    add_constants(options)
    chosen = options.parse_args(arguments)
    models = {Path(x).stem: model_of(argparse.Namespace(**vars(chosen), model=x)) for x in chosen.models}
    study = Study("objectives", chosen)
    models = models or {name: common.example(name) for name in study.sized(MODELS, MODELS[:1])}
    problems = [Problem(study, name, model, chosen.data) for name, model in models.items()]

    outcomes: dict[str, dict[str, Outcome]] = {}
    flows = [chosen.flow] if chosen.flow else FLOWS[::-1]
    for flow in flows:
        outcomes = {flow: {problem.name: problem.outcome(flow) for problem in problems}} | outcomes
        columns = ["steps", "seconds", *MEASURES[:3], "untrimmed", "ESS"]
        rows = [
            [name, how, *cells(runs, columns, with_spread=MEASURES[2:])]
            for name, outcome in outcomes[flow].items()
            for how, runs in outcome.finals().items()
        ]
        study.table(f"The {flow} flow.", ["model", "training", *columns], rows)
        figures.save(draw_curves(outcomes[flow], flow), study.path(f"-{flow}.png"))
    print("Held-out data sets:", ", ".join(f"{x.name} {len(x.reference.log_evidence)}" for x in problems))
    figures.save(draw_posteriors(problems, outcomes), study.path("-posteriors.png"))


if __name__ == "__main__":
    command(main)
