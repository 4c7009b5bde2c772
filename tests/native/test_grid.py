"""How a grid is laid out on a GPU, with a stand-in for one."""

import math
from operator import add

import pytest
import torch

from sccnf.backends.native import grid
from sccnf.backends.native.emit import DOUBLES, Variable
from sccnf.backends.native.formulas import at_most
from sccnf.backends.native.targets import CUDA
from tests.native.stand_in import ThreadByThread

CPU = torch.device("cpu")


class AddingWeights:
    def write(self, point):
        weights = point.fetch("weights", count=2, room=None)
        point.store(point.load("x") + weights[0] * weights[1], "x")


@pytest.mark.parametrize("shape", [(1, 1), (300, 1), (1, 300), (70, 3), (17, 29), (40, 16)])
def test_a_gpus_threads_visit_each_point_of_a_grid_once(shape):
    x, weights = torch.zeros(shape), torch.rand(2, 1, shape[1])
    signature = grid.Arguments(shape, {"x": x, "weights": weights}).signature()
    kernel = ThreadByThread(grid.write_kernel(AddingWeights(), signature, CUDA), "kernel", CPU)
    kernel.launch(2, *shape, x.data_ptr(), *x.stride(), weights.data_ptr(), shape[1], 0, 1)
    assert torch.equal(x, weights.prod(0).expand(shape))


class SumAndLeast:
    def write(self, point):
        total, least = (Variable(point.function.constant(DOUBLES, x)) for x in (0, math.inf))
        with point.reducing(point.sizes["count"], {total: add, least: at_most}) as k:
            total.set(total.get() + point.load("x", k))
            least.set(at_most(least.get(), point.load("x", k)))
        point.store(total.get(), "found", 0)
        point.store(least.get(), "found", 1)


@pytest.mark.parametrize("count", [5, 75])
def test_the_threads_of_a_warp_divide_a_reduction(count):
    x, found = torch.randn(count, 1, 9, dtype=torch.float64), torch.zeros(2, 1, 9, dtype=torch.float64)
    signature = grid.Arguments((1, 9), {"x": x, "found": found}, sizes={"count": count}, has_teams=True).signature()
    kernel = ThreadByThread(grid.write_kernel(SumAndLeast(), signature, CUDA), "kernel", CPU)
    kernel.launch(2, 1, 9, x.data_ptr(), *x.stride(), found.data_ptr(), *found.stride(), count)
    torch.testing.assert_close(found, torch.stack([x.sum(0), x.amin(0)]), rtol=0, atol=1e-13)
