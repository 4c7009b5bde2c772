"""A proposal adapted to each data set: a mixture of Student-t distributions, fitted by weighted EM."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, exp, log, log1p

from sccnf.backends.batching import in_pieces
from sccnf.guide.staged import Staged
from sccnf.laplace.gaussian import Gaussian
from sccnf.samplers.modes import Modes
from sccnf.samplers.reparameterisations import Chart, FlowNoise, NonCentred, Whitened, moments
from sccnf.samplers.target import Target, is_hierarchical
from sccnf.samplers.weights import effective_size, resample, temper

MOST_DENSE = 48  # dimensions; beyond, covariances are diagonal in each chart
_MOST_MODES = 128
_HELPERS = 6  # components that start at good draws, to follow curved ridges
_WIDE_DEGREES = 1.5
_DEFENSIVE_SHARE = 0.15  # is dealt out evenly, so that no component dies
_MOST_ROUNDS, _GOOD_EFFICIENCY = 12, 0.6

Charted = list[tuple[Tensor, Tensor]]  # some draws' coordinates in each chart, and log |du/dx|


@dataclass(frozen=True)
class Components:
    """The components in one chart: ``mean`` is (sets, components, dimensions, 1) and ``root`` the Cholesky
    factor of each scale matrix, or a column for a diagonal one. The first is wide and heavy-tailed."""

    chart: Chart
    mean: Tensor
    root: Tensor

    def __getitem__(self, sets: Tensor) -> "Components":
        return Components(self.chart[sets], self.mean[sets], self.root[sets])

    @property
    def is_dense(self) -> bool:
        return self.root.shape[-1] > 1

    @cached_property
    def degrees(self) -> Tensor:
        degrees = self.mean.new_full((self.mean.shape[1], 1), 8.0 + self.mean.shape[2])
        degrees[0] = _WIDE_DEGREES
        return degrees

    @cached_property
    def _inverse_root(self) -> Tensor:
        identity = torch.eye(self.root.shape[-1], dtype=self.root.dtype, device=self.root.device)
        return torch.linalg.solve_triangular(self.root, identity, upper=False) if self.is_dense else 1 / self.root

    def log_densities(self, x: Tensor) -> Tensor:
        """From (dimensions, draws, sets) to (sets, components, draws)."""
        by_set, size, degrees = x.permute(2, 0, 1).contiguous(), len(x), self.degrees
        if self.is_dense:  # one product for all components
            origins = (self._inverse_root @ self.mean).flatten(1, 2)
            standard = torch.baddbmm(origins, self._inverse_root.flatten(1, 2), by_set, beta=-1).unflatten(
                1, (-1, size)
            )
        else:
            standard = (by_set[:, None] - self.mean) * self._inverse_root
        distances = (standard * standard).sum(2)
        diagonal = self.root.diagonal(0, -2, -1) if self.is_dense else self.root[..., 0]
        constant = ((degrees + size) / 2).lgamma() - (degrees / 2).lgamma() - size / 2 * (degrees * math.pi).log()
        return constant - diagonal.log().sum(-1, keepdim=True) - (degrees + size) / 2 * log1p(distances / degrees)

    def draw(self, chosen: Tensor) -> Tensor:
        """From the ``chosen`` components, (sets, draws)."""
        half = (self.degrees[:, 0] / 2).float()[chosen]
        noise = torch.randn(self.mean.shape[2], *half.shape, device=chosen.device)
        noise = (noise * (half / torch._standard_gamma(half)).sqrt()).double()

        def of_chosen(values: Tensor) -> Tensor:
            """From (sets, components, dimensions) to (dimensions, sets, draws)."""
            return values.permute(2, 0, 1).contiguous().gather(2, chosen.expand(values.shape[2], -1, -1))

        x = of_chosen(self.mean[..., 0])
        if not self.is_dense:
            x.addcmul_(of_chosen(self.root[..., 0]), noise)
        for k in range(len(x) if self.is_dense else 0):
            x[k:].addcmul_(of_chosen(self.root[..., k:, k]), noise[k])
        return x.mT.contiguous()

    def refitted(self, x: Tensor, shares: Tensor) -> "Components":
        """``shares`` is (sets, components, draws). A component with few draws of its own mostly stays put."""
        shares = (shares / shares.sum(-1, keepdim=True)).nan_to_num(0)
        count, size = effective_size(shares.movedim(-1, 0))[..., None, None], len(x)
        mean, covariance = moments(x.permute(2, 0, 1), shares, self.is_dense)
        trust = count / (count + 4 + size * (2 if self.is_dense else 4))
        trust[:, 0] = 0
        covariance = torch.lerp(self.root @ self.root.mT if self.is_dense else self.root.square(), covariance, trust)
        root = _root(covariance)
        usable = (root.isfinite().all((-2, -1), keepdim=True)) & mean.isfinite().all(-2, keepdim=True)
        mean = torch.lerp(self.mean, mean, (count / (count + 2 + size * (not self.is_dense))) * (trust > 0))
        return replace(self, mean=torch.where(usable, mean, self.mean), root=torch.where(usable, root, self.root))


def _root(covariance: Tensor) -> Tensor:
    if covariance.shape[-1] == 1:
        return covariance.sqrt().masked_fill(covariance <= 0, math.nan)
    root, failed = torch.linalg.cholesky_ex(covariance)
    return root.masked_fill((failed != 0)[..., None, None], math.nan)


@dataclass(frozen=True)
class Mixture:
    """``log_shares`` is (sets, all components), in the order of ``parts``."""

    target: Target
    parts: tuple[Components, ...]
    log_shares: Tensor

    def __getitem__(self, sets: Tensor) -> "Mixture":
        return Mixture(self.target[sets], tuple(part[sets] for part in self.parts), self.log_shares[sets])

    def without_flow(self) -> "Mixture":
        parts = tuple(part for part in self.parts if not isinstance(part.chart, FlowNoise))
        return Mixture(self.target, parts, self.log_shares[:, : sum(x.mean.shape[1] for x in parts)].log_softmax(1))

    @property
    def elements(self) -> int:
        return 2 * self.log_shares.shape[1] * self.target.nodes

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        u = self.sample(stop - start)
        return u, self.log_density(u)

    def sample(self, draws: int) -> Tensor:
        chosen = self.log_shares.exp().multinomial(draws, replacement=True)
        u, first = self.log_shares.new_zeros(()), 0
        for part in self.parts:
            own = (chosen - first).clamp(0, part.mean.shape[1] - 1)
            u = torch.where((chosen >= first).T, part.chart.to_latents(part.draw(own), self.target), u)
            first += part.mean.shape[1]
        return u

    def log_density(self, u: Tensor) -> Tensor:
        return in_pieces(lambda piece: [_log_sum(self.by_component(self.charted(piece))).T], u, self.elements)[0]

    def charted(self, u: Tensor) -> Charted:
        return [part.chart.from_latents(u, self.target) for part in self.parts]

    def by_component(self, charted: Charted) -> Tensor:
        """Each component's part of the density, shaped (sets, components, draws)."""
        pairs = zip(self.parts, charted, strict=True)
        terms = [part.log_densities(x) - log_det.T.contiguous()[:, None] for part, (x, log_det) in pairs]
        return (torch.cat(terms, 1) + self.log_shares[..., None]).nan_to_num(-1e300, -1e300, -1e300)

    def refitted(self, charted: Charted, terms: Tensor, shares: Tensor) -> "Mixture":
        claimed = terms.softmax(1) * shares.nan_to_num(0).T.contiguous()[:, None]
        by_part = claimed.split([part.mean.shape[1] for part in self.parts], 1)
        parts = tuple(part.refitted(x, own) for part, (x, _), own in zip(self.parts, charted, by_part, strict=True))
        totals = claimed.sum(-1) + 0.3 * self.log_shares.exp()
        return Mixture(self.target, parts, _defended(totals))

    def replaced(self, sets: Tensor, others: "Mixture") -> "Mixture":
        parts = tuple(
            replace(own, mean=own.mean.index_copy(0, sets, new.mean), root=own.root.index_copy(0, sets, new.root))
            for own, new in zip(self.parts, others.parts, strict=True)
        )
        return Mixture(self.target, parts, self.log_shares.index_copy(0, sets, others.log_shares))


def _log_sum(terms: Tensor) -> Tensor:
    """Over axis 1. The terms are finite."""
    top = terms.detach().amax(1, keepdim=True)
    return log(exp(terms - top).sum(1)) + top[:, 0]


def _defended(shares: Tensor) -> Tensor:
    shares = shares / shares.sum(1, keepdim=True)
    return ((1 - _DEFENSIVE_SHARE) * shares + _DEFENSIVE_SHARE / shares.shape[1]).log()


def pilot_draws(nodes: int, modes: int) -> int:
    return min(4096, 768 + 64 * nodes) + 64 * min(modes, _MOST_MODES)


def adapt(target: Target, modes: Modes, is_flow_close: bool) -> Mixture:
    """Gaussian at the modes and at the guide. Weights are flattened as far as it takes to have enough draws to fit.

    A flow that is close needs only a correction, which half as many draws show.
    """
    mixture = _at_modes(target, modes)
    draws = pilot_draws(target.nodes, mixture.parts[0].mean.shape[1]) // (1 + is_flow_close)
    active, best = torch.arange(len(target), device=target.data.device), mixture.log_shares.new_zeros(len(target))
    was_settled = torch.zeros_like(best, dtype=torch.bool)
    for turn in range(_MOST_ROUNDS):
        own = mixture[active]
        charted = own.charted(u := own.sample(draws))
        terms = own.by_component(charted)
        log_weights = (own.target.log_joint(u) - _log_sum(terms).T).nan_to_num(-math.inf, -math.inf, -math.inf)
        efficiency = effective_size(log_weights.softmax(0)) / draws
        shares = (log_weights * temper(log_weights, draws / 12)).softmax(0)
        if turn == 0:
            mixture = own = _with_helpers(own, u, shares)
            terms = own.by_component(charted)
        mixture = mixture.replaced(active, own.refitted(charted, terms, shares))
        is_settled = (efficiency > _GOOD_EFFICIENCY) | ((efficiency > 0.15) & (efficiency < 1.1 * best))
        goes_on = ~(is_settled & was_settled)  # one good round may be luck: no draw fell where the fit is thin
        active, best, was_settled = active[goes_on], torch.maximum(best, efficiency)[goes_on], is_settled[goes_on]
        if not len(active):
            break
    return mixture


def _at_modes(target: Target, modes: Modes) -> Mixture:
    context, size, sets = target.context, target.nodes, len(target)
    is_dense = size <= MOST_DENSE
    identity = torch.eye(size, dtype=torch.float64, device=modes.centre.device)
    unit = identity if is_dense else identity.sum(1, keepdim=True)
    masses = modes.log_mass.nan_to_num(neginf=-1e300).softmax(0)
    count = min(_MOST_MODES, int((masses > 1e-7).sum(0).max()))
    anchor = modes.as_anchor(count)
    if modes.log_prob.isfinite().any():
        pattern = context.indices.curvature
        chart = Whitened(
            modes.as_anchor(1).gaussian(pattern), pattern.levels, [*pattern.parents_by_level, pattern.parents]
        )
    else:
        none = torch.zeros(size, 0, dtype=torch.int64, device=identity.device)
        start = Gaussian(context.centre.expand(-1, sets), modes.slopes[:, :0, 0], context.spread.expand(-1, sets))
        chart, count = Whitened(start, (slice(0, size),), [none, none]), 0

    def placed(centres: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
        """Gaussians given by (size, count, sets) and their columns of root covariance, (size, size, count, sets)."""
        x = chart.from_latents(centres, target)[0]
        mean = x.permute(2, 1, 0)[..., None].nan_to_num(0, 0, 0)
        if not is_dense:
            return mean, unit.expand_as(mean)
        columns = (
            chart.from_latents((centres[:, None] + axes).flatten(1, 2), target)[0].view_as(axes) - x[:, None]
        ).permute(3, 2, 0, 1)
        root = _root(columns @ columns.mT)
        return mean, torch.where(root.isfinite().all((-2, -1), keepdim=True), root, unit)

    # The wide component covers the prior; in many dimensions, where that is hopeless, it surrounds the mode.
    if is_dense:
        wide = placed(
            context.centre[:, None].expand(-1, 1, sets),
            (identity * context.spread)[..., None, None].expand(-1, -1, 1, sets),
        )
    else:
        wide = (identity.new_zeros(sets, 1, size, 1), unit.expand(sets, 1, -1, -1))
    found = [wide, (torch.zeros_like(wide[0]), 2 * unit.expand_as(wide[1]))]
    if count:
        axes = identity[:, :1, None, None]
        if is_dense:
            axes = pattern.propagate(
                anchor.factor, identity[..., None] * anchor.factor.variances.sqrt()[:, None]
            ).unflatten(-1, (count, sets))
            axes = _narrowed(target, modes, axes)
        found.append(placed(modes.centre[:, :count], axes))
    parts = [Components(chart, *(torch.cat(tensors, 1) for tensors in zip(*found, strict=True)))]
    shares = [identity.new_full((sets, 2), 0.1), masses[:count].T.sqrt() / masses[:count].sqrt().sum(0)[:, None]]

    others: list[Chart] = [NonCentred()] if is_hierarchical(target.instance) else []
    for other in others + ([FlowNoise()] if isinstance(target.posterior.flow, Staged) else []):
        mean = identity.new_zeros(sets, 3, size, 1)
        mean[:, 2] = other.from_latents(modes.centre[:, :1], target)[0].permute(2, 0, 1).nan_to_num(0, 0, 0)
        parts.append(
            Components(other, mean, unit * identity.new_tensor([1.0, 1.0, 0.6])[:, None, None].expand(sets, -1, -1, -1))
        )
        shares.append(identity.new_tensor([0.05, 0.4, 0.1]).expand(sets, -1))
    return Mixture(target, tuple(parts), _defended(torch.cat(shares, 1)))


def _narrowed(target: Target, modes: Modes, axes: Tensor) -> Tensor:
    """Principal axes, each cut short where a curved ridge leaves it. There the density falls as a fourth power."""
    size, _, count, _ = axes.shape
    spread = target.context.spread[..., None, None]
    left, lengths, _ = torch.linalg.svd((axes / spread).permute(2, 3, 0, 1).nan_to_num(0, 0, 0))
    axes = (left * lengths[..., None, :]).permute(2, 3, 0, 1) * spread
    ends = modes.centre[:, None, :count] + torch.cat([axes, -axes], 1)
    drops = modes.log_prob[:count] - target.log_joint(ends.flatten(1, 2)).view(2, size, count, -1).amax(0)
    return axes * drops.nan_to_num(1, 1, 1).clamp(min=1) ** -0.25


def _with_helpers(mixture: Mixture, u: Tensor, shares: Tensor) -> Mixture:
    """Add components at a few good draws, each shaped like half of the component that claims it."""
    first, *rest = mixture.parts
    if not first.is_dense and mixture.target.nodes > 1:
        return mixture
    x = first.chart.from_latents(u.take_along_dim(resample(shares, _HELPERS)[None], 1), mixture.target)[0].nan_to_num(
        0, 0, 0
    )
    owners = 1 + first.log_densities(x)[:, 1:].argmax(1)
    root = 0.7 * first.root.take_along_dim(owners[..., None, None], 1)
    grown = Components(
        first.chart, torch.cat([first.mean, x.permute(2, 1, 0)[..., None]], 1), torch.cat([first.root, root], 1)
    )
    own, others = mixture.log_shares.exp().tensor_split([first.mean.shape[1]], 1)
    return Mixture(
        mixture.target, (grown, *rest), _defended(torch.cat([own, own.new_full((len(own), _HELPERS), 0.05), others], 1))
    )
