"""`sccnf field`, from files to files."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sccnf.cli import field as command
from sccnf.cli.main import main
from sccnf.fields import Field, execution, methods, presets, sampling


@pytest.fixture
def sccnf_field(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(120, 2))
    table = {"x": rows[:, 0], "count": (3 * rows[:, 1]).astype(int), "kind": ["a", "b, c"] * 60}
    pd.DataFrame(table).to_csv("table.csv", index=False)

    def run(line, status=0):
        assert main(["field", *line.split()]) == status
        return capsys.readouterr()

    return run


def test_the_choices_on_the_command_line_are_the_librarys():
    assert (command.METHODS, command.PRESETS) == (methods.METHODS, presets.PRESETS)
    assert (command.SAMPLERS, command.MODES) == (sampling.SAMPLERS, execution.MODES)


def test_a_table_goes_through_every_command_with_defaults(sccnf_field):
    trained = sccnf_field("train table.csv --labels kind -o a.sccnf")
    assert "training" in trained.err and "a.sccnf" in trained.out
    assert "17 network evaluations" in sccnf_field("sample a.sccnf -n 6 --each-class -o out.csv").out
    samples = pd.read_csv("out.csv")
    assert samples["kind"].tolist() == ["a"] * 3 + ["b, c"] * 3
    assert (list(samples), samples["count"].dtype) == (["x", "count", "kind"], np.int64)

    printed = sccnf_field("likelihood a.sccnf table.csv -n 10 -o rows.csv").out
    rows = pd.read_csv("rows.csv")
    assert rows["row"].tolist() == list(range(0, 120, 12))
    assert f"bits/dim: {rows['bits_per_dim'].mean():.4f}" in printed
    sccnf_field("interpolate a.sccnf table.csv --rows 4 7 --frames 3 -o path.npy")
    np.testing.assert_allclose(np.load("path.npy")[::2], pd.read_csv("table.csv").iloc[[4, 7], :2], atol=0.02)
    figures = json.loads(sccnf_field("evaluate a.sccnf table.csv --sampler heun --bits 8 --json").out)
    assert (figures["samples"], figures["evaluations"], figures["is_inception"]) == (120, 35, False)


def test_a_folder_of_images_becomes_a_grid_of_the_same_samples(sccnf_field, tmp_path):
    for k, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 9, 12, 3), dtype=np.uint8)):
        (tmp_path / f"pets/{k % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pets/{k % 2}/{k}.jpg")
    sccnf_field("train pets --resize 6 -D inf --preset tiny --steps 3 -o a.sccnf")
    for name in ("grid.png", "out.npz"):
        sccnf_field(f"sample a.sccnf -n 6 --each-class -o {name}")
    grid, arrays = np.asarray(Image.open("grid.png")), np.load("out.npz")
    assert (grid.shape, arrays["labels"].tolist()) == ((13, 20, 3), [0, 0, 0, 1, 1, 1])
    assert np.array_equal(grid[7:, 7:13], arrays["values"][4])
    assert "bits/dim" in sccnf_field("likelihood a.sccnf pets --tolerance 0.01").out
    assert "can be saved as .npy, .npz, .png" in sccnf_field("sample a.sccnf -o out.csv", status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.npy -o a.sccnf", "cannot read missing.npy: No such file"),
        ("sample a.sccnf -o a.sccnf", "also an input"),
        ("train table.csv -o no/a.sccnf", "folder does not exist"),
        ("train table.csv -o a.sccnf", "line 2: `kind` is `a`"),
        ("sample table.csv -o a.npy", "not a .sccnf file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(sccnf_field, tmp_path, line, message):
    result = sccnf_field(line, status=1)
    assert message in result.err and result.err.count("\n") == 1 and not result.out
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(sccnf_field, tmp_path):
    line = "train table.csv --labels kind --preset tiny --steps 600 -o"
    saving_often = (
        "import functools as f, sys; from sccnf.cli.main import main;"
        "from sccnf.training.checkpoint import Checkpoint;"
        "Checkpoint.__init__ = f.partialmethod(Checkpoint.__init__, every_seconds=0); main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", saving_often, "field", *line.split(), "a.sccnf"]) as process:
        while process.poll() is None and not (tmp_path / "a.sccnf.checkpoint").exists():
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "a.sccnf").exists()
    assert "--resume" in sccnf_field(f"{line} a.sccnf", status=1).err
    assert "other method" in sccnf_field(f"{line} a.sccnf --resume -D 64", status=1).err
    assert "training: 0 steps" not in sccnf_field(f"{line} a.sccnf --resume").err
    assert not (tmp_path / "a.sccnf.checkpoint").exists()
    sccnf_field(f"{line} b.sccnf")
    assert np.array_equal(Field.load("a.sccnf").sample(), Field.load("b.sccnf").sample())
