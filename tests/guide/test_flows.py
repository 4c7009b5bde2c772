"""Both flows pass the same tests, with random weights so that nothing is hidden by a small start."""

from importlib.resources import files

import pytest
import torch

import sccnf
from sccnf.cnf.solve import Solver, integrate
from sccnf.cnf.velocity import autograd_divergence
from sccnf.compiler.analysis.plates import DEFAULT_RULES, LayoutRules
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.designs import Designs
from sccnf.guide.pooling import subtree_sums
from sccnf.guide.settings import Settings
from sccnf.guide.sinh_arcsinh import apply_sinh_arcsinh
from sccnf.guide.training import calibrated

FLOWS = ["staged", "ffjord"]
BANANA = "a ~ Normal(0, 1)\nb ~ Normal(a * a, exp(a / 4))\nobserve y ~ Normal(a + b, 1)"
FOREST = """
for j in range({groups}) {{
  a[j] ~ Normal(0, 1)
  b[j] ~ Normal(a[j], 1)
  observe x[j] ~ Normal(a[j] * [1, 2], 1)
  observe y[j] ~ Normal(b[j] * ones(3), 1)
}}
"""


def scrambled(source, size=0.25, rules=DEFAULT_RULES, **settings):
    settings = Settings(**{"start": "least-squares", **settings})
    runtime = sccnf.compile_source(source)._binder("cpu", settings.mask).runtime
    network = calibrated(Designs(runtime, None), settings, rules).eval()
    with torch.no_grad():
        for weight in (network.conditioning if network.settings.network == "generated" else network.flow).parameters():
            weight += (
                size
                * torch.randn_like(weight)
                / (weight.shape[-1] ** 0.5 if weight.ndim == 3 and weight.numel() else 2)
            )
    network.flow.double()
    network.conditioning.register_forward_hook(lambda module, inputs, output: output.double())
    if settings.flow == "ffjord":
        network.flow.solver = Solver(tolerance=1e-8)
    return network


def conditioned(network, sets=1):
    data = network.runtime.at(ShapeSignature()).simulate(sets, {}).data
    return network.condition(network.prepare(ShapeSignature(), data))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("start", ["anchor", "least-squares", "prior"])
def test_density_integrates_to_one_and_is_that_of_the_draws(flow, start):
    network = scrambled(BANANA, flow=flow, start=start)
    with torch.no_grad():
        context = conditioned(network)
        draws = network.sample(context, 10_000)[0][..., 0]
        axes = [torch.linspace(x.mean() - 9 * x.std(), x.mean() + 9 * x.std(), 150).double() for x in draws]
        grid = torch.cartesian_prod(*axes).T
        masses = network.log_prob(grid[..., None], context)[:, 0].exp() * axes[0].diff()[0] * axes[1].diff()[0]
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    assert ((grid @ masses - draws.mean(1)).abs() < 0.05 * draws.std(1)).all()
    torch.testing.assert_close(torch.cov(grid, aweights=masses).diagonal(), draws.var(1), rtol=0.15, atol=0)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(("mask", "groups"), [("faithful", 2), ("dense", 2), ("random", 2), ("faithful", 17)])
def test_sampling_and_density_agree_with_each_other_and_with_autograd(flow, mask, groups):
    network = scrambled(FOREST.format(groups=groups), flow=flow, mask=mask)
    context = conditioned(network, sets=3)
    noise = network.noise(context, 4)
    u, log_q = network.transport(noise, context)
    torch.testing.assert_close(network.log_prob(u, context), log_q, atol=1e-5, rtol=0)
    if groups == 2:
        point, one = u[:, :1, :1], conditioned(network)
        jacobian = torch.autograd.functional.jacobian(lambda x: network.to_noise(x, one)[0], point, vectorize=False)
        expected = -torch.linalg.slogdet(jacobian.view(len(u), len(u))).logabsdet
        assert network.to_noise(point, one)[1].item() == pytest.approx(expected.item(), abs=1e-4)


def reach(network):
    """Which latents and data each node's noise moves with, by autograd, laid out like the mask."""
    instance = network.runtime.at(ShapeSignature())
    simulation, indices = instance.simulate(1, {}), network.indices(ShapeSignature())

    def noise(x):
        u, data = x.split([len(indices), len(simulation.data)])
        context = network.condition(network.preparation._prepare(indices, data[:, None]))
        return network.to_noise(u[:, None, None], context)[0].flatten()

    point = torch.cat([simulation.u.flatten(), simulation.data.flatten()])
    return torch.autograd.functional.jacobian(noise, point) != 0, torch.tensor(instance.mask.matrix())


MODELS = {
    "circuit": (files("sccnf.models") / "circuit.ppl").read_text(),
    "chain": (files("sccnf.models") / "state_space.ppl").read_text(),
    "tree": (files("sccnf.models") / "gaussian_tree.ppl").read_text(),
    "plate": FOREST.format(groups=17),
}


@pytest.mark.parametrize(
    ("name", "mask"), [*((name, "faithful") for name in MODELS), ("circuit", "random"), ("circuit", "dense")]
)
def test_a_staged_node_reads_exactly_what_its_mask_allows(name, mask):
    moved, allowed = reach(scrambled(MODELS[name], mask=mask))
    assert torch.equal(moved, allowed)


@pytest.mark.parametrize(("name", "mask"), [("circuit", "faithful"), ("tree", "faithful"), ("circuit", "random")])
def test_an_ffjord_node_reads_its_ancestors_and_nothing_else(name, mask):
    network = scrambled(MODELS[name], flow="ffjord", mask=mask)
    network.flow.solver = Solver("rk4", steps=2)
    moved, allowed = reach(network)
    for _ in allowed:
        allowed = allowed[:, : len(allowed)].double() @ allowed.double() > 0
    assert torch.equal(moved, allowed) and not allowed.all()


def test_nodes_that_read_only_nearby_data_still_hear_of_all_that_their_mask_allows():
    source = "z ~ Normal(zeros(14), 1)\nobserve y ~ Normal(convolve(z, [1, 2, 1]), 1)"
    network = scrambled(source, rules=LayoutRules(most_direct_slots=0), start="prior")
    assert network.layout.direct_slots.shape == (14, 3)
    assert torch.equal(*reach(network))


def test_the_laplace_start_adds_no_edge_between_latents():
    network = scrambled(MODELS["tree"], start="anchor")
    context, mask = conditioned(network), network.runtime.at(ShapeSignature()).mask
    jacobian = torch.autograd.functional.jacobian(
        lambda u: network.to_noise(u, context)[0], network.sample(context, 1)[0]
    )
    assert torch.equal(jacobian.view(len(mask), -1) != 0, torch.tensor(mask.matrix()[:, : len(mask)]))


def test_the_start_of_a_gaussian_funnel_has_its_exact_conditionals():
    network = scrambled((files("sccnf.models") / "eight_schools.ppl").read_text(), start="anchor")
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]).double()
    context = network.condition(network.prepare(ShapeSignature(), y[:, None]))
    u = torch.zeros(11, 3, 1).double()  # log tau, mu, then theta[7] down to theta[0]
    u[0, :, 0], u[1] = torch.tensor([-4.0, 1, 3]), 2.5
    mean, scale = context.start.conditional(u, context.parents[-1])
    precision = (-2 * u[0, :, 0]).exp() + 15.0**-2
    torch.testing.assert_close(scale[-1, :, 0], precision.rsqrt(), rtol=1e-2, atol=0)
    torch.testing.assert_close(
        mean[-1, :, 0], 2.5 + (28 - 2.5) / 15**2 / precision, rtol=0.03, atol=0
    )  # the climb stops early


@pytest.mark.parametrize(
    ("source", "start"), [(FOREST.format(groups=2), "least-squares"), (BANANA, "anchor")], ids=range(2)
)
def test_torchdiffeq_reproduces_the_closed_form(source, start):
    network = scrambled(source, start=start)
    with torch.no_grad():
        context = conditioned(network, sets=2)
        noise = network.noise(context, 3)
        u, log_det = network.from_noise(noise, context)
        velocity, times = network.flow.velocity(context)
        solution = integrate(velocity, noise.flatten(1).T, times, solver=Solver(tolerance=1e-10), divergence="exact")
    torch.testing.assert_close(solution.z, u.flatten(1).T, atol=1e-8, rtol=0)
    torch.testing.assert_close(solution.log_det, log_det.flatten(), atol=1e-8, rtol=0)


@pytest.mark.parametrize(("augment", "depth"), [(0, 1), (0, 2), (2, 2), (1, 3)])
@pytest.mark.parametrize(
    ("name", "mask"), [("circuit", "faithful"), ("plate", "faithful"), ("circuit", "dense"), ("circuit", "none")]
)
def test_the_velocity_knows_its_exact_divergence(name, mask, augment, depth):
    network = scrambled(MODELS[name], flow="ffjord", mask=mask, augment=augment, depth=depth)
    context = conditioned(network, sets=2)
    velocity, conditionings = network.flow.velocity(context, 3)
    z, t = network.noise(context, 3).flatten(1).T, torch.tensor(0.3).double()
    torch.testing.assert_close(
        velocity.with_divergence(t, z, conditionings), autograd_divergence(velocity, t, z, conditionings, None)
    )


def test_sinh_arcsinh_layers_have_the_gradient_of_their_formula_and_invert_far_out():
    u = torch.tensor([[0.0, 0.3, -2.0, 40.0, -1e4]], dtype=torch.float64, requires_grad=True)
    m, log_w, s = torch.randn(3, 1, 4, 5, dtype=torch.float64).requires_grad_().unbind()
    assert torch.autograd.gradcheck(apply_sinh_arcsinh, (u, m, log_w, s), atol=1e-4)
    moved, log_slope = apply_sinh_arcsinh(u, m, log_w, s)
    torch.testing.assert_close(apply_sinh_arcsinh(moved, m.flip(1), log_w.flip(1), -s.flip(1)), (u, -log_slope))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("start", ["anchor", "least-squares"])
def test_reordering_exchangeable_rows_changes_nothing(flow, start):
    source = """size N in [3, 9]; size J in [2, 5]
    mu ~ Normal(0, 1); s ~ LogNormal(0, 0.3)
    for j in range(J) {
      a[j] ~ Normal(mu, s)
      for i in range(N) { input x[j, i] ~ Normal(0, 1); observe y[j, i] ~ StudentT(5, a[j] * x[j, i], 1) }
    }"""
    model = sccnf.compile_source(source)
    guide = sccnf.train(model, steps=12, flow=flow, start=start)
    values = sccnf.compile_source(source, {"N": 6, "J": 4}).simulate(5, seed=0)
    rows, groups = torch.randperm(6), torch.tensor([2, 0, 3, 1])
    shuffled = values | {"a": values["a"][:, groups]} | {name: values[name][:, groups][..., rows] for name in "xy"}
    torch.testing.assert_close(guide.log_prob(shuffled), guide.log_prob(values), atol=2e-3, rtol=0)
    assert (guide.log_prob(values | {"y": values["y"][..., rows]}) - guide.log_prob(values)).abs().max() > 0.01


def test_subtree_sums_and_their_gradient_are_those_of_the_ancestor_matrix():
    source = "x[0] ~ Normal(0, 1)\nfor t in range(1, 11) { x[t] ~ Normal(x[t - 1], 1) }\nobserve y ~ Normal(x, 1)"
    for text in (source, MODELS["tree"]):
        indices = scrambled(text, start="prior").indices(ShapeSignature())
        below = torch.eye(len(indices), dtype=torch.float64)
        for node in reversed(range(len(indices))):
            if indices.mask.tree[node] >= 0:
                below[indices.mask.tree[node]] += below[node]
        own, weights = torch.randn(2, len(indices), 3, dtype=torch.float64)
        sums = subtree_sums(own.requires_grad_(), indices)
        torch.testing.assert_close(sums, below @ own)
        torch.testing.assert_close(torch.autograd.grad(sums, own, weights)[0], below.T @ weights)
