"""The faithful mask against a dense one, a random one and plain FFJORD; then depth and augmentation."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.figure import Figure

import sccnf
from benchmarks import common
from benchmarks.experiments import figures
from benchmarks.experiments.divergences import HELD_OUT_SEED, symmetric_kl
from benchmarks.experiments.study import Run, Study, cells, command, parser

HIERARCHY = """
const groups
mean ~ Normal(0, 1)
for j in range(groups) {
  effect[j] ~ Normal(mean, 1)
  response[j] ~ Normal(effect[j] + sin(2 * effect[j]) / 2, 0.5)
  observe y[j] ~ Normal(response[j], 0.5)
}
"""
GROUPS = (2, 8, 32, 128)
SECONDS = {"staged": 3.0, "ffjord": 5.0}
MASKS = {
    "faithful": figures.BLUE,
    "dense": figures.ORANGE,
    "random": figures.GREEN,
    "none": figures.PURPLE,
    "default": "black",
}
CIRCLE: tuple[dict[str, Any], ...] = (
    {"depth": 1},
    {"depth": 2},
    {"depth": 4},
    {"depth": 2, "augment": 1},
    {"depth": 2, "augment": 2},
    {"depth": 2, "mask": "none"},
)
_LARGEST_DENSE_FFJORD = 32  # groups; its weights grow with their square, and a step then takes seconds
_COSTS = ("parameters", "evaluations", "ms a step")
_TITLES = {
    "symmetric KL": "symmetric KL, nats",
    "evaluations": "solver evaluations",
    "ms a step": "milliseconds a step",
}

Curves = dict[str, list[list[Run]]]


def measurer(study: Study, model: sccnf.Model) -> Callable[[sccnf.Guide], Run]:
    """A function that gives a guide's size and its symmetric KL on held-out simulations."""
    held_out, latents = model.simulate(study.sized(100, 5), seed=HELD_OUT_SEED), len(model.graph()["latents"])

    def measure(guide: sccnf.Guide) -> Run:
        return {"symmetric KL": symmetric_kl(guide, held_out, 2), "latents": latents} | size_of(guide)

    return measure


def size_of(guide: sccnf.Guide) -> Run:
    """The guide's number of parameters, and its solver's evaluations."""
    return {"parameters": guide.parameter_count, "evaluations": guide.solver_evaluations}


def masks_of(flow: str) -> dict[str, dict[str, str]]:
    """The settings for each mask that a flow can take, by name."""
    masks = [mask for mask in MASKS if mask != "default" and (flow == "ffjord" or mask != "none")]
    return {mask: {"mask": mask, "start": "prior"} for mask in masks} | {"default": {}}


def growing(study: Study, flow: str) -> Curves:
    """For each mask and size, runs of equal time."""
    curves: Curves = {mask: [] for mask in masks_of(flow)}
    for groups in study.sized(GROUPS, (1, 2)):
        model = sccnf.compile_source(HIERARCHY, {"groups": groups})
        measure, seconds = measurer(study, model), study.sized(SECONDS[flow], 0.02)
        for mask, settings in masks_of(flow).items():
            if (flow, mask) != ("ffjord", "dense") or groups <= _LARGEST_DENSE_FFJORD:
                runs = study.over_seeds(f"{groups} groups", model, measure, flow=flow, seconds=seconds, **settings)
                curves[mask].append(runs)
    return curves


def at_equal_steps(study: Study) -> None:
    """Compare masks and depths after the same number of steps."""
    model = sccnf.compile_source(HIERARCHY, {"groups": study.sized(GROUPS[1], 1)})
    measure, columns, rows = measurer(study, model), ["steps", "symmetric KL", *_COSTS], []
    for flow, steps in (("staged", 400), ("ffjord", 120)):
        variants: list[dict[str, Any]] = [{"mask": mask, "depth": 2} for mask in masks_of(flow) if mask != "default"]
        for variant in [*variants, *({"mask": "faithful", "depth": depth} for depth in (1, 4))]:
            settings = {"flow": flow, "start": "prior", "steps": study.sized(steps, 2), **variant}
            runs = study.over_seeds("equal steps", model, measure, **settings)
            rows.append([flow, *variant.values(), *cells(runs, columns, with_spread=["symmetric KL"])])
    study.table(f"Equal steps, {len(model.graph()['latents'])} latents.", ["flow", "mask", "depth", *columns], rows)


def on_the_circle(study: Study) -> None:
    """An augmented flow has no density of the latents alone, so these are judged by their weights."""
    model = common.example("circle")
    held_out = {"y": model.simulate(study.sized(40, 2), seed=HELD_OUT_SEED)["y"]}

    def measure(guide: sccnf.Guide) -> Run:
        summary = guide.infer(held_out, raw=True, ess=200, draws=False).summary
        return {"score": guide.history.records[-1].score, "ESS": summary["ess"].fillna(0).mean() / 200} | size_of(guide)

    columns, rows = ["steps", "score", "ESS", *_COSTS], []
    for variant in CIRCLE:
        settings = {"mask": "faithful", "depth": 2, "augment": 0} | variant
        runs = study.over_seeds(
            "circle", model, measure, flow="ffjord", start="prior", steps=study.sized(350, 2), **settings
        )
        rows.append([*settings.values(), *cells(runs, columns, with_spread=["score", "ESS"])])
    study.table("`ffjord` on the circle.", ["mask", "depth", "augment", *columns], rows)


def draw(by_flow: dict[str, Curves]) -> Figure:
    """The figure: for each flow and mask, the symmetric KL and the costs."""
    figure = Figure(figsize=(12, 5.8), layout="constrained")
    grid, measures = figure.subplots(len(by_flow), 4), ("symmetric KL", "ms a step", "parameters", "evaluations")
    for (flow, curves), row in zip(by_flow.items(), grid, strict=True):
        row[0].set_ylabel(f"{flow}, {SECONDS[flow]:g} s of training", fontweight="bold")
        for axes, measure in zip(row, measures, strict=True):
            if (flow, measure) == ("staged", "evaluations"):
                axes.set_axis_off()
                continue
            for mask, curve in curves.items():
                label = {"none": "none: plain FFJORD", "default": "faithful, default start"}.get(mask, mask)
                style = ":" if mask == "default" else "-"
                figures.band(axes, curve, "latents", measure, MASKS[mask], label=label, ls=style)
            axes.set(title=_TITLES.get(measure, measure), xlabel="latents")
            figures.log_axis(axes, "x")
            figures.divergence_axis(axes)
    grid[0, -1].legend(*grid[1, 0].get_legend_handles_labels(), loc="center", frameon=False, title="mask")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study("sparsity", parser(__doc__).parse_args(arguments))
    by_flow, columns = {flow: growing(study, flow) for flow in SECONDS}, ["seconds", "symmetric KL", *_COSTS]
    for flow, curves in by_flow.items():
        rows = [(runs[0]["latents"], mask, runs) for mask, curve in curves.items() for runs in curve]
        rows.sort(key=lambda row: row[0])
        lines = [[latents, mask, *cells(runs, columns, with_spread=["symmetric KL"])] for latents, mask, runs in rows]
        study.table(f"The {flow} flow at equal time.", ["latents", "mask", *columns], lines)
    figures.save(draw(by_flow), study.path(".png"))
    at_equal_steps(study)
    on_the_circle(study)


if __name__ == "__main__":
    command(main)
