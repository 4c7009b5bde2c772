"""What both flows have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor, nn

from sccnf.cnf.masked import MaskedLayer
from sccnf.guide.indices import GraphIndices
from sccnf.laplace.gaussian import Gaussian


@dataclass(frozen=True)
class Context:
    """All that a flow knows of some data sets. Every tensor ends in their axis.

    Attributes:
        conditioning: The data's contribution to the masked layers, (nodes, channels, sets).
        parents: For each level, the parents of its nodes in the ``start``; then those of all nodes.
        centre, spread: Of each node's prior.
    """

    indices: GraphIndices
    start: Gaussian
    conditioning: Tensor
    parents: list[Tensor]
    centre: Tensor
    spread: Tensor

    def __getitem__(self, sets: Tensor | slice) -> "Context":
        return replace(
            self, start=self.start.select(sets, self.conditioning.shape[-1]), conditioning=self.conditioning[..., sets]
        )


class Flow(nn.Module, ABC):
    """An invertible map between noise and the latents. Both are float64, (dimensions, draws, sets).

    Each method also returns log |d latents / d noise|, shaped (draws, sets).
    """

    #: Dimensions for each node: itself, then those that augment it.
    copies = 1
    #: Of the velocity, in the latest solve.
    evaluations = 0
    conditioning_channels: int
    conditioning_gain = 1.0

    def conditioning_layer(self, families: int, inputs: int) -> MaskedLayer:
        """A new layer that turns the encoder's summary into the ``conditioning``."""
        return MaskedLayer(families, inputs, self.conditioning_channels, None, gain=self.conditioning_gain)

    @abstractmethod
    def from_noise(self, noise: Tensor, context: Context) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def to_noise(self, u: Tensor, context: Context) -> tuple[Tensor, Tensor]: ...
