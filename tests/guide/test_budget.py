"""How long a guide trains for one table."""

import math

import numpy as np
import pytest

import sccnf
from sccnf.data.designs import Designs
from sccnf.guide import training
from sccnf.guide.budget import Budget, JobCosts
from sccnf.guide.settings import Settings

CONJUGATE = "mu ~ Normal(0, 1)\nobserve y ~ Normal(mu, 0.5)"
SKEWED = "s ~ HalfCauchy(1)\nobserve y ~ StudentT(3, 0, s * ones(2))"


def steps_for(source, **budget):
    designs = Designs(sccnf.compile_source(source)._binder("cpu").runtime, None)
    return training.train(designs, Settings(), Budget(**budget), progress=False).history.steps


@pytest.mark.parametrize("rows", [1, 50, 300, 1000, 100_000])
@pytest.mark.parametrize("kl", [0.0, 0.1, 5.0])
def test_the_planned_steps_minimise_the_cost_of_the_job(rows, kl):
    costs, steps = JobCosts(), np.arange(20_000)
    job = costs.overhead * (steps > 0) + steps + rows * 0.5 * np.sqrt(kl / (1 + steps / costs.halving_steps))
    assert costs.best_steps(rows, 0.5, kl) == pytest.approx(job.argmin(), abs=1)


def test_a_short_table_gets_no_training_and_a_longer_one_more():
    assert steps_for(SKEWED, rows=1) == steps_for(SKEWED, rows=20) == 0
    assert 0 < steps_for(SKEWED, rows=1000) < steps_for(SKEWED, rows=4000)


def test_an_exact_start_gets_no_training_however_long_the_table():
    assert steps_for(CONJUGATE, rows=10**6) == 0


def test_a_limit_that_the_user_gives_holds_for_any_table():
    assert steps_for(CONJUGATE, rows=1, steps=7) == 7


def test_one_data_set_is_answered_untrained_unless_the_guide_is_kept(tmp_path, capsys):
    model = sccnf.compile_source(CONJUGATE)
    row = sccnf.infer(model, {"y": 1.0}, ess=4000, progress=True).summary.iloc[0]
    assert "training" not in capsys.readouterr().err
    assert row["verdict"] == "ok"
    assert (row["mu.mean"], row["mu.sd"]) == pytest.approx((0.8, math.sqrt(0.2)), abs=0.03)
    sccnf.infer(model, {"y": 1.0}, save=tmp_path / "kept.sccnf")
    assert sccnf.load(tmp_path / "kept.sccnf").history.steps >= 100
