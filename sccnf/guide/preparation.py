"""The fixed part of a guide: from data to a starting Gaussian and to the features that its networks read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sccnf.backends.batching import sets_at_once
from sccnf.cnf.masked import read, with_spare
from sccnf.compiler.analysis.plates import Layout, Pool
from sccnf.data.binding import Group
from sccnf.data.observations import unconstrained_data
from sccnf.guide.indices import GraphIndices
from sccnf.guide.least_squares import LeastSquares
from sccnf.guide.pooling import pooled_sums
from sccnf.guide.scaling import FEWEST_TABLE_VALUES, Scaler, squash, thinned
from sccnf.laplace.approximation import Laplace, fit_laplace, with_funnels
from sccnf.laplace.curvature import Curvature
from sccnf.laplace.gaussian import Gaussian

_SCORING_ITERATIONS = 20
_STARTING_POINTS = 8
_VAGUE = 10.0
_SLOPE_FEATURES = 4
_PROBES = (-2.0, 2.0)
_MOST_PROBED = 12
_LEAST_FEATURE_SPREAD = 0.125
_SCALED_VALUES, _FEWEST_SCALED_SETS = 200_000, 128  # the data that one scaler is fitted to
_CLIMBED_NODES, _FEWEST_CLIMBS = 16_384, 32  # the same for the scaler of the Laplace features


@dataclass(frozen=True)
class Prepared:
    """Data sets of one signature, ready for the networks. Every tensor ends in the axis of data sets.

    Attributes:
        direct: (direct data, channels, sets).
        rows: For each pooled statement, (rows, features, sets). The last feature is 1 for a row that counts.
        laplace_features: What the Laplace approximation says of each node, (nodes, features, sets).
    """

    indices: GraphIndices
    data: Tensor
    start: Gaussian
    direct: Tensor
    rows: tuple[Tensor, ...]
    laplace_features: Tensor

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
        parts[0].indices,
        function([part.data for part in parts]),
        Gaussian.combine([part.start for part in parts], function),
        function([part.direct for part in parts]),
        tuple(function(tensors) for tensors in zip(*(part.rows for part in parts), strict=True)),
        function([part.laplace_features for part in parts]),
    )


def _row_features(pool: Pool) -> int:
    """A row's values and data parents, its place unless that is moot, and whether it counts."""
    return pool.values + pool.parents + (1 if pool.is_exchangeable else 2)


def _typical_data(simulated: Tensor, table: Group | None) -> Tensor:
    """Two parts of the user's data sets to one of simulations, so that vague priors do not squeeze them to a point."""
    if table is None or not table.is_observed:
        return simulated
    sets, device = max(8, simulated.shape[1]), simulated.device
    own = table.data[:, torch.randint(len(table.rows), (sets,), device=device)]
    typical = torch.cat([own, simulated[:, : sets // 2]], 1)
    return typical[:, torch.randperm(typical.shape[1], device=device)]


class Preparation(nn.Module):
    """Holds only statistics of a first batch of simulations, which ``calibrate`` sets."""

    starting_points: Tensor

    def __init__(self, layout: Layout, indices: GraphIndices, start: str, has_blanks: bool) -> None:
        super().__init__()
        families = len(layout.families)
        self.layout, self.has_blanks = layout, has_blanks
        self.has_laplace_start = start == "anchor"
        self.direct_channels = 2 if has_blanks else 1  # the value, and whether it is blank
        self.is_probed = not layout.columns and families <= _MOST_PROBED
        self.slope_features = min(_SLOPE_FEATURES, layout.width)
        self.node_features = 0
        if self.has_laplace_start:
            self.node_features = 3 + self.slope_features
            if self.is_probed:
                self.node_features += len(_PROBES)
        self.row_features = [_row_features(pool) for pool in layout.pools.values()]
        self.latents, self.direct = Scaler(families), Scaler(len(layout.direct))
        self.rows = nn.ModuleList(Scaler(pool.values + pool.parents) for pool in layout.pools.values())
        self.features = Scaler(families, self.node_features)  # of what the Laplace approximation says
        self.register_buffer("starting_points", torch.zeros(families, _STARTING_POINTS, dtype=torch.float64))
        linear_features = layout.width + layout.direct_slots.shape[1] + len(layout.pools)
        self.least_squares = LeastSquares(families, linear_features) if start == "least-squares" else None

    def calibrate(self, indices: GraphIndices, u: Tensor, simulated: Tensor, table: Group | None) -> None:
        """Fit the scalers and the start to prior draws ``u``, (nodes, sets), and the data ``simulated`` from them.

        The simulations took their inputs from the user's ``table``, if there is one. Whatever is fitted to it
        is kept coarse, since a guide is passed on and must hold none of its values.
        """
        if not len(indices):
            return
        graph = indices.instance.graph
        self.latents.fit_families(u, indices.families)
        if table is not None and any(any(graph.data_parents[site]) for site in graph.latents.sites):
            self.latents.coarsen()  # these priors read the table
        if Curvature.is_affordable(indices.instance):
            self._choose_starting_points(indices)

        typical = _typical_data(simulated, table)
        is_input = torch.zeros(len(graph.data) + 1, dtype=torch.bool, device=u.device)
        for site in graph.data.sites:
            is_input[graph.data.slices[site]] = site.role == "input"
        self._fit_data_scalers(indices, typical, simulated, table, is_input)

        is_scarce = table is not None and len(table.rows) < FEWEST_TABLE_VALUES
        if self.least_squares is not None and simulated.shape[1]:
            standard, seen = self.latents(u, indices.families), simulated.clone()
            if is_scarce:  # slopes on the inputs of a few data sets would be in proportion to those inputs
                seen[is_input.nonzero()[:, 0]] = torch.nan
            features = torch.cat([with_spare(standard)[indices.parents], self._linear_features(indices, seen)], 1)
            self.least_squares.fit(features, standard, indices.families)
        if self.has_laplace_start:
            some = simulated if is_scarce else typical
            sets = min(256, self._sets_at_once(indices), max(_FEWEST_CLIMBS, _CLIMBED_NODES // len(indices)))
            self._fit_laplace_scaler(indices, some[:, :sets], table is not None)

    def _fit_data_scalers(
        self, indices: GraphIndices, typical: Tensor, simulated: Tensor, table: Group | None, is_input: Tensor
    ) -> None:
        sets = max(
            _FEWEST_SCALED_SETS, _SCALED_VALUES // max(1, indices.direct.numel(), *(x.numel() for x in indices.rows))
        )
        typical, simulated = self._values(indices, typical[:, :sets]), self._values(indices, simulated[:, :sets])
        own = None if table is None else self._values(indices, thinned(table.data, sets))
        # Each scaler's data, as numbers in a table of (columns, rows).
        numbers = [indices.direct[:, None], *(rows.T for rows in indices.rows)]
        for scaler, index in zip([self.direct, *self.rows], numbers, strict=True):
            assert isinstance(scaler, Scaler)
            if own is None:
                scaler.fit(typical[index].flatten(1))
            else:
                scaler.fit_data(typical[index], simulated[index], own[index], is_input[index].any(1))

    def _fit_laplace_scaler(self, indices: GraphIndices, data: Tensor, reads_table: bool) -> None:
        if not data.shape[1]:
            return
        features = self._laplace_features(indices, data, self.laplace(indices, data))[1]
        self.features.fit_families(features, indices.families)
        if reads_table:
            # All features but the mode have no units, and may be all but exact functions of the inputs.
            least_spread = torch.full_like(self.features.spread, _LEAST_FEATURE_SPREAD)
            least_spread[:, 0] = 0
            self.features.coarsen(least_spread)

    def _choose_starting_points(self, indices: GraphIndices) -> None:
        """The prior's median; the same with 0 where it is vague, as its median may be absurd; and some more."""
        centre, spread = self.latents.centre, self.latents.spread
        offsets = 0.8 * torch.randn_like(self.starting_points)
        offsets[:, 0] = 0
        if indices.curvature.has_scales:  # the densest point would be whichever has the smallest scales
            offsets.zero_()
        self.starting_points.copy_(centre + spread * offsets)
        self.starting_points[:, 1:2] = centre.masked_fill((spread > _VAGUE) & (centre.abs() < 2 * spread), 0)

    @torch.no_grad()
    def forward(self, indices: GraphIndices, data: Tensor) -> Prepared:
        return Prepared.concatenate(
            [self._prepare(indices, part) for part in data.split(self._sets_at_once(indices), 1)]
        )

    def laplace(self, indices: GraphIndices, data: Tensor) -> Laplace:
        """Each data set's Laplace approximation, by Fisher scoring from the best of the starting points."""
        points = self.starting_points[indices.families, :, None]
        best = (
            indices.instance.rough.log_joint(points.expand(-1, -1, data.shape[1]), data)
            .nan_to_num(-torch.inf)
            .argmax(0)
        )
        return fit_laplace(
            indices.curvature,
            data,
            points[:, None, best, 0],
            self.latents.spread[indices.families],
            _SCORING_ITERATIONS,
        )

    def _sets_at_once(self, indices: GraphIndices) -> int:
        row_values = sum(rows.numel() for rows in indices.rows)
        return sets_at_once(4 * indices.instance.elements + 8 * row_values, indices.instance.device)

    def _values(self, indices: GraphIndices, data: Tensor) -> Tensor:
        values = unconstrained_data(indices.instance, data)
        return torch.cat([values, torch.full_like(data[:1], torch.nan)])

    def _prepare(self, indices: GraphIndices, data: Tensor) -> Prepared:
        values = self._values(indices, data)
        direct = self.direct(values[indices.direct])
        channels = [squash(direct).float(), direct.isnan().float()] if self.has_blanks else [squash(direct).float()]
        rows = []
        for scaler, index, pool in zip(self.rows, indices.rows, self.layout.pools.values(), strict=True):
            standard = scaler(values[index])
            counts = (~standard[:, :1].isnan() if pool.values else torch.ones_like(standard[:, :1])).float()
            columns = [squash(standard.float())]
            if not pool.is_exchangeable:
                places = torch.linspace(-1.7, 1.7, len(index), device=data.device)
                columns.append(places[:, None, None].expand_as(counts))
            rows.append(torch.cat([*columns, counts], 1))

        features = direct.new_zeros(len(indices), 0, data.shape[1])
        centre, spread = self.latents.centre[indices.families], self.latents.spread[indices.families]
        if not len(indices):
            start = Gaussian(centre, centre[:, None], spread)
        elif self.has_laplace_start:
            start, features = self._laplace_features(indices, data, self.laplace(indices, data))
            features = self.features(features, indices.families)
        elif self.least_squares is not None:
            offset, slopes, scale = self.least_squares(self._linear_features(indices, data), indices.families)
            slopes = slopes * spread[:, None] * with_spare(1 / spread)[indices.parents]
            offset = centre + spread * offset - (slopes * with_spare(centre)[indices.parents]).sum(1)
            start = Gaussian(offset, slopes, spread * scale)
        else:
            start = Gaussian(centre, spread.new_zeros(len(indices), self.layout.width, 1), spread)
        return Prepared(indices, data, start, torch.stack(channels, 1), tuple(rows), squash(features.float()))

    def _linear_features(self, indices: GraphIndices, data: Tensor) -> Tensor:
        """What least squares sees of the data: each direct value, and each pool's mean value."""
        values = self._values(indices, data)
        features = [read(with_spare(self.direct(values[indices.direct]).nan_to_num(0)[:, None]), indices.direct_slots)]
        for pool, (scaler, index) in enumerate(zip(self.rows, indices.rows, strict=True)):
            first = scaler(values[index])[:, :1]
            sums = pooled_sums([torch.cat([first.nan_to_num(0), (~first.isnan()).double()], 1)], pool, data, indices)[0]
            features.append(sums[:, :1] / sums[:, 1:].clamp(min=1))
        return torch.cat(features, 1)

    def _laplace_features(self, indices: GraphIndices, data: Tensor, laplace: Laplace) -> tuple[Gaussian, Tensor]:
        pattern, factor, centre = indices.curvature, laplace.factor, laplace.centre
        scale, spread = factor.variances.sqrt(), pattern.marginal_variances(factor).sqrt()
        correlations = (factor.slopes * with_spare(spread)[pattern.parents] / spread[:, None])[:, : self.slope_features]
        absent = centre.new_zeros(len(indices), self.slope_features - correlations.shape[1], data.shape[1])
        features = [torch.stack([centre, scale.log(), spread.log()], 1), correlations, absent]
        if self.is_probed:
            # How far the density is from the Gaussian along each of its axes tells of skew and tails.
            steps = centre.new_tensor(_PROBES)
            moves = (torch.diag_embed(scale.T).permute(1, 2, 0)[:, :, None] * steps[:, None]).flatten(1, 2)
            drop = laplace.log_prob - indices.instance.rough.log_joint(
                centre[:, None] + pattern.propagate(factor, moves), data
            )
            features.append(
                squash(drop.unflatten(0, (len(indices), -1)).nan_to_num(0, 1e6, 0) / (steps**2 / 8)[:, None])
            )
        start = replace(laplace.gaussian(pattern), centre=centre, spread=spread)
        return with_funnels(start, indices.curvature, data, centre), torch.cat(features, 1)
