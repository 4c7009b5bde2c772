"""The gradient and Fisher information of a model's density, on the sparsity of its inverse.

Nodes that share no factor get one colour and are nudged together, so a single batched run of the program
with one draw for each colour yields every factor's derivatives by finite differences. That needs no
autograd graph, and passes through ODE solvers and branches alike.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.backends.instance import Instance, Term, impossible_if_undefined
from sccnf.compiler.analysis.masks import colour, padded
from sccnf.compiler.frontend.program import Site
from sccnf.devices import add_at
from sccnf.laplace.precision import Pattern

_MOST_PAIRS, _MOST_DEPTH = 4_000_000, 50


@dataclass(frozen=True)
class Layout:
    """The nodes in a site's factors: a row for each factor, or one for all, padded with a spare node."""

    nodes: Tensor
    colours: Tensor
    entries: Tensor


@dataclass(frozen=True)
class Spread:
    """A latent site whose scale depends on other latents: the derivatives of its standardised
    residuals and log scale, then that scale and how far each value is from its location. Each factor has a
    part for each element of its value."""

    layout: Layout
    residual: Tensor
    log_scale: Tensor
    scale: Tensor
    offset: Tensor


@dataclass(frozen=True)
class Local:
    """The density around one point for each data set."""

    log_prob: Tensor
    gradient: Tensor
    precision: Tensor
    spreads: dict[Site, Spread]


class Curvature:
    def __init__(self, instance: Instance) -> None:
        mask, tensor = instance.mask, instance.store.tensor
        if mask.listed_data is not None:  # only a faithful or a full mask holds every factor
            order = range(len(mask))
            mask = replace(
                mask, levels=tuple(slice(k, k + 1) for k in order), parents=tuple(tuple(order[:k][::-1]) for k in order)
            )
        self.instance, self.pattern = instance, Pattern(mask, instance.store)
        colours = colour(mask.parents)
        self.colours = int(colours.max()) + 1
        self._nudged = tensor(colours[:, None] == np.arange(-1, self.colours))[..., None]
        self._layouts = {}
        for site in instance.distributions:
            scopes = [mask.node_of[sorted(scope)] for scope in instance.scopes(site)]
            nodes = padded([scope.tolist() if (scope >= 0).all() else [] for scope in scopes], len(mask))
            if nodes.size:
                shades = np.append(colours, 0)[nodes]
                self._layouts[site] = Layout(tensor(nodes), tensor(shades), tensor(self.pattern.entries(nodes)))
        elements = instance.elements * (1 + self.colours) + sum(x.entries.numel() for x in self._layouts.values())
        # Each level costs a few small operations, so a deep graph wants larger batches. A GPU's already fill it.
        depth = min(1 + len(instance.mask.levels) // 20, _MOST_DEPTH if instance.store.device.type == "cpu" else 1)
        self.sets_at_once = sets_at_once(2 * elements // depth, instance.store.device)

    @staticmethod
    def is_affordable(instance: Instance) -> bool:
        """Curvature needs a density, and memory that grows with the square of each clique."""
        mask = instance.mask
        widths = [len(mask)] * len(mask) if mask.listed_data is not None else list(map(len, mask.parents))
        scopes = [instance.graph.scopes(site) for site in instance.distributions]
        pairs = sum(width**2 for width in widths) + sum(len(x) * max(map(len, x)) ** 2 for x in scopes)
        return instance.program.has_density and len(mask) > 0 and pairs <= _MOST_PAIRS

    @cached_property
    def has_scales(self) -> bool:
        """Whether the scale of some latent's prior is itself latent, as in a funnel. Any point shows that."""
        u, data = (
            self.instance.store.tensor(np.ones((len(x), 1))) for x in (self.instance.mask, self.instance.graph.data)
        )
        return bool(self.at(u, data, u * 1e-3, u).spreads)

    def at(self, u: Tensor, data: Tensor, steps: Tensor, prior_spread: Tensor, prior_power: float = 1.0) -> Local:
        """``u``, the finite-difference ``steps`` and each node's ``prior_spread`` are (nodes, sets)."""
        nudged = u[:, None] + self._nudged * steps[:, None]
        terms, _ = self.instance.terms(nudged, data)
        unused = u.new_zeros(len(self.instance.inverse.hidden), 1, 1)
        coordinates = self.instance.coordinates(nudged, unused)
        inverse_steps = torch.cat([1 / steps, torch.zeros_like(u[:1])])
        log_prob, gradient = torch.zeros_like(u[0]), torch.zeros_like(inverse_steps)
        precision, spreads = self.pattern.zeros(u), {}
        for site, term in terms.items():
            power = power_of(site, prior_power)
            log_prob = log_prob + power * term.log_prob[:, 0].sum(0)
            if (layout := self._layouts.get(site)) is None:
                continue
            derivative = partial(self._derivative, layout, inverse_steps[layout.nodes])
            scores = _change(term.log_prob)[:, None]
            summed = scores.sum(0, keepdim=True) if len(layout.nodes) == 1 else scores
            add_at(gradient, layout.nodes.flatten(), power * derivative(summed).flatten(0, 2))

            own = None if site.is_data or site.is_discrete else self.instance.part(coordinates, site)
            residual, log_scale, proxy = _whitened_changes(site, term, own)
            if residual is None and own is not None:  # a Gaussian as wide as the prior stands for it
                in_spreads = self.instance.part(self.instance.coordinates(nudged / prior_spread[:, None], unused), site)
                residual = _change(in_spreads).reshape(site.factors, -1, self.colours, u.shape[1])
            root = derivative(scores if residual is None else residual)
            information = _outer_products(root)
            if log_scale is not None and term.kernel is not None:
                log_scale = derivative(log_scale)
                information = information + term.kernel.scale_information * _outer_products(log_scale)
                if own is not None and proxy is not None and len(layout.nodes) == site.factors and power == 1:
                    offset = (own - proxy[0])[..., 0, :].reshape(site.factors, -1, u.shape[1])
                    spreads[site] = Spread(layout, root, log_scale, proxy[1][..., :1, :], offset)
            add_at(precision, layout.entries.flatten(), power * information.flatten(0, 2))
        return Local(impossible_if_undefined(log_prob), gradient[:-1], precision, spreads)

    def _derivative(self, layout: Layout, per_step: Tensor, change: Tensor) -> Tensor:
        """From (factors, parts, colours, sets) to (rows of the layout, parts, nodes in the row, sets)."""
        change = change.nan_to_num(0, 0, 0).expand(-1, -1, self.colours, per_step.shape[-1])
        change = change.flatten(0, 1)[None] if len(layout.nodes) == 1 else change
        rows = torch.arange(len(change), device=change.device)[:, None]
        return change.transpose(1, 2)[rows, layout.colours].transpose(1, 2) * per_step[:, None]


def power_of(site: Site, prior_power: float) -> float:
    return 1.0 if site.is_data or site.is_discrete else prior_power


def _change(x: Tensor) -> Tensor:
    """From the first draw, which is not nudged, to each of the others."""
    return x[..., 1:, :] - x[..., :1, :] if x.shape[-2] > 1 else torch.zeros_like(x)


def _outer_products(root: Tensor) -> Tensor:
    """Sum over the parts of (rows, parts, nodes, sets)."""
    if root.shape[1] == 1:
        return root[:, 0, :, None] * root[:, 0, None]
    by_set = root.permute(0, 3, 1, 2).contiguous()
    return (by_set.mT @ by_set).permute(0, 2, 3, 1)


def _whitened_changes(
    site: Site, term: Term, own: Tensor | None
) -> tuple[Tensor | None, Tensor | None, tuple[Tensor, Tensor] | None]:
    """Changes whose squares sum to the Fisher information, as (factors, parts, colours, sets).

    Returns those of the standardised residual and of the log scale, and the Gaussian proxy itself. Without
    one there are none, and the outer product of the scores has to do.
    """
    kernel, batch = term.kernel, site.shape[: len(site.shape) - len(site.event)]

    def by_factor(x: Tensor) -> Tensor:
        x = x.expand(*batch, *x.shape[len(batch) :]).reshape(site.factors, -1, *x.shape[-2:])
        return x if term.counted is None else torch.where(term.counted[:, None], x, 0.0)

    if kernel is None or term.value is None or (own is not None and not kernel.is_plain):
        return None, None, None
    if (proxy := kernel.proxy_at(term.value)) is None:
        root = kernel.information_root()
        return None if root is None else by_factor(_change(root)), None, None
    loc, scale = proxy
    weight = kernel.tail_weight(term.value)
    width = scale[..., :1, :] if weight is None else scale[..., :1, :] * weight[..., :1, :].rsqrt()
    residual = by_factor(_change(-loc if own is None else own - loc) / width)
    if scale.shape[-2] == 1 or not kernel.scale_information:
        return residual, None, None
    return residual, by_factor(_change(scale) / scale[..., :1, :]), proxy
