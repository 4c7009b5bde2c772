"""The kernels that sum over draws, against NumPy."""

import numpy as np
import pytest
import torch

from sccnf.backends import torch_reductions
from sccnf.backends.native import reductions

LEVELS = (0.05, 0.5, 0.95)
KINDS = {
    "normal": lambda z: z,
    "ties": np.round,
    "constant": lambda z: np.full_like(z, 0.1),
    "far from 0": lambda z: 1.7e9 + 1e-3 * z,
    "many magnitudes": lambda z: np.exp(30 * z),
}


def weighted(kind, elements, draws, sets):
    rng = np.random.default_rng(draws)
    weights = rng.exponential(size=(draws, sets)) * (rng.random((draws, sets)) < 0.9)
    weights[0] += 0.01
    return KINDS[kind](rng.normal(size=(elements, draws, sets))), weights / weights.sum(0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 200, 70), (50, 33, 2)])
@pytest.mark.parametrize("backend", [reductions, torch_reductions], ids=["native", "torch"])
def test_moments_and_quantiles_match_numpy_whatever_the_weightless_draws_hold(backend, kind, shape):
    assert_match_numpy(backend, kind, shape, "cpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 200, 70), (50, 33, 2), (5, 70, 4001)])
def test_moments_and_quantiles_match_numpy_on_a_gpu(native_gpu, kind, shape):
    for backend in (reductions, torch_reductions):
        assert_match_numpy(backend, kind, shape, native_gpu)


def assert_match_numpy(backend, kind, shape, device):
    x, w = weighted(kind, *shape)
    values, weights = torch.tensor(np.where(w > 0, x, np.nan), device=device), torch.tensor(w, device=device)
    expected = np.quantile(x, LEVELS, axis=1, weights=np.broadcast_to(w, x.shape), method="inverted_cdf")
    np.testing.assert_array_equal(backend.quantiles(values, weights, LEVELS).cpu(), expected)

    offsets = x - expected[1][:, None]
    shift = (w * offsets).sum(1)
    squares = (offsets - shift[:, None]) ** 2
    excess = (squares - (w * squares).sum(1, keepdims=True)) ** 2
    sums = [(w**power * terms).sum(1) for terms in (squares, excess) for power in (1, 2)]
    for found, exact in zip(backend.moments(values, weights), [expected[1] + shift, *sums], strict=True):
        np.testing.assert_allclose(found.cpu(), exact, rtol=1e-3 if kind == "far from 0" else 1e-9, atol=1e-90)


@pytest.mark.parametrize("backend", [reductions, torch_reductions], ids=["native", "torch"])
def test_quantiles_pass_infinities_and_keep_nan(backend):
    x = torch.arange(100.0, dtype=torch.float64)[None, :, None].repeat(1, 1, 3)
    x[0, :10, 0], x[0, 90:, 0], x[0, 7, 1] = -torch.inf, torch.inf, torch.nan
    weights = torch.full((100, 3), 0.01, dtype=torch.float64)
    weights[:, 2] = torch.nan
    found = backend.quantiles(x, weights, (0.05, 0.505, 0.95))[:, 0]
    assert found[:, 0].tolist() == [-np.inf, 50, np.inf] and found[:, 1:].isnan().all()


def test_mean_log1p_matches_numpy():
    rng = np.random.default_rng(0)
    rates, x = rng.uniform(-1, 5, (7, 40)), rng.random((30, 40))
    expected = np.log1p(rates[:, None] * x).mean(1)
    np.testing.assert_allclose(reductions.mean_log1p(torch.tensor(rates), torch.tensor(x)), expected, rtol=1e-12)
