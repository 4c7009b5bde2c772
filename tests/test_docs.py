"""The manual's examples run, and its lists are complete."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import sccnf
from sccnf.compiler.frontend.families import FAMILIES, WRAPPERS
from sccnf.compiler.frontend.library import FUNCTIONS

TOP = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [TOP / "README.md", *(TOP / "docs").glob("*.md")]}


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "source", [block for text in PAGES.values() for block in blocks("ppl", text)], ids=lambda x: x[:12]
)
def test_every_model_in_the_manual_compiles(source):
    assert sccnf.compile_source(source).graph()["observed"]


@pytest.fixture
def clone(monkeypatch, tmp_path):
    (tmp_path / "models").symlink_to(TOP / "models")
    monkeypatch.chdir(tmp_path)


def run_python(page):
    Path("page.py").write_text("\n".join(blocks("python", PAGES[page])), encoding="utf-8")
    return runpy.run_path("page.py")


def run_shell(page, script):
    """With the page's models saved under the names in their first lines. Returns the messages."""
    for source in blocks("ppl", PAGES[page]):
        Path(source.split()[1]).write_text(source, encoding="utf-8")
    script = f'set -e\nsccnf() {{ "{sys.executable}" -m sccnf "$@"; }}\n{script}'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_python_example_runs(clone):
    assert run_python("python.md")["result"].verdicts == {"ok": 10}


def test_the_readme_example_runs(clone):
    assert "10 ok" in run_shell("README.md", blocks("sh", PAGES["README.md"])[1].replace(". .venv/bin/activate", ""))


def test_the_long_run_leaves_only_its_output(clone):
    run_python("long-runs.md")
    assert [path.name for path in Path().glob("voxels*")] == ["voxels.parquet"]


def test_the_tutorial_runs_as_it_says(clone):
    messages = run_shell("tutorial.md", "".join(blocks("sh", PAGES["tutorial.md"])))
    assert messages.count("1 invalid, 39 ok") == 2 and "'013' is invalid" in messages and "OVRFLW" in messages
    found = run_python("tutorial.md")
    assert 0 < len(found["hits"]) < 39 and (found["hits"]["pIC50.q5"] > 5.95).all() and Path("report.html").exists()
    assert found["draws"].posterior_predictive["y"].shape == (1, 400, 40, 20)


def test_the_language_page_lists_what_exists():
    page = PAGES["language.md"]
    assert all(f"`{name}(" in page for name in [*FAMILIES, *WRAPPERS])
    table = page[page.index("| functions |") : page.index("Each means")]
    assert set(" ".join(re.findall(r"\| `(.*)` \|", table)).split()) <= FUNCTIONS.keys()


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (TOP / ("" if name == "README.md" else "docs") / link).exists(), (name, link)


def test_the_examples_for_stan_pyro_and_sbi_agree_with_quadrature(clone):
    page = run_python("coming-from.md")
    x, y = (np.array(page["data"][name], float) for name in "xy")
    sigmas = np.arange(0.005, 5, 0.01)
    covariances = [4 + 4 * np.outer(x, x) + sigma**2 * np.eye(len(x)) for sigma in sigmas]
    mass = 0.01 * stats.halfnorm.pdf(sigmas) * [stats.multivariate_normal(cov=c).pdf(y) for c in covariances]
    slope, at_ten = (
        np.average([cross @ np.linalg.solve(c, y) for c in covariances], weights=mass) for cross in (4 * x, 4 + 40 * x)
    )
    row = page["result"].summary.iloc[0]
    assert row["verdict"] == "ok" and row["b.mean"] == pytest.approx(slope, abs=0.03)  # the posterior's sd is 0.13
    assert float(page["mcmc"].get_samples()["b"].mean()) == pytest.approx(slope, abs=0.08)
    assert float(page["log_evidence"]) == pytest.approx(np.log(mass.sum()), abs=0.1)
    assert float(page["predictions"]["y"][:, 0].mean()) == pytest.approx(at_ten, abs=0.3)
    assert page["replicates"]["y"].shape == (500, 6) and page["replicates"]["y"].std(0).min() > 0.3
    branches = np.array([0.7, 0.3]) * stats.norm.pdf(1.5, [0, 2], 2**0.5)
    assert float(page["k"].mean()) == pytest.approx(branches[1] / branches.sum(), abs=0.2)
    assert np.allclose(page["theta"][0].mean(0), np.arctanh([0.5, -0.3]), atol=0.06)
    assert page["report"].as_dict()["data"]["sampled"] == 1


def test_the_example_of_the_check_passes(clone):
    assert run_python("check.md")["report"].status == "pass" and Path("report.html").is_file()
