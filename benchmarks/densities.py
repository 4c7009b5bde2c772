"""The time of a model's density and gradient on one core, beside the same function under `jax.jit`.

    python -m benchmarks.densities [NAME ...]

Both run in float64 on the same points, which lie around each data set's true latents, and must agree.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks import common
from sccnf.backends.instance import Instance
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.named import bind_values

MODELS = ("diffusion_mri", "dose_response", "pharmacokinetics", "psychometric", "recursions/q_learning", "sbibm/sir")
SETS, DRAWS = 256, 256
_SPREAD = 0.1  # of the points, in unconstrained space
_JAX_DRAWS = (4, 32)  # for each call; the fastest counts, since smaller batches stay in the cache
_JAX_OPTIONS: list[dict[str, str]] = [{}, {"xla_cpu_experimental_ynn_fusion_type": ""}]  # each is best for some
_XLA_FLAGS = (
    "--xla_cpu_multi_thread_eigen=false --xla_cpu_prefer_vector_width=512 "
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
)
_SECONDS = 0.2


@dataclass(frozen=True)
class Problem:
    """``u`` is (nodes, draws, sets) and ``data`` (elements, sets). ``arrays`` are the same data by name."""

    instance: Instance
    u: Tensor
    data: Tensor
    arrays: common.Arrays


def design(name: str) -> common.Arrays | None:
    """A design of a typical size."""
    designs: dict[str, common.Arrays] = {
        "dose_response": {"x": np.repeat(np.log10(1e-5 / 3.0 ** np.arange(10)), 2)},
        "pharmacokinetics": {"dose": 200, "weight": 70, "time": [0.25, 0.5, 1, 2, 4, 8, 12, 24]},
        "psychometric": {"x": np.linspace(-2.5, 0, 7), "n": np.full(7, 35)},
        "recursions/q_learning": {"outcome": np.random.default_rng(0).choice([-1, 1], 100)},
    }
    return designs.get(name)


def problem(name: str) -> Problem:
    model = common.example(name)
    values = model.simulate(SETS, seed=0, data=design(name))
    bound = bind_values(model._binder("cpu"), values, with_latents=True)
    truth = bound.score().u
    noise = torch.randn(len(truth), DRAWS, SETS, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    arrays = {key: np.moveaxis(x, 0, -1) for key, x in common.data_of(model, values).items()}
    return Problem(bound.instance, truth + _SPREAD * noise, bound.data, arrays)


def fastest(function: Callable[[], object]) -> float:
    """The least CPU time of a call, in seconds, once it is compiled."""
    function()
    times: list[float] = []
    while sum(times) < _SECONDS or len(times) < 3:
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def with_jax(name: str, given: Problem, with_gradient: bool) -> tuple[float, float]:
    """Seconds for each point, and to compile once."""
    import jax

    from benchmarks import jax_densities

    jax.config.update("jax_enable_x64", True)
    declared = np.argsort(given.instance.mask.latents)
    u, arrays = given.u.numpy()[declared], jax.device_put(given.arrays)
    log_prob, gradient = given.instance.log_joint_and_gradient(given.u, given.data)

    def call(function: Callable[..., object], points: object) -> None:
        jax.block_until_ready(function(points, arrays))

    seconds, compiling = [], []
    for options in _JAX_OPTIONS:
        function = jax_densities.batched(name.split("/")[-1], with_gradient, options)
        with common.timed() as clock:
            function.lower(u, arrays).compile()
        compiling.append(clock.cpu_seconds)
        if with_gradient:
            np.testing.assert_allclose(function(u, arrays)[1], gradient[declared], rtol=1e-3, atol=1e-2)
        else:
            np.testing.assert_allclose(function(u, arrays), log_prob, rtol=1e-5, atol=1e-3)
        for draws in _JAX_DRAWS:
            seconds.append(fastest(partial(call, function, jax.device_put(u[:, :draws]))) / (draws * SETS))
    return min(seconds), compiling[0]


def first_call(name: str) -> float:
    """CPU seconds from a model's text to its first density, at example sizes."""
    with common.timed() as clock:
        instance = common.example(name)._binder("cpu").runtime.at(ShapeSignature())
        u = torch.zeros(len(instance.mask), 1, 1, dtype=torch.float64)
        instance.log_joint(u, torch.ones(instance.density.data_size, 1, dtype=torch.float64))
    return clock.cpu_seconds


def compile_seconds(name: str) -> list[float]:
    """In a new process with an empty cache, and in a second one that finds what the first left."""
    code = f"from benchmarks.densities import first_call; print(first_call({name!r}))"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"SCCNF_CACHE": folder}
        return [float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    options = parser.parse_args(namespace=argparse.Namespace(threads=1, device="cpu"))
    os.environ["XLA_FLAGS"] = _XLA_FLAGS
    if hasattr(os, "sched_setaffinity"):  # XLA takes as many threads as it has cores
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    common.begin(options)
    titles = ("density, ns", "JAX", "with gradient, ns", "JAX", "compiling, s", "cached", "JAX")
    common.print_row("model", *titles, is_header=True)
    for name in options.names:
        given = problem(name)
        instance, points = given.instance, DRAWS * SETS
        density = fastest(partial(instance.log_joint, given.u, given.data)) / points
        gradient = fastest(partial(instance.log_joint_and_gradient, given.u, given.data)) / points
        jax_density, jax_compiling = with_jax(name, given, with_gradient=False)
        jax_gradient, _ = with_jax(name, given, with_gradient=True)
        nanoseconds = [round(1e9 * x) for x in (density, jax_density, gradient, jax_gradient)]
        common.print_row(name, *nanoseconds, *compile_seconds(name), jax_compiling)


if __name__ == "__main__":
    main()
