"""NumPyro's NUTS on a GPU, with one chain for each diffusion voxel, all in one vmapped program.

Every doubt goes to NUTS. It runs in float32, and its trees are cut short, since all chains wait for the deepest.
A chain is charged only until its bulk ESS suffices, as if another voxel then took its place at no cost. Files,
start-up, estimating the ESS and summarising are free.
"""

import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.infer import NUTS, init_to_median
from numpyro.infer.hmc import HMCState

from benchmarks import nuts
from benchmarks.peers.speed.nuts_table import bulk_ess

_STRIDE, _MOST_DRAWS = 50, 5000
_WATCHED = 512  # chains whose ESS is followed


@dataclass(frozen=True)
class Cost:
    """The seconds to compile, those for each voxel, and the mean draws of a chain after its warm-up."""

    compile_seconds: float
    seconds_a_voxel: float
    draws: float


def cost(signals: Any, ess: int, warm_up: int, depth: int, is_dense: bool) -> Cost:
    """``signals`` is (voxels, b-values). Chains run until nine in ten are done; the rest are charged no further."""
    numpyro.enable_x64(False)
    numpyro.enable_validation(False)
    kernel = NUTS(nuts.diffusion_mri, dense_mass=is_dense, max_tree_depth=depth, init_strategy=init_to_median)
    # With one step counter for all chains, the adaptation is skipped after the warm-up and not merely masked.
    axes = HMCState(*(None if name == "i" else 0 for name in HMCState._fields))

    def start(key: Any, y: Any) -> Any:
        state = kernel.init(key, warm_up, None, (), {"present": True, "y": y})
        return jax.tree.map(lambda x: jax.numpy.array(x, jax.numpy.result_type(x)), state)

    def stride(state: Any, y: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            state = kernel.sample(state, (), {"present": True, "y": y})
            return state, jax.numpy.stack(list(state.z.values()))  # ranks are the same in any units

        return jax.lax.scan(step, state, length=_STRIDE)

    y, keys = jax.numpy.asarray(signals, "float32"), jax.random.split(jax.random.PRNGKey(0), len(signals))
    started = time.perf_counter()
    state = jax.block_until_ready(jax.jit(jax.vmap(start, out_axes=axes))(keys, y))
    advance = jax.jit(jax.vmap(stride, (axes, 0), (axes, 0))).lower(state, y).compile()
    compile_seconds = time.perf_counter() - started

    kept, is_running = list[Any](), np.ones(min(_WATCHED, len(signals)), bool)
    seconds = draws = 0.0
    for done in range(0, warm_up + _MOST_DRAWS, _STRIDE):
        started = time.perf_counter()
        state, positions = jax.block_until_ready(advance(state, y))
        seconds += (time.perf_counter() - started) * is_running.mean()
        if done < warm_up:
            continue
        draws += _STRIDE * is_running.mean()
        kept.append(np.asarray(positions[:_WATCHED]))
        is_running[is_running] = bulk_ess(np.concatenate(kept, 1)[is_running]) < ess
        if is_running.mean() <= 0.1:
            break
    return Cost(compile_seconds, seconds / len(signals), draws)
