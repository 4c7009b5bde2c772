"""The element-level graph against autograd: an element's parents are exactly what its mean moves with."""

import pytest
import torch

import sccnf

EXPRESSIONS = [
    "z[1:4] + z[0:3]",
    "z[::-2] * z[-1]",
    "z[[0, 0, 5]]",
    "sum(reshape(z, [2, 3]), axis=0)",
    "logsumexp(reshape(z, [2, 3]), axis=1)",
    "cumsum(z)",
    "cumprod(reshape(z, [3, 2]), axis=0)",
    "softmax(reshape(z, [2, 3]), axis=1)",
    "[[1, 0, 0, 2, 0, 0], [0, 0, 3, 0, 0, 0]] @ z",
    "reshape(z, [2, 3]) @ [[1, 0], [0, 0], [2, 3]]",
    "reshape(z[0:4], [2, 2]) @ z[4:6]",
    "outer(z[0:2], z[3:6])",
    "transpose(reshape(z, [2, 3]))[1]",
    "concatenate([z[4:], [1], z[:1]])",
    "where([1, 0, 1], z[0:3], z[3:6])",
    "[1, 0, 2] * z[0:3] + z[3]",
    "diag(z[0:2])",
    "diff(z)",
    "roll(z, 2)",
    "cholesky(9 * eye(3) + outer(z[0:3], z[0:3]))",
    "inv(9 * eye(2) + reshape(z[0:4], [2, 2]))",
    "conv1d(z, [1, 0, 2], stride=2, padding=1)",
    "conv2d(reshape(z, [2, 3]), [[1, 2]])",
    "conv_transpose2d(reshape(z, [2, 3]), [[1, 2], [3, 4]], stride=2)",
    "running(z)",
    "ode(decay, z[0:1], [1, 2], z[1])",
]
PRELUDE = """
def running(x) { s[0] = x[0]
  for k in range(1, 4) { s[k] = tanh(s[k - 1]) + x[k] }
  return s }
def decay(t, y, rate) = -rate * y
z ~ Normal(zeros(6), 1)
"""


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_parents_are_exactly_what_autograd_finds(expression):
    model = sccnf.compile_source(f"{PRELUDE}observe y ~ Normal({expression}, 1)")
    values, parents = model.simulate(1, seed=1), model.graph()["parents"]
    for place, name in enumerate(model.graph()["observed"]):
        z, y = values["z"].clone().requires_grad_(), torch.full_like(values["y"], torch.nan)
        y.view(-1)[place] = 0.7
        (gradient,) = torch.autograd.grad(model.log_prob({"z": z, "y": y}), z)
        assert parents[name] == [f"z[{k}]" for k in range(6) if abs(gradient + z)[0, k] > 1e-13], name


def parents_of(source):
    return sccnf.compile_source(source).graph()["parents"]


def test_a_bound_that_depends_on_a_latent_adds_its_edge():
    assert parents_of("a ~ Uniform(0, 2)\nb ~ Uniform(0, a)\nobserve y ~ Normal(b, 1)")["y"] == ["a", "b"]


def test_a_simplex_is_a_clique():
    parents = parents_of("p ~ Dirichlet(ones(4))\nobserve y ~ Normal(p[0], 1)")
    assert parents["p[2]"] == ["p[0]", "p[1]"] and parents["y"] == ["p[0]", "p[1]", "p[2]"]


def test_a_computed_index_reads_every_candidate_of_its_own_row_only():
    parents = parents_of(
        "m ~ Normal(zeros([2, 2]), 1)\nfor i in range(2) { input g[i]; observe y[i] ~ Normal(m[i, g[i]], 1) }"
    )
    assert parents["y[1]"] == ["m[1,0]", "m[1,1]", "g[1]"]


def test_a_recursion_on_observed_values():
    parents = parents_of(
        "r ~ Normal(0, 1)\ninput y[0:2]\nfor t in range(2, 5) { observe y[t] ~ Normal(r * y[t - 2], 1) }"
    )
    assert parents["y[4]"] == ["r", "y[2]"] and parents["y[2]"] == ["r", "y[0]"]
