"""Do sampler paths keep to the norms seen in training, and does it matter if they do not?"""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.fields.study import Study, run, table
from sccnf.devices import seeded
from sccnf.fields import Field, Sampler
from sccnf.fields.sampling import decode, draw_latents

_PATHS = 256


def norm_against_sigma(study: Study) -> None:
    """Weak networks (preset tiny). Off the band: states outside the central 99% of perturbed data's norms."""
    cases = [
        ("VE, Euler", "ve", "euler"),
        ("VE, Euler with corrector", "ve", "langevin"),
        ("PFGM, Euler", "pfgm", "euler"),
    ]
    figure = Figure(figsize=(10, 3), layout="constrained")
    rows = []
    for axes, (name, method, sampler_name) in zip(figure.subplots(1, 3, sharey=True), cases, strict=True):
        field = study.field(method, preset="tiny")
        for steps in (10, 100):
            sampler = Sampler(sampler_name, steps)
            levels, seen, sampled = _norms(study, field, sampler)
            low, high = np.quantile(seen, [0.005, 0.995], axis=1, keepdims=True)
            result = study.evaluate(field, sampler)
            off = ((sampled < low) | (sampled > high)).mean()
            rows.append([name, steps, result.evaluations, f"{off:.1%}", result.frechet_distance])
        _plot(axes, name, levels, seen, sampled)
    figure.axes[0].set_ylabel("|x| / √(N (0.25 + σ²))")
    figure.axes[0].legend()
    figure.savefig(study.out / "field-norms.png", dpi=80)
    table(["sampler", "steps", "evaluations", "off the band", "Fréchet distance"], rows)


@torch.no_grad()
def _norms(study: Study, field: Field, sampler: Sampler) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The grid, and at each of its levels the norms of perturbed data and of the sampler's states."""
    design, flow = field.design, field.design.flow(field.network)
    y = design.units.to_model(study.part(held_out=True))[:1000].to(field.device)
    levels, seen, sampled = [], [], []

    def watch(level: float, x: Tensor) -> None:
        typical = (design.units.dims * (0.25 + level**2)) ** 0.5
        levels.append(level)
        seen.append((y + level * flow.kernel.noise(y)).flatten(1).norm(dim=1).cpu() / typical)
        sampled.append(x.flatten(1).norm(dim=1).cpu() / typical)

    with seeded(study.seed, field.device):
        latents = draw_latents(flow, y[:_PATHS], sampler)
        decode(flow, latents, latents.new_zeros(len(latents), design.conditions), sampler, watch)
    return np.array(levels), torch.stack(seen).numpy(), torch.stack(sampled).numpy()


def _plot(axes: Axes, title: str, levels: np.ndarray, seen: np.ndarray, sampled: np.ndarray) -> None:
    low, high = np.quantile(seen, [0.05, 0.95], axis=1)
    axes.fill_between(levels, low, high, alpha=0.3, label="perturbed data, 5% to 95%")
    lines = axes.plot(levels, np.quantile(sampled, [0.05, 0.5, 0.95], axis=1).T, color="C1")
    lines[0].set_label("sampler, 5%, 50%, 95%")
    axes.set(title=title, xscale="log", yscale="log", xlabel="σ, or z")


if __name__ == "__main__":
    run(norm_against_sigma)
