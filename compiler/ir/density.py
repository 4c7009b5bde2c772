"""The joint density of a model, assembled in this one place for every use and every back end.

Two flat layouts are shared by all. ``data`` has the elements of inputs and observations, with NaN where blank,
and then any labels that are read at run time. ``u`` has the *nodes*: the unconstrained coordinates of the
latents that the flow draws, in the mask's order.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sccnf.compiler.analysis.labels import find_labelling
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.frontend.program import Assign, Shape, Site, Variable, reads, whole
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Const, lift
from sccnf.compiler.ir.constraints import Constraint
from sccnf.compiler.ir.derivatives import Linearisation
from sccnf.compiler.ir.distributions import bind, constraint_of
from sccnf.compiler.ir.distributions.base import Formulas
from sccnf.compiler.ir.enumeration import Enumeration
from sccnf.compiler.ir.lowering import Evaluation, Numerics
from sccnf.compiler.ir.random import Random

_IN_PLACE_OF_A_BLANK = 1.0  # lies in most supports, so that no NaN reaches a gradient


@dataclass(frozen=True)
class Term:
    """One site's part of the density, with an entry for each factor.

    Attributes:
        log_prob: NaN where the model is undefined, and 0 for a factor that is not ``counted``.
        formulas, value: The distribution and what it is evaluated at; ``None`` once discrete latents are summed out.
        coordinates: Of a continuous latent whose term is their density rather than that of its value.
    """

    log_prob: Array
    counted: Array = field(default_factory=lambda: lift(1))
    formulas: Formulas | None = None
    value: Array | None = None
    coordinates: Array | None = None


@dataclass(frozen=True)
class Joint:
    """The density at one point, site by site."""

    terms: dict[Site, Term]
    evaluation: Evaluation

    def log_prob(self) -> Array:
        """The total: -inf where the model is undefined, and NaN where an ODE could not be solved."""
        total = impossible_if_undefined(fn.total([term.log_prob for term in self.terms.values()]))
        return fn.where(fn.total(self.evaluation.unsolved), math.nan, total) if self.evaluation.unsolved else total


class Density:
    """A model at one shape signature.

    Attributes:
        barren: For each site that has any, which factors have no observed descendant. They drop out of the
            density, and are drawn from their priors afterwards.
        scored: The sites that have a term.
        is_pinned: The discrete latents are not summed out, but have the values that follow the ``data``.
    """

    def __init__(self, mask: Mask) -> None:
        self.mask, self.inverse, self.graph = mask, mask.inverse, mask.inverse.graph
        self.program, self.numerics = self.graph.program, Numerics()
        self.body, self.sites = self.program.body, self.program.body.sites
        hidden = list(self.inverse.hidden)
        self.enumeration = Enumeration(self.inverse) if hidden and self.program.has_density else None
        self.labelling, self.is_pinned = find_labelling(self.inverse), False
        self.data_size = len(self.graph.data) + (0 if self.labelling is None else len(self.labelling.example))

        # Where each latent is found among the nodes, then the discrete latents, then one zero.
        self._places = mask.node_of[:-1].copy()
        self._places[hidden] = len(mask) + np.arange(len(hidden))
        is_barren = self._places < 0
        self._places[is_barren] = len(mask) + len(hidden)
        by_factor = {site: is_barren[self.graph.latents.of(site)[:, 0]] for site in self.graph.latents.sites}
        self.barren = {site: flags for site, flags in by_factor.items() if flags.any()}
        self.scored = [site for site in self.sites if has_term(site) and not self.is_all_barren(site)]

    def using(self, numerics: Numerics) -> "Density":
        other = copy.copy(self)
        other.numerics = numerics
        return other

    def pinned(self) -> "Density":
        other = copy.copy(self)
        other.is_pinned = True
        return other

    def is_all_barren(self, site: Site) -> bool:
        return site in self.barren and bool(self.barren[site].all())

    def barren_factors(self, site: Site) -> Array:
        """``barren`` in the shape of the site's terms."""
        return lift(self.barren[site].reshape(batch_shape(site))) if site in self.barren else lift(0)

    def scopes(self, site: Site) -> Sequence[Iterable[int]]:
        """The latents in each factor of a site's term, or in all of them."""
        return self.enumeration.scopes(site) if self.enumeration else self.graph.scopes(site).tolist()

    # Between the flat layouts and the sites

    def data_of(self, data: Array, site: Site) -> Array:
        return data[self.graph.data.slices[site]].reshape(1, *site.shape)

    def coordinates_of(self, u: Array, site: Site, discrete: Array | None = None) -> Array:
        """A latent site's coordinates, with 0 for barren ones. ``discrete`` is (combinations, discrete latents)."""
        places, nodes = self._places[self.graph.latents.slices[site]], len(self.mask)
        if (places < nodes).all():
            return u[places].reshape(1, *coordinate_shape(site))
        if discrete is None or not site.is_discrete:
            discrete = Const(np.zeros((1, len(self.inverse.hidden))))
        if site.is_discrete:
            chosen = fn.concatenate([discrete, Const(np.zeros((1, 1)))])[:, places - nodes]
        else:
            chosen = fn.concatenate([u, Const(np.zeros(1))])[None, np.minimum(places, nodes)]
        return chosen.reshape(len(chosen), *coordinate_shape(site))

    def nodes_of(self, coordinates: Mapping[Site, Array]) -> Array:
        """The inverse of ``coordinates_of``. Each site's may be anything that broadcasts."""
        parts = [coordinates[site].broadcast_to((1, *coordinate_shape(site))) for site in self.graph.latents.sites]
        return fn.concatenate([Const(np.zeros(0)), *(part.reshape(-1) for part in parts)])[self.mask.latents]

    def arrays(self, evaluation: Evaluation, names: Iterable[str]) -> dict[str, Array]:
        """Whole arrays by name."""
        variables = {name: self.program.variables[name] for name in names}
        return {
            name: evaluation.value(whole(x))[0, 0] if x.size else Const(np.zeros(x.shape))
            for name, x in variables.items()
        }

    # Readings of the program

    def labels_of(self, data: Array) -> Array | None:
        return None if self.labelling is None else data[len(self.graph.data) : self.data_size]

    def evaluate(
        self, realise: Callable[[Site, Evaluation], Array], labels: Array | None, combinations: int = 1
    ) -> Evaluation:
        enumerated = self._read_discrete if combinations > 1 else set()
        return Evaluation(self.body, realise, self.numerics, enumerated, combinations, labels)

    def bind(self, site: Site, evaluation: Evaluation, for_sampling: bool = False) -> tuple[Formulas, Array]:
        """A site's distribution, and which of its factors have a parameter out of range."""
        assert site.distribution is not None
        return bind(site.distribution, evaluation.stored_value, self.numerics.algebra, for_sampling)

    def constraint(self, site: Site, evaluation: Evaluation) -> Constraint:
        assert site.distribution is not None
        return constraint_of(site.distribution.support, evaluation.stored_value, self.numerics.algebra)

    def draw(self, site: Site, evaluation: Evaluation, random: Random) -> tuple[Array, Array]:
        """A site's coordinates and value, given its parents. They are NaN if a parameter is out of range."""
        formulas, invalid = self.bind(site, evaluation, for_sampling=True)

        def checked(x: Array) -> Array:
            flags = invalid.reshape(*invalid.shape, *[1] * (x.ndim - invalid.ndim)) if invalid.ndim else invalid
            return fn.where(flags, math.nan, x).stored()

        if site.role != "latent":
            value = checked(formulas.sample(random, (1, *site.shape)))
            return value, value
        u = checked(formulas.sample_unconstrained(random, (1, *site.shape)))
        return u, formulas.constraint.constrain(u)

    # The density

    def term(self, site: Site, evaluation: Evaluation, counted: Array, coordinates: Array | None = None) -> Term:
        """The log density of a site's value, or with ``coordinates``, of those."""
        formulas, invalid = self.bind(site, evaluation)
        value = evaluation.value(site.target)
        if coordinates is None:
            log_prob = formulas.masked_log_prob(value)
        else:
            log_prob = formulas.log_prob_unconstrained(coordinates, value)
        log_prob = fn.where(counted, fn.where(invalid, math.nan, log_prob), 0)
        shape = np.broadcast_shapes(log_prob.shape, (1, *batch_shape(site)))
        return Term(log_prob.broadcast_to(shape), counted, formulas, value, coordinates)

    def given_discrete(self, u: Array, data: Array, discrete: Array | None) -> Joint:
        """The density of the nodes, the data and the ``discrete`` latents, shaped (combinations, latents)."""
        coordinates = {site: self.coordinates_of(u, site, discrete) for site in self.graph.latents.sites}

        def realise(site: Site, evaluation: Evaluation) -> Array:
            if site.is_data:
                return filled(self.data_of(data, site))
            return self.constraint(site, evaluation).constrain(coordinates[site])

        evaluation = self.evaluate(realise, self.labels_of(data), 1 if discrete is None else len(discrete))
        terms = {}
        for site in self.scored:
            if site.is_data:
                terms[site] = self.term(site, evaluation, is_present(self.data_of(data, site), site))
            else:
                own = None if site.is_discrete else coordinates[site]
                terms[site] = self.term(site, evaluation, ~self.barren_factors(site), own)
        return Joint(terms, evaluation)

    def joint(self, u: Array, data: Array) -> Joint:
        """The density of the nodes and the data, with discrete and barren latents summed out."""
        if self.enumeration is None:
            return self.given_discrete(u, data, None)
        if self.is_pinned:
            return self.given_discrete(u, data, data[None, self.data_size :])
        return self._summed(self.enumeration, *self._enumerate(self.enumeration, u, data))

    def by_states(self, u: Array, data: Array) -> tuple[Joint, Joint, dict[Site, Array]]:
        """The density in each combination of discrete states; its ``joint`` sum; and for each site the posterior
        chance of each combination, (combinations, factors), which is the sum's derivative by that term."""
        assert self.enumeration is not None
        full = self.given_discrete(u, data, Const(self.enumeration.values))
        terms = {site: x.log_prob.reshape(-1, site.factors).in_buffer() for site, x in full.terms.items()}
        summed = self._summed(self.enumeration, terms, full.evaluation)
        total = fn.total([term.log_prob for term in summed.terms.values()]).stored()
        chances = Linearisation([total], list(terms.values())).gradients({total: 1.0})
        return full, summed, {site: fn.finite_or(x, 0) for site, x in zip(terms, chances, strict=True)}

    def _summed(self, enumeration: Enumeration, terms: Mapping[Site, Array], evaluation: Evaluation) -> Joint:
        summed = enumeration.marginalise(terms)
        return Joint({site: Term(x.reshape(1, *batch_shape(site))) for site, x in summed.items()}, evaluation)

    def draw_discrete(self, u: Array, data: Array, random: Random) -> Array | None:
        """An exact draw of the discrete latents given the nodes, shaped (1, latents); ``None`` if there are none."""
        if self.enumeration is None:
            return None
        return self.enumeration.draw(self._enumerate(self.enumeration, u, data)[0], random)[None]

    def _enumerate(self, enumeration: Enumeration, u: Array, data: Array) -> tuple[dict[Site, Array], Evaluation]:
        joint = self.given_discrete(u, data, Const(enumeration.values))
        return {site: x.log_prob.reshape(-1, site.factors) for site, x in joint.terms.items()}, joint.evaluation

    @cached_property
    def _read_discrete(self) -> set[Variable]:
        return self.downstream({site.target.variable for site in self.graph.latents.sites if site.is_discrete})

    def downstream(self, sources: set[Variable]) -> set[Variable]:
        """The ``sources`` and the arrays whose values follow from them. A latent's follows from its bounds."""
        needs = []
        for statement in self.body.statements:
            if isinstance(statement, Assign):
                needs.append((statement.target.variable, reads(statement.value)))
            elif not statement.is_data and statement.distribution is not None:
                needs.append((statement.target.variable, reads(*statement.distribution.bounds())))
        found = set(sources)
        while new := {x for x, read in needs if x not in found and any(y.variable in found for y in read)}:
            found |= new
        return found


def has_term(site: Site) -> bool:
    return site.distribution is not None and site.role != "input"


def batch_shape(site: Site) -> Shape:
    """The shape of a site's factors."""
    return site.shape[: len(site.shape) - len(site.event)]


def coordinate_shape(site: Site) -> Shape:
    if site.is_data or site.distribution is None or site.distribution.support.kind in ("real", "integer", "ordered"):
        return site.shape
    event = site.event
    if site.distribution.support.kind == "simplex":
        return (*batch_shape(site), *event[:-1], event[-1] - 1)
    return (*batch_shape(site), *event[:-2], math.comb(event[-1], 2))


def filled(values: Array) -> Array:
    return fn.where(fn.isnan(values), _IN_PLACE_OF_A_BLANK, values)


def is_present(values: Array, site: Site) -> Array:
    """Which factors of an observation are not blank."""
    return ~fn.isnan(values[(..., *[0] * len(site.event))])


def impossible_if_undefined(log_prob: Array) -> Array:
    return fn.where(log_prob < math.inf, log_prob, -math.inf)
