"""Each experiment's measures against known answers, and its command at the quick size."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import sccnf
from benchmarks import common
from benchmarks.experiments import deconvolution, generator, mnist, objectives, recipe, sparsity
from benchmarks.experiments.digits import strokes
from benchmarks.experiments.divergences import Reference, symmetric_kl
from sccnf.training.schedule import Schedule

CONJUGATE = "const error\nmu ~ Normal(0, 1)\nobserve y ~ Normal(mu, error)"


def table_rows(path):
    lines = [line.strip("| ").split(" | ") for line in path.read_text().splitlines() if line.startswith("|")]
    return [line for line in lines if line[0] != "---"]


class WideGuide:
    """The conjugate model's posterior at an error of 0.5, Normal(0.8 y, √0.2), made 1.3 times as wide."""

    model = sccnf.compile_source(CONJUGATE, {"error": 0.5})
    scale = 1.3 * math.sqrt(0.2)

    def log_prob(self, values):
        return torch.distributions.Normal(0.8 * values["y"], self.scale).log_prob(values["mu"])

    def sample(self, values, draws, seed):
        return {"mu": 0.8 * values["y"][:, None] + self.scale * torch.randn(len(values["y"]), draws)}


def test_the_divergences_of_a_known_gaussian_are_those_of_the_formulas():
    guide, ratio = WideGuide(), 1.3**2
    forward, backward = (math.log(ratio) + 1 / ratio - 1) / 2, (ratio - 1 - math.log(ratio)) / 2
    data = {"y": guide.model.simulate(60, seed=0)["y"]}
    found = Reference.checked(sccnf.train(guide.model, steps=0), data, ess=1000, draws=500).compare(guide, 500)
    expected = {"forward KL": forward, "backward KL": backward, "ESS": math.sqrt(2 * ratio - 1) / ratio}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.008)
    # One true latent for each data set gives skewed terms, whose mean the trimming lowers a little.
    assert symmetric_kl(guide, guide.model.simulate(20_000), 8) == pytest.approx(forward + backward, rel=0.2)


def test_the_exact_deconvolution_obeys_bayes_rule_under_the_compiled_model():
    model = common.example("deconvolution", **deconvolution.CONSTANTS)
    values = model.simulate(5, seed=0)
    exact = deconvolution.Exact(values["output"])
    expected = exact.posterior.log_prob(values["patch"].flatten(1)) + exact.reference(1).log_evidence
    torch.testing.assert_close(model.log_prob(values), expected)


def test_the_generators_file_is_the_network_that_was_trained():
    network = generator.Autoencoder(strokes(2)).double()
    model = sccnf.compile(generator.SOURCE, network.constants())
    values = model.simulate(3, seed=0)
    expected = network.log_joint(values["code"], values["hidden"], values["image"][:, None])
    torch.testing.assert_close(model.log_prob(values), expected.detach())


def test_the_published_recipe_learns():
    model = WideGuide.model
    held_out = model.simulate(300, seed=0)
    before, after = (
        symmetric_kl(recipe.train_as_published(model, Schedule(steps=steps, warmup_steps=1), 0), held_out, 4)
        for steps in (0, 15)
    )
    assert after < before / 3


def test_objectives_are_compared_on_a_users_own_model_and_redrawn_from_the_stored_runs(tmp_path, monkeypatch):
    (tmp_path / "mine.ppl").write_text(CONJUGATE)
    arguments = [str(tmp_path / "mine.ppl"), "--set", "error=0.5", "--quick", "--flow", "staged", "--steps", "60"]
    objectives.main([*arguments, "--out", str(tmp_path)])
    table = table_rows(tmp_path / "experiment-objectives.md")
    forward_kl = {row[1]: float(row[table[0].index("forward KL")]) for row in table[1:]}
    assert max(forward_kl[objective] for objective in objectives.COLOURS) < 0.1  # the prior's is 0.8

    monkeypatch.setattr(sccnf.Guide, "sample", None)
    (tmp_path / "experiment-objectives-posteriors.png").unlink()
    objectives.main([*arguments, "--out", str(tmp_path), "--reuse"])
    assert table_rows(tmp_path / "experiment-objectives.md") == table
    assert (tmp_path / "experiment-objectives-posteriors.png").exists()


@pytest.mark.parametrize(
    ("experiment", "rows", "figures"),
    [(objectives, 12, 3), (sparsity, 39, 1), (deconvolution, 5, 1), (mnist, 5, 1), (recipe, 4, 1)],
    ids=["objectives", "sparsity", "deconvolution", "mnist", "recipe"],
)
def test_the_quick_size_writes_tables_and_figures_without_outside_data(
    experiment, rows, figures, tmp_path, monkeypatch
):
    monkeypatch.delenv("SCCNF_REFERENCE", raising=False)
    experiment.main(["--quick", "--out", str(tmp_path)])
    ((table,), (runs,)) = tmp_path.glob("*.md"), tmp_path.glob("*.json")
    assert len(table_rows(table)) == rows
    assert all(math.isfinite(run.get("symmetric KL", 0)) for run in json.loads(runs.read_text()).values())
    pictures = [np.asarray(Image.open(path).convert("L")) for path in tmp_path.glob("*.png")]
    assert len(pictures) == figures and all((picture < 200).mean() > 0.01 for picture in pictures)


def test_the_full_size_says_where_the_digits_come_from(tmp_path, monkeypatch):
    monkeypatch.delenv("SCCNF_REFERENCE", raising=False)
    with pytest.raises(sccnf.SccnfError, match="--reference"):
        mnist.main(["--out", str(tmp_path)])
