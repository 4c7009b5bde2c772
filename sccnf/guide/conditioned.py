"""A guide's flow for some data sets, as the samplers use it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError
from sccnf.guide.flow import Context
from sccnf.guide.network import GuideNetwork
from sccnf.guide.staged import Staged
from sccnf.laplace.gaussian import Gaussian


@dataclass(frozen=True)
class ConditionedFlow:
    """Both maps take (dimensions, draws, sets), and also return log |d latents / d noise|."""

    network: GuideNetwork
    context: Context

    @staticmethod
    def joined(network: GuideNetwork, contexts: Sequence[Context]) -> "ConditionedFlow":
        """Of data sets that may differ in size, but have the same latents."""
        if len(contexts) == 1:
            return ConditionedFlow(network, contexts[0])
        whole = [context[:] for context in contexts]
        start = Gaussian.combine([x.start for x in whole], lambda parts: torch.cat(list(parts), -1))
        conditioning = torch.cat([x.conditioning for x in whole], -1)
        return ConditionedFlow(network, replace(whole[0], start=start, conditioning=conditioning))

    def __getitem__(self, sets: Tensor | slice) -> "ConditionedFlow":
        return ConditionedFlow(self.network, self.context[sets])

    @property
    def dimensions(self) -> int:
        """The nodes, and then any dimensions that augment them."""
        return len(self.context.indices) * self.network.flow.copies

    @property
    def has_closed_form(self) -> bool:
        return isinstance(self.network.flow, Staged)

    def from_noise(self, noise: Tensor) -> Sequence[Tensor]:
        return _apart_if_stiff(self.network.from_noise, noise, self.context)

    def to_noise(self, u: Tensor) -> Sequence[Tensor]:
        return _apart_if_stiff(self.network.to_noise, u, self.context)


def _apart_if_stiff(
    function: Callable[[Tensor, Context], Sequence[Tensor]], x: Tensor, context: Context
) -> Sequence[Tensor]:
    """An ODE flow's rows share their steps, so a data set that defeats the solver is split off, and gets NaN."""
    sets = x.shape[-1]
    try:
        return function(x, context)
    except SolverError:
        if sets == 1:
            return [torch.full_like(x, math.nan), torch.full_like(x[0], math.nan)]
    results = [
        _apart_if_stiff(function, x[..., half], context[half]) for half in (slice(sets // 2), slice(sets // 2, None))
    ]
    return [torch.cat(parts, -1) for parts in zip(*results, strict=True)]
