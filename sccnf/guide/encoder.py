"""The learned summary of the data for each node. It runs once for a data set, however many draws follow."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from sccnf.backends.batching import sets_at_once
from sccnf.cnf.masked import Families, MaskedLayer, read, with_spare
from sccnf.guide.indices import MESSAGE_HOPS, GraphIndices
from sccnf.guide.pooling import pooled_sums, subtree_sums, sums_at
from sccnf.guide.preparation import Preparation, Prepared

_ROW_CHANNELS = 32
_MESSAGE_CHANNELS = 16
_ONLY = Families(slice(0, 1))


class RowPool(nn.Module):
    """Embeds each row of a plate, and gives a node the mean over its subtree with the log of the count."""

    def __init__(self, features: int, outputs: int, has_local: bool) -> None:
        super().__init__()
        self._sums = 2 if has_local else 1  # over the subtree, and perhaps at the node itself
        self.first = MaskedLayer(1, features - 1, _ROW_CHANNELS, silu, gain=1.5)
        self.second = MaskedLayer(1, _ROW_CHANNELS, _ROW_CHANNELS, silu, gain=1.5)
        self.output = MaskedLayer(1, (_ROW_CHANNELS + features) * self._sums, outputs, None)

    def forward(self, rows: Tensor, pool: int, data: Tensor, indices: GraphIndices) -> Tensor:
        step = sets_at_once(8 * _ROW_CHANNELS * rows.shape[-1], rows.device)
        sums = pooled_sums(map(self._embed, rows.split(step)), pool, data, indices)
        means = torch.cat([_mean_and_log_count(total) for total in sums[: self._sums]], 1)
        return self.output(means.transpose(0, 1)[None], _ONLY)[0].transpose(0, 1)

    def _embed(self, rows: Tensor) -> Tensor:
        embedded = self.second(self.first(rows[:, :-1].transpose(0, 1)[None], _ONLY), _ONLY)[0].transpose(0, 1)
        return torch.cat([embedded, rows], 1) * rows[:, -1:]


def _mean_and_log_count(sums: Tensor) -> Tensor:
    count = sums[:, -1:].detach()
    return torch.cat([sums[:, :-1] / count.clamp(min=1), 0.5 * count.log1p()], 1)


class Encoder(nn.Module):
    """Data flow only up the elimination tree, so a node's summary reads its inverse parents alone.

    The Laplace approximation's features are the exception: they are a fixed function of all the data.
    """

    def __init__(self, preparation: Preparation, indices: GraphIndices, channels: int) -> None:
        super().__init__()
        layout = preparation.layout
        families, has_plates = len(layout.families), bool(layout.columns)
        inputs = indices.direct_slots.shape[1] * preparation.direct_channels
        inputs += indices.neighbours.shape[1] * preparation.node_features
        self.pools = nn.ModuleList(RowPool(features, channels, has_plates) for features in preparation.row_features)
        self.first = MaskedLayer(families, inputs, channels, silu)
        self.send = MaskedLayer(families, channels, _MESSAGE_CHANNELS, silu, gain=1.5) if layout.has_messages else None
        received = (MESSAGE_HOPS + 1) * (_MESSAGE_CHANNELS + 1) if layout.has_messages else 0
        self.second = MaskedLayer(families, channels + received, channels, silu, gain=1.5)
        self.outputs = 2 * channels

    def forward(self, prepared: Prepared) -> Tensor:
        """Shaped (nodes, outputs, sets)."""
        indices, families = prepared.indices, prepared.indices.all_families
        inputs = [
            read(with_spare(prepared.direct), indices.direct_slots),
            read(with_spare(prepared.laplace_features), indices.neighbours),
        ]
        pools = enumerate(zip(self.pools, prepared.rows, strict=True))
        summaries = [pool(rows, k, prepared.data, indices) for k, (pool, rows) in pools if len(rows)]
        pooled = reduce(torch.add, summaries) if summaries else None
        own = seen = self.first(torch.cat(inputs, 1), families, pooled)
        if self.send is not None:
            messages = torch.cat([self.send(own, families), torch.ones_like(own[:, :1])], 1)
            sums = [*(sums_at(messages, up, indices) for up in indices.ancestors), subtree_sums(messages, indices)]
            seen = torch.cat([own, *map(_mean_and_log_count, sums)], 1)
        return torch.cat([own, self.second(seen, families)], 1)
