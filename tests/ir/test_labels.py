"""Labels that are read with the data give what a program compiled for that one grouping gives."""

import numpy as np
import pytest
import torch

import sccnf
from sccnf.backends.runtime import Runtime
from sccnf.compiler.analysis.plates import plan_layout
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Binder
from sccnf.guide.indices import GraphIndices
from sccnf.guide.pooling import pooled_sums
from tests.ir.test_information import information_of

ROWS, GROUPS = 11, 5
HEAD = "size N\ninput g[N] in J\nmu ~ Normal(0, 2)\ntau ~ LogNormal(0, 0.5)\n"
CENTRED = HEAD + "a ~ Normal(mu * ones(J), tau)\n"
READ_WITH_THE_DATA = {
    "vector": CENTRED + "observe y ~ Normal(a[g], 1)\nreport fitted = a[g]",
    "loop": """size N
        for i in range(N) { input g[i] in J }
        mu ~ Normal(0, 2); a ~ Normal(mu * ones(J), 1); s ~ HalfNormal(1)
        for i in range(N) { input x[i] ~ Normal(0, 1); observe y[i] ~ StudentT(4, a[g[i]] + mu * x[i], s) }""",
    "non-centred": HEAD + "z ~ Normal(zeros(J), 1)\na = mu + tau * z\nobserve y ~ Poisson(exp(a[g] / 4))",
    "matrix": HEAD
    + "input x[N] ~ Normal(0, 1)\nb ~ Normal(mu * ones([J, 2]), tau)\nobserve y ~ Normal(b[g, 0] + b[g, 1] * x, 1)",
    "vector events": HEAD + "b ~ Normal(mu * ones([J, 2]), tau)\nobserve y ~ MultivariateNormal(b[g], eye(2) + tau)",
    "scales": CENTRED + "s ~ LogNormal(zeros(J), 0.3)\nobserve y ~ Normal(a[g], s[g])",
    "two observations": CENTRED + "observe y ~ Normal(a[g], 1)\nobserve k ~ Bernoulli(logits=a[g] - mu)",
    "a chain of groups": HEAD
    + "a[0] ~ Normal(mu, 1)\nfor j in range(1, J) { a[j] ~ Normal(a[j - 1], tau) }\nobserve y ~ Normal(a[g], 1)",
    "reversed rows": CENTRED + "observe y ~ Normal(a[g[::-1]], 1)",
}
#: These may be compiled either way. Only their values are tested.
OTHERS = {
    "rows of a matrix": HEAD + "b ~ Normal(mu * ones([J, 2]), tau)\nobserve y ~ Normal(b[g], 1)",
    "comparison": CENTRED + "observe y ~ Normal(a[g] + mu * (g == 0), 1)",
    "data by label": CENTRED + "input w[J] ~ Normal(0, 1)\nobserve y ~ Normal(a[g] * w[g], 1)",
    "data within": CENTRED + "input w[J] ~ Normal(0, 1)\nc = a * w\nobserve y ~ Normal(c[g], 1)",
    "constants by label": CENTRED + "observe y ~ Normal(a[g] * arange(J)[g], 1)",
    "zeros within": CENTRED + "c = a * arange(J) + tau * (arange(J) == 0)\nobserve y ~ Normal(c[g], 1)",
    "zeros by row": CENTRED + "observe y ~ Normal(a[g] * (arange(N) > 6), 1)",
    "latents by row": CENTRED + "e ~ Normal(a[g], 1)\nobserve y ~ Normal(e, 1)",
    "errors by row": CENTRED + "e ~ Normal(zeros(N), 1)\nobserve y ~ Normal(a[g] + e, 1)",
    "discrete": CENTRED + "z ~ Bernoulli(0.4 * ones(J))\nobserve y ~ Normal(a[g] * z[g], 1)",
    "two rows": CENTRED + "observe y ~ Normal(a[g[1:]] - a[g[:-1]], 1)",
    "some rows": CENTRED + "observe y ~ Normal(a[g[:7]], 1)",
    "one sum": CENTRED + "observe y ~ Normal(sum(a[g]), 1)",
    "one of them besides": CENTRED + "observe y ~ Normal(a[g] - a[0], 1)",
    "a forecast": CENTRED + "observe y ~ Normal(a[g], 1)\nnew ~ Normal(a[g], 1)",
    "crossed": CENTRED + "input h[N] in K\nb ~ Normal(zeros(K), 1)\nobserve y ~ Normal(a[g] + b[h], 1)",
}


def groupings(seed, count=GROUPS):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.concatenate([np.arange(count), rng.integers(0, count, ROWS - count)]))


class Pair:
    """One data set, bound as a user's table is and in an instance for its own grouping."""

    def __init__(self, source, backend, seed):
        self.compilation = sccnf.compile_source(source)._compilation
        runtime = Runtime(self.compilation, torch.device("cpu"), backend=backend)
        binder = Binder(runtime)
        labels = {"g": groupings(seed), "h": groupings(seed + 100, 3)}
        labels = {name: labels[name] for name in binder.labelled}
        sizes = {"N": ROWS, "J": GROUPS, "K": 3}
        groups = tuple((name, tuple(x.tolist())) for name, x in labels.items())
        self.own = runtime.at(ShapeSignature(tuple((size, sizes[size]) for size in binder.free_sizes), groups))
        self.seeds = torch.full((1, 1), float(seed), dtype=torch.float64)
        self.simulation = self.own.simulate(1, {}, self.seeds)
        table = {name: x.numpy() for name, x in self.simulation.values.items() if name in self.data_names()}
        (group,) = binder.bind(table | {name: x[None] for name, x in labels.items()}).groups
        self.bound, self.data = runtime.at(group.signature), group.data
        self.declared = torch.zeros(len(self.own.graph.latents), 1, 1, dtype=torch.float64)
        self.declared[self.own.mask.latents] = self.simulation.u
        self.u = self.declared[self.bound.mask.latents]

    def data_names(self):
        return {site.name for site in self.own.graph.data.sites}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", [*READ_WITH_THE_DATA, *OTHERS])
def test_a_data_set_gets_the_values_of_its_own_grouping(name, backend):
    pair = Pair((READ_WITH_THE_DATA | OTHERS)[name], backend, seed=1)
    own, bound, truth = pair.own, pair.bound, pair.simulation
    assert own.density.labelling is None and (bound.density.labelling is not None or name in OTHERS)
    torch.testing.assert_close(bound.log_joint(pair.u, pair.data), own.log_joint(truth.u, truth.data))
    torch.testing.assert_close(
        bound.results(pair.u, pair.data, pair.seeds), own.results(truth.u, truth.data, pair.seeds)
    )
    u = pair.declared.flatten().numpy()
    for found, expected in zip(information_of(bound, u, pair.data), information_of(own, u, truth.data), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)
    again = bound.simulate(1, {key: x for key, x in bound.inputs_in(pair.data).items() if key == "labels"}, pair.seeds)
    torch.testing.assert_close(again.data, pair.data)


@pytest.mark.parametrize("name", [*READ_WITH_THE_DATA, *OTHERS])
def test_a_guide_pools_each_row_at_the_node_of_its_own_grouping(name):
    pair = Pair((READ_WITH_THE_DATA | OTHERS)[name], "torch", seed=2)
    larger = pair.compilation.check(ShapeSignature((("N", 2 * ROWS), ("J", 2 * GROUPS))))
    layout = plan_layout(pair.bound.mask, larger)

    def sums(instance, data):
        """Of each pool's data, at each latent in order of declaration."""
        indices, order = GraphIndices(instance, layout), np.argsort(instance.mask.latents)
        rows = [data[numbers].float() for numbers in indices.rows]
        return [pooled_sums([x], pool, data, indices)[1][order] for pool, x in enumerate(rows)]

    torch.testing.assert_close(sums(pair.bound, pair.data), sums(pair.own, pair.simulation.data))
