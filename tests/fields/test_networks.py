import math

import pytest
import torch

from sccnf.fields.augment import augment
from sccnf.fields.mlp import MLP
from sccnf.fields.presets import choose_recipe
from sccnf.fields.unet import UNet


def scrambled(shape, preset):
    size = choose_recipe(preset, shape).architecture
    network = (MLP(shape[0], shape[0] + 1, 2, size) if len(shape) == 1 else UNet(shape, shape[0] + 1, 2, size)).eval()
    for weight in network.parameters():  # some layers start at 0
        weight.data += 0.05 * torch.randn_like(weight)
    return network


@pytest.mark.parametrize(
    ("shape", "preset"),
    [
        ((3,), "small"),
        ((1, 28, 28), "small"),
        ((3, 19, 33), "tiny"),
        ((2, 1, 5), "tiny"),
        ((1, 70, 66), "tiny"),
        ((1, 9, 9), "medium"),
    ],
)
def test_each_row_depends_on_its_own_inputs_and_no_others(shape, preset):
    inputs = [torch.randn(3, *each, requires_grad=True) for each in (shape, (), (2,))]
    output = scrambled(shape, preset)(*inputs)
    assert output.shape == (3, shape[0] + 1, *shape[1:])
    for gradient in torch.autograd.grad(output[1].square().sum(), inputs):
        assert gradient[1].all()
        assert not gradient[::2].any()


@pytest.mark.parametrize(("preset", "side", "published"), [("cifar10", 32, 56e6), ("ffhq64", 64, 62e6)])
def test_the_large_presets_are_of_the_published_size(preset, side, published):
    with torch.device("meta"):
        network = UNet((3, side, side), 3, 9, choose_recipe(preset, (3, side, side)).architecture)
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(published, rel=0.1)


def test_quantisation_spares_the_top_level_and_all_but_convolutions():
    network = scrambled((1, 28, 28), "small")
    inner = {id(weight) for weight in network.inner_weights()}
    names = {name for name, weight in network.named_parameters() if id(weight) in inner}
    assert {"middle.inner.weight", "middle.attention.project_in.weight", "down.1.skip.weight"} <= names
    spared = ("first", "last", "down.0", "up.2", "up.3", "embedding", "modulation", "norm", "bias")
    assert not [name for name in names if any(part in name for part in spared)]


def test_augmentation_reports_what_it_did():
    images = torch.randn(1, 1, 6, 9).expand(600, 1, 6, 9)
    changed, parameters = augment(images, 0.2)
    untouched = ~parameters.any(1)
    assert untouched.float().mean() == pytest.approx(0.9**2 * 0.8**4, abs=0.07)
    assert torch.equal((changed == images).flatten(1).all(1), untouched)
    for column, axis in [(0, 3), (1, 2)]:
        flipped = (parameters == torch.eye(9)[column]).all(1)
        assert flipped.any()
        torch.testing.assert_close(changed[flipped], images[flipped].flip(axis), rtol=0, atol=1e-4)


def test_turning_an_oblong_image_keeps_a_circle_round():
    rows, columns = torch.meshgrid(torch.arange(21) - 10, torch.arange(41) - 20, indexing="ij")
    blob = torch.exp(-(rows**2 + columns**2) / (2 * math.pi))
    changed, parameters = augment(blob.expand(200, 1, 21, 41), 0.3)
    turned = (parameters[:, 4] != 0) & ~parameters[:, [2, 5, 6, 7, 8]].any(1)
    assert turned.any()
    assert (changed[turned] - blob)[..., 10:31].abs().max() < 0.05  # beyond that lie its reflections
