"""The manual's examples run, and its lists are complete."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import sccnf
from sccnf.compiler.distributions import SIGNATURES, WRAPPERS
from sccnf.compiler.library import FUNCTIONS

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
    assert all(f"`{name}(" in page for name in [*SIGNATURES, *WRAPPERS])
    table = page[page.index("| functions |") : page.index("Each means")]
    assert set(" ".join(re.findall(r"\| `(.*)` \|", table)).split()) <= FUNCTIONS.keys()


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (TOP / ("" if name == "README.md" else "docs") / link).exists(), (name, link)
