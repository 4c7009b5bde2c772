"""Does any `ok` answer for a circular orbit lose an alias of the period? A dense grid gives the truth.

Given the period and the jitter, the velocities are linear in the offset and in K cos M0 and K sin M0. Those
three are integrated out by importance sampling from their Gaussian conditional, and the rest on the grid.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal

import sccnf
from benchmarks import common

HEAVY = 0.02
_GAP = 0.5 / 1000  # cycles a day: aliases are at least about one cycle in the whole study apart
_OFFSET_SD, _AMPLITUDE_SD, _DRAWS = 30.0, 60.0, 48


def log_masses(t: Tensor, d: Tensor, y: Tensor, frequencies: Tensor) -> Tensor:
    """The posterior's density in frequency, up to a constant."""
    jitters = torch.linspace(-2.8, 4.6, 19, dtype=torch.float64)
    weights = 1 / (d**2 + (2 * jitters[:, None]).exp())
    precision = torch.tensor([_OFFSET_SD, _AMPLITUDE_SD, _AMPLITUDE_SD], dtype=torch.float64) ** -2
    noise, parts = torch.randn(3, _DRAWS, dtype=torch.float64), []
    for chunk in frequencies.split(2000):
        phase = 2 * math.pi * chunk[:, None] * t
        design = torch.stack([torch.ones_like(phase), phase.cos(), phase.sin()], 1)
        root = torch.linalg.cholesky(torch.einsum("fan,fbn,jn->fjab", design, design, weights) + precision.diag())
        half = torch.linalg.solve_triangular(
            root, torch.einsum("fan,jn->fja", design, weights * y)[..., None], upper=False
        )
        gaussian = 0.5 * (half.square().sum((2, 3)) + (weights.log() - weights * y**2).sum(1)) - root.diagonal(
            0, 2, 3
        ).log().sum(2)
        k = torch.linalg.solve_triangular(root.mT, half + noise, upper=True)[:, :, 1:].norm(dim=2)
        correction = (LogNormal(math.log(15), 1).log_prob(k) - k.log() + 0.5 * (k / _AMPLITUDE_SD) ** 2).logsumexp(-1)
        parts.append((gaussian + correction + Normal(math.log(2), 0.7).log_prob(jitters)).logsumexp(1) - chunk.log())
    return torch.cat(parts)


def grid_posterior(t: Tensor, d: Tensor, y: Tensor) -> tuple[Any, Any]:
    """Frequencies and their masses: 25,000 cells, with each that may matter cut into 25."""
    width = (0.5 - 0.001) / 25_000
    coarse = 0.001 + width * (torch.arange(25_000, dtype=torch.float64) + 0.5)
    heights = log_masses(t, d, y, coarse)
    matters = heights >= heights.topk(1000).values[-1]
    fine = (coarse[matters, None] + width * torch.linspace(-0.48, 0.48, 25)).flatten()
    frequencies, order = torch.cat([coarse[~matters], fine]).sort()
    masses = torch.cat([heights[~matters], log_masses(t, d, y, fine) - math.log(25)])[order].softmax(0)
    return frequencies.numpy(), masses.numpy()


def compare(frequencies: Any, masses: Any, drawn: Any) -> tuple[int, int, float]:
    """Heavy aliases, those that got under a quarter of their mass, and the worst error of a mass."""
    masses = masses.copy()
    heavy = lost = 0
    worst = 0.0
    while True:
        cumulative = np.concatenate([[0], masses.cumsum()])
        held = (
            cumulative[np.searchsorted(frequencies, frequencies + _GAP)]
            - cumulative[np.searchsorted(frequencies, frequencies - _GAP)]
        )
        if held.max() <= HEAVY:
            return heavy, lost, worst
        centre = frequencies[held.argmax()]
        is_near = np.abs(drawn - centre) < _GAP
        heavy, lost, worst = (
            heavy + 1,
            lost + (is_near.mean() < held.max() / 4),
            max(worst, abs(is_near.mean() - held.max())),
        )
        masses[np.abs(frequencies - centre) < _GAP], drawn = 0, np.where(is_near, np.inf, drawn)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    common.begin(options)
    model = common.example("radial_velocity", eccentric=0)
    values = common.simulated(model, "radial_velocity", options.rows, options.seed)
    with common.timed() as clock:
        result = sccnf.infer(model, values, ess=1000, seconds=20, device=options.device)
    found = []
    for row in np.flatnonzero(result.summary["verdict"] == "ok"):
        t, d, y = (values[name][row, : int(values["N"][row])] for name in "tdy")
        found.append((*compare(*grid_posterior(t, d, y), 1 / result.draws["P"][row]), row))
    heavy, lost, worst, rows = np.array(found).T
    common.print_row(
        "stars",
        "ok",
        "with several aliases",
        "lost an alias",
        "worst error of an alias's mass",
        "seconds",
        is_header=True,
    )
    losers = str((lost > 0).sum())
    if lost.any():
        losers += f" (rows {rows[lost > 0].astype(int).tolist()})"
    common.print_row(options.rows, len(found), (heavy > 1).sum(), losers, worst.max(), clock.seconds)


if __name__ == "__main__":
    main()
