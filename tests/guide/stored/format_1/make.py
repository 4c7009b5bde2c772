"""Writes the files of this folder. Run it with release 0.1.0 (commit 827a899), which wrote format 1.

The weights repeat a short pattern of random numbers, so that every wire matters and yet the files compress well.
"""

import lzma
import signal
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import sccnf
from sccnf.compiler.plates import plan_layout
from sccnf.files.saved import write_saved
from sccnf.guide import posterior, storage
from sccnf.guide.task import GuideTask
from sccnf.runtime.named import bind_values

HERE = Path(__file__).parent
GRID = """z ~ Normal(zeros([12, 12]), 1)
observe y ~ Normal(z[1:, 1:] + z[:-1, 1:] + z[1:, :-1] + 0.5 * z[:-1, :-1], 1)
observe w ~ Normal(stack([z, -z]), 2)"""
IMAGE = """patch ~ Normal(zeros([9, 9]), 1)
observe output ~ Normal(conv2d(patch, outer([1, 2, 1], [1, 2, 1]) / 16, stride=2), 0.5)"""
CLIQUE = """b ~ Normal(zeros(110), 1)
observe total ~ Normal(sum(b[:70]), 1)
observe y ~ Normal(b[arange(90) * 7 % 110] + b[arange(90) * 11 % 109], 1)"""
CHAIN = """size T in [2, 9]
s ~ HalfNormal(1)
x[0] ~ Normal(0, 1)
for t in range(1, T) {
  x[t] ~ Normal(x[t - 1], s)
}
observe y ~ Normal(x, 1)"""
CROSSED = """size N
input g[N] in J
input h[N] in K
a ~ Normal(zeros(J), 1)
b ~ Normal(zeros(K), 1)
observe y ~ Normal(a[g] + b[h], linspace(1, 2, N))"""
ONE_GROUPING = """size N
input g[N] in J
mu ~ Normal(0, 1)
a ~ Normal(mu * ones(J), 1)
observe y ~ Normal(a[g], 1)"""
RNG = np.random.default_rng(0)


def crossed(n, j, k):
    groups = {"g": RNG.permutation(np.arange(n) % j)[None], "h": RNG.permutation(np.arange(n) % k)[None]}
    return groups | {name: RNG.normal(size=(1, size)) for name, size in {"y": n, "a": j, "b": k}.items()}


def grouped(n, j):
    values = crossed(n, j, 1)
    return {"mu": values["b"][0], **{name: values[name] for name in "gay"}}


def chain(length):
    return {"s": np.array([0.7]), "x": RNG.normal(size=(1, length)), "y": RNG.normal(size=(1, length))}


# name: source, constants, settings, layout version, and values at each signature (by default, one simulation)
CASES = {
    "grid": (GRID, {}, {}, 2, None),
    "grid_layout_1": (GRID, {}, {}, 1, None),
    "image": (IMAGE, {}, {}, 2, None),
    "image_layout_1": (IMAGE, {}, {}, 1, None),
    "clique": (CLIQUE, {}, {}, 2, None),
    "chain": (CHAIN, {}, {"start": "anchor"}, 2, [chain(9), chain(4), chain(80)]),
    "random": (CHAIN, {"T": 6}, {"mask": "random", "seed": 3}, 2, None),
    "dense": (CHAIN, {"T": 4}, {"mask": "dense"}, 2, None),
    "one_grouping": (ONE_GROUPING, {}, {"start": "anchor"}, 2, [grouped(14, 4), grouped(200, 70)]),
    "groups": (CROSSED, {}, {}, 2, [crossed(14, 4, 3), crossed(200, 70, 9)]),
    "fixed_groups": (CROSSED, {"N": 9, "J": 4, "K": 3}, {}, 2, [crossed(9, 4, 3), crossed(9, 4, 3)]),
}


def write(name, source, constants, settings, version, values, scratch):
    posterior.plan_layout = lambda mask, resized, _: plan_layout(mask, resized, version)
    model = sccnf.compile_source(source, constants)
    table = {key: x for key, x in values[0].items() if key in "ghy"} if "group" in name else None
    guide = sccnf.train(model, data=table, steps=0, width=4, **{"start": "prior", **settings})
    for weight in guide._posterior.parameters():
        pattern = np.resize(np.random.default_rng(1).normal(size=101), weight.shape)
        weight.copy_(torch.tensor(pattern / (2 + weight.shape[-1]) ** 0.5 / 2))
    saved = storage.to_saved(guide._trained)
    if version == 1:
        saved = replace(saved, settings={key: x for key, x in saved.settings.items() if key != "layout"})
    write_saved(scratch / name, saved)
    (HERE / f"{name}.sccnf.xz").write_bytes(lzma.compress((scratch / name).read_bytes()))

    expected = {}
    for k, own in enumerate(values or [model.simulate(1, seed=0)]):
        expected |= {f"{k} values {key}": np.asarray(x) for key, x in own.items()}
        expected[f"{k} log_prob"] = guide.log_prob(own)
        if source == ONE_GROUPING:  # one graph may serve all its groupings, so only the density is pinned
            continue
        mask = guide._posterior.runtime.at(bind_values(guide._binder, own, with_latents=True).extent).mask
        wiring = guide._posterior.layout.wire(mask)
        expected |= {f"{k} wiring {key}": x for key, x in wiring_tables(wiring).items()}
        expected |= {f"{k} mask": mask.matrix(), f"{k} latents": mask.latents}
    np.savez_compressed(HERE / f"{name}.npz", **expected)


def wiring_tables(wiring):
    return {key: getattr(wiring, key) for key in ("families", "parents", "neighbours", "direct", "direct_slots")}


def write_checkpoint(scratch):
    """Of a run that is interrupted in step 3 of 5."""
    steps, loss = [], GuideTask.loss

    def interrupting(task, done):
        steps.append(done)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)
        return loss(task, done)

    GuideTask.loss = interrupting
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nobserve y ~ Normal(mu, 0.5)")
    with suppress(KeyboardInterrupt):
        sccnf.train(model, steps=5, width=2, depth=1, start="prior", output=scratch / "guide.sccnf")
    (HERE / "guide.sccnf.checkpoint.xz").write_bytes(lzma.compress((scratch / "guide.sccnf.checkpoint").read_bytes()))


with tempfile.TemporaryDirectory() as folder:
    for case, recipe in CASES.items():
        write(case, *recipe, Path(folder))
    write_checkpoint(Path(folder))
