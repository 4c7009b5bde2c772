"""Data whose field is known exactly."""

import math

import torch

from sccnf.fields.denoising import Split

POINTS = torch.tensor([[1, 0], [-1, 0], [0, 2]], dtype=torch.float64)
X = torch.tensor([[0.5, 0.5]], dtype=torch.float64)
ONE = torch.ones((), dtype=torch.float64)


def point_set_denoiser(kernel, points=POINTS):
    def denoise(x, at, condition):
        clean = kernel.posterior_mean(x, points, at.sigma, at.alpha)
        return Split(clean, (x - at.alpha * clean) / at.sigma)

    return denoise


def log_marginal(kernel, x, sigma, alpha=1.0):
    squares = (x[:, None] - alpha * POINTS).square().sum(2)
    return kernel.log_density(squares, sigma, 2).logsumexp(1) - math.log(len(POINTS))


def silent_network(x, noise_code, condition):
    """Preconditioned, this is the exact denoiser of Normal(0, 0.5²)."""
    return torch.zeros_like(x)
