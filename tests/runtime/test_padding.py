"""Padding with blank rows is used only where it leaves the density as it was."""

import numpy as np
import pytest
import torch

import sccnf
from sccnf import elementary
from sccnf.compiler.padding import can_be_padded
from sccnf.runtime.padding import merge_by_padding

HEAD = "size N\ninput dose\na ~ Normal(0, 1)\ns ~ LogNormal(0, 1)\n"
PLATE = "for i in range(N) {\n input x[i]\n %s\n}\n"
PLAIN = "observe y[i] ~ Normal(a * x[i] + dose, s)"
SAFE = [
    PLATE % PLAIN,
    "def f(x, y) = x * y\n" + PLATE % "m = f(a, x[i])\n observe y[i] ~ Censored(Normal(m + i, s), low=0)",
    "input x[N]\nfor k in range(N) {\n observe y[k] ~ Normal(a * x[k], s)\n}",
]
UNSAFE = [
    PLATE % "observe y[i] ~ Normal(a * x[i], s / N)",
    PLATE % "observe y[i] ~ Normal(a * x[0], s)",
    PLATE % "z[i] ~ Normal(a, 1)\n observe y[i] ~ Normal(z[i] * x[i], s)",
    PLATE % (PLAIN + "\n report m[i] = a * x[i]"),
    PLATE % PLAIN + "report last = x[-1] * a",
    PLATE % PLAIN + "report total = sum(x) * a",
    PLATE % ("m[i] = a * x[i]\n" + PLAIN) + "report top = max(m)",
    "input x[N]\nfor i in range(N) {\n observe y[i] ~ Normal(a * (x[i] - mean(x)), s)\n}",
    "input x[N]\nfor i in range(N) {\n observe y[i] ~ Normal(a * x[N - 1 - i], s)\n}",
    "input x[N]\nobserve y ~ Normal(a * x, s)",
]


def ragged(rng):
    return [{"dose": rng.normal(), "x": rng.normal(size=n), "y": rng.normal(size=n)} for n in (3, 7, 0, 5, 3, 1)]


@pytest.mark.parametrize("body", UNSAFE)
def test_a_size_that_shapes_the_model_is_never_padded(body):
    assert not can_be_padded(sccnf.compile_source(HEAD + body)._compilation.module, "N")


@pytest.mark.parametrize("body", SAFE)
def test_padded_data_sets_keep_their_density(body):
    binder = sccnf.compile_source(HEAD + body)._binder("cpu")
    groups, u = binder.bind(ragged(np.random.default_rng(0))).groups, torch.randn(2, 4, 1).double()

    def densities(groups):
        parts = [
            (x.rows, binder.runtime.at(x.signature).log_joint(u.expand(-1, -1, len(x.rows)), x.data)) for x in groups
        ]
        return torch.cat([part for _, part in parts], 1)[:, np.concatenate([rows for rows, _ in parts]).argsort()]

    merged = merge_by_padding(binder.runtime, groups)
    assert (len(groups), len(merged)) == (5, 2)  # the empty one stays apart
    torch.testing.assert_close(densities(merged), densities(groups), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("start", ["anchor", "least-squares"])
def test_the_flow_answers_a_padded_data_set_as_it_does_alone(start):
    table = [{"id": k, **x} for k, x in enumerate(ragged(np.random.default_rng(1)))]
    guide = sccnf.train(sccnf.compile_source(HEAD + SAFE[0]), data=table, steps=30, start=start)
    together, alone = (guide.infer(rows, raw=True).draws["a"][0] for rows in (table, table[:1]))
    np.testing.assert_allclose(np.sort(together), np.sort(alone), atol=1e-3)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sinh", "tanh"])
def test_fast_elementary_functions_equal_torchs(name):
    x = torch.cat([torch.randn(9996).double() * 30, torch.tensor([0, -1, torch.inf, torch.nan])]).view(100, 100).T
    torch.testing.assert_close(
        getattr(elementary, name)(x), getattr(torch, name)(x), rtol=1e-14, atol=0, equal_nan=True
    )
    assert getattr(elementary, name)(x.requires_grad_()).requires_grad
