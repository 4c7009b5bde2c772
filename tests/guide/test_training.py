"""Objectives, stopping and repeatability."""

import math
import signal
from importlib.resources import files

import pytest
import torch
from scipy import stats

import sccnf
from sccnf.cnf.gated import GatedVelocity
from sccnf.guide.examples import Contrast
from sccnf.guide.objective import contrastive_loss
from sccnf.guide.task import GuideTask
from sccnf.training.soap import Soap

CONJUGATE = "mu ~ Normal(0, 1)\nobserve y ~ Normal(mu, 0.5)"


def conjugate_kl(guide):
    """The forward KL to the exact posterior, Normal(0.8 y, √0.2)."""
    values = guide.model.simulate(4000, seed=5)
    return float(
        (stats.norm(0.8 * values["y"], math.sqrt(0.2)).logpdf(values["mu"]) - guide.log_prob(values).numpy()).mean()
    )


@pytest.mark.parametrize(("flow", "steps"), [("staged", 200), ("ffjord", 120)])
@pytest.mark.parametrize("objective", ["symmetric", "forward", "backward"])
def test_each_objective_reaches_the_exact_posterior(flow, steps, objective):
    model = sccnf.compile_source(CONJUGATE)
    assert conjugate_kl(sccnf.train(model, steps=0, flow=flow, start="prior")) > 0.7
    assert conjugate_kl(sccnf.train(model, steps=steps, flow=flow, objective=objective, start="prior")) < 0.03


def gaussian_points(loc, scale, sets=400_000):
    """One draw of p = Normal(0, 1), then three of q."""
    q = torch.distributions.Normal(loc, scale)
    points = torch.cat([torch.randn(1, sets), q.sample((3, sets))])
    return q.log_prob(points), torch.distributions.Normal(0.0, 1.0).log_prob(points), q


@pytest.mark.parametrize("objective", ["forward", "symmetric"])
def test_loss_has_the_gradient_of_its_divergence(objective):
    parameters = torch.tensor([0.3, 0.85], requires_grad=True)
    log_q, log_p, q = gaussian_points(*parameters)
    p, kl = torch.distributions.Normal(0.0, 1.0), torch.distributions.kl_divergence
    exact = kl(p, q) + kl(q, p) * (objective != "forward")
    (found,) = torch.autograd.grad(
        contrastive_loss(log_q, log_p + 7, log_q.detach(), objective), parameters, retain_graph=True
    )
    torch.testing.assert_close(found, torch.autograd.grad(exact, parameters)[0], atol=0.01, rtol=0)


def test_the_backward_kl_finds_a_posterior_far_narrower_than_the_prior():
    model = sccnf.compile_source("a ~ Normal(0, 5)\nb ~ Normal(a, 0.1)\nobserve y ~ Normal(b, 0.1)")
    draws = sccnf.train(model, steps=300, objective="backward", start="prior").sample({"y": 2.0}, 4000, seed=0)
    assert (draws["a"].mean(), draws["a"].std()) == pytest.approx((2.0, math.sqrt(0.02)), abs=0.04)


def test_the_backward_kl_keeps_to_where_the_data_allow():
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nobserve y ~ Uniform(mu - 0.5, mu + 0.5)")
    draws = sccnf.train(model, steps=200, objective="backward", start="prior").sample({"y": 1.0}, 4000, seed=0)
    assert ((draws["mu"] - 1).abs() < 0.5).double().mean() > 0.85  # the prior has 0.24 there


def test_the_reported_symmetric_kl_is_unbiased():
    log_q, log_p, q = gaussian_points(*torch.tensor([0.8, 0.7]))
    p, kl = torch.distributions.Normal(0.0, 1.0), torch.distributions.kl_divergence
    estimates = Contrast(None, None, log_p + 7, log_q).symmetric_kl()
    assert estimates.mean().item() == pytest.approx((kl(p, q) + kl(q, p)).item(), rel=0.02)


def test_a_draw_without_density_leaves_the_loss_finite():
    log_q = torch.zeros(4, 2, requires_grad=True)
    log_p = torch.tensor([[0.0, 0], [-math.inf, -math.inf], [0, -math.inf], [0, -math.inf]])
    contrastive_loss(log_q, log_p, log_q.detach(), "symmetric").backward()
    assert log_q.grad.isfinite().all() and log_q.grad[1, 0] > 0 > log_q.grad[2, 0]


def test_soap_gets_further_than_adam_on_an_ill_conditioned_problem():
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    inputs, target, losses = basis * torch.logspace(0, -1.5, 12) @ basis.T, torch.randn(1, 4, 12), {}
    for kind in (Soap, torch.optim.Adam):
        weight = torch.zeros(1, 4, 12, requires_grad=True)
        optimizer = kind([weight], lr=0.05)
        for step in range(400):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / 400)
            optimizer.zero_grad()
            ((weight - target) @ inputs @ torch.randn(12, 32)).square().sum().backward()
            optimizer.step()
        losses[kind] = (weight - target).square().mean().item()
    assert losses[Soap] < 0.7 * losses[torch.optim.Adam]


def test_training_stops_by_itself_sooner_on_an_easier_model():
    exact = sccnf.train(sccnf.compile_source(CONJUGATE))
    skewed = sccnf.train(
        sccnf.compile_source("s ~ HalfCauchy(1)\nobserve y ~ StudentT(3, 0, s * ones(2))"), start="prior"
    )
    assert exact.history.steps < skewed.history.steps < 5000
    assert conjugate_kl(exact) < 0.002 and skewed.history.records[-1].score < 0.02


@pytest.mark.parametrize("flow", ["staged", "ffjord"])
def test_the_same_seed_and_steps_give_the_same_file(flow, tmp_path):
    model, weights = sccnf.compile(files("sccnf.models") / "eight_schools.ppl"), []
    for seed in (1, 1, 2):
        torch.rand(seed + len(weights))
        guide = sccnf.train(model, steps=6, flow=flow, seed=seed)
        weights.append(torch.cat([x.flatten() for x in guide._network.parameters()]))
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


def test_density_in_own_units_integrates_to_one_with_bounds_and_barren_latents():
    model = sccnf.compile_source(
        "a ~ Gamma(3, 1)\nb ~ Uniform(0, a)\nc ~ Normal(b, 1)\nz ~ Bernoulli(0.3)\nobserve y ~ Normal(b + z, 1)"
    )
    guide, count = sccnf.train(model, steps=20), 100_000
    values = model.simulate(count, seed=0)
    log_prior = model.log_prob(values | {"y": torch.nan})
    assert (guide.log_prob(values | {"y": 1.5}) - log_prior).exp().mean() == pytest.approx(1, abs=0.02)
    assert guide.log_prob({"a": 1, "b": 2, "c": 0, "z": 0, "y": 1.5}).item() == -math.inf
    draws = guide.sample({"y": [1.5, 0.2]}, draws=7, seed=0)
    assert {name: x.shape for name, x in draws.items()} == dict.fromkeys("abcz", (2, 7))


def test_a_simulator_without_a_density_trains_and_is_unchecked():
    model = sccnf.compile_source("mu ~ Normal(0, 1)\nnoise e ~ Normal(0, 0.5)\nobserve y = mu + e")
    row = sccnf.train(model, steps=100).infer({"y": 1.0}, ess=4000).summary.iloc[0]
    assert row["verdict"] == "unchecked" and math.isnan(row["log_evidence"])
    assert (row["mu.mean"], row["mu.sd"]) == pytest.approx((0.8, math.sqrt(0.2)), abs=0.06)
    with pytest.raises(sccnf.SccnfError, match="no density"):
        model.log_prob({"mu": 0, "y": 0})


def test_a_simulator_may_have_more_noise_values_than_a_model_may_have_latents():
    """Each row is Normal(mu, 10), so the posterior of 300 is Normal(30/31 × their mean, 1/31)."""
    model = sccnf.compile_source(
        "size N\nmu ~ Normal(0, 1)\n"
        "for i in range(N) {\n noise e[i] ~ Normal(zeros(250), 1)\n observe y[i] = mu + sum(e[i]) / 5\n}"
    )
    residuals = stats.norm(0, math.sqrt(10)).ppf((torch.arange(300) + 0.5) / 300)
    row = sccnf.infer(model, {"y": [1 + residuals]}, steps=16, ess=4000).summary.iloc[0]
    assert row["verdict"] == "unchecked"
    assert (row["mu.mean"], row["mu.sd"]) == pytest.approx((30 / 31, 31**-0.5), abs=0.05)


def test_a_model_whose_every_simulation_fails_is_refused_by_its_statement():
    with pytest.raises(sccnf.SccnfError, match=r"no simulation is finite.*:2:1: `observe y"):
        sccnf.train(sccnf.compile_source("s ~ HalfNormal(1)\nobserve y ~ Normal(0, -s)"), steps=1)


def test_an_interrupted_run_resumes_and_refuses_other_settings(tmp_path, monkeypatch):
    model, output, loss = sccnf.compile_source(CONJUGATE), tmp_path / "guide.sccnf", GuideTask.loss
    shares = []

    def interrupting(task, done):
        shares.append(done)
        if len(shares) == 120:
            signal.raise_signal(signal.SIGINT)
        return loss(task, done)

    monkeypatch.setattr(GuideTask, "loss", interrupting)
    with pytest.raises(KeyboardInterrupt):
        sccnf.train(model, steps=200, start="prior", output=output)
    assert not output.exists()
    with pytest.raises(sccnf.SccnfError, match="other objective"):
        sccnf.train(model, steps=200, start="prior", output=output, resume=True, objective="forward")
    guide = sccnf.train(model, steps=200, start="prior", output=output, resume=True)
    assert len(shares) == 200 and conjugate_kl(guide) < 0.03 and list(tmp_path.iterdir()) == [output]


def test_solver_evaluations_are_the_calls_of_the_velocity(monkeypatch):
    model, calls, run = sccnf.compile_source(CONJUGATE), [], GatedVelocity.with_divergence
    guide = sccnf.train(model, steps=3, flow="ffjord", mask="none")
    monkeypatch.setattr(GatedVelocity, "with_divergence", lambda *arguments: calls.append(1) or run(*arguments))
    guide.sample({"y": 1.0}, 5)
    assert guide.solver_evaluations == len(calls) > 6
    with pytest.raises(sccnf.SccnfError, match="without a mask"):
        sccnf.train(model, steps=0, mask="none")
