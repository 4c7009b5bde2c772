"""The comparison is like for like: the same densities, units and effective sample sizes."""

import numpy as np
import pytest
import torch

from benchmarks.peers import report, scores
from benchmarks.peers.encoding import Encoding
from benchmarks.peers.problem import by_size, head
from benchmarks.peers.problems import PROBLEMS
from benchmarks.peers.study import QUICK, Study


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_numpyro_model_has_the_same_density(name):
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
    from benchmarks import nuts
    from benchmarks.peers.numpyro_models import MODELS

    problem = PROBLEMS[name]
    values = problem.simulate(40, seed=0)

    def log_density(data, latents):
        return numpyro.infer.util.log_density(MODELS[name], (), data, latents)[0]

    found = jax.jit(jax.vmap(log_density))(nuts.masked(problem.data(values)), {x: values[x] for x in problem.latents})
    np.testing.assert_allclose(found, by_size(problem.compile().log_prob, values), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_encoding_is_a_bijection_with_the_jacobian_that_it_reports(name):
    values = PROBLEMS[name].simulate(64, seed=0)
    encoding = Encoding(PROBLEMS[name], values)
    u, log_jacobian = encoding.unconstrain(head(values, 1))
    for latent, x in encoding.constrain(u).items():
        np.testing.assert_allclose(x, values[latent][:1], rtol=1e-4, atol=1e-5)  # u is float32

    steps = 1e-5 * np.eye(u.shape[1])
    ahead, behind = (np.column_stack([*encoding.constrain(u + step).values()]) for step in (steps, -steps))
    assert np.linalg.slogdet((ahead - behind) / 2e-5).logabsdet == pytest.approx(log_jacobian[0], abs=1e-4)

    is_blank = np.isnan(encoding.conditions(values))
    assert (is_blank.any(-1) == is_blank.all(-1)).all()


def test_bulk_ess_is_that_of_the_slowest_autoregression():
    pytest.importorskip("numpyro")
    from benchmarks.peers.chains import bulk_ess

    draws = np.random.default_rng(0).normal(size=(20, 4000, 2))
    for step in range(1, 4000):
        draws[:, step, 1] += 0.6 * draws[:, step - 1, 1]
    assert bulk_ess(np.exp(draws)).mean() == pytest.approx(4000 * 0.4 / 1.6, rel=0.1)
    assert bulk_ess(np.ones((1, 400, 2))) == 0


def test_a_few_failed_densities_do_not_decide_the_loss():
    log_q = torch.ones(200).index_fill(0, torch.tensor([0]), torch.nan).numpy()
    assert scores.held_out_loss(log_q) == {"loss": -1, "untrimmed_loss": np.inf}


@pytest.mark.parametrize(("loss", "verdict"), [(0.9, "25.0×, met"), (1.1, "not reached")])
def test_the_report_compares_with_the_best_peer_that_ran(tmp_path, capsys, loss, verdict):
    study = Study("circuit", tmp_path, QUICK)
    study.folder.mkdir()
    study.write("sbi-nsf", {"loss": 2.0, "seconds": 500, "stopped_by": "cap"})
    study.write("sbi-fmpe", {"failure": "exit status 1"})
    study.write("bayesflow", {"loss": 1.0, "seconds": 100, "stopped_by": "schedule"})
    tries = [{"steps": 0, "seconds": 1, "loss": 1.5}, {"steps": 25, "seconds": 4, "loss": loss}]
    study.write("sccnf-reach", {"tries": tries})
    report.print_report([study])
    printed = capsys.readouterr().out
    assert verdict in printed
    assert "sbi-fmpe failed on circuit" in printed
