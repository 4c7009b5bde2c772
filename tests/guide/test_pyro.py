"""Models and guides under Pyro's own algorithms, against closed forms."""

import math

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, Importance, Predictive
from pyro.infer.importance import vectorized_importance_weights
from scipy import integrate, stats

import sccnf
from sccnf import SccnfError

NAN = math.nan
NORMAL = "mu ~ Normal(0, 1)\nreport twice = 2 * mu\nobserve y ~ Normal(mu * ones(3), 1)"
MIXTURE = "k ~ Bernoulli(0.3)\nmu ~ Normal(0, 1)\nobserve y ~ Normal(mu + 2 * k, 1)"
BOUNDED = "a ~ Uniform(1, 2)\nb ~ Uniform(0, a)\nobserve y ~ Normal(b, 0.5)"
COUPLED = """
x[0] ~ Normal(0, 1)
v[0] ~ Normal(x[0], 1)
for t in range(1, 3) {
  x[t] ~ Normal(v[t - 1], 1)
  v[t] ~ Normal(x[t], 1)
}
observe y ~ Normal(v[2], 1)
"""


def by_quadrature(density, low, high):
    """The log evidence and the posterior mean of one latent."""
    mass = integrate.quad(density, low, high)[0]
    return math.log(mass), integrate.quad(lambda x: x * density(x), low, high)[0] / mass


def gaussian(covariance, cross, y):
    """The same for a latent with this covariance with zero-mean Gaussian data."""
    return stats.multivariate_normal(cov=covariance).logpdf(y), np.dot(cross, np.linalg.solve(covariance, y))


phi = stats.norm.pdf
BRANCHES = np.array([0.7, 0.3]) * phi(1.5, [0, 2], math.sqrt(2))
TIMES = np.array([0.5, 1.0])
# The source, one data set, a latent or report, an element of it, and then the log evidence and its posterior mean.
CASES = {
    "missing": (NORMAL, {"y": [1, NAN, 2]}, "twice", (), *gaussian(np.eye(2) + 1, [2, 2], [1, 2])),
    "dependent bounds": (
        BOUNDED,
        {"y": 1.2},
        "b",
        (),
        *by_quadrature(lambda b: math.log(2 / max(1, b)) * phi(1.2, b, 0.5), 0, 2),
    ),
    "recursion": (
        "x[0] = 0\nfor t in range(1, 3) { x[t] ~ Normal(x[t - 1], 1) }\nobserve y ~ Normal(x[1:], 1)",
        {"y": [1, 2]},
        "x",
        (2,),
        *gaussian([[2, 1], [1, 3]], [1, 2], [1, 2]),
    ),
    "mutual recursion": (COUPLED, {"y": 3}, "x", (1,), *gaussian([[7]], [3], [3])),
    "latent and observed elements": (
        "y[0] ~ Normal(0, 1)\nfor t in range(1, 3) { observe y[t] ~ Normal(y[t - 1], 1) }",
        {"y": [NAN, 1, 3]},
        "y",
        (0,),
        *gaussian([[2, 2], [2, 3]], [1, 1], [1, 3]),
    ),
    "censored": (
        "mu ~ Normal(0, 1)\nobserve y ~ Censored(Normal(mu * ones(2), 1), low=0)",
        {"y": [0, 1]},
        "mu",
        (),
        *by_quadrature(lambda mu: phi(mu) * stats.norm.cdf(-mu) * phi(1, mu), -9, 9),
    ),
    "discrete": (MIXTURE, {"y": 1.5}, "k", (), math.log(BRANCHES.sum()), BRANCHES[1] / BRANCHES.sum()),
    "only discrete": (
        "k ~ Bernoulli(0.3)\nobserve y ~ Normal(2 * k, sqrt(2))",
        {"y": 1.5},
        "k",
        (),
        math.log(BRANCHES.sum()),
        BRANCHES[1] / BRANCHES.sum(),
    ),
    "barren": (
        "rate ~ Gamma(3, 2)\nobserve y ~ Poisson(rate)\nahead ~ Poisson(rate)",
        {"y": 4},
        "ahead",
        (),
        stats.nbinom.logpmf(4, 3, 2 / 3),
        7 / 3,
    ),
    "simplex": (
        "p ~ Dirichlet([2, 3, 4])\nobserve y ~ Multinomial(5, p)",
        {"y": [3, 1, 1]},
        "p",
        (0,),
        stats.dirichlet_multinomial.logpmf([3, 1, 1], [2, 3, 4], 5),
        5 / 14,
    ),
    "inputs, sizes and groups": (
        "size N\ninput x[N]\ninput g[N] in J\nb ~ Normal(zeros(J), 1)\nobserve y ~ Normal(b[g] * x, 1)",
        {"x": [1, 2, 1], "g": ["b", "b", "a"], "y": [1, 3, -1]},
        "b",
        (1,),
        *gaussian([[2, 2, 0], [2, 5, 0], [0, 0, 2]], [1, 2, 0], [1, 3, -1]),
    ),
    "ode": (
        "def f(t, y, k) = -k * y\nk ~ LogNormal(0, 0.3)\nobserve y ~ Normal(ode(f, [1], [0.5, 1], k)[:, 0], 0.2)",
        {"y": [0.5, 0.2]},
        "k",
        (),
        *by_quadrature(lambda k: stats.lognorm.pdf(k, 0.3) * phi([0.5, 0.2], np.exp(-k * TIMES), 0.2).prod(), 0, 9),
    ),
}


@pytest.fixture(autouse=True)
def validation():
    with pyro.validation_enabled():
        yield


def assert_weighs_exactly(model, guide, name, element, log_evidence, mean, draws=4000):
    log_weights, trace, _ = vectorized_importance_weights(model, guide, num_samples=draws, max_plate_nesting=0)
    shares, values = log_weights.softmax(0), trace.nodes[name]["value"][(slice(None), *element)]
    estimate = shares @ values
    assert shares.square().sum() < 10 / draws
    assert abs(log_weights.logsumexp(0) - math.log(draws) - log_evidence) < 1e-4 + 5 * (shares - 1 / draws).norm()
    assert abs(estimate - mean) < 5 * (shares * (values - estimate)).norm()


@pytest.mark.parametrize("case", CASES)
def test_importance_weights_give_the_evidence_and_the_posterior(case):
    source, data, *truth = CASES[case]
    model = sccnf.compile_source(source)
    guide = sccnf.train(model, data=data, steps=0, start="least-squares")
    assert_weighs_exactly(model.to_pyro(data), guide.to_pyro(data), *truth)
    prior = poutine.block(model.to_pyro(data), hide_fn=lambda site: site["is_observed"])
    if case != "inputs, sizes and groups":  # for which the prior is too poor a proposal
        assert_weighs_exactly(model.to_pyro(data), prior, *truth)


def test_augmenting_dimensions_keep_the_weights_exact():
    source, data, *truth = CASES["missing"]
    guide = sccnf.train(sccnf.compile_source(source), data=data, steps=0, flow="ffjord", augment=1)
    assert_weighs_exactly(guide.model.to_pyro(data), guide.to_pyro(data), *truth, draws=1000)


def test_an_exact_guide_gives_importance_equal_weights_for_each_data_set_that_it_is_called_with():
    guide = sccnf.train(sccnf.compile_source(NORMAL), steps=0, start="anchor")
    importance = Importance(guide.model.to_pyro(), guide.to_pyro(), num_samples=5)
    for y in ([6.0, 5.0, 7.0], [-8.0, -6.0, -5.0]):  # far from every starting point, so that the climb takes its step
        expected = gaussian(np.eye(3) + 1, np.ones(3), y)[0]
        assert np.allclose(importance.run({"y": y}).log_weights, expected, atol=0.02)
        assert np.allclose(importance.run(y=torch.tensor(y)).log_weights, expected, atol=0.02)


@pytest.mark.parametrize(
    ("case", "unconstrained"),
    [*((case, False) for case in ("dependent bounds", "recursion", "simplex")), ("discrete", True), ("barren", True)],
)
def test_nuts_finds_the_posterior(case, unconstrained):
    source, data, name, element, _, mean = CASES[case]
    model = sccnf.compile_source(source).to_pyro(data, unconstrained=unconstrained)
    mcmc = MCMC(NUTS(model, max_tree_depth=3), num_samples=150, warmup_steps=30, disable_progbar=True)
    mcmc.run()
    draws = Predictive(model, mcmc.get_samples(), parallel=True)() if unconstrained else mcmc.get_samples()
    values = draws[name][(slice(None), *element)]
    assert abs(values.mean() - mean) < 4 * values.std() / math.sqrt(30)  # these chains have 30 or more effective draws


@pytest.mark.parametrize(
    "source",
    [
        "s[0] ~ HalfNormal(1)\ns[1] ~ Uniform(2, 5)\nobserve y ~ Normal(s[0], s[1])",
        "c ~ Ordered(Gamma(2 * ones(3), 1))\nobserve y ~ Normal(c[1], 1)",
        "R ~ LKJ(3, 2)\nobserve y ~ Normal(sum(R), 1)",
        "for i in range(2) { p[i] ~ Dirichlet([1, 2, 3]) }\nobserve y ~ Normal(sum(p[:, 0]), 1)",
        CASES["ode"][0].replace("[0.5, 1], k)[:, 0]", "[1], k)[0, 0]"),
    ],
)
def test_the_potential_of_nuts_is_the_density_with_its_jacobian(source):
    model = sccnf.compile_source(source)
    start, potential, transforms, _ = pyro.infer.mcmc.util.initialize_model(model.to_pyro({"y": 0.4}))
    ((name, u),) = start.items()
    value = transforms[name].inv(u)
    assert torch.allclose(transforms[name](value), u)

    def free(u):
        x = transforms[name].inv(u)
        return x[tuple(np.tril_indices(3, -1))] if name == "R" else (x[:, :2] if name == "p" else x).flatten()

    stretch = torch.autograd.functional.jacobian(free, u).slogdet().logabsdet
    assert torch.isclose(-potential(start), model.log_prob({name: value, "y": 0.4})[0] + stretch)


@pytest.mark.parametrize("parallel", [True, False])
def test_predictive_draws_from_the_prior_and_the_posterior(parallel):
    count = 4000 if parallel else 200
    error = 4 / math.sqrt(count)
    prior = Predictive(sccnf.compile_source(COUPLED).to_pyro(), num_samples=count, parallel=parallel)()
    assert prior["x"].shape == (count, 3)
    steps = torch.stack([prior["x"], prior["v"]], -1).flatten(1).diff()
    assert (steps.T.cov() - torch.eye(5)).abs().max() < 1.5 * error

    guide, data = sccnf.train(sccnf.compile_source(NORMAL), steps=0), {"y": [1, 2, 5]}
    model = poutine.uncondition(guide.model.to_pyro())
    draws = Predictive(model, guide=guide.to_pyro(), num_samples=count, parallel=parallel)(data)
    assert torch.equal(draws["twice"], 2 * draws["mu"])
    assert (draws["y"].mean(0) - 2).abs().max() < 1.2 * error and (draws["y"].var(0) - 1.25).abs().max() < 2 * error


def test_predictive_takes_the_draws_of_a_recursion_by_name_and_new_inputs():
    source = "size T\ninput u[T]\nx[0] ~ Normal(0, 1)\nfor t in range(1, T) { x[t] ~ Normal(x[t - 1], 1) }\n"
    model = sccnf.compile_source(source + "observe y ~ Normal(x + u, 0.001)").to_pyro()
    x = 10 * torch.randn(50, 3)
    y = Predictive(model, {"x": x}, parallel=True)(u=[1, 2, 3])["y"]
    assert (y - x - torch.tensor([1, 2, 3])).abs().max() < 0.01


def test_a_simulator_predicts_with_shared_noise_but_has_no_weights():
    model = sccnf.compile_source("a ~ Normal(0, 1)\nnoise e ~ Normal(0, 1)\nobserve y = a + e\nobserve z = a - e")
    draws = Predictive(model.to_pyro(), {"a": torch.arange(500.0)}, parallel=True)()
    assert torch.allclose(draws["y"] + draws["z"], 2 * torch.arange(500.0).double())
    assert abs((draws["y"] - draws["z"]).std() - 2) < 0.3
    guide = sccnf.train(model, steps=0).to_pyro({"y": 1, "z": 2})
    assert abs(Predictive(guide, num_samples=100, parallel=True)()["a"].mean() - 1.5) < 0.1
    with pytest.raises(SccnfError, match="no density"):
        Importance(model.to_pyro({"y": 1, "z": 2}), guide, num_samples=1).run()
    with pytest.raises(SccnfError, match="no density"):
        model.to_pyro(unconstrained=True)


def test_a_report_that_compares_a_blank_is_blank():
    model = sccnf.compile_source(NORMAL + "\nreport above = y > mu").to_pyro({"y": [9, NAN, -9]})
    assert np.array_equal(poutine.trace(model)()["above"], [1, NAN, 0], equal_nan=True)


@pytest.mark.parametrize(
    ("source", "use", "message"),
    [
        (MIXTURE, lambda f: MCMC(NUTS(f), 1, disable_progbar=True).run(y=1), "`k` is discrete.*unconstrained=True"),
        (NORMAL, lambda f: MCMC(NUTS(f), 1, disable_progbar=True).run(), "`y` is an observation that"),
        (NORMAL, lambda f: f(y=np.zeros((2, 3))), "one data set at a time"),
        (NORMAL, lambda f: f(y=[1, 2]), "invalid: y has"),
        (NORMAL + "\nobserve z ~ Normal(mu, 1)", lambda f: f(z=2), "has `z` but not every"),
        (CASES["inputs, sizes and groups"][0], lambda f: f(), "needs a data set that gives x, g"),
        (COUPLED, lambda f: poutine.condition(f, {"v": torch.zeros(3)})(), "`x` and `v` read each other"),
        (COUPLED, lambda f: poutine.condition(f, {"x": torch.zeros(4)})(), "`x` was given the shape"),
    ],
)
def test_what_cannot_work_says_why(source, use, message):
    with pytest.raises(SccnfError, match=message):
        use(sccnf.compile_source(source).to_pyro())
