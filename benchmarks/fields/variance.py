"""How much noise do references take out of the training target?"""

import math

import torch

from benchmarks.fields.study import Study, run, table
from sccnf.devices import choose_device, seeded
from sccnf.fields.kernel import Kernel
from sccnf.fields.units import Units

LEVELS = (0.3, 1.0, 2.0, 3.0, 5.0, 10.0, 80.0)
_ROWS, _BATCHES = 16, 32


def target_variance(study: Study) -> None:
    """Variance of the denoiser's target about its exact mean, per dimension, in model units."""
    device = choose_device(study.device)
    data = Units.of(study.images).to_model(study.images).to(device)

    def variance(kernel: Kernel, references: int, level: float) -> float:
        sigma, noisy, targets = data.new_tensor(level), [], []
        for _ in range(_BATCHES):
            points = data[torch.randint(len(data), (max(references, _ROWS),), device=device)]
            noisy.append(points[:_ROWS] + sigma * kernel.noise(points[:_ROWS]))
            targets.append(points if references == 1 else kernel.posterior_mean(noisy[-1], points, sigma))
        return (torch.cat(targets) - kernel.posterior_mean(torch.cat(noisy), data, sigma)).square().mean().item()

    with seeded(study.seed, device):
        table(
            ["D", "references", *(f"σ = {level:g}" for level in LEVELS)],
            (
                [D, references, *(f"{variance(Kernel(D), references, level):.4f}" for level in LEVELS)]
                for D in (128, math.inf)
                for references in (1, 128, 1024)
            ),
        )


if __name__ == "__main__":
    run(target_variance)
