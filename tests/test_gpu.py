"""Everything that the CPU does, on a GPU."""

import warnings
from importlib.resources import files

import numpy as np
import pytest
import torch

import sccnf
from benchmarks import common
from tests.inference.support import BLIND_SMC, infer_with
from tests.inference.test_posteriors import assert_matches, tree_posterior
from tests.ir.test_density import HIDDEN_MARKOV

EXAMPLES = files("sccnf.models")
RICH = """def f(t, y, k) = -k * y
p ~ Dirichlet(ones(3)); L ~ LKJCholesky(2, 2); k ~ Truncated(Gamma(2, 1), high=3); m ~ Ordered(Normal(zeros(2), 1))
observe counts ~ Multinomial(9, p)
observe v ~ MultivariateNormal(m, scale_tril=L)
observe w ~ Censored(StudentT(4, ode(f, 1, [1, 2], k), 0.3), low=0.1)
observe x ~ Mixture([1, 2], Normal(m, 1))"""


@pytest.mark.parametrize("name", ["diffusion_mri", "pharmacokinetics", "circuit", RICH, HIDDEN_MARKOV], ids=range(5))
def test_densities_and_answers_agree_with_the_cpu(gpu, name, tmp_path):
    model = sccnf.compile_source(name) if "~" in name else common.example(name)
    design = (common.designs(name, 1, 0) or [None])[0]
    values = model.simulate(6, seed=0, data=design, device=gpu)
    on_cpu = {key: x.cpu() for key, x in values.items()}
    assert model.log_prob(values).device == gpu
    torch.testing.assert_close(model.log_prob(values).cpu(), model.log_prob(on_cpu))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sccnf.SccnfWarning)
        guide = sccnf.train(
            model, data=values, steps=300 if name == "circuit" else 20, device=gpu, output=tmp_path / "guide.sccnf"
        )
    other = sccnf.load(tmp_path / "guide.sccnf")
    torch.testing.assert_close(guide.log_prob(values).cpu(), other.log_prob(on_cpu), atol=0.02, rtol=0)
    first, again, cpu = (x.infer(on_cpu, ess=2000).summary for x in (guide, guide, other))
    assert first.equals(again) and (first["verdict"] == "ok").all()
    np.testing.assert_allclose(first["log_evidence"], cpu["log_evidence"], atol=0.15)


@pytest.mark.parametrize("flow", ["staged", "ffjord"])
def test_gaussian_tree_matches_its_closed_form(gpu, flow):
    model = sccnf.compile(EXAMPLES / "gaussian_tree.ppl")
    y = model.simulate(3, seed=0)["y"].numpy()
    assert_matches(sccnf.infer(model, {"y": y}, ess=4000, steps=30, flow=flow, device=gpu).summary, *tree_posterior(y))


def test_smc_matches_the_closed_form(gpu):
    model = sccnf.compile(EXAMPLES / "gaussian_tree.ppl")
    y = model.simulate(2, seed=0)["y"].numpy()
    summary = infer_with(BLIND_SMC, sccnf.train(model, steps=0, start="prior", device=gpu), {"y": y}, 4000).summary
    assert_matches(summary, *tree_posterior(y), tolerance=0.2)
    assert (summary["method"] == "smc").all()
