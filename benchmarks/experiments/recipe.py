"""How much sooner `ffjord` reaches the symmetric KL that the published training recipe ends at.

The recipe is Hutchinson's estimate, the adjoint of dopri5 at 1e-5, Adam at 0.01 and a batch of 100, with a
reparameterised backward term. It trains the same network on the same engine, from the prior, and is given
our loop's gradient clipping and cool-down, but spends none of its few steps on warming up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor

import sccnf
from benchmarks import common
from benchmarks.experiments import figures
from benchmarks.experiments.divergences import HELD_OUT_SEED, symmetric_kl
from benchmarks.experiments.study import Run, Study, cells, command, median, parser
from sccnf.cnf.solve import Solver
from sccnf.data.designs import Designs
from sccnf.devices import seeded
from sccnf.guide.examples import simulated_examples
from sccnf.guide.ffjord import Ffjord
from sccnf.guide.network import GuideNetwork, log_normal
from sccnf.guide.settings import Settings
from sccnf.guide.training import Trained, calibrated
from sccnf.training.loop import fit
from sccnf.training.schedule import Schedule

MODELS = ("gaussian_tree", "circuit", "state_space")
SHARES = (1 / 40, 1 / 20, 1 / 10)  # of the recipe's time
STARTS = {"prior": ("ours, from the prior", figures.BLUE), "auto": ("ours, default start", figures.GREEN)}
_COLUMNS = ("seconds", "steps", "symmetric KL")
_BATCH, _RATE, _MAX_GRADIENT_NORM = 100, 0.01, 5.0


@dataclass
class PublishedTask:
    """The loss of Weilbach et al. (2020), on a fresh batch of simulations."""

    network: GuideNetwork
    designs: Designs
    score_name: str = "nothing"

    def loss(self, done: float) -> Tensor:
        network = self.network
        examples = simulated_examples(network, self.designs, *self.designs.choose(), _BATCH)
        assert examples.u is not None
        context = network.condition(examples.prepared)
        noise = network.noise(context, 1)
        u, log_det = network.from_noise(noise, context)
        backward = log_normal(noise) - log_det - context.indices.instance.log_joint(u, examples.prepared.data)
        return (backward - network.log_prob(examples.u, context)).mean()

    def score(self) -> float:
        """The recipe spends no time on held-out data."""
        return 0.0


def train_as_published(model: sccnf.Model, schedule: Schedule, seed: int, device: str = "cpu") -> sccnf.Guide:
    """Train `ffjord` by the published recipe: Adam, adjoint dopri5 and Hutchinson's estimator."""
    designs = Designs(model._binder(device).runtime, None)
    with seeded(seed, designs.runtime.device):
        network = calibrated(designs, Settings(flow="ffjord", start="prior", seed=seed))
        assert isinstance(network.flow, Ffjord)
        network.flow.learning_solver = Solver("dopri5", tolerance=1e-5, adjoint=True)
        network.flow.learning_divergence = "hutchinson"
        optimizer = torch.optim.Adam(network.parameters(), _RATE)
        task = PublishedTask(network, designs)
        history = fit(task, optimizer, schedule, max_gradient_norm=_MAX_GRADIENT_NORM, progress=False)
    trained = Trained(network.eval().requires_grad_(False), designs.size_ranges(), history, _BATCH * history.steps)
    return sccnf.Guide(trained)


def compare(study: Study, name: str, seconds: float) -> tuple[list[Run], dict[str, list[list[Run]]]]:
    """The recipe's runs, and for each start ours at each share of its time."""
    model = common.example(name)
    held_out = model.simulate(study.sized(500, 20), seed=HELD_OUT_SEED)

    def measure(guide: sccnf.Guide) -> Run:
        return {"symmetric KL": symmetric_kl(guide, held_out, 4)}

    def published(seed: int) -> Run:
        guide = train_as_published(model, Schedule(seconds, warmup_steps=1), seed, study.options.device)
        return {"seconds": guide.history.seconds, "steps": guide.history.steps} | measure(guide)

    ours = partial(study.over_seeds, name, model, measure, flow="ffjord")
    return (
        [study.once([name, "published", seconds, seed], partial(published, seed)) for seed in study.seeds],
        {start: [ours(start=start, seconds=share * seconds) for share in SHARES] for start in STARTS},
    )


def speed_up(published: Sequence[Run], curve: Sequence[Sequence[Run]]) -> str:
    """By the shortest of our budgets whose median is no worse."""
    for runs in curve:
        if median(runs, "symmetric KL") <= median(published, "symmetric KL"):
            return f"{median(published, 'seconds') / median(runs, 'seconds'):.0f} or more"
    return "not reached"


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--model", choices=MODELS, help="only this one")
    options.add_argument("--seconds", type=float, help="of the recipe (default 40)")
    study = Study("recipe", options.parse_args(arguments))
    names, rows = [study.options.model] if study.options.model else study.sized(MODELS, MODELS[:1]), []
    figure = Figure(figsize=(max(7, 4 * len(names)), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        published, curves = compare(study, name, study.options.seconds or study.sized(40, 0.5))
        figures.band(axes, [published], "seconds", "symmetric KL", figures.ORANGE, ms=6, label="published recipe")
        axes.axhline(median(published, "symmetric KL"), color=figures.ORANGE, linewidth=0.8, linestyle=":")
        shown = [("published recipe", published, "")]
        for start, (label, colour) in STARTS.items():
            figures.band(axes, curves[start], "seconds", "symmetric KL", colour, label=label)
            shown.append((label, curves[start][-1], speed_up(published, curves[start])))
        for label, runs, gain in shown:
            rows.append([name, label, *cells(runs, _COLUMNS, with_spread=["symmetric KL"]), gain])
        axes.set(title=name.replace("_", " "), xlabel="seconds", ylabel="symmetric KL, nats")
        figures.log_axis(axes, "x")
        figures.divergence_axis(axes)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    study.table("Training `ffjord`.", ["model", "training", *_COLUMNS, "times sooner"], rows)
    figures.save(figure, study.path(".png"))


if __name__ == "__main__":
    command(main)
