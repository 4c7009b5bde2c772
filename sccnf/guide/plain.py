"""The summary of the data for a flow with no mask."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sccnf.cnf.masked import Families, MaskedLayer
from sccnf.guide.indices import GraphIndices
from sccnf.guide.preparation import Preparation, Prepared

_ONLY = Families(slice(0, 1))


class PlainEncoder(nn.Module):
    """The two layers of ``Encoder``, for a single node that reads everything."""

    def __init__(self, preparation: Preparation, indices: GraphIndices, channels: int) -> None:
        super().__init__()
        nodes = len(preparation.layout.families)
        inputs = len(indices.direct) * preparation.direct_channels + nodes * preparation.node_features
        self.first = MaskedLayer(1, inputs, channels, silu)
        self.second = MaskedLayer(1, channels, channels, silu, gain=1.5)
        self.outputs = 2 * channels

    def forward(self, prepared: Prepared) -> Tensor:
        """Shaped (1, outputs, sets)."""
        inputs = torch.cat([prepared.direct.flatten(0, 1), prepared.laplace_features.flatten(0, 1)])
        own = self.first(inputs[None], _ONLY)
        return torch.cat([own, self.second(own, _ONLY)], 1)
