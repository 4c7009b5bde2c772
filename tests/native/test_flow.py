"""The native staged flow against the same flow in torch and float64, with random weights."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.resources import files
from unittest import mock

import pytest
import torch

import sccnf
from sccnf.backends.native import grid, jit
from sccnf.backends.native.sinh_arcsinh import layers_to_noise
from sccnf.backends.native.targets import ARM64, CUDA, X86_64
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.designs import Designs
from sccnf.guide.settings import Settings
from sccnf.guide.training import calibrated

MODELS = {
    "single": "a ~ Normal(0, 1)\nobserve y ~ Normal(a, 1)",
    **{
        name: (files("sccnf.models") / f"{name}.ppl").read_text()
        for name in ("circuit", "eight_schools", "state_space")
    },
}
DIRECTIONS = ["from_noise", "to_noise"]
NETWORKS = ["shared", "generated"]


@cache
def scrambled(name, device="cpu", **settings):
    torch.manual_seed(0)
    settings = Settings(**settings)
    runtime = sccnf.compile_source(MODELS[name])._binder(device, settings.mask).runtime
    network = calibrated(Designs(runtime, None), settings).eval()
    with torch.no_grad():
        for weight in (network.conditioning if network.flow.shape.is_generated else network.flow).parameters():
            weight += 0.25 * torch.randn_like(weight) / (max(1, weight.shape[-1]) ** 0.5 if weight.ndim == 3 else 2)
    return network


@torch.no_grad()
def conditioned(network, sets):
    data = network.runtime.at(ShapeSignature()).simulate(sets, {}).data
    return network.condition(network.prepare(ShapeSignature(), data))


@torch.no_grad()
def in_torch(network, direction, x, context):
    flow = copy.deepcopy(network.flow).double()
    assert not flow.runs_natively(x, context)
    return getattr(flow, direction)(x, replace(context, conditioning=context.conditioning.double()))


def assert_agreement(network, draws, sets):
    context = conditioned(network, sets)
    noise, native = network.noise(context, draws), network.flow.native(context)
    u, log_det = in_torch(network, "from_noise", noise, context)
    found, found_log_det = native.from_noise(noise)
    # Float32 has seven digits, and the layers magnify its errors. Draws are judged by the noise that they stand for.
    close = {"atol": 3e-4, "rtol": 0}
    torch.testing.assert_close(in_torch(network, "to_noise", found, context)[0], noise, **close)
    torch.testing.assert_close(found_log_det, log_det, **close)
    torch.testing.assert_close(native.to_noise(u), (noise, log_det), **close)


@pytest.mark.parametrize("start", ["anchor", "least-squares", "prior"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_kernel_agrees_with_torch(name, start, kind):
    assert_agreement(scrambled(name, start=start, network=kind), draws=5, sets=7)


@pytest.mark.parametrize(
    "settings",
    [
        {"mask": "dense"},
        {"mask": "random"},
        {"width": 1, "depth": 1},
        {"width": 43, "depth": 3},
        {"width": 13, "network": "generated"},
    ],
    ids=str,
)
def test_the_kernel_agrees_with_torch_for_other_masks_and_networks(settings):
    assert_agreement(scrambled("circuit", start="least-squares", **settings), draws=5, sets=7)


@pytest.mark.parametrize(("draws", "sets"), [(1, 1), (100, 1), (1, 100), (3, 64), (70, 3), (33, 33), (0, 2)])
def test_the_kernel_serves_every_shape(draws, sets):
    network = scrambled("eight_schools", start="anchor")
    assert conditioned(network, 1).start.prior_share is not None
    assert_agreement(network, draws, sets)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_draw_depends_on_neither_its_neighbours_nor_the_layout(direction):
    network = scrambled("eight_schools", start="anchor")
    context = conditioned(network, 40)
    x = network.noise(context, 35)
    whole = getattr(network.flow.native(context), direction)(x)
    for draws, sets in [(slice(3, 4), slice(None)), (slice(None), slice(7, 8)), (slice(1, None, 2), slice(2, 30, 3))]:
        part = getattr(network.flow.native(context[sets]), direction)(x[:, draws, sets])
        torch.testing.assert_close(part, (whole[0][:, draws, sets], whole[1][draws, sets]), atol=0, rtol=0)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("start", ["anchor", "prior"])
def test_wild_numbers_spoil_what_they_spoil_in_torch(direction, start):
    network = scrambled("eight_schools", start=start)
    context = conditioned(network, 3)
    x = network.noise(context, 12)
    for k, wild in enumerate([torch.nan, torch.inf, -torch.inf, 1e12, -1e4]):
        x[0, k], x[-1, 5 + k] = wild, wild
    context.conditioning[2, 0, 1] = torch.nan
    found = getattr(network.flow.native(context), direction)(x)
    for ours, theirs in zip(found, in_torch(network, direction, x, context), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3, equal_nan=True)


def test_the_network_takes_the_kernel_unless_a_gradient_is_needed():
    network = scrambled("circuit", start="prior")
    context = conditioned(network, 3)
    noise = network.noise(context, 4)
    assert network.from_noise(noise, context)[0].requires_grad
    with torch.no_grad():
        for direction in DIRECTIONS:
            expected = getattr(network.flow.native(context), direction)(noise)
            torch.testing.assert_close(getattr(network, direction)(noise, context), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "start"), [("single", "prior"), ("circuit", "least-squares"), ("eight_schools", "anchor")]
)
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("kind", NETWORKS)
def test_training_gets_the_gradient_that_torch_gives(name, start, is_training, kind):
    assert_gradients_agree(scrambled(name, start=start, network=kind), is_training)


def assert_gradients_agree(network, is_training):
    context = conditioned(network, 11)
    with torch.no_grad():
        u, _ = network.from_noise(2 * network.noise(context, 4), context)
    by_noise, by_log_det = torch.randn_like(u), torch.randn_like(u[0])

    def results(dtype):
        flow = copy.deepcopy(network.flow).to(dtype).train(is_training)
        conditioning = context.conditioning.to(dtype, copy=True).requires_grad_()
        moved = flow.to_noise(u, replace(context, conditioning=conditioning))
        return *moved, *torch.autograd.grad(moved, [conditioning, *flow.parameters()], [by_noise, by_log_det])

    for found, expected in zip(results(torch.float32), results(torch.float64), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()  # float32, with errors magnified by the layers


def test_the_layers_have_the_gradient_of_their_formula():
    """Autograd differentiates the plain formula here, so no derivative is shared with the kernel."""
    flow = scrambled("single", start="prior").flow
    v, outputs = torch.randn(2, 3, 20).requires_grad_(), (0.5 * torch.randn(2, 20, 3, 20)).requires_grad_()
    found = layers_to_noise(v, outputs, flow.lowest, flow.widths)
    bounded = flow.lowest + flow.widths * torch.sigmoid(4 * outputs[:, 1:].double() / flow.widths)
    x = (v - outputs[:, 0]) / bounded[:, 0].exp()
    for m, log_w, s in reversed(bounded[:, 1:].unflatten(1, (3, -1)).permute(2, 1, 0, 3, 4)):
        x = m + torch.asinh(torch.sinh((x - m) * log_w.exp()) / s.exp()) / log_w.exp()
    expected = x, -torch.autograd.grad(x.sum(), v, create_graph=True)[0].log()
    directions = list(torch.randn(2, *v.shape))
    gradients = [torch.autograd.grad(results, [v, outputs], directions) for results in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=5e-4, rtol=5e-4, check_dtype=False)


def test_noise_of_the_wrong_shape_is_refused():
    network = scrambled("circuit", start="prior")
    context = conditioned(network, 3)
    noise = network.noise(context, 4)
    for wrong in (noise[1:], noise[..., :2]):
        with pytest.raises(ValueError, match="shape"):
            network.flow.native(context).from_noise(wrong)


def test_threads_may_draw_at_once():
    network = scrambled("circuit", start="prior")
    context = conditioned(network, 4)
    native, noises = network.flow.native(context), [network.noise(context, 2000) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(native.from_noise, noises))
    torch.testing.assert_close(found, [native.from_noise(noise) for noise in noises], atol=0, rtol=0)


@pytest.mark.parametrize("target", [X86_64, ARM64, CUDA], ids=lambda target: target.triple)
@pytest.mark.parametrize(("kind", "kernels_for_training"), [("shared", 3), ("generated", 2)])
def test_the_kernels_compile_for_every_processor(target, kind, kernels_for_training):
    network = scrambled("eight_schools", start="anchor", network=kind)
    context = conditioned(network, 2)
    context.conditioning.requires_grad_()
    with mock.patch.object(grid, "run", wraps=grid.run) as run:
        u, _ = network.sample(context, 2)
        with torch.no_grad():
            network.log_prob(u, context)
        torch.autograd.grad(network.log_prob(u, context).sum(), context.conditioning)
    assert run.call_count == 2 + kernels_for_training
    for (program, arguments), _ in run.call_args_list:
        code = jit.machine_code(grid.write_kernel(program, arguments.signature(), target))
        assert (b".entry kernel" if target.is_gpu else b"\x7fELF") in code and b".extern" not in code


@pytest.mark.parametrize(("draws", "sets"), [(1, 1), (300, 1), (3, 300), (3000, 100)])
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_kernel_agrees_with_torch_on_a_gpu(gpu, draws, sets, kind):
    assert_agreement(scrambled("eight_schools", device=str(gpu), start="anchor", network=kind), draws, sets)


@pytest.mark.parametrize("start", ["anchor", "least-squares", "prior"])
@pytest.mark.parametrize("name", MODELS)
def test_draws_and_gradients_agree_with_torch_on_a_gpu(native_gpu, name, start):
    network = scrambled(name, device=str(native_gpu), start=start)
    assert_agreement(network, draws=5, sets=70)
    assert_gradients_agree(network, is_training=True)
