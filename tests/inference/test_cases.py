"""Small models with exact answers, each standing for a kind of fault. Values are closed forms or quadrature.

The guides get only a few steps: an answer has to be right however poor the guide is.
"""

import math
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import sccnf
from tests.inference.support import ONLY_SMC, infer_with

STEPS = 30


def infer(source, data, ess=4000, steps=STEPS, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sccnf.SccnfWarning)
        return sccnf.infer(sccnf.compile_source(source), data, ess=ess, steps=steps, **options)


def infer_by(settings, source, data, ess=4000, steps=STEPS, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sccnf.SccnfWarning)
        guide = sccnf.train(sccnf.compile_source(source), data=data, steps=steps, **options)
        return infer_with(settings, guide, data, ess)


def check(result, row, log_evidence, **moments):
    """Means within 0.1 sd, sds within 10%, and the log evidence within 0.1."""
    found = result.summary.iloc[row]
    assert found["verdict"] == "ok", found["reason"]
    assert found["log_evidence"] == pytest.approx(log_evidence, abs=0.1)
    for name, (mean, sd) in moments.items():
        name = f"{name[:-2]}[{name[-1]}]" if name[-2:-1] == "_" else name
        assert found[f"{name}.mean"] == pytest.approx(mean, abs=0.1 * sd)
        assert found[f"{name}.sd"] == pytest.approx(sd, rel=0.1)


def check_withheld(result, row, verdict, *words):
    found = result.summary.iloc[row]
    assert found["verdict"] == verdict
    assert all(word in found["reason"] for word in words), found["reason"]
    assert found.iloc[8:].isna().all() and math.isnan(found["log_evidence"])
    assert all(np.isnan(draws[row]).all() for draws in result.draws.values())


def test_posterior_piled_against_a_bound():
    y = np.array([-0.31, -0.12, -0.25, -0.08])
    result = infer("theta ~ Uniform(0, 1)\nobserve y ~ Normal(theta * ones(4), 0.2)", {"y": [y, 1 - y]})
    check(result, 0, -2.6094, theta=(0.03849, 0.03470))
    check(result, 1, -2.6094, theta=(0.96151, 0.03470))
    quantiles = result.summary.loc[0, ["theta.q5", "theta.q50", "theta.q95"]].to_numpy(float)
    assert quantiles == pytest.approx([0.00224, 0.02874, 0.10812], rel=0.25)
    assert ((result.draws["theta"] > 0) & (result.draws["theta"] < 1)).all()


def test_support_of_the_data_depends_on_a_latent():
    result = infer("theta ~ LogNormal(0, 1)\nobserve x ~ Uniform(zeros(5), theta)", {"x": [0.8, 2.9, 1.7, 2.2, 0.4]})
    check(result, 0, -8.6373, theta=(3.4373, 0.6240))
    assert result.draws["theta"].min() >= 2.9


def test_support_of_a_latent_depends_on_another():
    result = infer("a ~ Uniform(0, 2)\nb ~ Uniform(0, a)\nobserve y ~ Normal(b, 0.1)", {"y": 0.7})
    check(result, 0, -0.6345, a=(1.2260, 0.3838), b=(0.6862, 0.1001))
    assert (result.draws["b"] < result.draws["a"]).all()


def test_units_do_not_matter():
    source = """a ~ Normal(2e-6, 1e-6); b ~ Normal(3e6, 1e6)
    observe y1 ~ Normal(a, 2e-7); observe y2 ~ Normal(1e12 * a + b, 1e5)"""
    result = infer(source, {"y1": 2.6e-6, "y2": 5.1e6})
    check(result, 0, -2.1627, a=(2.55943e-6, 1.9249e-7), b=(2.54512e6, 2.1499e5))
    assert np.corrcoef(result.draws["a"][0], result.draws["b"][0])[0, 1] == pytest.approx(-0.8864, abs=0.02)


def test_cauchy_tails_and_two_modes():
    result = infer("theta ~ Cauchy(0, 1)\nobserve y ~ Cauchy(theta, 1)", {"y": [0.5, 8, 200]}, ess=20_000)
    check(result, 0, -1.8985, theta=(0.25, 1.0308))
    check(result, 1, -4.6711, theta=(4, 4.1231))
    check(result, 2, -11.0483, theta=(100, 100.005))
    assert (np.abs(result.draws["theta"][1] - 4) < 1).mean() == pytest.approx(0.078, abs=0.01)


def test_vague_priors():
    source = """mu ~ Normal(0, 1000); tau ~ Gamma(0.001, 0.001); report sigma = 1 / sqrt(tau)
    observe y ~ Normal(mu * ones(8), sigma)"""
    result = infer(source, {"y": [9.2, 10.9, 10.1, 11.6, 8.7, 10.4, 9.9, 11.2]})
    check(result, 0, -25.3068, mu=(10.25, 0.4129), tau=(1.0264, 0.5486), sigma=(1.1113, 0.3591))


@pytest.mark.parametrize("flow", ["staged", "ffjord"])
def test_neck_and_mouth_of_a_funnel(flow):
    source = """mu ~ Normal(0, 5); tau ~ HalfCauchy(5)
    for j in range(6) { theta[j] ~ Normal(mu, tau); observe y[j] ~ Normal(theta[j], 1) }"""
    result = infer(source, {"y": [[0.4, -0.3, 0.1, 0.6, -0.5, 0.2], [9, -7, 2, 14, -11, 4]]}, steps=5, flow=flow)
    check(result, 0, -10.8540, mu=(0.0825, 0.4979), tau=(0.5227, 0.4896), theta_0=(0.1502, 0.5896))
    check(result, 1, -23.6458, mu=(1.1372, 3.0906), tau=(9.8252, 3.3288), theta_0=(8.8977, 0.9956))
    assert (result.draws["tau"][0] < 0.1).mean() == pytest.approx(0.139, abs=0.025)


SQUARED = "theta ~ Normal(1, 1)\nobserve y ~ Normal(theta**2, 0.2)"


@pytest.mark.parametrize("start", ["auto", "anchor"])
def test_a_small_second_mode(start):
    result = infer(SQUARED, {"y": 4}, ess=20_000, start=start)
    check(result, 0, -2.7840, theta=(1.9229, 0.5357))
    assert 0.012 < (result.draws["theta"] < 0).mean() < 0.025


def test_a_mode_that_the_flow_lacks_is_found_in_every_row():
    # The untrained guide sits on the main mode alone, and its weights look perfect.
    result = infer(SQUARED, {"y": np.full(100, 4.0)}, ess=1000, steps=0, start="anchor")
    assert (result.summary["verdict"] == "ok").all()
    assert (result.summary["theta.sd"] > 0.35).all()  # 0.536, give or take 0.044; without the mode, 0.05


def test_data_far_outside_the_prior_predictive():
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nobserve y ~ Normal(mu * ones(4), 1)")
    guide, centres = sccnf.train(model, steps=STEPS), np.array([0, 5, 50])
    result = guide.infer({"y": centres[:, None] + [-0.6, 0.3, 1.1, -0.8]}, ess=4000)
    for row, centre in enumerate(centres):
        check(result, row, -5.6305 - 0.4 * centre**2, mu=(0.8 * centre, 0.4472))
    assert result.summary["atypical"].tolist() == [False, True, True]
    alone = guide.infer({"y": [-0.6, 0.3, 1.1, -0.8]}, ess=4000)
    assert alone.summary["mu.mean"][0] == pytest.approx(result.summary["mu.mean"][0], abs=1e-5)


def test_impossible_observations():
    source = "theta ~ Uniform(0, 1)\nobserve k ~ Binomial(10, theta)\nobserve x ~ Uniform(0, 2 * theta)"
    rows = [(7, 0.8), (11, 0.8), (-1, 0.8), (2.5, 0.8), (7, -0.1), (7, math.inf), (7, 2.5)]
    result = infer(source, [{"k": k, "x": x} for k, x in rows])
    check(result, 0, -2.6954, theta=(0.6535, 0.1220))
    for row, words in enumerate(["k is 11", "k is -1", "k is 2.5", "x is -0.1", "x is inf"], 1):
        check_withheld(result, row, "invalid", words)
    check_withheld(result, 6, "unreliable", "makes x = 2.5 possible on line 3")


def test_simulations_that_overflow():
    source = "a ~ Normal(0, 10)\nr ~ Normal(0, 10)\nobserve y ~ Poisson(exp(a + r * [0, 10, 20, 30, 40]))"
    with pytest.warns(sccnf.SccnfWarning, match=r"<source>:3:1: `observe y .* in 4\d(\.\d)?% of"):
        result = sccnf.infer(sccnf.compile_source(source), {"y": [2, 3, 9, 14, 33]}, ess=4000, steps=STEPS)
    check(result, 0, -21.1175, a=(0.5289, 0.4125), r=(0.07344, 0.01221))


def test_undefined_simulations_count_as_impossible_without_renormalising():
    model = sccnf.compile_source("theta ~ Normal(1, 1)\nobserve y ~ Normal(sqrt(theta), 0.1)")
    with pytest.warns(sccnf.SccnfWarning, match=r"in 1[56](\.\d)?% of"):
        result = sccnf.infer(model, {"y": 0.9}, ess=4000, steps=STEPS)
    check(result, 0, -0.3599, theta=(0.8442, 0.1793))


def test_constant_data_column():
    source = "input e[4]\nrate ~ Gamma(2, 1)\nobserve y ~ Poisson(rate * e)"
    result = infer(source, {"e": [0, 1, 1, 1], "y": [[0, 3, 1, 4], [0, 2, 2, 2], [0, 0, 0, 0], [1, 0, 0, 0]]})
    check(result, 0, -6.0309, rate=(2.5, 0.7906))
    check(result, 1, -4.6446, rate=(2, 0.7071))
    check(result, 2, -2.7726, rate=(0.5, 0.3536))
    check_withheld(result, 3, "unreliable", "y[0] = 1, e[0] = 0")


def test_sizes_outside_the_trained_range():
    source = "size N in [5, 50]\nrate ~ Gamma(2, 2)\nfor i in range(N) { observe y[i] ~ Exponential(rate) }"
    sizes, evidences = (10, 50, 2, 500, 0), (-4.4623, -17.5876, -1.2164, -156.84, 0)
    guide = sccnf.train(sccnf.compile_source(source), steps=STEPS)
    result = guide.infer([{"y": [0.25, 0.75] * (n // 2)} for n in sizes], ess=4000)
    for row, (n, log_evidence) in enumerate(zip(sizes, evidences, strict=True)):
        check(result, row, log_evidence, rate=((2 + n) / (2 + n / 2), math.sqrt(2 + n) / (2 + n / 2)))
        assert ("5 to 50" in result.summary["reason"][row]) == (row >= 2)


def test_missing_values():
    source = """a ~ Normal(0, 2); b ~ Normal(0, 2)
    for i in range(5) { input x[i]; observe y[i] ~ Normal(a + b * x[i], 0.5) }"""
    x, y = [-2, -1, 0, 1, 2], [-1.9, None, 0.0, 1.4, None]
    rows = [(x, y), (x, [None] * 5), ([None, *x[1:]], y), ([-2, None, 0, 1, None], y)]
    result = infer(source, [{"x": x, "y": y} for x, y in rows])
    check(result, 0, -5.0507, a=(0.1840, 0.2954), b=(1.0635, 0.2298))
    check(result, 1, 0, a=(0, 2), b=(0, 2))
    check_withheld(result, 2, "invalid", "x[0] is blank", "y[0]")
    check(result, 3, -5.0507, a=(0.1840, 0.2954), b=(1.0635, 0.2298))


def test_censoring():
    source = "mu ~ Normal(0, 2)\nobserve y ~ Censored(Normal(mu * ones(5), 1), high=1.5)"
    rows = [[0.3, 1.1, 0.8, ">1.5", 7], [1.5] * 5, [0.3, 1.1, 0.8, ">1.2", 1.5], [0.3, 1.1, 0.8, "<1.5", 1.5]]
    result = infer(source, [{"y": y} for y in rows])
    check(result, 0, -6.7983, mu=(1.2731, 0.4668))
    check(result, 1, -2.2716, mu=(3.3137, 0.9885))
    check_withheld(result, 2, "invalid", "y[3] is >1.2")
    check_withheld(result, 3, "invalid", "y[3] is <1.5")
    one = sccnf.compile_source("mu ~ Uniform(-39, -38)\nobserve y ~ Censored(Normal(mu, 1), high=1.5)")
    assert one.log_prob({"mu": -38.5, "y": 1.5}).item() == pytest.approx(-804.6084, abs=1e-4)


def test_discrete_latent():
    result = infer(
        "z ~ Bernoulli(0.3)\nmu ~ Normal(2 * z, 1)\nobserve y ~ Normal(mu * ones(3), 1)", {"y": [1.4, 0.9, 2.0]}
    )
    check(result, 0, -4.2810, z=(0.4508, math.sqrt(0.4508 * 0.5492)), mu=(1.3004, 0.5585))
    assert set(result.draws["z"].ravel()) == {0, 1}


def test_unbounded_count_is_refused_and_a_bounded_one_answered():
    with pytest.raises(sccnf.SccnfError, match=r"(?s)discrete latent `n`.*Truncated"):
        sccnf.compile_source("n ~ Poisson(10)\nobserve k ~ Binomial(n, 0.4)")
    result = infer("n ~ Truncated(Poisson(10), high=80)\nobserve k ~ Binomial(n, 0.4)", {"k": 7})
    check(result, 0, -2.8211, n=(13, 2.4495))


@pytest.mark.parametrize(("alpha", "log_evidence"), [(0.5, -7.4349), (0.001, -17.4066)])
def test_simplex(alpha, log_evidence):
    counts = np.array([12, 0, 5, 3])
    result = infer(f"p ~ Dirichlet({alpha} * ones(4))\nobserve counts ~ Multinomial(20, p)", {"counts": counts})
    mean = (counts + alpha) / (20 + 4 * alpha)
    sd = np.sqrt(mean * (1 - mean) / (21 + 4 * alpha))
    # At the small alpha nearly all of p[1]'s variance lies in one draw of a thousand.
    check(result, 0, log_evidence, **{f"p_{k}": (mean[k], sd[k]) for k in range(4) if counts[k] or alpha > 0.1})
    assert result.draws["p"].min() >= 0 and result.draws["p"].sum(-1) == pytest.approx(1)


def test_order_of_rows_and_columns_is_moot_where_it_should_be(tmp_path):
    source = """size N; b2 ~ Normal(0, 2); b1 ~ Normal(0, 2)
    for i in range(N) { input u[i]; input v[i]; observe y[i] ~ Normal(b1 * u[i] + b2 * v[i], 0.5) }"""
    table = tmp_path / "table.csv"
    table.write_text(
        "y,id,v,u\n1.2,a,0,1\n3.1,b,-1,2\n-1.1,a,2,0.5\n-2.3,b,1,-1\n-2.3,a,1,-1\n1.2,b,0,1\n3.1,a,-1,2\n-1.1,b,2,0.5\n"
    )
    result = infer(source, table)
    for row in range(2):
        check(result, row, -5.8755, b1=(1.1752, 0.2103), b2=(-0.8659, 0.2146))
    column = [{"u": [1, 0.5, -1, 2], "v": [0, 2, 1, -1], "y": [[1.2], [-1.1], [-2.3], [3.1]]}]
    check(infer(source, column), 0, -5.8755, b1=(1.1752, 0.2103))


def test_order_matters_in_a_recursion():
    source = "rho ~ Uniform(-1, 1)\nfor t in range(6) { observe y[t] ~ Normal(rho * (y[t - 1] if t else 0), 0.5) }"
    rows = [[0.5, 1.1, 1.6, 1.2, 0.4, -0.3], [1.6, -0.3, 1.2, 0.4, 1.1, 0.5], [0.5, None, 1.6, 1.2, 0.4, -0.3]]
    result = infer(source, [{"y": y} for y in rows])
    check(result, 0, -6.8215, rho=(0.7453, 0.1622))
    check(result, 1, -13.9455, rho=(0.1154, 0.2140))
    check_withheld(result, 2, "invalid", "y[1] is blank")


@pytest.mark.parametrize(
    "case",
    [
        test_posterior_piled_against_a_bound,
        test_support_of_the_data_depends_on_a_latent,
        test_units_do_not_matter,
        test_vague_priors,
        partial(test_neck_and_mouth_of_a_funnel, "staged"),
        partial(test_a_small_second_mode, "anchor"),
        test_missing_values,
        test_censoring,
        test_discrete_latent,
        partial(test_simplex, 0.5, -7.4349),
    ],
    ids=range(10),
)
def test_smc_gives_the_same_answers(case, monkeypatch):
    monkeypatch.setitem(globals(), "infer", partial(infer_by, ONLY_SMC))
    case()


@pytest.mark.parametrize(
    ("source", "y"),
    [
        ("a ~ Normal(0, 1000)\nobserve y ~ Binomial(10, exp(a) / (1 + exp(a)))", 10),
        ("a ~ Normal(0, 1)\nobserve y ~ Normal(sqrt(a), 1)", 0),
    ],
)
def test_a_posterior_that_an_undefined_region_cuts_short_is_withheld(source, y):
    result = infer(source, {"y": np.full(200, y)}, ess=400)
    check_withheld(result, 0, "unreliable", "line 2 is undefined or overflows")
    assert result.verdicts == {"unreliable": 200}


def test_a_report_that_reads_a_blank_is_blank():
    source = """input age; mu ~ Normal(0, 1); observe y ~ Normal(mu, 1)
    report dose = [10 + mu if age > 65 else 100, mu]; report twice = 2 * mu"""
    summary = infer(source, {"age": [70, np.nan], "y": 0}, ess=400).summary
    assert summary[["dose[0].mean", "dose[0].q50", "dose[1].mean"]].isna().to_numpy().tolist() == [[0, 0, 0], [1, 1, 0]]


def test_empty_plates_of_vectors_mix_with_full_ones():
    source = """size N in [0, 3]; mu ~ Normal(0, 1)
    for i in range(N) { z[i] ~ Normal(mu * ones(2), 1); observe y[i] ~ Normal(sum(z[i]), 1) }"""
    values = sccnf.compile_source(source).simulate(12, seed=0)
    summary = infer(source, values, ess=400, steps=100).summary
    assert (summary["verdict"] == "ok").all() and (values["N"] == 0).any()
    assert summary["z[0,1].mean"].isna().tolist() == (values["N"] == 0).tolist()


def test_a_mode_that_smc_cannot_reach_withholds_the_answer():
    source = "theta ~ Normal(0, 30)\nobserve y ~ Normal(cos(theta), 1e-6)"
    result = infer_by(replace(ONLY_SMC, most_components=2, adaptations=0), source, {"y": 0.5}, ess=400, steps=0)
    check_withheld(result, 0, "unreliable", "more modes")
