"""Whole models: joint densities, sums over discrete latents, and curvature."""

import itertools
from importlib.resources import files

import numpy as np
import pytest
import torch
from scipy import special, stats

import sccnf
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.ir import queries
from sccnf.data.named import bind_values
from sccnf.laplace.approximation import fit_laplace
from sccnf.laplace.curvature import Curvature


def instance_of(source):
    return sccnf.compile_source(source)._binder("cpu").runtime.at(ShapeSignature())


def test_joint_density_of_the_circuit_matches_scipy():
    model = sccnf.compile(files("sccnf.models") / "circuit.ppl")
    v = {name: x.numpy() for name, x in model.simulate(50, seed=0).items()}
    means = {
        "z2": np.tanh(v["z0"] + v["z1"] - 2.8),
        "z3": v["z0"] * v["z1"],
        "z5": np.tanh(v["z3"] + v["z4"]),
        "x0": v["z3"],
        "x1": v["z5"],
    }
    expected = stats.laplace(5).logpdf(v["z0"]) + stats.laplace(-2).logpdf(v["z1"]) + stats.norm(7, 2).logpdf(v["z4"])
    expected += sum(stats.norm(mean, 0.1).logpdf(v[name]) for name, mean in means.items())
    np.testing.assert_allclose(model.log_prob(v), expected)


def test_a_simulated_recursion_has_its_exact_covariance():
    y = sccnf.compile(files("sccnf.models") / "state_space.ppl").simulate(200_000, seed=0)["y"].numpy()
    np.testing.assert_allclose(
        np.cov(np.diff(y).T), 0.01 * (3 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1)), atol=4e-4
    )


def test_garch_density_matches_a_plain_loop():
    model = sccnf.compile_source(
        """a ~ Beta(2, 8); b ~ Beta(6, 4)
        v[0] = 1
        for t in range(30) {
          observe y[t] ~ Normal(0, sqrt(v[t]))
          v[t + 1] = 0.1 + a * y[t]**2 + b * v[t]
        }"""
    )
    a, b, y = (x[0].numpy() for x in model.simulate(1, seed=0).values())
    expected, variance = stats.beta(2, 8).logpdf(a) + stats.beta(6, 4).logpdf(b), 1.0
    for value in y:
        expected, variance = (
            expected + stats.norm(0, np.sqrt(variance)).logpdf(value),
            0.1 + a * value**2 + b * variance,
        )
    assert model.log_prob({"a": a, "b": b, "y": y}).item() == pytest.approx(expected)


def test_simulation_is_repeatable_and_leaves_the_callers_random_numbers_alone():
    model, state = sccnf.compile(files("sccnf.models") / "eight_schools.ppl"), torch.get_rng_state()
    first, again, other = (model.simulate(4, seed=seed)["y"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())


HIDDEN_MARKOV = """
m ~ Normal(0, 1)
switch ~ Bernoulli(0.4)
z[0] ~ Categorical([0.5, 0.3, 0.2])
for t in range(1, 4) { z[t] ~ Categorical([[8, 1, 1], [2, 6, 2], [0, 3, 7]][z[t - 1]]) }
observe y ~ Normal(m * z + [switch, 0, 0, 0], 1)
extra ~ Binomial(2, 0.5)
observe w ~ Normal(extra + m, 1)
"""


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_discrete_latents_are_summed_out_and_drawn_exactly(mode):
    model = sccnf.compile_source(HIDDEN_MARKOV, inverse=mode)
    states = np.array(list(itertools.product(range(2), range(3), *[range(3)] * 4)))
    values = {
        "m": 0.8,
        "y": [0.3, 1.9, 0.1, 1.2],
        "w": 2.0,
        "switch": states[:, 0],
        "extra": states[:, 1],
        "z": states[:, 2:],
    }
    joint = model.log_prob(values).numpy()
    bound = bind_values(model._binder("cpu"), values, with_latents=False)
    u = torch.full((1, 40_000, 1), 0.8, dtype=torch.float64)
    assert bound.instance.log_joint(u[:, :1], bound.data).item() == pytest.approx(special.logsumexp(joint))
    draws = bound.instance.results(u, bound.data)
    drawn = torch.cat([draws["switch"][None], draws["extra"][None], draws["z"]])[..., 0].long().numpy()
    shares = np.bincount(np.ravel_multi_index(drawn, (2, 3, 3, 3, 3, 3)), minlength=len(states)) / drawn.shape[1]
    np.testing.assert_allclose(shares, special.softmax(joint), atol=0.006)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_sums_over_random_graphs_of_discrete_latents_match_enumeration(mode):
    for seed in range(60):
        rng, names, lines = np.random.default_rng(seed), [], []
        for name in ["m", *rng.permutation(["a", "b", "c", "d", "y0", "y1"])]:
            mean = " + ".join(f"{rng.normal():.2f} * {x}" for x in names if rng.random() < 0.4) or "0"
            distribution = f"Binomial({1 + (name == 'b')}, logits={mean})" if name in "abcd" else f"Normal({mean}, 1)"
            lines.append(f"{'observe ' * (name[0] == 'y')}{name} ~ {distribution}")
            names.append(name)
        lines += [f"observe w{x} ~ Normal({x}, 1)" for x in "abcdm" if rng.random() < 0.5 or x == "m"]
        model = sccnf.compile_source("\n".join(lines), inverse=mode)
        values = {name: x[0] for name, x in model.simulate(1, seed=0).items()}
        states = np.array(list(itertools.product(range(2), range(3), range(2), range(2))))
        expected = model.log_prob(values | dict(zip("abcd", states.T, strict=True))).logsumexp(0)
        bound = bind_values(model._binder("cpu"), values, with_latents=False)
        assert bound.instance.log_joint(values["m"].view(1, 1, 1), bound.data).item() == pytest.approx(
            expected.item()
        ), lines


NESTED = """
mu ~ Normal(0, 3); tau ~ LogNormal(0, 0.5)
for j in range(3) {
  a[j] ~ Normal(mu, tau)
  b[j] ~ Normal(0.5 * a[j] + (b[j - 1] if j else 0), 1)
  observe y[j] ~ Normal([a[j], b[j], a[j] - b[j]], 0.7)
}
"""


def test_a_climb_finds_the_mean_and_covariance_of_a_gaussian_model():
    instance = instance_of(NESTED.replace("tau ~ LogNormal(0, 0.5)", "tau = 2"))
    simulation, curvature = instance.simulate(1, {}), Curvature.of(instance)

    def density(x):
        return instance.run(queries.log_joint, {"u": x[:, None, None]}, {"data": simulation.data})["log_prob"].sum()

    u = simulation.u[:, 0, 0]
    covariance = torch.linalg.inv(-torch.autograd.functional.hessian(density, u))
    end = fit_laplace(curvature, simulation.data, simulation.u, torch.full((len(u), 1), 100.0).double(), 5)
    torch.testing.assert_close(end.centre[:, 0], u + covariance @ torch.autograd.functional.jacobian(density, u))
    axes = curvature.axes(end.factor)[..., 0]
    torch.testing.assert_close(axes @ axes.T, covariance)
    torch.testing.assert_close(curvature.marginal_variances(end.factor)[:, 0], covariance.diagonal())


CORRELATED = """s ~ LogNormal(zeros(2), 0.5)
for j in range(2) { b[j] ~ MultivariateNormal([1, 2], outer(s, s) * [[1, 0.8], [0.8, 1]]) }
observe y ~ Normal(b, 1)"""


@pytest.mark.parametrize("source", [NESTED, CORRELATED], ids=range(2))
def test_non_centring_whitens_the_prior_and_has_its_jacobian(source):
    instance = instance_of(source)
    data = instance.simulate(1, {}).data
    u = instance.run(queries.draw_prior, {"seed": instance.seeds(20_000, 1)}, {"data": data})["u"]
    innovations, log_det = instance.run(queries.uncentre, {"u": u}, {"data": data}).values()

    def centre(x):
        return instance.run(queries.centre, {"innovations": x}, {"data": data})["u"]

    torch.testing.assert_close(innovations[..., 0].cov(), torch.eye(len(u)).double(), atol=0.04, rtol=0)
    torch.testing.assert_close(centre(innovations), u)
    jacobian = torch.autograd.functional.jacobian(lambda x: centre(x[:, None, None]).flatten(), innovations[:, 0, 0])
    assert torch.linalg.slogdet(jacobian).logabsdet == pytest.approx(log_det[0, 0].item())


@pytest.mark.parametrize("prior", ["Gamma(exp(k), exp(k))", "Beta(exp(k), exp(k))", "Dirichlet(exp(k) * ones(2))"])
def test_a_huge_concentration_never_rounds_to_a_density_above_its_peak(prior):
    source = f"k ~ Normal(0, 100)\np ~ {prior}\nobserve y ~ Normal(sum(p * ones(2)), 1)"
    instance = sccnf.compile_source(source)._binder("cpu").runtime.at(ShapeSignature())
    k = torch.linspace(0, 200, 400, dtype=torch.float64)
    u = torch.zeros(2, len(k), 1, dtype=torch.float64)
    u[instance.mask.node_of[0], :, 0] = k
    log_joint = instance.log_joint(u, torch.ones(1, 1, dtype=torch.float64))[:, 0]
    assert (log_joint < k / 2).all() and log_joint[k < 25].isfinite().all()  # the peak is below the root of exp(k)


@pytest.mark.parametrize(
    ("likelihood", "limit"),
    [
        ("BetaBinomial(0.3 * exp(k), 0.7 * exp(k), 100)", stats.binom(100, 0.3).logpmf),
        ("GammaPoisson(exp(k), exp(k) / 28)", stats.poisson(28).logpmf),
        ("StudentT(exp(k), 28, 3)", stats.norm(28, 3).logpdf),
    ],
)
def test_a_distribution_reaches_its_limit_at_a_huge_concentration(likelihood, limit):
    model, k = sccnf.compile_source(f"k ~ Normal(0, 100)\nobserve y ~ {likelihood}"), np.linspace(25, 300, 56)
    found = model.log_prob({"k": k, "y": np.full_like(k, 30)}).numpy() - stats.norm.logpdf(k, 0, 100)
    np.testing.assert_allclose(found, limit(30), atol=1e-6)
