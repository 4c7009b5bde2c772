"""Both back ends on a GPU against native code on the CPU, on whole models."""

import numpy as np
import pytest
import torch

from sccnf.compiler.ir import queries
from sccnf.laplace import scoring
from sccnf.laplace.curvature import Curvature
from tests.ir.programs import COVERING, random_program
from tests.ir.running import instance_of
from tests.ir.test_agreement import CONSTANTS, EDGES, FAR, FILES, NEAR, around, moderate, replaced, simulated


def on_both(instances, query, inputs, fixed, *settings):
    """Each instance's results, on the CPU."""
    results = []
    for instance in instances:
        moved = [{key: x.to(instance.device) for key, x in arrays.items()} for arrays in (inputs, fixed)]
        found = instance.run(query, *moved, *settings)
        assert all(x.device == instance.device for x in found.values())
        results.append({key: x.cpu() for key, x in found.items()})
    return results


def assert_close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_native(gpu, source, constants=None):
    """The same operations run in the same order, so only torch's matrix functions may differ, in their last digits."""
    on_gpu, on_cpu = both = [instance_of(source, "auto", constants, device=device) for device in (gpu, "cpu")]
    simulation, found = simulated(on_cpu), simulated(on_gpu)
    assert_close((found.u.cpu(), found.data.cpu()), (simulation.u, simulation.data), 1e-9)
    if not on_cpu.program.has_density:
        return
    near, fixed = around(simulation.u, NEAR), {"data": simulation.data}
    seeds = torch.rand(near.shape[1:], dtype=torch.float64)
    assert_close(*on_both(both, queries.results, {"u": near, "seed": seeds}, fixed), 1e-9)
    assert_close(*on_both(both, queries.log_joint, {"u": around(simulation.u, FAR)}, fixed), 1e-9)
    for data in (simulation.data, *(replaced(on_cpu, simulation.data, x) for x in ([np.nan], EDGES))):
        assert_close(*on_both(both, queries.log_joint_and_gradient, {"u": near}, {"data": data}), 1e-9)
    if Curvature.is_affordable(on_cpu):  # a climb returns the factor of the Fisher information where it ends
        fixed |= {"spread": near.new_ones(len(near), 1), "iterations": near.new_tensor([3]), "power": near.new_ones(1)}
        assert_close(*on_both(both, scoring.climb, {"u": near}, fixed, True), 1e-6)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_model_files(native_gpu, path):
    check_native(native_gpu, path.read_text(), CONSTANTS.get(path.stem))


@pytest.mark.parametrize("seed", range(COVERING))
def test_random_programs(native_gpu, seed):
    check_native(native_gpu, random_program(seed))


@pytest.mark.parametrize("seed", range(COVERING))
def test_torch_on_random_programs(gpu, seed):
    source = random_program(seed)
    both = [instance_of(source, "torch", device=gpu), instance_of(source)]
    tolerance = 1e-4 if both[1].ode_states else 1e-7  # the two may take different steps
    found, simulation = map(simulated, both)
    assert_close((found.u.cpu(), found.data.cpu()), (simulation.u, simulation.data), tolerance)
    near = around(simulation.u, NEAR)
    found, truth = on_both(both, queries.log_joint_and_gradient, {"u": near}, {"data": simulation.data})
    is_moderate = moderate(truth["log_prob"], near)
    assert_close(found["log_prob"], truth["log_prob"], tolerance)
    assert_close(found["gradient"][:, is_moderate], truth["gradient"][:, is_moderate], 100 * tolerance)
