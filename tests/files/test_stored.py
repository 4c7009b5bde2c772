"""Files that an earlier release wrote still open and give the same answers. The guides are in tests/guide/stored."""

import shutil
from pathlib import Path

import numpy as np

import sccnf
from sccnf.fields import train_field
from sccnf.fields.layers import Architecture
from sccnf.fields.presets import Recipe
from sccnf.fields.task import FieldTask

STORED = Path(__file__).parent / "stored"
POINTS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) / 2


def train(**options):
    """The run that wrote the field, and that was interrupted in step 17 to leave the checkpoint."""
    recipe = Recipe(Architecture(8, 1), batch=16, learning_rate=0.03, warmup_steps=2)
    return train_field(np.tile(POINTS, (8, 1)), preset=recipe, steps=20, progress=False, **options)


def assert_gives_the_stored_densities(field):
    # The tolerance is that of the solver behind `log_prob`, in float32.
    np.testing.assert_allclose(field.log_prob(POINTS / 2), np.load(STORED / "log_prob.npy"), atol=5e-3)


def test_a_stored_field_gives_its_densities():
    assert_gives_the_stored_densities(sccnf.load(STORED / "field.sccnf"))


def test_a_stored_checkpoint_resumes_to_the_same_field(tmp_path, monkeypatch):
    steps, loss = [], FieldTask.loss
    monkeypatch.setattr(FieldTask, "loss", lambda *arguments: steps.append(1) or loss(*arguments))
    shutil.copy(STORED / "field.sccnf.checkpoint", tmp_path)
    assert_gives_the_stored_densities(train(output=tmp_path / "field.sccnf", resume=True))
    assert len(steps) == 3
