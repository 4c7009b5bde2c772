"""The commands as a user meets them."""

import io
import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sccnf.cli.main import main

EXAMPLES = Path(str(files("sccnf.models")))
SCHOOLS = EXAMPLES / "eight_schools.ppl"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.ppl").write_text(
        "const c = 1\nmu ~ Normal(0, 1)\nreport twice = 2 * mu\nobserve y ~ LogNormal(mu * ones(2), c)\n"
    )

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_compile_prints_plates(run):
    status, out, _ = run("compile", SCHOOLS)
    assert status == 0
    assert "  for i = 7 to 0:\n    q(theta[i] | mu, tau, y[i])\n" in out and "41 edges" in out and "51 of 180" in out


def test_compile_json_names_every_element(run):
    listing = json.loads(
        run("compile", SCHOOLS, "--json", "--inverse", "reverse", "--set", "J=2", "--set", "sigma=[1,2]")[1]
    )
    assert listing == {
        "latents": ["tau", "mu", "theta[1]", "theta[0]"],
        "observed": ["y[0]", "y[1]"],
        "inputs": [],
        "parents": {
            "mu": [],
            "tau": [],
            "theta[0]": ["mu", "tau"],
            "theta[1]": ["mu", "tau"],
            "y[0]": ["theta[0]"],
            "y[1]": ["theta[1]"],
        },
        "inverse": {
            "tau": ["y[0]", "y[1]"],
            "mu": ["tau", "y[0]", "y[1]"],
            "theta[1]": ["mu", "tau", "y[1]"],
            "theta[0]": ["mu", "tau", "y[0]"],
        },
    }


def test_compile_never_imports_torch(tmp_path):
    (tmp_path / "c.json").write_text('{"limit": 1}')
    arguments = [
        "compile",
        EXAMPLES / "pharmacokinetics.ppl",
        "--plot",
        tmp_path / "plot.png",
        "--const",
        tmp_path / "c.json",
    ]
    arguments += ["--data", EXAMPLES / "data/pharmacokinetics.csv"]
    script = "import sys; from sccnf.cli.main import main; exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    assert len(Image.open(tmp_path / "plot.png").getcolors(1 << 20)) > 50


def test_simulate_train_and_infer(run):
    assert run("simulate", "model.ppl", "-n", 200, "-o", "data.csv", "--truth", "truth.csv", "--set", "c=0.1")[0] == 0
    status, out, err = run("train", "model.ppl", "-o", "model.sccnf", "--steps", 60, "--set", "c=0.1")
    assert (status, out) == (0, "") and "symmetric KL" in err
    status, out, err = run("infer", "model.sccnf", "data.csv", "--draws", "draws.npz", "--ess", 300)
    summary, truth, draws = pd.read_csv(io.StringIO(out)), pd.read_csv("truth.csv"), np.load("draws.npz")
    assert status == 0 and "200 ok" in err
    fixed = ["id", "verdict", "reason", "method", "ess", "k_hat", "log_evidence", "atypical"]
    assert list(summary) == fixed + [
        f"{name}.{x}" for name in ("mu", "twice") for x in ("mean", "sd", "q5", "q50", "q95")
    ]
    assert 0.82 < truth["mu"].between(summary["mu.q5"], summary["mu.q95"]).mean() < 0.97
    assert draws["mu"].shape == (200, 300) and draws["id"][7] == "7" and np.array_equal(draws["twice"], 2 * draws["mu"])
    assert run("infer", "model.sccnf", "data.csv", "--ess", 300)[1] == out
    assert run("infer", "model.sccnf", "data.csv", "--ess", 300, "--seed", 1)[1] != out


def test_failures_set_the_exit_status_but_the_summary_is_written(run):
    Path("mixed.csv").write_text("id,y[0],y[1]\n=1+1,1,2\n007,-1,2\n")
    Path("bad.csv").write_text("y[0],y[1]\n-1,2\n")
    status, _, err = run("infer", "model.ppl", "mixed.csv", "-o", "out.tsv", "--steps", 5, "--save", "guide.sccnf")
    summary = pd.read_csv("out.tsv", sep="\t", dtype={"id": str})
    assert status == 0 and "y[0] is -1, but must be a finite number above 0" in err
    assert summary["id"].tolist() == ["'=1+1", "007"] and summary["verdict"].tolist() == ["ok", "invalid"]
    assert summary.iloc[1, 4:].isna().all()
    for arguments in (("guide.sccnf", "mixed.csv", "--strict"), ("guide.sccnf", "bad.csv"), ("model.ppl", "bad.csv")):
        status, out, _ = run("infer", *arguments)
        assert status == 1 and "invalid" in out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("compile absent.ppl", 1, "cannot read absent.ppl"),
        ("compile model.ppl --set d=1", 1, "no constant, size or input `d`"),
        ("compile model.ppl --set c=-1", 1, "model.ppl:4:37: error: `scale` of LogNormal must be positive"),
        ("compile model.ppl --set c", 2, "NAME=VALUE"),
        ("compile model.ppl --plot plot.txt", 1, ".png"),
        ("simulate model.ppl -n 0", 2, "whole number"),
        ("simulate model.ppl -o model.ppl", 1, "also an input"),
        (f"simulate {EXAMPLES / 'psychometric.ppl'}", 1, "`x` has no distribution"),
        ("train model.ppl -o absent/guide.sccnf", 1, "folder does not exist"),
        ("train model.ppl -o g.sccnf --steps 1 --seconds 1", 2, "not allowed"),
        ("train model.ppl -o g.sccnf --device tpu", 1, "unknown device"),
        ("infer model.ppl absent.csv", 1, "cannot read absent.csv"),
        ("infer model.ppl data.csv -o summary.png", 1, ".csv"),
        ("infer absent.sccnf data.csv", 1, "no such file"),
        ("infer absent.sccnf data.csv --set c=2", 2, "already trained"),
    ],
)
def test_a_mistake_gets_a_message_and_its_exit_status(run, arguments, status, message):
    found, out, err = run(*arguments.split())
    assert (found, out) == (status, "") and message in err


@pytest.mark.parametrize("model", sorted(EXAMPLES.glob("*.ppl")), ids=lambda path: path.stem)
def test_every_example_answers_its_table(run, model):
    (table,) = (EXAMPLES / "data").glob(f"{model.stem}.*")
    status, out, _ = run("infer", model, table, "--steps", 20, "--ess", 100)
    assert status == 0 and (pd.read_csv(io.StringIO(out))["verdict"] == "ok").all()


@pytest.mark.parametrize("suffix", ["csv", "json", "npz"])
def test_simulated_tables_of_varying_size_read_back(run, suffix):
    Path("sized.ppl").write_text(
        "size N in [1, 4]\nm ~ Normal(0, 1)\nfor i in range(N) { z[i] ~ Normal(m, 1); observe y[i] ~ Normal(z[i], 1) }"
    )
    assert run("simulate", "sized.ppl", "-n", 12, "-o", f"data.{suffix}", "--truth", "truth.csv")[0] == 0
    summary = pd.read_csv(io.StringIO(run("infer", "sized.ppl", f"data.{suffix}", "--steps", 5)[1]))
    absent = pd.read_csv("truth.csv")["z[2]"].isna()
    assert summary["z[2].mean"].isna().equals(absent) and 0 < absent.sum() < 12
