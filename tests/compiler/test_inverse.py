"""NaMI against d-separation, on random graphs written as programs."""

import json
import os
import random
import subprocess
import sys
from importlib.resources import files

import networkx as nx
import pytest

from sccnf.compiler.analysis.describe import as_json
from sccnf.compiler.analysis.masks import build_mask
from sccnf.compiler.driver import Compilation, read_source
from sccnf.compiler.errors import CompileError, Source
from sccnf.compiler.frontend.program import ShapeSignature


def invert(text, mode="auto", **sizes):
    return Compilation(Source("test", text), mode=mode).at(ShapeSignature(tuple(sizes.items())))


def random_model(seed):
    """Observed nodes may be anywhere, so some have children, and some latents have no observed descendant."""
    rng = random.Random(seed)
    size, density = rng.randint(3, 12), rng.uniform(0.15, 0.6)
    names = ["z0", *(f"{rng.choice('zzzx')}{k}" for k in range(1, size))]
    graph, lines = nx.DiGraph(), []
    for k, name in enumerate(names):
        parents = [other for other in names[:k] if rng.random() < density]
        graph.add_node(name)
        graph.add_edges_from((parent, name) for parent in parents)
        lines.append(f"{'observe ' * (name[0] == 'x')}{name} ~ Normal({' + '.join(parents) or 0}, 1)")
    return graph, "\n".join(lines)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_inverse_is_faithful_and_minimal_on_random_graphs(mode):
    for seed in range(400):
        graph, text = random_model(seed)
        inverse = invert(text, mode)
        listing = as_json(inverse)
        assert {name: set(found) for name, found in listing["parents"].items()} == {
            n: set(graph.pred[n]) for n in graph
        }
        assert inverse.edges == sum(map(len, listing["inverse"].values()))
        known = set(listing["observed"])
        for latent in listing["latents"]:
            parents = set(listing["inverse"][latent])
            assert parents <= known, text
            assert nx.is_d_separator(graph, {latent}, known - parents, parents), text
            for parent in parents:
                assert not nx.is_d_separator(graph, {latent}, (known - parents) | {parent}, parents - {parent}), text
            known.add(latent)
        assert known == set(graph)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_order_is_that_of_the_published_algorithm(mode):
    """A literal NaMI on explicit edges, among the latents with an observed descendant."""
    for seed in range(200):
        graph, text = random_model(seed)
        kept = {n for n in graph if any(other[0] == "x" for other in nx.descendants(graph, n) | {n})}
        moral, left, order = nx.moral_graph(graph.subgraph(kept)), {n for n in kept if n[0] == "z"}, []

        def missing(node, moral=moral):
            near = sorted(moral[node])
            return [(a, b) for a in near for b in near if a < b and "z" in a + b and not moral.has_edge(a, b)]

        while left:
            upstream = graph.pred if mode == "forward" else graph.succ
            node = min((n for n in left if left.isdisjoint(upstream[n])), key=lambda n: (len(missing(n)), int(n[1:])))
            moral.add_edges_from(missing(node))
            moral.remove_node(node)
            left.remove(node)
            order.append(node)
        assert as_json(invert(text, mode))["latents"][: len(order)] == order[::-1], text


def test_auto_takes_the_sparser_mode():
    for seed in range(200):
        _, text = random_model(seed)
        assert invert(text).edges == min(invert(text, mode).edges for mode in ("forward", "reverse"))


def test_eight_schools_has_the_edges_counted_by_hand():
    source = read_source(files("sccnf.models") / "eight_schools.ppl")
    edges = {mode: Compilation(source, mode=mode).at(ShapeSignature()).edges for mode in ("auto", "reverse", "forward")}
    assert edges == {"auto": 41, "reverse": 41, "forward": 81}


def test_inverse_is_the_same_under_any_hash_seed():
    script = (
        "import json; from tests.compiler.test_inverse import *\n"
        "print(json.dumps([as_json(invert(random_model(k)[1], m)) for k in range(40) for m in ('forward', 'reverse')]))"
    )
    outputs = {
        subprocess.run(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True, check=True
        ).stdout
        for seed in ("1", "2", "12345")
    }
    assert len(outputs) == 1 and len(json.loads(outputs.pop())) == 80


def test_discrete_latents_are_drawn_after_the_continuous_ones():
    listing = as_json(invert("z ~ Bernoulli(0.5)\nmu ~ Normal(z, 1)\nobserve y ~ Normal(mu, 1)"))
    assert listing["latents"] == ["mu", "z"] and listing["inverse"] == {"mu": ["y"], "z": ["mu"]}


@pytest.mark.parametrize("kind", ["faithful", "dense", "random"])
def test_masks_read_only_earlier_levels(kind):
    for seed in range(50):
        inverse = invert(random_model(seed)[1])
        mask, faithful = build_mask(inverse, kind, seed), build_mask(inverse)
        assert all(parent < level.start for level in mask.levels for found in mask.parents[level] for parent in found)
        nodes, data = len(mask), len(inverse.graph.data)
        expected = nodes * (nodes + 1) // 2 + nodes * data if kind == "dense" else faithful.matrix().sum()
        assert mask.matrix().sum() == expected


def test_large_plates_and_chains_compile_without_expanding_their_inverse():
    plate = "size N\na ~ Normal(0, 1)\nfor i in range(N) { input x[i]; observe y[i] ~ Normal(a * x[i], 1) }"
    assert invert(plate, N=100_000).edges == 200_000
    chain = "size N\nfor t in range(N) { z[t] ~ Normal(z[t - 1] if t else 0, 1); observe y[t] ~ Normal(z[t], 1) }"
    assert invert(chain, N=2000).edges == 1999 + 2000 * 2001 // 2


def test_noise_joins_the_latents_and_data_that_share_it_and_no_others():
    source = """
    a ~ Normal(zeros(4), 1)
    noise shared_by_two ~ Normal(0, 1)
    noise inner ~ Normal(a[2], 1)
    noise outer ~ Normal(inner, 1)
    observe w = a[0] + shared_by_two
    observe x = a[1] + shared_by_two
    observe y = outer
    observe z ~ Normal(a[3], 1)
    """
    inverse = {name: set(parents) for name, parents in as_json(invert(source))["inverse"].items()}
    first, second = sorted(["a[0]", "a[1]"], key=list(inverse).index)
    assert inverse == {first: {"w", "x"}, second: {first, "w", "x"}, "a[2]": {"y"}, "a[3]": {"z"}}


def test_noise_has_a_limit_of_its_own():
    source = "mu ~ Normal(0, 1)\nnoise e ~ Normal(zeros(1000001), 1)\nobserve y = mu + sum(e)"
    with pytest.raises(CompileError, match="the model has 1,000,001 noise values"):
        invert(source)
