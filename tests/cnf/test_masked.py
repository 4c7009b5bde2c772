"""A masked layer gives each node its family's weights, however the families are laid out."""

import pytest
import torch

from sccnf.cnf.masked import Families, MaskedLayer

LAYOUTS = {
    "one node each": [0, 1, 2],
    "some of them": [1, 2],
    "small families": [2, 0, 0, 1, 2],
    "one plate": [1] * 20,
    "consecutive plates": [2] + [0] * 15 + [1] * 15,
    "interleaved plates": [1] + [2, 0] * 15,
}


@pytest.mark.parametrize("families", LAYOUTS.values(), ids=LAYOUTS)
def test_results_and_gradients_are_those_of_a_loop_over_nodes(families):
    layer = MaskedLayer(3, 4, 5, torch.tanh).double()
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(len(families), 4, 2, 3, dtype=torch.float64, requires_grad=True)
    conditioning, direction = torch.randn(len(families), 5, 1, 3).double(), torch.randn(len(families), 5, 2, 3).double()

    found = layer(x, Families.of(families, x.device), conditioning)
    sums = [
        torch.tensordot(layer.weight[k], x[node], 1) + layer.bias[k, :, None, None] for node, k in enumerate(families)
    ]
    expected = torch.tanh(torch.stack(sums) + conditioning)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(h, [x, *layer.parameters()], direction) for h in (found, expected))
    )
