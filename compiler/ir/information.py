"""The gradient and the Fisher information of a density, on the sparsity of its inverse.

Each distribution stands for a Gaussian with about the same information (``Formulas.proxy``), whose information is
the sum of the squared derivatives of its standardised residual and of its log scale. Nodes that share no factor
have one colour and move together, so one tangent for each colour gives the derivatives of every factor.

A term with discrete latents summed out has no such Gaussian. The outer product of its scores does for many
independent sums, as in a mixture. For a few, as in a change point, that vanishes at the mode: ``by_states`` then
averages the information of each state under the states' posterior, as EM does.
"""

from dataclasses import dataclass, replace

import numpy as np

from sccnf.compiler.analysis.labels import Labelling
from sccnf.compiler.analysis.masks import padded
from sccnf.compiler.frontend.program import Ints, Site
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Operand, Read, lift, zeros
from sccnf.compiler.ir.density import Density, Joint, Term, batch_shape, impossible_if_undefined
from sccnf.compiler.ir.derivatives import Flags, Linearisation
from sccnf.compiler.ir.distributions.continuous import Normal
from sccnf.compiler.ir.matrices import Library, Loops
from sccnf.compiler.ir.sparse import Sparsity

_MOST_PAIRS = 4_000_000  # of nodes that share a factor, each of which takes a place in an index table
_FEW_OBSERVATIONS = 8  # all data sets that are so short may share one density
_TANGENT_ALLOWANCE = 32  # products may be this many times as many, over all colours, as in the density alone


@dataclass(frozen=True)
class Spread:
    """A site whose location and scale depend on latents. Arrays start with (factors, elements of a factor).

    Attributes:
        nodes: Those in each factor, padded with the number of nodes.
        residual, log_scale: The derivatives by those nodes, along a last axis, of the standardised residual and
            of the log scale.
        offset: How far each value is from its location.
    """

    nodes: Ints
    residual: Array
    log_scale: Array
    scale: Array
    offset: Array


@dataclass(frozen=True)
class Local:
    """The density around one point. A node ``is_noise_scale`` if it sets some observation's scale and no location."""

    log_prob: Array
    gradient: Array
    precision: Read
    spreads: dict[Site, Spread]
    is_noise_scale: Flags


@dataclass(frozen=True)
class _Root:
    """The information is that of a Gaussian at ``moved``, whose ``scale`` is stretched by a heavy tail to ``width``."""

    moved: Array
    width: Array
    scale: Array | None = None

    def parts(self, term: Term) -> list[tuple[Array, Array, float]]:
        """Each array whose derivative, over a width, is squared and weighted."""
        if self.scale is None or term.formulas is None:
            return [(self.moved, self.width, 1.0)]
        return [(self.moved, self.width, 1.0), (self.scale, self.scale, term.formulas.scale_information)]


class Information:
    """The index tables of one density's curvature.

    Attributes:
        scopes: The nodes in each site's factors: a row for each factor, or one for all, padded with their number.
    """

    def __init__(self, density: Density, by_states: bool = False) -> None:
        mask, self.by_states = density.mask, by_states
        parents = mask.parents
        if mask.listed_data is not None:  # only a faithful or a full mask holds every factor
            parents = tuple(tuple(reversed(range(node))) for node in range(len(mask)))
        self.sparsity = Sparsity(parents)
        self.colours = int(self.sparsity.colours.max()) + 1
        self.scopes: dict[Site, Ints] = {}
        hidden = set(density.inverse.hidden)
        for site in density.scored:
            latents = [set(x) - hidden for x in density.graph.scopes(site)] if by_states else density.scopes(site)
            scopes = [mask.node_of[sorted(scope)] for scope in latents]
            nodes = padded([scope.tolist() if (scope >= 0).all() else [] for scope in scopes], len(mask))
            if nodes.size:
                self.scopes[site] = nodes

    @staticmethod
    def is_affordable(density: Density) -> bool:
        """Curvature needs a density, and memory that grows with the square of each clique."""
        mask = density.mask
        widths = [len(mask)] * len(mask) if mask.listed_data is not None else list(map(len, mask.parents))
        scopes = [density.graph.scopes(site) for site in density.scored]
        pairs = sum(width**2 for width in widths) + sum(len(x) * max(map(len, x)) ** 2 for x in scopes)
        return density.program.has_density and len(mask) > 0 and pairs <= _MOST_PAIRS

    def at(
        self,
        density: Density,
        u: Read,
        data: Array,
        prior_spread: Array,
        prior_power: Operand = 1.0,
        sees_residuals: bool = False,
        spreads_noise: bool = False,
    ) -> Local:
        """``u`` must be all of a buffer. The continuous latents' priors are raised to the ``prior_power``.

        A latent without a proxy counts as a Gaussian of its ``prior_spread``. If it ``sees_residuals``, a Normal
        observation's information on its log scale is the observed 2 r², and not the expected 2. If it
        ``spreads_noise``, observations that the latents could fit exactly have a ``Spread`` too.
        """
        algebra = density.numerics.algebra
        if isinstance(algebra, Loops):
            most = algebra.most_products * min(_TANGENT_ALLOWANCE, self.colours) // self.colours
            density = density.using(replace(density.numerics, algebra=replace(algebra, most_products=most)))
        if self.by_states and not density.is_pinned:
            joint, summed, chances = density.by_states(u, data)
        else:
            joint = summed = density.joint(u, data)
            chances = {}
        roots = {site: _root(density, site, joint.terms[site], u, prior_spread) for site in self.scopes}
        log_prob = tempered(summed, prior_power).stored()
        moving = [x for root in roots.values() for x in (root.moved, root.scale) if x is not None]
        linear = Linearisation([log_prob, *moving], [u])
        directions = [self.sparsity.colours == np.arange(self.colours)[:, None]]
        tangents, moved_by = linear.tangents(directions), linear.moved_by(directions)

        precision, spreads, labels = self.sparsity.zeros(), {}, density.labels_of(data)
        moves_location, moves_scale = np.zeros((2, self.sparsity.size + 1), bool)
        for site, root in roots.items():
            term, power = joint.terms[site], 1.0 if site.is_data or site.is_discrete else prior_power
            derivatives = []
            for x, width, weight in root.parts(term):
                if x not in tangents:
                    continue
                if sees_residuals and site.is_data and x is root.scale and isinstance(term.formulas, Normal):
                    assert term.value is not None
                    width = width / abs(term.formulas.standard(term.value))
                if site.is_data:
                    nodes, moves = self.scopes[site], moves_location if x is root.moved else moves_scale
                    moves[nodes[np.append(moved_by[x][self.sparsity.colours], False)[nodes]]] = True
                by_colour = self._standardised(site, term, tangents[x], moved_by[x], width, chances.get(site))
                if density.labelling is not None and labels is not None and site in density.labelling.rows:
                    self._add_by_label(precision, site, by_colour, power * weight, density.labelling, labels)
                else:
                    derivatives.append(self._by_node(site, by_colour))
                    self._add_products(density, precision, site, derivatives[-1], moved_by[x], power * weight)
            has_spread = term.coordinates is not None or (spreads_noise and self._may_fit_exactly(site))
            has_scale = len(derivatives) == 2 and has_spread and not self.by_states
            if has_scale and len(self.scopes[site]) == site.factors:
                assert root.scale is not None
                scale, offset = by_factor(site, root.scale, root.moved), by_factor(site, root.moved)
                spreads[site] = Spread(self.scopes[site], derivatives[0], derivatives[1], scale, offset)
        (gradient,) = linear.gradients({log_prob: 1.0})
        return Local(
            log_prob, fn.finite_or(gradient, 0).stored(), precision, spreads, (moves_scale & ~moves_location)[:-1]
        )

    def _may_fit_exactly(self, site: Site) -> bool:
        """Whether a site's observations have latents of their own, or are hardly more than the latents."""
        scopes = self.scopes[site]
        return site.is_data and (site.factors <= max(_FEW_OBSERVATIONS, scopes.shape[1]) or (scopes != scopes[0]).any())

    def _standardised(
        self, site: Site, term: Term, tangent: Array, is_moved: Flags, width: Array, chances: Array | None
    ) -> Array:
        """From (colours, states, *site.shape) to (colours, factors, all else), in units of the ``width``.

        ``chances`` are those of the states, (states, factors), if there are several.
        """
        own_axes = tangent.ndim - 2 - len(batch_shape(site))
        counted = term.counted[(..., *[None] * own_axes)] if term.counted.ndim else term.counted
        scaled = fn.finite_or(tangent[is_moved] * fn.where(counted, 1 / width, 0).stored(), 0)
        by_colour = zeros((self.colours, *scaled.shape[1:]))
        by_colour[is_moved].add(scaled)
        full = np.broadcast_shapes(by_colour.shape, (1, 1, *batch_shape(site), *[1] * own_axes))
        if chances is None or full[1] == 1:
            return by_colour.broadcast_to(full).reshape(self.colours, site.factors, -1)
        by_state = by_colour.broadcast_to(full).reshape(self.colours, full[1], site.factors, -1)
        return (by_state * fn.sqrt(chances).stored()[..., None]).moveaxis(1, 2).reshape(self.colours, site.factors, -1)

    def _by_node(self, site: Site, by_colour: Array) -> Array:
        """Shaped (rows of the scopes, all else in a row, nodes in the row)."""
        scopes = self.scopes[site]
        colours, rows = np.append(self.sparsity.colours, 0)[scopes], np.arange(len(scopes))[:, None]
        return by_colour.reshape(self.colours, len(scopes), -1)[colours, rows].transposed()

    def _add_by_label(
        self, precision: Read, site: Site, by_colour: Array, weight: Operand, labelling: Labelling, labels: Array
    ) -> None:
        """A factor's nodes follow from its label, so its products are first added up by label and colours."""
        scopes = np.broadcast_to(self.scopes[site], (site.factors, self.scopes[site].shape[1]))[labelling.twins[site]]
        groups, first, second = _pairs_in(scopes, self.sparsity.size)
        colours = np.append(self.sparsity.colours, 0)[scopes]
        pairs, which = np.unique([colours[groups, first], colours[groups, second]], axis=1, return_inverse=True)
        sums = zeros((pairs.shape[1], len(scopes)))
        in_range = fn.where((labels >= 0) & (labels < len(scopes)), labels, 0)  # an idle lane holds NaN
        own = fn.at_offset(sums[:, None, None], in_range[labelling.rows[site]][:, None])
        own.add(by_colour[pairs[0]] * by_colour[pairs[1]])
        entries = self.sparsity.entries(scopes[groups, first], scopes[groups, second])
        precision[entries].add(weight * sums[which.ravel(), groups])

    def _add_products(
        self, density: Density, precision: Read, site: Site, root: Array, is_moved: Flags, weight: Operand
    ) -> None:
        scopes = self.scopes[site]
        is_used = np.append(is_moved[self.sparsity.colours], False)[scopes]
        rows, first, second = _pairs_in(np.where(is_used, scopes, self.sparsity.size), self.sparsity.size)
        algebra = density.numerics.algebra
        if isinstance(algebra, Library) and root.shape[1] > 1 and is_moved.sum() > 1:
            sums = algebra.matmul(root.transposed(), root)[rows, first, second]
        else:
            if isinstance(algebra, Loops):
                algebra.check_size((len(scopes),), root.shape[1], root.shape[2], root.shape[2] // self.colours)
            by_part = root.moveaxis(1, 0)
            sums = (by_part[:, rows, first] * by_part[:, rows, second]).sum(0)
        precision[self.sparsity.entries(scopes[rows, first], scopes[rows, second])].add(weight * sums)


def _pairs_in(scopes: Ints, nodes: int) -> tuple[Ints, ...]:
    """Each row with each two of its places that hold nodes, the later node first."""
    return np.nonzero((scopes[:, :, None] >= scopes[:, None]) & (scopes[:, :, None] < nodes))


def tempered(joint: Joint, prior_power: Operand) -> Array:
    """The log density with the continuous latents' priors raised to a power; -inf where it cannot be computed."""
    priors = [x.log_prob for site, x in joint.terms.items() if not site.is_data and not site.is_discrete]
    others = [x.log_prob for site, x in joint.terms.items() if site.is_data or site.is_discrete]
    return impossible_if_undefined(prior_power * fn.total(priors) + fn.total(others))


def by_factor(site: Site, x: Array, like: Array | None = None) -> Array:
    """As (factors, elements of a factor), after broadcasting against the site's factors and ``like``."""
    batch, shape = (1, *batch_shape(site)), np.broadcast_shapes(x.shape, () if like is None else like.shape)
    return x.broadcast_to(batch + shape[len(batch) :]).reshape(site.factors, -1)


def _root(density: Density, site: Site, term: Term, u: Array, prior_spread: Array) -> _Root:
    formulas, value, own = term.formulas, term.value, term.coordinates
    if formulas is not None and value is not None and (own is None or formulas.is_plain):
        proxy = formulas.proxy_at(value)
        if proxy is not None:
            loc, scale = proxy
            moved = (loc if own is None else own - loc).stored()
            width = scale / fn.sqrt(formulas.tail_weight(value))
            return _Root(moved, width, scale.stored() if formulas.scale_information else None)
        information_root = formulas.information_root()
        if information_root is not None:
            return _Root(information_root.stored(), lift(1))
    if not site.is_data and not site.is_discrete:
        return _Root(density.coordinates_of(u / prior_spread, site), lift(1))
    return _Root(term.log_prob.stored(), lift(1))  # the outer product of the scores has to do
