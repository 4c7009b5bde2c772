"""The fixed part of a guide: from data to a starting Gaussian and to the features that its networks read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sccnf.cnf.masked import read, with_spare
from sccnf.compiler.plates import Layout
from sccnf.guide.anchor import Anchor, find_anchor, with_funnels
from sccnf.guide.board import Board
from sccnf.guide.least_squares import LeastSquares
from sccnf.guide.pooling import pooled_sums
from sccnf.guide.scaling import Scaler, squash
from sccnf.guide.start import Start
from sccnf.runtime.curvature import Curvature
from sccnf.runtime.observations import unconstrained_data
from sccnf.runtime.ode import roughly
from sccnf.runtime.pieces import sets_at_once

_ANCHOR_ITERATIONS = 20
_STARTING_POINTS = 8
_VAGUE = 10.0
_SLOPE_FEATURES = 4
_PROBES = (-2.0, 2.0)
_MOST_PROBED = 12


@dataclass(frozen=True)
class Prepared:
    """Data sets of one extent, ready for the networks. Every tensor ends in the axis of data sets.

    Attributes:
        direct: (direct data, channels, sets).
        rows: For each pooled statement, (rows, features, sets). The last feature is 1 for a row that counts.
        anchored: What the anchor says of each node, (nodes, features, sets).
    """

    board: Board
    data: Tensor
    start: Start
    direct: Tensor
    rows: tuple[Tensor, ...]
    anchored: Tensor

    def __len__(self) -> int:
        return self.data.shape[-1]

    def __getitem__(self, sets: Tensor | slice) -> "Prepared":
        return _combine([self], lambda parts: parts[0].expand(*parts[0].shape[:-1], len(self))[..., sets])

    @staticmethod
    def concatenate(parts: Sequence["Prepared"]) -> "Prepared":
        def join(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([x.expand(*x.shape[:-1], len(part)) for x, part in zip(tensors, parts, strict=True)], -1)

        return parts[0] if len(parts) == 1 else _combine(parts, join)


def _combine(parts: Sequence[Prepared], function: Callable[[Sequence[Tensor]], Tensor]) -> Prepared:
    return Prepared(
        parts[0].board,
        function([part.data for part in parts]),
        Start.combine([part.start for part in parts], function),
        function([part.direct for part in parts]),
        tuple(function(tensors) for tensors in zip(*(part.rows for part in parts), strict=True)),
        function([part.anchored for part in parts]),
    )


class Preparation(nn.Module):
    """Holds only statistics of a first batch of simulations, which ``calibrate`` sets."""

    starting_points: Tensor

    def __init__(self, layout: Layout, board: Board, start: str, has_blanks: bool) -> None:
        super().__init__()
        families = len(layout.families)
        self.layout, self.is_anchored, self.has_blanks = layout, start == "anchor", has_blanks
        self.is_probed = not layout.columns and len(board) <= _MOST_PROBED
        self.slope_features = min(_SLOPE_FEATURES, layout.width)
        self.node_features = self.is_anchored * (3 + self.slope_features + len(_PROBES) * self.is_probed)
        self.row_features = [pool.values + pool.parents + 2 - pool.is_exchangeable for pool in layout.pools.values()]
        self.latents, self.direct = Scaler(families), Scaler(len(layout.direct))
        self.rows = nn.ModuleList(Scaler(pool.values + pool.parents) for pool in layout.pools.values())
        self.anchored = Scaler(families, self.node_features)
        self.register_buffer("starting_points", torch.zeros(families, _STARTING_POINTS, dtype=torch.float64))
        linear_features = layout.width + layout.direct_slots.shape[1] + len(layout.pools)
        self.least_squares = LeastSquares(families, linear_features) if start == "least-squares" else None

    @roughly()
    def calibrate(self, board: Board, u: Tensor, simulated: Tensor, typical: Tensor) -> None:
        """From the prior draws ``u``, (nodes, sets), the data ``simulated`` from them, and ``typical`` data."""
        if not len(board):
            return
        self.latents.fit_families(u, board.families)
        if Curvature.is_affordable(board.instance):
            self._choose_starting_points(board)

        values = self._values(board, typical)
        self.direct.fit(values[board.direct])
        for scaler, rows in zip(self.rows, board.rows, strict=True):
            assert isinstance(scaler, Scaler)
            scaler.fit(values[rows].movedim(0, -1).flatten(-2))
        if self.least_squares is not None and simulated.shape[1]:
            standard, values = self.latents(u, board.families), self._values(board, simulated)
            features = torch.cat([with_spare(standard)[board.parents], self._linear_features(board, values)], 1)
            self.least_squares.fit(features, standard, board.families)
        if self.is_anchored:
            some = typical[:, : min(256, self._sets_at_once(board))]
            self.anchored.fit_families(self._anchor_features(board, some, self.anchor(board, some))[1], board.families)

    def _choose_starting_points(self, board: Board) -> None:
        """The prior's median; the same with 0 where it is vague, as its median may be absurd; and some more."""
        centre, spread = self.latents.centre, self.latents.spread
        # In a hierarchy the densest point would be whichever has the smallest scales, so there are no more.
        offsets = 0.8 * torch.randn_like(self.starting_points) * (not board.curvature.has_scales)
        offsets[:, 0] = 0
        self.starting_points.copy_(centre + spread * offsets)
        self.starting_points[:, 1:2] = centre.masked_fill((spread > _VAGUE) & (centre.abs() < 2 * spread), 0)

    @torch.no_grad()
    @roughly()
    def forward(self, board: Board, data: Tensor) -> Prepared:
        return Prepared.concatenate([self._prepare(board, part) for part in data.split(self._sets_at_once(board), 1)])

    def anchor(self, board: Board, data: Tensor) -> Anchor:
        points = self.starting_points[board.families, :, None]
        best = board.instance.log_joint(points.expand(-1, -1, data.shape[1]), data).nan_to_num(-torch.inf).argmax(0)
        return find_anchor(
            board.curvature, data, points[:, best, 0], self.latents.spread[board.families], _ANCHOR_ITERATIONS
        )

    def _sets_at_once(self, board: Board) -> int:
        if self.is_anchored and len(board):
            return board.curvature.sets_at_once
        return sets_at_once(4 * board.instance.elements, board.instance.store.device)

    def _values(self, board: Board, data: Tensor) -> Tensor:
        values = unconstrained_data(board.instance, data)
        return torch.cat([values, torch.full_like(data[:1], torch.nan)])

    def _prepare(self, board: Board, data: Tensor) -> Prepared:
        values = self._values(board, data)
        direct = self.direct(values[board.direct])
        channels = [squash(direct).float(), direct.isnan().float()] if self.has_blanks else [squash(direct).float()]
        rows = []
        for scaler, index, pool in zip(self.rows, board.rows, self.layout.pools.values(), strict=True):
            standard = scaler(values[index])
            counts = (~standard[:, :1].isnan() if pool.values else torch.ones_like(standard[:, :1])).float()
            places = torch.linspace(-1.7, 1.7, len(index), device=data.device)[:, None, None].expand_as(counts)
            rows.append(torch.cat([squash(standard).float(), *([] if pool.is_exchangeable else [places]), counts], 1))

        anchored = direct.new_zeros(len(board), 0, data.shape[1])
        centre, spread = self.latents.centre[board.families], self.latents.spread[board.families]
        if not len(board):
            start = Start(centre, centre[:, None], spread)
        elif self.is_anchored:
            start, anchored = self._anchor_features(board, data, self.anchor(board, data))
            anchored = self.anchored(anchored, board.families)
        elif self.least_squares is not None:
            offset, slopes, scale = self.least_squares(self._linear_features(board, values), board.families)
            slopes = slopes * spread[:, None] * with_spare(1 / spread)[board.parents]
            offset = centre + spread * offset - (slopes * with_spare(centre)[board.parents]).sum(1)
            start = Start(offset, slopes, spread * scale)
        else:
            start = Start(centre, spread.new_zeros(len(board), self.layout.width, 1), spread)
        return Prepared(board, data, start, torch.stack(channels, 1), tuple(rows), squash(anchored).float())

    def _linear_features(self, board: Board, values: Tensor) -> Tensor:
        """What least squares sees of the data: each direct value, and each pool's mean value."""
        features = [read(with_spare(self.direct(values[board.direct]).nan_to_num(0)[:, None]), board.direct_slots)]
        for pool, (scaler, index) in enumerate(zip(self.rows, board.rows, strict=True)):
            first = scaler(values[index])[:, :1]
            sums = pooled_sums([torch.cat([first.nan_to_num(0), (~first.isnan()).double()], 1)], pool, board)[0]
            features.append(sums[:, :1] / sums[:, 1:].clamp(min=1))
        return torch.cat(features, 1)

    def _anchor_features(self, board: Board, data: Tensor, anchor: Anchor) -> tuple[Start, Tensor]:
        pattern, factor, centre = board.curvature.pattern, anchor.factor, anchor.centre
        scale, spread = factor.variances.sqrt(), pattern.rows(pattern.covariance(factor))[:, 0].sqrt()
        correlations = (factor.slopes * with_spare(spread)[pattern.parents] / spread[:, None])[:, : self.slope_features]
        absent = centre.new_zeros(len(board), self.slope_features - correlations.shape[1], data.shape[1])
        features = [torch.stack([centre, scale.log(), spread.log()], 1), correlations, absent]
        if self.is_probed:
            # How far the density is from the Gaussian along each of its axes tells of skew and tails.
            steps = centre.new_tensor(_PROBES)
            moves = (torch.diag_embed(scale.T).permute(1, 2, 0)[:, :, None] * steps[:, None]).flatten(1, 2)
            drop = anchor.log_prob - board.instance.log_joint(centre[:, None] + pattern.propagate(factor, moves), data)
            features.append(squash(drop.unflatten(0, (len(board), -1)).nan_to_num(0, 1e6, 0) / (steps**2 / 8)[:, None]))
        start = replace(anchor.start(pattern), centre=centre, spread=spread)
        return with_funnels(start, board.curvature, data, centre), torch.cat(features, 1)
