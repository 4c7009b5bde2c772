"""The check passes what is exact, calls out what is not, and says what it leaves out."""

import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from scipy import stats

import sccnf
from sccnf import SccnfError
from sccnf.backends.instance import Instance
from sccnf.cli.main import main
from sccnf.diagnostics.sampling import sample_table

NORMAL = "mu ~ Normal(0, 1)\nreport twice = 2 * mu\nobserve y ~ Normal(mu * ones(3), 1)"
LINE = """
size N
a ~ Normal(0, 1)
b ~ Normal(0, 1)
sigma ~ LogNormal(-0.5, 0.7)
for i in range(N) {
  input x[i]
  observe y[i] ~ Normal(a + b * x[i], sigma)
}
"""
X = np.linspace(-1, 1, 24)


def trained(source, steps=0, **options):
    return sccnf.train(sccnf.compile_source(source), steps=steps, **options)


def alarms(report):
    return {x["code"] for x in report.as_dict()["verdict"]["findings"] if x["status"] not in ("pass", "note")}


@pytest.fixture(scope="module")
def exact():
    """The Laplace approximation of a Gaussian model is its posterior."""
    return trained(NORMAL)


@pytest.fixture(scope="module")
def line():
    return trained(LINE, 120, data={"x": X})


def distorted(guide, shift, scale):
    """Move and stretch the noise of this guide."""
    flow = guide._network.flow
    forwards, backwards = flow.from_noise, flow.to_noise

    def from_noise(noise, context):
        u, log_det = forwards(shift + scale * noise, context)
        return u, log_det + len(u) * math.log(scale)

    def to_noise(u, context):
        noise, log_det = backwards(u, context)
        return (noise - shift) / scale, log_det + len(u) * math.log(scale)

    flow.from_noise, flow.to_noise = from_noise, to_noise
    return guide


def test_an_exact_guide_passes_with_the_figures_of_the_closed_form(exact):
    report = exact.check(exact.model.simulate(2000, seed=5), simulations=600)
    found = report.as_dict()
    assert report.status == "pass" and not found["left_out"]
    assert all(abs(x["mean"]) < 0.005 for x in found["divergences"].values())
    assert found["answers"]["efficiency"]["q10"] > 0.99
    assert (found["data"]["data_sets"], found["data"]["sampled"]) == (2000, 150)
    assert [x["name"] for x in found["quantities"]] == ["mu", "twice"]
    # The posterior's variance is a quarter of the prior's, so estimate and truth correlate by √(3/4).
    assert found["quantities"][0]["contraction"] == pytest.approx(0.75, abs=0.05)
    assert found["quantities"][0]["correlation"] == pytest.approx(6 / math.pi * math.asin(0.75**0.5 / 2), abs=0.07)


@pytest.mark.parametrize(("shift", "scale"), [(0.5, 1.8), (0.0, 0.6)])
def test_a_corrupted_guide_is_called_out_and_its_divergences_are_the_gaussian_ones(shift, scale):
    report = distorted(trained(NORMAL), shift, scale).check(simulations=4000)
    found = report.as_dict()
    forward = math.log(scale) + (1 + shift**2) / (2 * scale**2) - 0.5
    backward = -math.log(scale) + (scale**2 + shift**2) / 2 - 0.5
    for name, truth in {"forward": forward, "backward": backward, "symmetric": forward + backward}.items():
        own = found["divergences"][name]
        evidence_error = 0.02 * (name != "symmetric")
        assert abs(own["mean"] - truth) < 4 * own["standard_error"] + evidence_error < 0.6 * truth
    assert report.status == "warn" and alarms(report) == {"slow", "flow_miscalibrated"}
    covered = np.diff(stats.norm.cdf(shift + scale * stats.norm.ppf([0.05, 0.95])))[0]
    assert found["calibration"]["flow"]["coverage"]["90"] == pytest.approx(covered, abs=0.05)


def test_a_guide_trained_for_five_steps_is_called_out():
    assert "slow" in alarms(trained(LINE, 5, data={"x": X}, start="prior").check({"x": X}, simulations=20))


def test_wrong_checked_answers_fail(exact, monkeypatch):
    results = Instance.results
    monkeypatch.setattr(Instance, "results", lambda self, u, *rest: results(self, u + 0.5, *rest))
    report = exact.check(simulations=400)
    assert report.status == "fail" and "miscalibrated" in alarms(report)


def test_a_simulator_passes_only_once_it_has_learned():
    source = "a ~ Normal(0, 1)\nnoise e ~ Normal(0, 0.5)\nobserve y = {} + e"
    linear = trained(source.format("a"), start="least-squares")
    report = linear.check()
    assert report.status == "pass" and "no density" in report.as_dict()["left_out"]["density"]
    assert report.as_dict()["divergences"] is None and "Recovery" in report.as_html()
    assert alarms(linear.check({"y": 40.0})) == {"data_out_of_range"}
    assert alarms(distorted(linear, 0, 0.7).check()) >= {"miscalibrated"}
    # No straight line sees this dependence, so the guide is still the prior, whose ranks are uniform.
    report = trained(source.format("a**2"), 5).check()
    assert report.status == "fail" and "unused_information" in alarms(report)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda y: y, set()),
        (lambda y: y + 50, {"data_out_of_range", "data_atypical"}),
        (lambda y: y + 2 * torch.tensor(X**2), {"data_runs"}),
        (lambda y: y + 4 * (torch.arange(24) == 9), {"data_outliers"}),
    ],
)
def test_a_table_is_called_out_for_how_it_departs_from_the_model(line, change, expected):
    y = change(line.model.simulate(40, seed=1, data={"x": X})["y"])
    found = {code for code in alarms(line.check({"x": X, "y": y}, simulations=40)) if code.startswith("data")}
    assert found >= expected if expected else not found


def test_a_guide_from_a_table_says_that_it_needs_one(line):
    report = line.check()
    assert report.status == "incomplete" and "--data" in repr(report) and "Held-out score" in report.as_html()
    assert "lacks observations" in line.check({"x": X}, simulations=20).as_dict()["left_out"]["data"]


@pytest.mark.parametrize(
    ("source", "options", "tested"),
    [
        ("k ~ Bernoulli(0.3)\nobserve y ~ Normal(2 * k, 1)\nahead ~ Poisson(1 + k)\nreport one = 1 + 0 * k", {}, 2),
        ("size N in [2, 4]\nx ~ Normal(zeros(N), 1)\nobserve y ~ Normal(x, 1)", {}, 4),
        (
            "size N\ninput g[N] in J\nb ~ Normal(zeros(J), 1)\nobserve y ~ Normal(b[g], 1)",
            {"data": [{"g": list("abab"), "y": [0, 1, None, 1]}, {"g": list("zyx"), "y": [0, 1, -1]}]},
            3,
        ),
        (NORMAL, {"flow": "ffjord", "augment": 1}, 2),
        ("x[0] ~ Normal(0, 1)\nobserve y ~ Normal(x[0], 1)\nx[1] ~ Normal(y, 1)\nobserve z ~ Normal(x[1], 1)", {}, 2),
    ],
    ids=["discrete", "sizes", "groups", "augmented", "feedback"],
)
def test_every_kind_of_exact_guide_passes(source, options, tested):
    guide = trained(source, **options)
    if "augment" in options:  # an untrained ffjord equals its start only without its random weights and their score
        guide.history.records.clear()
        for weights in (*guide._network.flow.parameters(), *guide._network.conditioning.parameters()):
            weights.zero_()
    report = guide.check(options.get("data", {"y": 0, "z": 1} if "z" in source.split() else None), simulations=160)
    found = report.as_dict()
    assert report.status == "pass" and found["calibration"]["flow"]["tested"] == tested
    assert ("residuals" in found["left_out"]) == ("z" in source.split())


def test_the_report_of_a_large_model_stays_small():
    report = trained("x ~ Normal(zeros(200), 1)\nobserve y ~ Normal(x, 1)").check(simulations=20)
    assert report.as_dict()["calibration"]["checked"]["tested"] == 200
    assert len(report.as_html()) < 300_000 and len(report.as_json()) < 300_000


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_on_a_page_that_needs_nothing_else():
    odd = "<script>$\\x$ & \"'<blink>"
    guide = sccnf.train(sccnf.compile_source(f"# </pre>{odd}\n{NORMAL}", name=odd), steps=0)
    rows = [{"id": f"{odd}1", "y": [90, 91, 92]}, {"id": f"{odd}2", "y": [1, odd, 2]}]
    report = guide.check(rows, simulations=20)
    page = Page(report.as_html())
    assert alarms(report) >= {"data_invalid", "data_out_of_range"}
    assert page.tags.isdisjoint({"script", "blink", "link"}) and {"svg", "img"} <= page.tags
    assert all(text in page.text for text in (f"Check of {odd}", f"{odd}1", f"{odd}2", f"</pre>{odd}"))
    assert all(value.startswith(("#", "data:")) for key, value in page.attributes if key in ("href", "src"))
    frame = Page(report._repr_html_())
    assert frame.tags == {"iframe"} and dict(frame.attributes)["srcdoc"] == report.as_html()


def test_the_command_writes_a_page_json_or_text(exact, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exact.save("g.sccnf")
    (tmp_path / "far.json").write_text('{"y": [90, 91, 92]}')
    (tmp_path / "far.csv").write_text("a,b,c\n90,91,92\n")

    def run(*arguments):
        return main(["check", "g.sccnf", "--simulations", "40", *arguments]), *capsys.readouterr()

    status, out, _ = run("--json", "-o", "r.html", "--strict")
    assert status == 0 and json.loads(out, parse_constant=pytest.fail) == exact.check(simulations=40).as_dict()
    assert "passed every check" in Page((tmp_path / "r.html").read_text(encoding="utf-8")).text
    assert run("-o", "r.json")[:2] == (0, "") and (tmp_path / "r.json").read_text() == out
    status, out, _ = run("--data", "far.csv", "--columns", "y=a,b,c", "--strict")
    assert status == 1 and "your data lie outside" in out
    for arguments, message in [
        (["-o", "r.pdf"], "name a .html or .json"),
        (["-o", "no/r.html"], "folder does not exist"),
        (["-o", "far.json", "--data", "far.json"], "also an input"),
        (["--simulations", "3"], "between 20 and"),
    ]:
        status, _, err = run(*arguments)
        assert status == 1 and message in err and "checking" not in err


def test_a_long_table_is_sampled_evenly_and_counted_whole(exact):
    y = np.arange(30_000.0)[:, None] * np.ones(3)
    y[[5, 25_000]] = np.inf
    sample = sample_table(exact._binder.pieces({"y": y}, 7000), np.random.default_rng(0))
    table = sample.first(500)
    counts = sample.counts
    assert (counts.data_sets, counts.invalid, [name for name, _ in counts.faults]) == (30_000, 2, ["5", "25000"])
    assert table.groups[0].data[0].tolist() == list(map(float, table.ids)) and len(set(table.ids)) == 500
    assert stats.kstest(table.groups[0].data[0] / 30_000, "uniform").pvalue > 0.01


def test_a_table_without_a_valid_data_set_is_refused(exact):
    with pytest.raises(SccnfError, match="no data set is valid"):
        exact.check({"y": [1, 2]})
