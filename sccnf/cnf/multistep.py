"""iPNDM (Zhang and Chen 2023): Adams-Bashforth steps, at one evaluation each."""

from collections import deque

from torch import Tensor

State = tuple[Tensor, ...]

# Newest slope first. These are the weights of an even grid; on the shrinking grids of diffusion
# samplers they are more accurate in practice than weights fitted to the grid.
_WEIGHTS = ((1.0,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))


class AdamsBashforth:
    """The slopes of one solve. The order rises from 1 to 4 as they accumulate."""

    def __init__(self) -> None:
        self._slopes: deque[State] = deque(maxlen=len(_WEIGHTS))

    def step(self, state: State, slope: State, size: float) -> State:
        """Advance ``state``, whose derivative is ``slope``, by a time of ``size``."""
        self._slopes.appendleft(slope)
        for weight, past in zip(_WEIGHTS[len(self._slopes) - 1], self._slopes, strict=True):
            state = tuple(part.add(rate, alpha=size * weight) for part, rate in zip(state, past, strict=True))
        return state
