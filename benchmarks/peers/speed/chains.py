"""NumPyro's NUTS for many data sets: one chain each, compiled once, run until its ESS suffices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpyro.infer import NUTS, init_to_median

from benchmarks.common import Arrays
from benchmarks.peers.speed.nuts_table import MOST_DRAWS, bulk_ess

BATCH = 16  # chains in one vmapped call
_STRIDE, WARM_UP = 50, 300


@dataclass
class Chain:
    """``draws`` holds arrays shaped (draws, latent elements), with those of the warm-up."""

    data: Arrays
    state: Any
    draws: list[Any] = field(default_factory=list)

    @property
    def kept(self) -> Any:
        return np.concatenate(self.draws)[WARM_UP:]


class Sampler:
    """NUTS for one model, compiled once for all its data sets."""

    def __init__(self, model: Any, latents: Sequence[str], dense_mass: bool = True) -> None:
        kernel = NUTS(model, dense_mass=dense_mass, init_strategy=init_to_median)

        def stride(state: Any, data: Arrays) -> Any:
            def step(state: Any, _: None) -> Any:
                state = kernel.sample(state, (), data)
                return state, state.z

            state, positions = jax.lax.scan(step, state, length=_STRIDE)
            values = jax.vmap(kernel.postprocess_fn((), data))(positions)
            return state, jax.numpy.column_stack([values[name] for name in latents])

        def start(seed: Any, data: Arrays) -> Any:
            state = kernel.init(jax.random.PRNGKey(seed), WARM_UP, None, (), data)
            return jax.tree.map(lambda x: jax.numpy.array(x, jax.numpy.result_type(x)), state)  # weak types recompile

        self._start, self._looped, self._vmapped = jax.jit(start), jax.jit(stride), jax.jit(jax.vmap(stride))

    def start(self, data: Arrays, first_seed: int = 0) -> list[Chain]:
        rows = (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
        return [Chain(row, self._start(seed, row)) for seed, row in enumerate(rows, first_seed)]

    def advance(self, chains: Sequence[Chain], steps: int, is_vmapped: bool) -> None:
        """Chains that do not fill a batch are looped over."""
        batched = len(chains) // BATCH * BATCH if is_vmapped else 0
        for first in range(0, batched, BATCH):
            batch = chains[first : first + BATCH]
            state, data = jax.tree.map(lambda *x: np.stack(x), *((chain.state, chain.data) for chain in batch))
            state, draws = jax.tree.map(np.asarray, _strides(self._vmapped, state, data, steps))
            for place, chain in enumerate(batch):
                chain.state = jax.tree.map(lambda x, place=place: x[place], state)
                chain.draws += [part[place] for part in draws]
        for chain in chains[batched:]:
            chain.state, draws = _strides(self._looped, chain.state, chain.data, steps)
            chain.draws += map(np.asarray, draws)

    def finish(self, chains: Sequence[Chain], ess: int, is_vmapped: bool) -> Iterator[tuple[int, float]]:
        """Each chain's place and ESS, as it reaches ``ess`` or the most draws allowed."""
        places, length, steps = np.arange(len(chains)), -WARM_UP, WARM_UP + ess
        while len(places):
            self.advance([chains[place] for place in places.tolist()], steps, is_vmapped)
            length += steps
            reached = bulk_ess(np.stack([chains[place].kept for place in places.tolist()]))
            is_done = (reached >= ess) | (length >= MOST_DRAWS)
            yield from zip(places[is_done].tolist(), reached[is_done].tolist(), strict=True)
            places, steps = places[~is_done], _STRIDE * (length // (4 * _STRIDE))


def _strides(stride: Any, state: Any, data: Arrays, steps: int) -> tuple[Any, list[Any]]:
    draws = []
    for _ in range(-(-steps // _STRIDE)):
        state, part = stride(state, data)
        draws.append(part)
    return state, draws
