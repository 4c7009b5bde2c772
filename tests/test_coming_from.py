"""The examples for users of other tools, and of the check, run and give what they say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run_page(name):
        monkeypatch.chdir(tmp_path)
        blocks = re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(encoding="utf-8"), re.DOTALL)
        Path("page.py").write_text("\n".join(blocks), encoding="utf-8")
        return runpy.run_path("page.py")

    return run_page


def test_the_examples_for_stan_pyro_and_sbi_agree_with_quadrature(run_page):
    page = run_page("coming-from.md")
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


def test_the_example_of_the_check_passes(run_page):
    assert run_page("check.md")["report"].status == "pass" and Path("report.html").is_file()
