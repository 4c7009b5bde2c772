"""A Poisson regression on a non-centred Gaussian process: 13 latents on a thin, curved sheet."""

import numpy as np
from scipy import special, stats

import sccnf

SOURCE = """size N
input x[N]
rho ~ Gamma(25, 4)
alpha ~ HalfNormal(2)
z ~ Normal(zeros(N), 1)
report f = cholesky(alpha**2 * exp(-(x[:, None] - x)**2 / (2 * rho**2)) + 1e-10 * eye(N)) @ z
observe k ~ Poisson(exp(f))"""
X, K = np.arange(-10.0, 11, 2), np.array([45, 33, 25, 11, 6, 9, 14, 31, 70, 88, 41])


def given_kernel(rho, alpha, rng, draws=1500):
    """Draws of f and their log weights, from the Laplace approximation of z with a Student-t's tails."""
    root = np.linalg.cholesky(alpha**2 * np.exp(-((X[:, None] - X) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(X)))
    f = np.log(K)
    for _ in range(12):
        precision = np.eye(len(X)) + root.T * np.exp(f) @ root
        z = np.linalg.solve(precision, root.T @ (np.exp(f) * (f - 1) + K))
        f = root @ z
    proposal = stats.multivariate_t(z, np.linalg.inv(precision), df=30, seed=rng)
    z = proposal.rvs(draws)
    f = z @ root.T
    log_joint = stats.norm.logpdf(z).sum(1) + (K * f - np.exp(f) - special.gammaln(K + 1)).sum(1)
    return f, log_joint - proposal.logpdf(z) - np.log(draws)


def exact():
    """Means and sds of rho, alpha and f, and the log evidence, by a grid over the first two."""
    rng, values, log_weights = np.random.default_rng(0), [], []
    for rho in np.arange(2.0, 11, 0.4):
        for alpha in np.arange(0.6, 9, 0.3):
            f, own = given_kernel(rho, alpha, rng)
            log_prior = stats.gamma.logpdf(rho, 25, scale=1 / 4) + stats.halfnorm.logpdf(alpha, scale=2)
            values.append(np.column_stack([np.tile([rho, alpha], (len(f), 1)), f]))
            log_weights.append(own + log_prior + np.log(0.4 * 0.3))
    values, log_weights = np.concatenate(values), np.concatenate(log_weights)
    weights = special.softmax(log_weights)
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2), special.logsumexp(log_weights)


def test_it_is_answered_with_default_settings():
    row = sccnf.infer(sccnf.compile_source(SOURCE), {"x": X, "k": K}).summary.iloc[0]
    assert row["verdict"] == "ok"
    names = ["rho", "alpha", *(f"f[{k}]" for k in range(len(X)))]
    mean, sd, log_evidence = exact()
    assert np.abs((row[[f"{name}.mean" for name in names]].to_numpy(float) - mean) / sd).max() < 0.2
    assert np.abs(row[[f"{name}.sd" for name in names]].to_numpy(float) / sd - 1).max() < 0.15
    assert abs(row["log_evidence"] - log_evidence) < 0.2
