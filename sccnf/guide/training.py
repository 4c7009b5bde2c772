"""Making a guide: calibrate it on simulations, choose its start, and train it."""

import hashlib
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from sccnf.compiler.analysis.plates import DEFAULT_RULES, LayoutRules, plan_layout
from sccnf.compiler.sizes import at_other_sizes
from sccnf.data.designs import Designs
from sccnf.devices import seeded
from sccnf.errors import SccnfError
from sccnf.guide import format_1
from sccnf.guide.budget import Budget as Budget
from sccnf.guide.examples import finite_simulations
from sccnf.guide.network import GuideNetwork
from sccnf.guide.settings import Settings
from sccnf.guide.task import GuideTask
from sccnf.laplace.approximation import fit_laplace
from sccnf.laplace.curvature import Curvature
from sccnf.process_group import current_group
from sccnf.progress import stopwatch
from sccnf.training.checkpoint import Checkpoint
from sccnf.training.loop import History, fit
from sccnf.training.soap import Soap

_RATE = {"shared": 8e-3, "generated": 1.2e-2, "ffjord": 2e-2}
_MAX_GRADIENT_NORM = 5.0
_PILOT_SETS, _PILOT_ELEMENTS = 4096, 4_000_000
_PILOT_NOISE = 64_000_000  # values, which take about a second to draw
_TRIAL_SETS = 192
_MOST_STRAYS = {"staged": 0.12, "ffjord": 0.0}  # a bounded velocity cannot fetch mass from a far mode


@dataclass(frozen=True)
class Trained:
    """``sizes`` is the range of each size that training covered."""

    network: GuideNetwork
    sizes: dict[str, tuple[int, int]]
    history: History
    simulations: int


def train(
    designs: Designs,
    settings: Settings,
    budget: Budget,
    progress: bool,
    checkpoint: Path | None = None,
    resume: bool = False,
) -> Trained:
    """Calibrate a guide on the ``designs``, and train it within the ``budget``."""
    program, started = designs.runtime.example, time.perf_counter()
    if not program.has_density and settings.objective == "backward":
        raise SccnfError("the backward KL needs a density, which a model with `noise` or `observe y = ...` lacks")
    history, simulations, identity = History(), 0, asdict(settings)
    if resume and checkpoint is not None and Checkpoint.format_of(checkpoint) == 1:
        settings, identity = format_1.resumed(settings)
    with seeded(settings.seed, designs.runtime.device):
        with stopwatch("calibrating", progress):
            network = _with_start(designs, settings)
            task, schedule = GuideTask(network, designs), None
            if len(network.indices(designs.largest)):
                instance = designs.runtime.at(designs.largest)
                schedule = budget.schedule(instance, lambda: _shared_score(task))
            if schedule is not None:
                task.hold_out()
        if schedule is not None:
            saving = None
            if checkpoint is not None:
                identity["model or data"] = fingerprint(designs)
                parts = {"guide": network}
                saving = Checkpoint(checkpoint, parts, identity, resume, from_format_1=format_1.renamed_weights)
            if schedule.seconds is not None:  # setting up is part of the budget
                schedule.seconds = max(schedule.seconds / 2, schedule.seconds - (time.perf_counter() - started))
            optimizer = Soap(network.parameters(), _RATE[network.settings.kind])
            history = fit(
                task, optimizer, schedule, max_gradient_norm=_MAX_GRADIENT_NORM, progress=progress, checkpoint=saving
            )
            simulations = sum(current_group().gather(task.simulations))
    ending = "These count as impossible; the prior is not renormalised" if program.has_density else "These are left out"
    designs.warn_of_failures(ending)
    return Trained(network.eval().requires_grad_(False), designs.size_ranges(), history, simulations)


@torch.no_grad()
def _shared_score(task: GuideTask) -> float:
    """The held-out score, the same for all members of a process group."""
    (score,) = current_group().mean(task.score())
    return score


def calibrated(designs: Designs, settings: Settings, rules: LayoutRules = DEFAULT_RULES) -> GuideNetwork:
    """An untrained guide, which equals its start."""
    signature = designs.largest
    instance = designs.runtime.at(signature)
    resized = at_other_sizes(designs.runtime.compilation, instance.program)
    if resized is not None and settings.mask != "faithful":
        raise SccnfError(f"a {settings.mask} mask needs fixed sizes: give them with --set")
    layout = plan_layout(instance.mask, resized, rules)
    network = GuideNetwork(designs.runtime, signature, settings, designs.has_blanks, layout)
    indices, group = network.indices(signature), designs.group_at(signature)
    sets = max(8, min(_PILOT_SETS, _PILOT_ELEMENTS // indices.instance.elements))
    sets = min(sets, max(8, _PILOT_NOISE // max(1, len(instance.graph.noise))))
    u, simulated = finite_simulations(designs, signature, group, sets)
    if not simulated.shape[1] and (group is None or not group.is_observed):
        raise designs.nothing_finite()
    network.preparation.calibrate(indices, u[:, 0], simulated, group)
    return network


def _with_start(designs: Designs, settings: Settings) -> GuideNetwork:
    has_laplace = Curvature.is_affordable(designs.runtime.at(designs.largest))
    if settings.start == "anchor" and not has_laplace:
        raise SccnfError(
            "this model can have no Laplace start (`anchor`): it has no density, or its cliques are too large"
        )
    if settings.start != "auto":
        return calibrated(designs, settings)
    if has_laplace and settings.mask == "faithful":
        network = calibrated(designs, replace(settings, start="anchor"))
        if network.layout.columns or stray_share(network, designs) <= _MOST_STRAYS[settings.flow]:
            return network
    return calibrated(designs, replace(settings, start="least-squares"))


def stray_share(network: GuideNetwork, designs: Designs) -> float:
    """How often the true latents lie near another mode than the Laplace start's.

    A start that hops between modes as the data change is harder to correct than one that spans them.
    """
    signature = designs.largest
    indices, preparation = network.indices(signature), network.preparation
    sets = max(8, min(_TRIAL_SETS, _PILOT_ELEMENTS // indices.instance.work))
    u, data = finite_simulations(designs, signature, designs.group_at(signature), sets)
    if not data.shape[1] or indices.curvature.has_scales:
        return 0.0  # a funnel has one mode, which climbs approach too slowly to meet on
    start, pattern = preparation.laplace(indices, data), indices.curvature
    from_truth = fit_laplace(indices.curvature, data, u, preparation.latents.spread[indices.families], 20)
    distance = start.gaussian(pattern).whiten(from_truth.centre[:, None], pattern.parents)[0][:, 0].square().sum(0)
    # Where the start's climb merely stalled far below, as on a vague prior's wilder draws, no start does better.
    is_rival = from_truth.log_prob - start.log_prob < 100
    return float(((distance > 9 + len(indices)) & is_rival).double().mean())


def fingerprint(designs: Designs) -> str:
    compilation = designs.runtime.compilation
    digest = hashlib.sha256(f"{compilation.source.text} {compilation.mode} {sorted(compilation.given)}".encode())
    for array in (
        *(compilation.given[name] for name in sorted(compilation.given)),
        *(g.data.cpu().numpy() for g in designs.groups),
    ):
        digest.update(array.tobytes())
    return digest.hexdigest()
