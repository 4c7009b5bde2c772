"""Native code against torch, and the IR's gradients against autograd, on whole models."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.families import FAMILIES, WRAPPERS
from sccnf.compiler.ir import queries
from tests.ir.programs import COVERING, random_program
from tests.ir.running import instance_of
from tests.ir.test_distributions import SCALAR

ROOT = Path(__file__).parents[2]
FILES = sorted([*(ROOT / "models").glob("*.ppl"), *(ROOT / "benchmarks" / "models").rglob("*.ppl")])
CONSTANTS = {"bernoulli_glm": {"precision": np.eye(10), "design": np.random.default_rng(0).normal(size=(100, 10))}}
SETS = 7
NEAR, FAR = (0, 0.1, 0.5), (5, 40, 800, 1e160)  # distances from the simulated latents
EDGES = (0, 1, -1, 0.5, 1e-200, 1e300, np.inf, -np.inf)


def case_sources():
    """Every string in the tests of cases that is a model."""
    tree = ast.parse((ROOT / "tests" / "inference" / "test_cases.py").read_text())
    texts = [x.value for x in ast.walk(tree) if isinstance(x, ast.Constant) and isinstance(x.value, str)]
    return list(dict.fromkeys(text for text in texts if "~" in text))


def simulated(instance):
    """Inputs without a distribution are small whole numbers in rising order, which suit counts, times and doses."""
    given = {}
    for site in instance.sites:
        if site.role == "input" and site.distribution is None:
            numbers = 1 + torch.arange(np.prod(site.shape, dtype=int), dtype=torch.float64, device=instance.device)
            given[site] = numbers.view(*site.shape, 1, 1)
    seeds = torch.arange(SETS, dtype=torch.float64, device=instance.device)[None]
    return instance.simulate(SETS, given, seeds)


def around(u, distances):
    noise = torch.randn(len(u), len(distances), SETS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return u + noise * torch.tensor(distances, dtype=torch.float64)[:, None]


def replaced(instance, data, values):
    """Each data set has one of the values in place of some of its observations."""
    data, rng = data.clone(), np.random.default_rng(0)
    for site in instance.graph.data.sites:
        if site.role == "observed":
            for column in range(SETS):
                numbers = instance.graph.data.of(site)[rng.random(site.factors) < 0.3]
                data[numbers.ravel(), column] = values[column % len(values)]
    return data


def moderate(log_prob, u):
    """Elsewhere a partial derivative may overflow, as that of 1 / sqrt(x) does at 1e-250."""
    return (log_prob > -1e12) & (u.abs() < 300).all(0)


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_backends_agree(native, reference):
    """Two back ends may round an ODE's error differently, and then take different steps."""
    tolerance = 1e-4 if native.ode_states else 1e-7
    simulation, expected = simulated(native), simulated(reference)
    assert_close(simulation.u, expected.u, tolerance)
    assert_close(simulation.data, expected.data, tolerance)
    if not native.program.has_density:
        return

    def both(query, u, data):
        return [instance.run(query, {"u": u}, {"data": data}) for instance in (native, reference)]

    near = around(expected.u, NEAR)
    seeds = torch.rand(near.shape[1:], dtype=torch.float64)
    found, truth = (instance.results(near, expected.data, seeds) for instance in (native, reference))
    for name in truth:
        assert_close(found[name], truth[name], tolerance)
    for data in (expected.data, replaced(native, expected.data, [np.nan]), replaced(native, expected.data, EDGES)):
        found, truth = both(queries.log_joint_and_gradient, near, data)
        assert_close(found["log_prob"], truth["log_prob"], tolerance)
        assert_close(both(queries.log_joint, near, data)[0]["log_prob"], truth["log_prob"], tolerance)
        is_moderate = moderate(truth["log_prob"], near)
        assert_close(found["gradient"][:, is_moderate], truth["gradient"][:, is_moderate], 100 * tolerance)
        assert truth["gradient"][:, is_moderate].isfinite().all()
    if not native.ode_states:  # where a solver gives up depends on its steps
        found, truth = both(queries.log_joint, around(expected.u, FAR), expected.data)
        assert_close(found["log_prob"], truth["log_prob"], 1e-3)  # sums of huge terms lose digits


def assert_gradient_is_autograds(native, reference):
    simulation = simulated(reference)
    u = around(simulation.u, NEAR).requires_grad_()
    data = replaced(native, simulation.data, [np.nan])
    log_prob = reference.run(queries.log_joint, {"u": u}, {"data": data})["log_prob"]
    is_possible = moderate(log_prob, u)
    if log_prob.requires_grad:
        (expected,) = torch.autograd.grad(log_prob[is_possible].sum(), u)
        found = native.log_joint_and_gradient(u.detach(), data)[1]
        assert expected[:, is_possible].isfinite().all()
        assert_close(found[:, is_possible], expected[:, is_possible], 1e-3 if native.ode_states else 1e-6)
    return is_possible


def check(source, constants=None, **sizes):
    native, reference = (instance_of(source, backend, constants, **sizes) for backend in ("auto", "torch"))
    assert_backends_agree(native, reference)
    return assert_gradient_is_autograds(native, reference) if native.program.has_density else None


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_model_files(path):
    check(path.read_text(), CONSTANTS.get(path.stem))


@pytest.mark.parametrize("rows", [0, 1, 2])
@pytest.mark.parametrize("name", ["pharmacokinetics", "q_learning", "mixture", "regression"])
def test_the_smallest_sizes(name, rows):
    (path,) = (path for path in FILES if path.stem == name)
    check(path.read_text(), N=rows, T=rows)


@pytest.mark.parametrize("source", case_sources(), ids=lambda source: source[:20])
def test_models_of_the_cases(source):
    try:
        instance_of(source)
    except CompileError:
        pytest.skip("a part of a model, or one that must be refused")
    check(source)


@pytest.mark.parametrize("distribution", SCALAR)
def test_scalar_distributions_at_the_edges_of_their_supports(distribution):
    source = f"z ~ {distribution}\nm ~ Normal(0, 1)\nobserve y ~ Normal(m, 1)\n"
    source += f"for i in range(9) {{ observe x[i] ~ {distribution} }}"
    if FAMILIES[distribution.partition("(")[0]].kind != "integer":
        source += "\nobserve w ~ Normal(arctan(z), 1)"
    check(source)


@pytest.mark.parametrize("seed", range(COVERING))
def test_random_programs(seed):
    is_possible = check(random_program(seed))
    assert is_possible[0].double().mean() > 0.5, "the program is too often undefined to test anything"


def test_the_random_programs_use_every_distribution():
    text = "\n".join(map(random_program, range(COVERING)))
    assert all(f"{name}(" in text for name in (*FAMILIES, *WRAPPERS))
