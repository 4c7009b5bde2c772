"""Whole routines as native code: what is compiled, for which processors, and how points are laid out."""

import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch

from sccnf.backends.interpreter import Interpreter
from sccnf.backends.native import driver, jit
from sccnf.backends.native.driver import whole_module
from sccnf.backends.native.gpu import GpuCode
from sccnf.backends.native.kernel import Kernel
from sccnf.backends.native.plan import Plan
from sccnf.backends.native.specialise import specialised_length, specialised_module
from sccnf.backends.native.targets import ARM64, CUDA, X86_64
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.routine import trace
from sccnf.laplace import scoring
from tests.ir.running import instance_of
from tests.ir.test_labels import READ_WITH_THE_DATA
from tests.native.stand_in import ThreadByThread

CPU = torch.device("cpu")
COUNTS = """size N in [5, 5]
r ~ Gamma(2, 1); m ~ Normal(0, 1)
q[0] = m
for t in range(N) {
  input x[t] ~ Normal(0, 1)
  observe y[t] ~ Censored(Poisson(r * exp(q[t])), high=9)
  q[t + 1] = 0.5 * q[t] + 0.1 * x[t]
}"""
DECAY = """size N
def f(t, y, k) = [-k * y[0], k * y[0] - y[1]]
k ~ LogNormal(0, 0.5)
observe y ~ Normal(ode(f, [1, 0], 0.5 * arange(N), k)[:, 1], 0.1)"""
MODELS = {"counts": COUNTS, "ode": DECAY, "labels": READ_WITH_THE_DATA["vector"]}
KERNELS = [("counts", query) for query in ("density", "gradient", "simulation")]
KERNELS += [("ode", "density"), ("ode", "gradient"), ("labels", "climb"), ("counts", "climb")]


def routine_of(model, query, **sizes):
    density = instance_of(MODELS[model], **sizes).density
    u, data = {"u": (len(density.mask),)}, {"data": (density.data_size,)}
    if query == "simulation":
        return trace(partial(queries.simulate, density), {"seed": ()}, {})
    if query == "climb":
        fixed = data | {"spread": u["u"], "iterations": (), "power": ()}
        return trace(lambda given: scoring.climb(density, given, for_search=True), u, fixed)
    return trace(partial(queries.log_joint if query == "density" else queries.log_joint_and_gradient, density), u, data)


def arguments_of(model, query, draws, sets):
    routine, random = routine_of(model, query, N=6), torch.Generator().manual_seed(0)
    inputs = {key: torch.rand(x.size, draws, sets, generator=random).double() for key, x in routine.inputs.items()}
    fixed = {key: torch.ones(x.size, 1).double() for key, x in routine.fixed_inputs.items()}
    if "data" in fixed:
        seeds = torch.arange(sets).double()[None]
        fixed["data"] = instance_of(MODELS[model], N=6).simulate(sets, {}, seeds).data
    return routine, inputs, fixed


@cache
def case(model, query, draws, sets):
    """A routine, its arguments, and what torch makes of them."""
    routine, inputs, fixed = arguments_of(model, query, draws, sets)
    return routine, inputs, fixed, Interpreter(routine, CPU)(inputs, fixed)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("query", ["density", "gradient", "simulation", "climb"])
def test_other_sizes_need_no_other_functions(model, query):
    formulas = []
    for rows, groups in ((9, 4), (10, 5), (57, 13)):
        sizes = {"N": rows, "J": groups} if model == "labels" else {"N": rows}
        formulas.append(set(Plan(routine_of(model, query, **sizes)).formulas))
    assert formulas[0] == formulas[1] == formulas[2]


@pytest.mark.parametrize(("model", "query"), KERNELS)
def test_each_kernel_compiles_for_x86_arm_and_nvidia(model, query):
    plan = Plan(routine_of(model, query))
    formulas = list(plan.formulas)
    for target, machine in ((X86_64, 62), (ARM64, 183)):
        code = jit.machine_code(whole_module(formulas, target))
        assert code[:4] == b"\x7fELF" and code[18] == machine
    modules = [whole_module(formulas, CUDA)]
    if specialised_length(plan) < math.inf:
        modules.append(specialised_module(plan, CUDA))
    for module in modules:
        ptx = jit.machine_code(module).decode()
        assert f".entry {driver.NAME}" in ptx and ".extern" not in ptx


@pytest.mark.parametrize(("draws", "sets"), [(1, 1), (1, 37), (50, 1), (7, 6), (64, 3), (3, 130)])
@pytest.mark.parametrize("model", ["counts", "ode"])
def test_a_point_has_the_same_bits_in_any_batch(model, draws, sets):
    routine, inputs, fixed, expected = case(model, "density", draws, sets)
    kernel = Kernel(routine, CPU)
    found = kernel(inputs, fixed)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    alone = kernel({"u": inputs["u"][:, -1:, -1:]}, {"data": fixed["data"][:, -1:]})
    assert torch.equal(alone["log_prob"], found["log_prob"][:, -1:, -1:])


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("draws", "sets"), [(0, 3), (3, 0)])
def test_no_points_give_no_results(backend, draws, sets):
    instance = instance_of(DECAY, backend)
    u, data = torch.zeros(1, draws, sets).double(), torch.ones(instance.density.data_size, sets).double()
    log_prob, gradient = instance.log_joint_and_gradient(u, data)
    assert log_prob.shape == (draws, sets) and gradient.shape == u.shape


def test_threads_share_a_kernel():
    routine, inputs, fixed, expected = case("counts", "gradient", 64, 3)
    kernel = Kernel(routine, CPU)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: kernel(inputs, fixed), range(16)):
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("draws", "sets"), [(1, 3), (4, 70), (6, 5)])
@pytest.mark.parametrize(("model", "query"), KERNELS)
def test_a_gpus_code_and_layout_give_torchs_results_when_run_thread_by_thread(model, query, draws, sets):
    routine, inputs, fixed, expected = case(model, query, draws, sets)
    general, specialised = (Kernel(routine, CPU, GpuCode(ThreadByThread, x))(inputs, fixed) for x in (False, True))
    torch.testing.assert_close(general, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(specialised, general, rtol=0, atol=0)


@pytest.mark.parametrize(("draws", "sets"), [(1, 3), (4, 70), (4096, 1), (2002, 300)])
@pytest.mark.parametrize(("model", "query"), KERNELS)
def test_a_gpus_kernels_agree_with_the_cpus(gpu, model, query, draws, sets):
    routine, inputs, fixed = arguments_of(model, query, draws, sets)
    on_gpu = [{key: x.to(gpu) for key, x in arrays.items()} for arrays in (inputs, fixed)]
    expected = Kernel(routine, CPU)(inputs, fixed)
    for specialise in (False, True):
        found = Kernel(routine, gpu, GpuCode(specialise=specialise))(*on_gpu)
        torch.testing.assert_close({key: x.cpu() for key, x in found.items()}, expected, rtol=1e-12, atol=1e-12)


def test_a_second_process_finds_all_its_code_in_the_cache(tmp_path):
    code = f"import sccnf; m = sccnf.compile_source({COUNTS!r}); print(m.log_prob(m.simulate(3, seed=0)).tolist())"
    runs = []
    for hash_seed in "12":
        environment = os.environ | {"SCCNF_CACHE": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
        runs.append((printed, {path.name: path.stat().st_ino for path in tmp_path.iterdir()}))
    assert runs[0][1] and runs[0] == runs[1]


def test_printing_the_ir_loads_neither_back_end(tmp_path):
    path = tmp_path / "model.ppl"
    path.write_text(COUNTS + "\n" + DECAY.replace("size N", "").replace("observe y", "observe w"))
    command = [sys.executable, "-X", "importtime", "-m", "sccnf", "compile", "--ir", str(path)]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(text in run.stdout for text in ("for each draw:", "a recursion", "repeat(", "gammaln(", "log_prob ="))
    assert "numpy" in run.stderr and not re.search(r"\| +(torch|llvmlite)$", run.stderr, re.MULTILINE)
