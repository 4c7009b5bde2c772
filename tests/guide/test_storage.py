"""Saved guides: they keep their wiring, those of format 1 get exactly theirs, and none holds its table."""

import lzma
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

import sccnf
from sccnf.compiler.analysis.inverse import Elimination
from sccnf.compiler.analysis.plates import LayoutRules
from sccnf.data.designs import Designs
from sccnf.data.named import bind_values
from sccnf.files.saved import read_saved, write_saved
from sccnf.guide.settings import Settings
from sccnf.guide.task import GuideTask
from sccnf.guide.training import Trained, calibrated
from sccnf.training.loop import History

FORMAT_1 = Path(__file__).parent / "stored" / "format_1"
CASES = ["grid", "grid_layout_1", "image", "image_layout_1", "clique", "chain", "random", "dense"]
CASES += ["one_grouping", "groups", "fixed_groups"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"flow": "ffjord"},
        {"flow": "ffjord", "mask": "none"},
        {"mask": "random", "seed": 3},
        {"start": "least-squares"},
    ],
)
def test_a_saved_guide_gives_the_same_answers(settings, tmp_path):
    model = sccnf.compile(files("sccnf.models") / "state_space.ppl", {"T": 3}, inverse="forward")
    guide = sccnf.train(model, steps=5, output=tmp_path / "guide.sccnf", **settings)
    loaded, values = sccnf.load(tmp_path / "guide.sccnf"), model.simulate(3, seed=0)
    assert torch.equal(loaded.log_prob(values), guide.log_prob(values))
    assert loaded.infer(values).summary.equals(guide.infer(values).summary)
    assert [path.name for path in tmp_path.iterdir()] == ["guide.sccnf"]
    assert str(files("sccnf.models")).encode() not in (tmp_path / "guide.sccnf").read_bytes()


@pytest.mark.parametrize("name", ["staged", "ffjord"])
def test_a_guide_stored_in_format_1_still_gives_its_densities(name):
    folder = Path(__file__).parent / "stored"
    values = dict(np.load(folder / "values.npz"))
    np.testing.assert_allclose(sccnf.load(folder / f"{name}.sccnf").log_prob(values), values[name], atol=2e-3)


def unpacked(name, folder):
    (folder / name).write_bytes(lzma.decompress((FORMAT_1 / f"{name}.xz").read_bytes()))
    return folder / name


def assert_is_wired_as_released(guide, name):
    """At every signature for which the release recorded its mask, its index tables and its density."""
    stored = np.load(FORMAT_1 / f"{name}.npz")
    for k in sorted({key.split()[0] for key in stored}):
        values = {key.split()[2]: stored[key] for key in stored if key.startswith(f"{k} values")}
        if f"{k} mask" in stored:
            mask = guide._network.runtime.at(bind_values(guide._binder, values, with_latents=True).signature).mask
            np.testing.assert_array_equal(mask.latents, stored[f"{k} latents"])
            np.testing.assert_array_equal(mask.matrix(), stored[f"{k} mask"])
            wiring = guide._network.layout.wire(mask)
            for table in ("families", "parents", "neighbours", "direct", "direct_slots"):
                np.testing.assert_array_equal(getattr(wiring, table), stored[f"{k} wiring {table}"], table)
        # The networks run in float32.
        np.testing.assert_allclose(guide.log_prob(values), stored[f"{k} log_prob"], rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_guide_of_format_1_gets_exactly_its_masks_and_keeps_them_in_format_2(name, tmp_path):
    path = unpacked(f"{name}.sccnf", tmp_path)
    assert read_saved(path).format == 1
    guide = sccnf.load(path)
    assert_is_wired_as_released(guide, name)
    guide.save(path)
    assert read_saved(path).format == 2
    assert_is_wired_as_released(sccnf.load(path), name)


@pytest.mark.parametrize("name", ["clique", "random"])
def test_stored_wiring_needs_none_of_the_heuristics_that_made_it(name, tmp_path, monkeypatch):
    path = unpacked(f"{name}.sccnf", tmp_path)
    sccnf.load(path).save(path)
    for heuristic in ("sccnf.compiler.analysis.inverse.eliminate", "sccnf.compiler.analysis.plates.Exchangeability"):
        monkeypatch.setattr(heuristic, None)
    monkeypatch.setattr(np.random, "default_rng", None)
    assert_is_wired_as_released(sccnf.load(path), name)


def test_the_stored_clique_is_large_enough_to_show_the_limit_on_refreshing(tmp_path):
    network = sccnf.load(unpacked("clique.sccnf", tmp_path))._network
    stored = network.runtime.at(network.reference).mask.inverse.continuous
    for limit in (32, 128):
        other = replace(network.runtime.compilation, elimination=Elimination(limit))
        assert other.at(network.reference).continuous != stored


def test_stored_wiring_does_not_depend_on_offsets_in_the_source(tmp_path):
    path = unpacked("chain.sccnf", tmp_path)
    sccnf.load(path).save(path)
    saved = read_saved(path)
    source = "# moved\n" + saved.settings["source"].replace("\n", "  \n")
    write_saved(path, replace(saved, settings=saved.settings | {"source": source}))
    assert_is_wired_as_released(sccnf.load(path), "chain")


@pytest.mark.parametrize(("old", "new"), [("b[:70]", "b"), ("observe total", "observe whole")])
def test_wiring_that_does_not_fit_its_model_is_refused(old, new, tmp_path):
    path = unpacked("clique.sccnf", tmp_path)
    sccnf.load(path).save(path)
    saved = read_saved(path)
    source = saved.settings["source"].replace(old, new)
    write_saved(path, replace(saved, settings=saved.settings | {"source": source}))
    with pytest.raises(sccnf.SccnfError, match="train it again"):
        sccnf.load(path)


def test_a_layout_from_other_rules_survives_saving(tmp_path):
    model = sccnf.compile(files("sccnf.models") / "deconvolution.ppl")
    designs, settings = Designs(model._binder("cpu").runtime, None), Settings(start="prior", width=4)
    assert len(calibrated(designs, settings).layout.families) == 81  # one for each pixel
    shared = calibrated(designs, settings, LayoutRules(small_grid=0, few_parents=40)).requires_grad_(False)
    for weight in shared.parameters():
        weight += 0.03 * torch.randn_like(weight)
    guide, values = sccnf.Guide(Trained(shared.eval(), {}, History(), 0)), model.simulate(2, seed=0)
    guide.save(tmp_path / "guide.sccnf")
    assert len(shared.layout.families) < 81
    assert torch.equal(sccnf.load(tmp_path / "guide.sccnf").log_prob(values), guide.log_prob(values))


def test_a_training_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    steps, loss = [], GuideTask.loss
    monkeypatch.setattr(GuideTask, "loss", lambda *arguments: steps.append(1) or loss(*arguments))
    unpacked("guide.sccnf.checkpoint", tmp_path)
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nobserve y ~ Normal(mu, 0.5)")
    guide = sccnf.train(model, steps=5, width=2, depth=1, start="prior", output=tmp_path / "guide.sccnf", resume=True)
    assert len(steps) == 2 and guide.history.steps == 5


PRIVATE = """
input age
input stamp
input dose[12]
level ~ Normal(age, 5)
slope ~ Normal(0, 1)
observe weight ~ LogNormal(level / 50 + slope * stamp / 1e10, 0.5)
observe y ~ Normal(level + slope * dose, 1)
observe z ~ Normal(slope * ones(12), 1)
"""


def stored_numbers(path):
    """Every number in a file apart from the networks' weights, and what each pair of a centre and a spread spans."""
    tensors = {name: x.double().numpy() for name, x in read_saved(path).tensors.items() if "preparation" in name}
    found = [x.ravel() for x in tensors.values()]
    for name in filter(lambda name: name.endswith("centre"), tensors):
        centre, spread = tensors[name], tensors[name.removesuffix("centre") + "spread"]
        found += [(centre + factor * spread).ravel() for factor in (-4.1, -2, -1.349, 1.349, 2, 4.1)]
    return np.concatenate(found)


@pytest.mark.parametrize("start", ["anchor", "least-squares"])
@pytest.mark.parametrize("sets", [1, 2, 3, 40])
def test_a_guide_holds_no_value_of_its_table(sets, start, tmp_path):
    rng = np.random.default_rng(sets)
    table = {"age": 2 * rng.integers(20, 40, sets) + 1.3, "stamp": 1.7e9 + rng.integers(10**4, size=sets)}
    table |= {"dose": rng.uniform(1, 9, (sets, 12)), "weight": rng.uniform(2, 5, sets)}
    table |= {"y": rng.normal(60, 9, (sets, 12)), "z": rng.normal(size=(sets, 12))}
    sccnf.train(sccnf.compile_source(PRIVATE), data=table, steps=2, start=start, output=tmp_path / "guide.sccnf")

    raw = np.concatenate([x.ravel() for x in table.values()])
    secrets = np.concatenate([raw, np.log(table["weight"]), np.arcsinh(raw)])
    assert not np.isclose(stored_numbers(tmp_path / "guide.sccnf")[:, None], secrets, rtol=1e-8, atol=0).any()
    content = (tmp_path / "guide.sccnf").read_bytes()
    assert not [x for x in secrets if x.tobytes() in content or f"{x:.8g}".encode() in content]


@pytest.mark.parametrize("sets", [1, 2])
def test_small_tables_with_other_values_give_the_same_scalers(sets):
    """So no transformation, such as the posterior's mode, can recover the values either."""
    model = sccnf.compile_source("input x\nmu ~ Normal(0, 1)\nobserve y ~ Normal(mu * x, 40)")
    tables = [
        {"x": [48.0, 49.0][:sets], "y": [31.0, 31.5][:sets]},
        {"x": [50.0, 48.5][:sets], "y": [-12.0, 3.0][:sets]},
    ]
    first, second = (sccnf.train(model, data=x, steps=0, start="anchor")._network.preparation for x in tables)
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_the_linear_start_has_no_slope_that_records_an_input():
    model = sccnf.compile_source("input x[3]\nmu ~ Normal(0, 1)\nobserve y ~ Normal(mu + sum(x), 1)")
    for inputs in ([[3.0, 5, 7]], [[3.0, 5, 7], [4, 2, 9]], [[3.0, 5, 7]] * 20):
        table = {"x": np.array(inputs), "y": np.full(len(inputs), 15.0)}
        start = sccnf.train(model, data=table, steps=0, start="least-squares")._network.preparation.least_squares
        assert start.coefficients.count_nonzero() == 2  # the slope on y, and the intercept


def test_rounded_scalers_still_standardise_odd_units_under_a_vague_prior():
    model = sccnf.compile_source("size N\ninput t[N]\nb ~ Normal(0, 1e3)\nobserve y ~ Normal(b * (t - 1.7e9), 1e-3)")
    rng = np.random.default_rng(0)
    t = 1.7e9 + rng.uniform(0, 1e5, (1, 50))
    y = 1e-7 * (t - 1.7e9) + rng.normal(0, 1e-3, t.shape)
    scaler = sccnf.train(model, data={"t": t, "y": y}, steps=0)._network.preparation.rows[-1]
    standard = scaler(torch.tensor(np.concatenate([y, t])))
    assert (standard.mean(1).abs() < 1).all() and (standard.std(1) > 0.3).all() and (standard.std(1) < 3).all()


@pytest.mark.parametrize("constants", [{}, {"N": 12, "J": 3}])
def test_a_guide_holds_neither_labels_nor_the_grouping(constants, tmp_path):
    source = "size N\ninput g[N] in J\na ~ Normal(zeros(J), 1)\nobserve y ~ Normal(a[g], linspace(1, 2, N))"
    model, names, saved = sccnf.compile_source(source, constants), np.array(["Adams", "Baker", "Clark"]), []
    for grouping in ([0, 1, 2, 2, 1, 0, 0, 0, 2, 1, 0, 0], [2, 2, 1, 0, 2, 1, 2, 2, 0, 1, 1, 2]):
        table = {"id": ["Dylan"], "g": names[grouping][None], "y": np.linspace(-1, 1, 12)[None]}
        sccnf.train(model, data=table, steps=0, output=tmp_path / "guide.sccnf")
        assert not any(name.encode() in (tmp_path / "guide.sccnf").read_bytes() for name in [*names, "Dylan"])
        assert sccnf.load(tmp_path / "guide.sccnf").infer(table).verdicts == {"ok": 1}
        saved.append(read_saved(tmp_path / "guide.sccnf"))
    assert all(saved[0].settings[key] == saved[1].settings[key] for key in ("reference", "wiring"))
    torch.testing.assert_close(saved[0].under("wiring/"), saved[1].under("wiring/"))
