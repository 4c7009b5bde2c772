"""The manual's examples run, and its lists are complete."""

import re
import runpy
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


def test_the_python_example_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(TOP)
    (tmp_path / "example.py").write_text(blocks("python", PAGES["python.md"])[0])
    assert runpy.run_path(tmp_path / "example.py")["result"].verdicts == {"ok": 10}


def test_the_language_page_lists_what_exists():
    page = PAGES["language.md"]
    assert all(f"`{name}(" in page for name in [*SIGNATURES, *WRAPPERS])
    table = page[page.index("| functions |") : page.index("Each means")]
    assert set(" ".join(re.findall(r"\| `(.*)` \|", table)).split()) <= FUNCTIONS.keys()


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (TOP / ("" if name == "README.md" else "docs") / link).exists(), (name, link)
