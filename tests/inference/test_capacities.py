"""Data sets of nearby sizes share a density only where that leaves each posterior as it was."""

import numpy as np
import pytest
import torch
from scipy import stats

import sccnf
from sccnf.data.capacities import Capacities

HEAD = "size N\ninput dose\na ~ Normal(0, 1)\ns ~ LogNormal(0, 1)\n"
PLATE = "for i in range(N) {\n input x[i]\n %s\n}\n"
PLAIN = "observe y[i] ~ Normal(a * x[i] + dose, s)"
GROUPED = "size J\ninput g[N] in J\ninput x[N]\nb ~ Normal(zeros(J), 1)\nobserve y ~ Normal(a * x + b[g], s)"
SHARING = [
    PLATE % PLAIN,
    PLATE % "observe y[i] ~ Normal(a * x[0], s)",
    "def f(x, y) = x * y\n" + PLATE % "m = f(a, x[i])\n observe y[i] ~ Censored(Normal(m + i, s), low=-9)",
    PLATE % "observe y[i] ~ Mixture([1, 2], Normal([a, x[i]], s))",
    "input x[N]\nobserve y ~ Normal(a * cumsum(x), s)",
    "input x[N]\nobserve y ~ Normal(stack([x, x * x], 1) @ [a, dose], s)",
    "q[0] = 0\n" + PLATE % "observe y[i] ~ Normal(q[i], s)\n q[i + 1] = q[i] + tanh(a) * (y[i] - x[i])",
    "k ~ Bernoulli(0.3)\n" + PLATE % "observe y[i] ~ Normal(a * x[i] + k, s)",
    GROUPED,
]
APART = [
    PLATE % "observe y[i] ~ Normal(a * x[i], s / N)",
    PLATE % "observe y[i] ~ Normal(a * x[i] + i / N, s)",
    PLATE % "z[i] ~ Normal(a, 1)\n observe y[i] ~ Normal(z[i] * x[i], s)",
    PLATE % (PLAIN + "\n report m[i] = a * x[i]"),
    PLATE % PLAIN + "report last = x[-1] * a",
    PLATE % PLAIN + "report total = sum(x) * a",
    PLATE % ("m[i] = a * x[i]\n" + PLAIN) + "report top = max(m)",
    "input x[N]\nobserve y ~ Normal(a * (x - mean(x)), s)",
    "input x[N]\nobserve y ~ Normal(a * (x @ x) + zeros(N), s)",
    "input x[N]\nfor i in range(N) {\n observe y[i] ~ Normal(a * x[N - 1 - i], s)\n}",
    "input x[N]\nobserve y ~ MultivariateNormal(a * x, s * eye(N))",
    "input x[N]\nfor i in range(N) {\n observe y[i] ~ Mixture(ones(N), Normal(a * x, s))\n}",
]


def ragged(body, sizes=(3, 7, 5, 3, 20, 17)):
    rng = np.random.default_rng(0)
    rows = [{"id": k, "dose": 0.3, "x": rng.normal(size=n), "y": rng.normal(size=n)} for k, n in enumerate(sizes)]
    if body == GROUPED:
        rows = [{**row, "g": rng.permutation(np.arange(len(row["x"])) % 2)} for row in rows]
    return rows


def own_and_widened(body):
    binder = sccnf.compile_source(HEAD + body)._binder("cpu")
    groups = binder.bind(ragged(body)).groups
    capacities = Capacities(binder.runtime, [group.signature for group in groups])
    return binder.runtime, groups, [capacities.widened(group) for group in groups]


@pytest.mark.parametrize("body", SHARING, ids=range(len(SHARING)))
def test_a_data_set_keeps_its_density_and_gradient_at_its_capacity(body):
    runtime, groups, widened = own_and_widened(body)
    assert sorted({dict(x.signature.sizes)["N"] for x in widened}) == [7, 20]
    for pair in zip(groups, widened, strict=True):
        u = torch.randn(len(runtime.at(pair[0].signature).mask), 4, 1, dtype=torch.float64)
        own, wide = (runtime.at(x.signature).log_joint_and_gradient(u, x.data) for x in pair)
        assert own[0].isfinite().all()
        torch.testing.assert_close(wide, own, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("body", APART, ids=range(len(APART)))
def test_a_size_that_shapes_the_model_is_kept(body):
    _, groups, widened = own_and_widened(body)
    assert [x.signature for x in widened] == [x.signature for x in groups]


@pytest.mark.parametrize("body", [SHARING[0], SHARING[6], GROUPED], ids=["plate", "recursion", "groups"])
def test_a_data_set_is_answered_as_it_is_alone(body):
    table = ragged(body, sizes=(6, 8, 5))
    guide = sccnf.train(sccnf.compile_source(HEAD + body), data=table, steps=20)
    together, alone = (guide.infer(rows, predictive=True) for rows in (table, table[:1]))
    assert together.summary["verdict"][0] == "ok" and together.summary["method"][0] == alone.summary["method"][0]
    numbers = alone.summary.select_dtypes(float).columns
    np.testing.assert_allclose(together.summary.loc[:0, numbers], alone.summary[numbers], rtol=1e-3, atol=1e-4)


def test_data_sets_with_different_numbers_of_discrete_latents_are_answered():
    source = "size N\nw ~ Beta(2, 2)\nfor i in range(N) {\n z[i] ~ Bernoulli(w)\n observe y[i] ~ Poisson(3 * z[i])\n}"
    counts = [[0, 2], [0, 0, 4], [1, 0, 0, 0, 5]]
    summary = sccnf.infer(sccnf.compile_source(source), [{"y": y} for y in counts]).summary
    w = np.linspace(0, 1, 2001)[:, None]
    for y, log_evidence in zip(map(np.array, counts), summary["log_evidence"], strict=True):
        density = 6 * w[:, 0] * (1 - w[:, 0]) * (w * stats.poisson.pmf(y, 3) + (1 - w) * (y == 0)).prod(1)
        assert log_evidence == pytest.approx(np.log(np.trapezoid(density, w[:, 0])), abs=0.05)
