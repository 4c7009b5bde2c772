"""The comparisons are like for like: the same densities, units and effective sample sizes."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import common
from benchmarks.peers.neural import scores
from benchmarks.peers.neural.encoding import Encoding
from benchmarks.peers.neural.problems import PROBLEMS
from benchmarks.peers.speed import report, with_sccnf
from benchmarks.peers.speed.cases import CASES, Study


@pytest.mark.parametrize("name", CASES)
def test_the_numpyro_model_has_the_same_density(name):
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
    from benchmarks import nuts

    model, values = common.example(CASES[name].model), CASES[name].simulate(6, seed=0)
    latents, log_jacobian = _as_numpyro_samples(name, values)

    def log_density(data, latents):
        return numpyro.infer.util.log_density(nuts.MODELS[name], (), data, latents)[0]

    found = jax.jit(jax.vmap(log_density))(nuts.masked(common.data_of(model, values)), latents) - log_jacobian
    if name == "change_point":
        each = [model.log_prob(values | {"tau": np.full(6, tau)}) for tau in range(20)]
        expected = np.logaddexp.reduce(each)
    else:
        expected = scores.by_size(model.log_prob, values)
    # The fixed steps of the epidemic's solver leave an error of their own.
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=0.05 if name == "sir" else 1e-5)


def _as_numpyro_samples(name, values):
    """The latents, with an autoregression as its standard shocks, and log |d states / d shocks|."""
    latents = {x: values[x] for x in CASES[name].latents}
    if name == "long_chain":
        states, coefficient, scale = latents.pop("x"), 0.9, values["q"][:, None]
        first_scale = np.ones_like(scale)
    elif name == "stochastic_volatility":
        states = latents.pop("h") - values["mu"][:, None]
        coefficient, scale = values["phi"][:, None], values["sigma"][:, None]
        first_scale = scale / np.sqrt(1 - coefficient**2)
    else:
        return latents, 0
    shocks = np.hstack([states[:, :1] / first_scale, (states[:, 1:] - coefficient * states[:, :-1]) / scale])
    return latents | {"shock": shocks}, (np.log(first_scale) + (states.shape[1] - 1) * np.log(scale))[:, 0]


def test_bulk_ess_is_that_of_the_slowest_autoregression():
    pytest.importorskip("numpyro")
    from benchmarks.peers.speed.nuts_table import bulk_ess

    draws = np.random.default_rng(0).normal(size=(20, 4000, 2))
    for step in range(1, 4000):
        draws[:, step, 1] += 0.6 * draws[:, step - 1, 1]
    assert bulk_ess(np.exp(draws)).mean() == pytest.approx(4000 * 0.4 / 1.6, rel=0.1)
    assert bulk_ess(np.ones((1, 400, 2))) == 0


def test_stan_gets_a_data_set_without_its_blanks():
    pytest.importorskip("numpyro")
    from benchmarks.peers.speed.cmdstan import stan_data

    row = {"dose": np.array(2.5), "n": np.array([3.0, 4, 5]), "y": np.array([0.5, np.nan, 2])}
    assert stan_data(row) == {"dose": 2.5, "n": [3, 5], "y": [0.5, 2], "N": 2, "place": [0, 2]}


def test_only_the_job_without_the_flow_has_no_row_from_it(tmp_path):
    study = Study("psychometric", tmp_path, most_rows=12)
    study.folder.mkdir()
    guide = common.train_for("psychometric", steps=5)
    assert "flow" in with_sccnf.answered(study, "trained", guide)["methods"]
    with with_sccnf.flow_switched_off():
        record = with_sccnf.answered(study, "no-flow", guide)
    assert record["ok"] == record["rows"] == 12
    assert "flow" not in record["methods"]


def test_the_report_scales_the_faster_nuts_and_charges_its_set_up_on_short_tables_only(tmp_path, capsys):
    study = Study("circuit", tmp_path)
    timed = {"rows": 10, "ok": 10, "start_up_seconds": 1, "form": ""}
    study.write("numpyro", timed | {"seconds": 1.0, "compile_seconds": 4})
    study.write("stan", timed | {"seconds": 0.5, "compile_seconds": 19})
    study.write("trained", {"seconds": 2.0, "rows": 1000, "ok": 990})
    study.write("whole-200", {"seconds": 5.0, "rows": 200, "ok": 200})
    study.write("whole", {"failure": "interrupted"})
    summary = pd.DataFrame({"verdict": ["ok"], "ess": [400], "z.mean": [0], "z.sd": [1]})
    for job in ("numpyro", "stan", "trained"):
        summary.to_csv(study.summary(job), index_label="id")

    report.print_report([study], ["whole"])
    printed = capsys.readouterr().out
    assert "| 1,000 | 50.0 (stan) | 2.00, **25.0×**, 99.0% | not run | failed |" in printed
    assert "| 25.0 (numpyro) | 5.00, **5.0×**, 100.0% |" in printed
    assert "whole failed on circuit: interrupted" in printed


def test_means_are_compared_in_monte_carlo_errors_on_rows_that_both_answered():
    peer = pd.DataFrame({"ess": [800, 100, 800], "a.mean": [1.3, 9, 9]})
    own = pd.DataFrame({"verdict": ["ok", "ok", "withheld"], "ess": 800, "a.mean": 1.0, "a.sd": 2.0})
    assert report.errors_apart(peer, own)["a"].tolist() == pytest.approx([3])


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_encoding_is_a_bijection_with_the_jacobian_that_it_reports(name):
    values = PROBLEMS[name].simulate(64, seed=0)
    encoding = Encoding(PROBLEMS[name], values)
    u, log_jacobian = encoding.unconstrain({key: x[:1] for key, x in values.items()})
    for latent, x in encoding.constrain(u).items():
        np.testing.assert_allclose(x, values[latent][:1], rtol=1e-4, atol=1e-5)  # u is float32

    steps = 1e-5 * np.eye(u.shape[1])
    ahead, behind = (np.column_stack([*encoding.constrain(u + step).values()]) for step in (steps, -steps))
    assert np.linalg.slogdet((ahead - behind) / 2e-5).logabsdet == pytest.approx(log_jacobian[0], abs=1e-4)

    is_blank = np.isnan(encoding.conditions(values))
    assert (is_blank.any(-1) == is_blank.all(-1)).all()


def test_a_few_failed_densities_do_not_decide_the_loss():
    assert scores.held_out_loss(np.r_[np.nan, np.ones(199)]) == {"loss": -1, "untrimmed_loss": np.inf}


def test_the_ess_of_a_shifted_normal_proposal_is_the_closed_form():
    x = np.random.default_rng(0).normal(size=(1, 100_000))
    log_weights = stats.norm.logpdf(x, 0.5) - stats.norm.logpdf(x)
    assert scores.relative_ess(log_weights) == pytest.approx(np.exp(-0.25), rel=0.01)
    assert scores.relative_ess(np.full((1, 10), np.nan)) == 0
