"""One table of distributions, each checked against SciPy for its density, draws, support and tails."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import sccnf
from sccnf.compiler.frontend.families import FAMILIES, WRAPPERS
from sccnf.compiler.ir.distributions import FORMULAS

SCALAR = {
    "Normal(1, 2)": stats.norm(1, 2),
    "Cauchy(1, 2)": stats.cauchy(1, 2),
    "Laplace(1, 2)": stats.laplace(1, 2),
    "Logistic(1, 2)": stats.logistic(1, 2),
    "Gumbel(1, 2)": stats.gumbel_r(1, 2),
    "StudentT(3, 1, 2)": stats.t(3, 1, 2),
    "LogNormal(1, 0.5)": stats.lognorm(0.5, scale=np.e),
    "HalfNormal(2)": stats.halfnorm(scale=2),
    "HalfCauchy(2)": stats.halfcauchy(scale=2),
    "Exponential(2)": stats.expon(scale=0.5),
    "Gamma(2.5, 2)": stats.gamma(2.5, scale=0.5),
    "Gamma(0.05, 2)": stats.gamma(0.05, scale=0.5),
    "InverseGamma(3, 2)": stats.invgamma(3, scale=2),
    "Chi2(3)": stats.chi2(3),
    "Weibull(2, 1.5)": stats.weibull_min(1.5, scale=2),
    "Rician(3, 2)": stats.rice(1.5, scale=2),
    "Pareto(2, 3)": stats.pareto(3, scale=2),
    "Uniform(-1, 3)": stats.uniform(-1, 4),
    "Beta(2, 0.7)": stats.beta(2, 0.7),
    "VonMises(0, 2)": stats.vonmises_line(2),
    "Bernoulli(0.3)": stats.bernoulli(0.3),
    "Bernoulli(logits=1)": stats.bernoulli(special.expit(1)),
    "Binomial(12, 0.3)": stats.binom(12, 0.3),
    "Binomial(1e7, logits=-1)": stats.binom(10**7, special.expit(-1)),
    "BetaBinomial(2, 3, 12)": stats.betabinom(12, 2, 3),
    "Poisson(4.5)": stats.poisson(4.5),
    "Geometric(0.2)": stats.geom(0.2, loc=-1),
    "NegativeBinomial(2.5, 0.7)": stats.nbinom(2.5, 0.3),
    "NegativeBinomial(1e15, logits=log(5e-15))": stats.poisson(5),
    "GammaPoisson(2.5, 0.5)": stats.nbinom(2.5, 1 / 3),
    "Categorical([1, 2, 3, 4])": stats.rv_discrete(values=(range(4), [0.1, 0.2, 0.3, 0.4])),
}
WITH_TAILS = [
    distribution
    for distribution in SCALAR
    if FAMILIES[distribution.partition("(")[0]].has_tails and "e" not in distribution.partition("(")[2]
]
VECTOR = ("Dirichlet", "Multinomial", "MultivariateNormal", "LKJ", "LKJCholesky")
DRAWS = 20_000


def observed(distribution):
    return sccnf.compile_source(f"z ~ Uniform(0, 1)\nobserve y ~ {distribution}")


def log_prob(distribution, y):
    return observed(distribution).log_prob({"z": 0.5, "y": np.array(y, float)}).numpy()


def log_density(truth, x):
    return (
        truth.logpmf(x)
        if hasattr(truth, "pmf") and not hasattr(getattr(truth, "dist", truth), "pdf")
        else truth.logpdf(x)
    )


def assert_distributed(draws, cdf):
    """The Dvoretzky-Kiefer-Wolfowitz bound, which holds for discrete distributions too, at a level of 1e-6."""
    points = np.quantile(draws, np.linspace(0.01, 0.99, 50), method="lower")
    assert np.abs((draws[:, None] <= points).mean(0) - cdf(points)).max() < np.sqrt(np.log(2e6) / (2 * len(draws)))


def test_every_signature_has_a_kernel_and_a_row_here():
    assert FORMULAS.keys() == FAMILIES.keys() | WRAPPERS.keys()
    assert {distribution.partition("(")[0] for distribution in SCALAR} | set(VECTOR) == FAMILIES.keys()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("distribution", SCALAR)
def test_density_matches_scipy_and_is_zero_outside_the_support(distribution):
    truth = SCALAR[distribution]
    x = truth.ppf([1e-4, 0.1, 0.5, 0.9, 1 - 1e-4])
    np.testing.assert_allclose(log_prob(distribution, x), log_density(truth, x), rtol=1e-7, atol=1e-7)
    low, high = truth.support()
    outside = [point for point in (low - 1, high + 1, x[2] + 0.5, np.inf) if not log_density(truth, point) > -np.inf]
    assert (log_prob(distribution, [np.inf] if distribution.startswith("VonMises") else outside) == -np.inf).all()


@pytest.mark.parametrize("distribution", SCALAR)
@pytest.mark.parametrize("role", ["observe ", ""])
def test_draws_match_scipy(distribution, role):
    draws = sccnf.compile_source(f"z ~ Uniform(0, 1)\n{role}y ~ {distribution}").simulate(DRAWS, seed=0)["y"].numpy()
    assert_distributed(draws, SCALAR[distribution].cdf)


def unconstrained_density(distribution, u):
    model = sccnf.compile_source(f"x ~ {distribution}\nobserve y ~ Normal(sum(x), 1)")
    instance = model._binder("cpu").runtime.at(sccnf.api.ShapeSignature())
    return instance.log_joint(u[..., None], torch.full((1, 1), torch.nan, dtype=torch.float64))[:, 0].exp().numpy()


@pytest.mark.parametrize(
    "distribution",
    [
        *(distribution for distribution, truth in SCALAR.items() if hasattr(getattr(truth, "dist", None), "pdf")),
        "Truncated(Normal(0, 1), low=1)",
        "Truncated(Gamma(2, 1), high=1)",
        "Truncated(StudentT(3), high=-2)",
        "Mixture([1, 3], Uniform([0, 1], [2, 4]))",
        "Truncated(Gamma(0.001, 0.001), high=100)",
        "Truncated(Beta(0.05, 0.05), low=0.2)",
        "Mixture([1, 3], Beta([0.01, 2], [2, 0.01]))",
        "LKJCholesky(2, 1.5)",
        "LKJ(2, 1.5)",
    ],
)
def test_unconstrained_density_integrates_to_one(distribution):
    t = np.linspace(-14, 14, 200_001)
    total = integrate.trapezoid(
        np.nan_to_num(unconstrained_density(distribution, torch.tensor(np.sinh(t))[None])) * np.cosh(t), t
    )
    assert total == pytest.approx(1, abs=2e-4)


@pytest.mark.parametrize(
    "distribution",
    [
        "Dirichlet([2, 1, 3])",
        "Ordered(Normal(zeros(2), 1))",
        "Ordered(Gamma([2, 2], 1))",
        "LKJ(3, 2)",
        "LKJCholesky(3, 2)",
    ],
)
def test_unconstrained_density_of_a_vector_integrates_to_one(distribution):
    axis = torch.linspace(-4, 4, 61).double() if "LKJ" in distribution else torch.linspace(-13, 13, 521).double()
    grid = torch.cartesian_prod(*[axis] * (3 if "LKJ" in distribution else 2)).T
    assert unconstrained_density(distribution, grid).sum() * (axis[1] - axis[0]) ** len(grid) == pytest.approx(
        1, abs=1e-3
    )


@pytest.mark.parametrize("distribution", WITH_TAILS)
@pytest.mark.parametrize("levels", [(0.3, 0.8), (1e-9, 1e-6), (1 - 1e-5, 1 - 1e-7)])
def test_truncation_and_censoring_match_scipy(distribution, levels):
    truth = SCALAR[distribution]
    low, high = truth.ppf(levels).tolist()
    below = low - 1 if hasattr(truth.dist, "pmf") else low
    mass = truth.cdf(high) - truth.cdf(below) if levels[0] < 0.5 else truth.sf(below) - truth.sf(high)
    truncated, inside = f"Truncated({distribution}, low={low!r}, high={high!r})", truth.ppf(np.mean(levels))
    assert log_prob(truncated, inside)[0] == pytest.approx(log_density(truth, inside) - np.log(mass), abs=1e-5)
    assert (log_prob(truncated, [low - 1, high + 1]) == -np.inf).all()
    draws = observed(truncated).simulate(1500, seed=0)["y"].numpy()
    assert low <= draws.min() and draws.max() <= high
    assert_distributed(
        draws,
        lambda x: (
            1 - (truth.sf(x) - truth.sf(high)) / mass
            if levels[0] > 0.5
            else 1 - (truth.cdf(high) - truth.cdf(x)) / mass
        ),
    )

    np.testing.assert_allclose(
        log_prob(f"Censored({distribution}, low={low!r})", [low, low - 7]), truth.logcdf(low), rtol=1e-6, atol=1e-9
    )
    np.testing.assert_allclose(
        log_prob(f"Censored({distribution}, high={low!r})", [low, low + 7]), truth.logsf(below), rtol=1e-6, atol=1e-9
    )


@pytest.mark.parametrize(
    ("distribution", "limit", "expected"),
    [
        ("Normal(0, 1)", 1000, special.log_ndtr(-1000)),
        ("Gamma(2, 1)", 5000, -5000 + np.log(5001)),
        ("StudentT(2)", 1e100, np.log(0.5e-200)),
        ("Beta(1, 500)", 0.99, 500 * np.log(0.01)),
        ("Poisson(1)", 400, special.logsumexp(stats.poisson(1).logpmf(np.arange(400, 500)))),
    ],
)
def test_tails_stay_accurate_where_they_underflow(distribution, limit, expected):
    assert log_prob(f"Censored({distribution}, high={limit})", limit)[0] == pytest.approx(expected, rel=1e-9)


COVARIANCE = np.array([[2, 0.6], [0.6, 1]])


@pytest.mark.parametrize(
    ("distribution", "truth"),
    [
        ("Dirichlet([2, 0.5, 3])", stats.dirichlet([2, 0.5, 3])),
        ("MultivariateNormal(zeros(20), 1 + z * 2 * eye(20))", stats.multivariate_normal(cov=1 + np.eye(20))),
        ("MultivariateNormal(zeros(20), 1 + eye(20))", stats.multivariate_normal(cov=1 + np.eye(20))),
        ("Multinomial(9, [0.2, 0.3, 0.5])", stats.multinomial(9, [0.2, 0.3, 0.5])),
        (f"MultivariateNormal([1, 2], {COVARIANCE.tolist()})", stats.multivariate_normal([1, 2], COVARIANCE)),
        (
            f"MultivariateNormal([1, 2], precision_matrix=inv({COVARIANCE.tolist()}))",
            stats.multivariate_normal([1, 2], COVARIANCE),
        ),
        (
            f"MultivariateNormal([1, 2], scale_tril=cholesky({COVARIANCE.tolist()}))",
            stats.multivariate_normal([1, 2], COVARIANCE),
        ),
    ],
)
def test_vector_laws_match_scipy(distribution, truth):
    fixed = observed(distribution.replace("z * 2", "1"))
    draws, others = fixed.simulate(DRAWS, seed=0)["y"].numpy(), truth.rvs(DRAWS, random_state=0)
    expected = [truth.logpmf(x) if "Multinomial" in distribution else truth.logpdf(x) for x in draws[:20]]
    np.testing.assert_allclose(log_prob(distribution, draws[:20]), expected, rtol=1e-9)
    for direction in np.random.default_rng(0).normal(size=(4, draws.shape[1])):
        assert stats.ks_2samp(draws @ direction, others @ direction).pvalue > 1e-5


@pytest.mark.parametrize(("size", "concentration"), [(2, 1), (3, 1), (5, 2.5)])
def test_every_lkj_correlation_has_the_same_beta_law(size, concentration):
    draws = observed(f"LKJ({size}, {concentration})").simulate(DRAWS, seed=0)["y"].numpy()
    shape = concentration + (size - 2) / 2
    for row, column in zip(*np.tril_indices(size, -1), strict=True):
        assert_distributed(draws[:, row, column], stats.beta(shape, shape, -1, 2).cdf)


def test_a_mixture_picks_one_component_for_all_other_axes():
    distribution = "Mixture([1, 3], Normal([[0, 1], [10, 12]], [[1], [0.5]]))"
    expected = np.log(
        0.25 * stats.norm([0, 1]).pdf([5, 6]).prod() + 0.75 * stats.norm([10, 12], 0.5).pdf([5, 6]).prod()
    )
    assert log_prob(distribution, [5, 6])[0] == pytest.approx(expected)
    is_second = observed(distribution).simulate(DRAWS, seed=0)["y"].numpy() > 6.5
    assert (is_second[:, 0] == is_second[:, 1]).all() and is_second.mean() == pytest.approx(0.75, abs=0.015)


def test_ordered_draws_are_order_statistics():
    draws = sccnf.compile_source("x ~ Ordered(Uniform(zeros(3), 1))").simulate(DRAWS, seed=0)["x"].numpy()
    for k in range(3):
        assert_distributed(draws[:, k], stats.beta(k + 1, 3 - k).cdf)
    assert log_prob("Ordered(Uniform(zeros(2), 1))", [[0.1, 0.2], [0.2, 0.1]]).tolist() == [
        pytest.approx(np.log(2)),
        -np.inf,
    ]


@pytest.mark.parametrize(
    "distribution",
    [
        "Normal(0, z - 1)",
        "Gamma(z - 1, 1)",
        "Poisson(z - 1)",
        "Bernoulli(z + 1)",
        "Uniform(1, z)",
        "VonMises(0, log(z - 1))",
        "Categorical([z - 1, 1])",
        "MultivariateNormal([0, 0], [[z, 1], [1, z]])",
    ],
)
def test_a_parameter_out_of_range_gives_no_draw_and_no_density(distribution):
    with pytest.warns(sccnf.SccnfWarning, match="100% of"):
        draws = observed(distribution).simulate(5, seed=0)["y"]
    assert draws.isnan().all() and (log_prob(distribution, np.ones(draws.shape)) == -np.inf).all()


def test_a_probability_of_zero_is_not_rounded_up():
    assert log_prob("Bernoulli(0)", [0, 1]).tolist() == [0, -np.inf]
    assert log_prob("Categorical([0, 1])", [0, 1]).tolist() == [-np.inf, 0]
