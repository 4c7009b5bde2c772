"""The Fisher information of whole models, against closed forms."""

import numpy as np
import pytest
import torch
from scipy import special

from sccnf.compiler.ir.information import Information
from tests.ir.programs import COVERING, random_program
from tests.ir.running import instance_of

X = np.random.default_rng(0).normal(size=(9, 3))
REGRESSION = "const X\nb ~ Normal(zeros(3), 2)\nobserve y ~ "


def local(density, given, information):
    found = information.at(density, given["u"], given["data"], given["spread"])
    return {"precision": information.sparsity.rows(found.precision), "gradient": found.gradient}


def information_of(instance, u, data):
    """The dense matrix and the gradient of one data set. They and ``u`` have the latents in order of declaration."""
    information, latents = Information(instance.density), instance.mask.latents
    inputs = {"u": torch.tensor(u[latents])[:, None, None]}
    fixed = {"data": torch.as_tensor(data, dtype=torch.float64).view(-1, 1), "spread": torch.ones(len(latents), 1)}
    found = {key: x[..., 0, 0].numpy() for key, x in instance.run(local, inputs, fixed, information).items()}
    dense = np.zeros((len(latents), len(latents) + 1))
    np.put_along_axis(dense, information.sparsity.parents, found["precision"][:, 1:], 1)
    dense = dense[:, :-1] + dense[:, :-1].T + np.diag(found["precision"][:, 0])
    order = np.argsort(latents)
    return dense[np.ix_(order, order)], found["gradient"][order]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("distribution", "weight"),
    [
        ("Normal(X @ b, 0.5)", lambda eta: 4 + 0 * eta),
        ("LogNormal(X @ b, 0.5)", lambda eta: 4 + 0 * eta),
        ("Normal(0, exp(X @ b))", lambda eta: 2 + 0 * eta),
        ("Exponential(exp(X @ b))", lambda eta: 1 + 0 * eta),
        ("Gamma(3, exp(X @ b))", lambda eta: 3 + 0 * eta),
        ("Poisson(exp(X @ b))", np.exp),
        ("Bernoulli(logits=X @ b)", lambda eta: special.expit(eta) * special.expit(-eta)),
        ("Binomial(7, expit(X @ b))", lambda eta: 7 * special.expit(eta) * special.expit(-eta)),
        (
            "Categorical(logits=stack([0 * X[:, 0], X @ b], axis=1))",
            lambda eta: special.expit(eta) * special.expit(-eta),
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_generalised_linear_model_has_the_information_x_w_x(distribution, weight, backend):
    b, y = np.array([0.3, -0.8, 0.5]), np.where(np.arange(9) == 4, np.nan, 1)
    found, _ = information_of(instance_of(REGRESSION + distribution, backend, {"X": X}), b, y)
    rows = X[~np.isnan(y)]
    np.testing.assert_allclose(found, rows.T * weight(rows @ b) @ rows + np.eye(3) / 4, rtol=1e-10)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_hierarchy_has_the_information_of_its_means_and_log_scales(backend):
    source = """mu ~ Normal(0, 5); tau ~ LogNormal(0, 0.5)
    for j in range(4) { a[j] ~ Normal(mu, tau); observe y[j] ~ Normal(a[j] * ones(3), 2) }"""
    mu, log_tau, a, y = 0.4, -0.3, np.array([1, 0, -2, 0.5]), np.arange(12.0)
    found, gradient = information_of(instance_of(source, backend), np.array([mu, log_tau, *a]), y)
    within = np.exp(-2 * log_tau)
    expected = np.diag([1 / 25 + 4 * within, 4 + 2 * 4, *[within + 3 / 4] * 4])
    expected[0, 2:] = expected[2:, 0] = -within
    np.testing.assert_allclose(found, expected, atol=1e-12)
    by_a = (mu - a) * within + (y.reshape(4, 3) - a[:, None]).sum(1) / 4
    by_log_tau = -4 * log_tau - 4 + ((a - mu) ** 2).sum() * within
    np.testing.assert_allclose(gradient, [-mu / 25 + (a - mu).sum() * within, by_log_tau, *by_a])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_multivariate_normal_and_a_chain_have_their_precision_matrices(backend):
    covariance = np.array([[2, 0.6, 0.2], [0.6, 1, -0.3], [0.2, -0.3, 1.5]])
    source = f"""x[0] ~ Normal(0, 1)
    for t in range(1, 6) {{ x[t] ~ Normal(0.8 * x[t - 1], 0.5) }}
    observe y ~ MultivariateNormal(x[3:], {covariance.tolist()})"""
    found, _ = information_of(instance_of(source, backend), np.linspace(-1, 1, 6), np.ones(3))
    root = (np.eye(6) - 0.8 * np.eye(6, k=-1)) / np.array([1, *[0.5] * 5])[:, None]
    expected = root.T @ root
    expected[3:, 3:] += np.linalg.inv(covariance)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(0, COVERING, 2))
def test_moving_nodes_together_gives_what_moving_each_alone_does(seed):
    """Under a full mask every node has a colour of its own."""
    sparse, dense = instance_of(random_program(seed)), instance_of(random_program(seed), "torch", mask="full")
    simulation, u = sparse.simulate(8, {}), np.zeros(len(sparse.graph.latents))
    best = sparse.log_joint(simulation.u, simulation.data).argmax()
    u[sparse.mask.latents] = simulation.u[:, 0, best]
    found, expected = (information_of(x, u, simulation.data[:, best]) for x in (sparse, dense))
    assert np.linalg.eigvalsh(expected[0]).min() > 0
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-4)
