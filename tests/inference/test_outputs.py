"""Predictions, ArviZ, column names and reprs, from Python and the command line."""

import arviz
import numpy as np
import pandas as pd
import pytest

import sccnf
from sccnf.cli.main import main

LINE = "size N\nmu ~ Normal(0, 2)\nfor i in range(N) {\n input x[i]\n observe y[i] ~ Normal(mu * x[i], 0.5)\n}"
TABLE = [
    {"id": "<b>$7$", "x": [1.0, 2.0, 3.0], "y": [0.9, None, 3.3]},
    {"id": "007", "x": [-1.0], "y": [2.0]},
    {"id": "bad", "x": [None], "y": [2.0]},
]


@pytest.fixture(scope="module")
def guide():
    return sccnf.train(sccnf.compile_source(LINE), data=TABLE, steps=5)


@pytest.fixture(scope="module")
def result(guide):
    return guide.infer(TABLE, ess=8000, predictive=True)


def test_predictions_follow_the_exact_posterior_predictive(result):
    precision, x = 1 / 4 + 10 / 0.25, np.array([1, 2, 3])
    y = result.predictive["y"]
    assert y[0].mean(0) == pytest.approx(x * 10.8 / 0.25 / precision, abs=0.04)
    assert y[0].std(0) == pytest.approx(np.sqrt(x**2 / precision + 0.25), rel=0.04)
    assert (y[0] - result.draws["mu"][0, :, None] * x).std(0) == pytest.approx(0.5, rel=0.04)  # draw by draw
    assert np.isfinite(y[1, :, 0]).all() and np.isnan(y[1, :, 1:]).all() and np.isnan(y[2]).all()


def test_predictions_keep_each_group_under_its_label():
    source = "size N\nsize J\na ~ Normal(zeros(J), 10)\nfor i in range(N) {\n input g[i] in J\n"
    model = sccnf.compile_source(source + " observe y[i] ~ Normal(a[g[i]], 0.01)\n}")
    table = [{"g": ["q", "p"], "y": [5.0, -5.0]}, {"g": ["b", "q", "b"], "y": [1.0, 2.0, 1.0]}]
    result = sccnf.infer(model, [*table, {"g": [], "y": []}], steps=5, predictive=True)
    assert result.labels == {"J": ("b", "p", "q")} and "this is the prior" in result.summary["reason"][2]
    np.testing.assert_allclose(result.draws["a"].mean(1)[:2], [[np.nan, -5, 5], [1, np.nan, 2]], atol=0.01)
    np.testing.assert_allclose(result.predictive["y"].mean(1)[:2], [[5, -5, np.nan], [1, 2, 1]], atol=0.01)


def test_keeping_draws_changes_no_estimate(guide, result):
    pd.testing.assert_frame_equal(guide.infer(TABLE, ess=8000, draws=False).summary, result.summary)


def test_arviz_sees_the_draws_the_data_and_the_verdicts(result):
    found = result.to_arviz()
    assert arviz.summary(found, kind="stats").loc["mu[007]", "mean"] == pytest.approx(-8 / 4.25, abs=0.03)
    np.testing.assert_array_equal(found.observed_data["y"].values[0], [0.9, np.nan, 3.3])
    np.testing.assert_array_equal(found.posterior_predictive["y"].sel(id="007").values[0], result.predictive["y"][1])
    np.testing.assert_array_equal(found.constant_data["x"].values[1], [-1, np.nan, np.nan])
    assert found.sample_stats["verdict"].values.ravel().tolist() == ["ok", "ok", "invalid"]


def test_reprs_count_verdicts_and_keep_names_as_text(result):
    assert repr(result).endswith("1 invalid, 2 ok") and "007" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()


def test_a_table_with_its_own_headings_goes_to_parquet_and_netcdf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.ppl").write_text(LINE)
    pd.DataFrame({"Well": ["007", "007"], "dose (M)": [1, 3], "signal": [0.9, 3.3]}).to_excel("data.xlsx", index=False)
    names = ["--columns", "id=Well", "--columns", "x=dose (M)", "--columns", "y=signal"]
    assert main(["train", "line.ppl", "--data", "data.xlsx", "-o", "g.sccnf", "--steps", "5", *names]) == 0
    assert main(["infer", "g.sccnf", "data.xlsx", "-o", "s.parquet", "--draws", "d.nc", "--predictive", *names]) == 0
    row = pd.read_parquet("s.parquet").iloc[0]
    assert row["id"] == "007" and row["mu.mean"] == pytest.approx(43.2 / 40.25, abs=0.04)
    assert arviz.from_netcdf("d.nc").posterior_predictive["y"].shape == (1, 400, 1, 2)
    assert {path.name for path in tmp_path.iterdir()} == {"line.ppl", "data.xlsx", "g.sccnf", "s.parquet", "d.nc"}


def test_no_output_replaces_the_users_table_or_model(guide, tmp_path):
    table, model = tmp_path / "data.csv", tmp_path / "line.ppl"
    table.write_text("x,y\n1,2\n"), model.write_text(LINE)
    slips = [
        lambda: guide.infer(table).save(table),
        lambda: guide.save(model),
        lambda: sccnf.train(sccnf.compile(model), data=TABLE, steps=1, output=table),
    ]
    for slip in slips:
        with pytest.raises(sccnf.SccnfError, match="cannot write"):
            slip()
    assert (table.read_text(), model.read_text()) == ("x,y\n1,2\n", LINE)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda guide: sccnf.infer("line.ppl", TABLE), "sccnf.compile"),
        (lambda guide: sccnf.infer(guide, TABLE), "its own `infer`"),
        (lambda guide: sccnf.train(guide.model, epochs=3), "unknown option `epochs`"),
        (lambda guide: guide.infer(TABLE, draws=1000), "`ess` sets their number"),
        (lambda guide: guide.sample(pd.DataFrame({"x": [1], "y": [1]})), "not a table"),
        (lambda guide: sccnf.infer(sccnf.compile_source(LINE.replace("observe ", "")), TABLE), "observes nothing"),
    ],
)
def test_a_slip_in_python_gets_a_message(guide, slip, message):
    with pytest.raises(sccnf.SccnfError, match=message):
        slip(guide)


def test_a_forgotten_observe_and_a_retyped_id_are_pointed_out(guide):
    with pytest.warns(sccnf.SccnfWarning, match="`z`.*is `observe` missing"):
        sccnf.infer(sccnf.compile_source(LINE + "\nz ~ Normal(mu, 1)"), {"x": [1], "y": [1], "z": 2}, steps=0)
    with pytest.warns(sccnf.SccnfWarning, match="`007` and `7` are kept apart"):
        guide.infer([TABLE[1], TABLE[1] | {"id": 7}])


def test_a_long_table_trains_a_model_without_inputs():
    model = sccnf.compile_source("size N\nmu ~ Normal(0, 1)\nobserve y ~ Normal(mu * ones(N), 1)")
    guide = sccnf.train(model, data=pd.DataFrame({"id": list("aab"), "y": [1, 2, 3]}), steps=0)
    assert "trained range, 1 to 2" in guide.infer({"y": [0, 0, 0]}).summary["reason"][0]
