"""What can be asked of a density. Each query maps named arrays, for one draw of one data set, to named arrays.

The usual inputs are `u` and `data`, as in ``density``, and a `seed` that differs between draws. Values in their
own units are keyed by their site, and have its shape.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from sccnf.compiler.frontend.program import Expr, Site
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Const, lift, zeros
from sccnf.compiler.ir.density import Density, filled, has_term, impossible_if_undefined, is_present
from sccnf.compiler.ir.derivatives import Linearisation
from sccnf.compiler.ir.lowering import Evaluation
from sccnf.compiler.ir.random import Random

Arrays = Mapping[Any, Array]


def log_joint(density: Density, given: Arrays) -> Arrays:
    """log p(u, data): -inf where the model is undefined, and NaN where it could not be computed."""
    return {"log_prob": density.joint(given["u"], given["data"]).log_prob()}


def log_joint_and_gradient(density: Density, given: Arrays) -> Arrays:
    """The same with its gradient by ``u``, which is 0 where the density is."""
    log_prob = log_joint(density, given)["log_prob"].stored()
    (gradient,) = Linearisation([log_prob], [given["u"].as_read()]).gradients({log_prob: 1.0})
    return {"log_prob": log_prob, "gradient": gradient}


def terms(density: Density, given: Arrays) -> Arrays:
    """The log density of each factor of each site."""
    return {site: x.log_prob.reshape(-1) for site, x in density.joint(given["u"], given["data"]).terms.items()}


def simulate(density: Density, given: Arrays) -> Arrays:
    """Draw every site that is not given. Returns `u`, `data`, each array by name, and whether each site failed."""
    random, coordinates = Random(given["seed"]), dict[Site, Array]()

    def realise(site: Site, evaluation: Evaluation) -> Array:
        if site in given:
            coordinates[site] = lift(0)
            return given[site][None]
        if site.distribution is None:
            assert site.value is not None
            return evaluation.value(site.value)
        u, value = density.draw(site, evaluation, random)
        coordinates[site] = u if site.role == "latent" else lift(0)
        return value

    labels = None if density.labelling is None else given.get("labels", lift(density.labelling.example))
    evaluation = density.evaluate(realise, labels)
    values = {site: evaluation.value(site.target).reshape(-1) for site in density.sites}
    data = fn.concatenate([Const(np.zeros(0)), *(values[site] for site in density.graph.data.sites)])
    found: dict[Hashable, Array] = {"u": density.nodes_of(coordinates), "data": data}
    if density.labelling is not None and labels is not None:
        found |= {"data": fn.concatenate([data, labels]), ("array", density.labelling.name): labels}
    found |= {("array", name): x for name, x in density.arrays(evaluation, density.program.variables).items()}
    return found | {site: fn.any_of(~fn.isfinite(x)) for site, x in values.items() if site not in given}


def results(density: Density, given: Arrays) -> Arrays:
    """Latents in their own units and reports, by name. Discrete and barren latents are drawn here, exactly."""
    u, data, random = given["u"], given["data"], Random(given["seed"])
    discrete = density.draw_discrete(u, data, random)

    def realise(site: Site, evaluation: Evaluation) -> Array:
        if site.is_data:
            return density.data_of(data, site)
        value = density.constraint(site, evaluation).constrain(density.coordinates_of(u, site, discrete))
        if site not in density.barren:
            return value
        is_barren = density.barren_factors(site)[(..., *[None] * len(site.event))]
        return fn.where(is_barren, density.draw(site, evaluation, random)[1], value)

    evaluation = density.evaluate(realise, density.labels_of(data))
    return _blanked(density, density.arrays(evaluation, density.program.results), data)


def _blanked(density: Density, arrays: Mapping[str, Array], data: Array) -> dict[str, Array]:
    """With NaN in the reports that read a blank, which a comparison would otherwise swallow."""
    found = dict(arrays)
    for name in arrays.keys() & density.graph.report_data.keys():
        sets = density.graph.report_data[name]
        edges = [(place, number) for place, numbers in enumerate(sets.flat) for number in numbers]
        if edges:
            places, numbers = np.array(edges).T
            blanks = zeros((sets.size,))
            blanks[places].add(fn.isnan(data[numbers]))
            found[name] = fn.where(blanks.reshape(*sets.shape), math.nan, arrays[name])
    return found


def at_values(density: Density, given: Arrays, fills_blanks: bool) -> Evaluation:
    """The program at values in their own units. Data that are not given by site come from `data`; the rest is 0."""

    def realise(site: Site, _: Evaluation) -> Array:
        if not site.is_data:
            return given[site][None] if site in given else Const(np.zeros((1, *site.shape)))
        values = _data_in(density, given, site)
        return filled(values) if fills_blanks else values

    return density.evaluate(realise, density.labels_of(given["data"]))


def _data_in(density: Density, given: Arrays, site: Site) -> Array:
    return given[site][None] if site in given else density.data_of(given["data"], site)


def values_of(density: Density, given: Arrays, exprs: tuple[Expr, ...]) -> Arrays:
    """Some expressions, each with its pass axis."""
    evaluation = at_values(density, given, fills_blanks=False)
    return {expr: evaluation.value(expr)[0] for expr in exprs}


def reports(density: Density, given: Arrays, names: tuple[str, ...]) -> Arrays:
    """Some arrays by name, from values in their own units."""
    data = [_data_in(density, given, site).reshape(-1) for site in density.graph.data.sites]
    arrays = density.arrays(at_values(density, given, fills_blanks=False), names)
    return _blanked(density, arrays, fn.concatenate([Const(np.zeros(0)), *data]))


def log_prob_of_sites(density: Density, given: Arrays, sites: tuple[Site, ...]) -> Arrays:
    """The log density of some sites' values in their own units, given the others'."""
    evaluation = at_values(density, given, fills_blanks=True)
    return {"log_prob": fn.total([_own_units(density, given, evaluation, site) for site in sites])}


def _own_units(density: Density, given: Arrays, evaluation: Evaluation, site: Site) -> Array:
    counted = is_present(_data_in(density, given, site), site) if site.is_data else lift(1)
    return impossible_if_undefined(density.term(site, evaluation, counted).log_prob)


def score(density: Density, given: Arrays) -> Arrays:
    """From all latents in their own units: `log_prob`, `u`, `log_jacobian` and `log_barren`.

    The log Jacobian is that of the nodes' values by ``u``, and is infinite outside a support. The last is the prior
    log density of the barren latents. Of a simulator, only the latents have a density.
    """
    evaluation, has_density = at_values(density, given, fills_blanks=True), density.program.has_density
    coordinates: dict[Site, Array] = dict.fromkeys(density.graph.latents.sites, lift(0))
    log_probs, log_jacobians, log_barren = [], [], []
    for site in density.sites:
        if not has_term(site) or not (has_density or site.role == "latent"):
            continue
        log_probs.append(_own_units(density, given, evaluation, site).stored())
        if not site.is_data:
            formulas, x, is_barren = density.bind(site, evaluation)[0], given[site][None], density.barren_factors(site)
            coordinates[site] = formulas.constraint.unconstrain(x).stored()
            is_outside = formulas.sum_event(~formulas.contains(x))
            stretch = fn.where(is_outside, math.inf, formulas.log_jacobian(coordinates[site], x))
            log_jacobians.append(fn.where(is_barren, 0, stretch))
            log_barren.append(fn.where(is_barren, log_probs[-1], 0))
    totals = {"log_prob": log_probs, "log_jacobian": log_jacobians, "log_barren": log_barren}
    return {"u": density.nodes_of(coordinates)} | {name: fn.total(parts) for name, parts in totals.items()}


def draw_prior(density: Density, given: Arrays) -> Arrays:
    """The nodes, given the data that their priors read."""
    random, coordinates = Random(given["seed"]), dict[Site, Array]()

    def realise(site: Site, evaluation: Evaluation) -> Array:
        if site.is_data:
            return filled(density.data_of(given["data"], site))
        coordinates[site], value = density.draw(site, evaluation, random)
        return value

    density.evaluate(realise, density.labels_of(given["data"]))
    return {"u": density.nodes_of(coordinates)}


def centre(density: Density, given: Arrays) -> Arrays:
    """Each node from its `innovations`: its distance to its prior's location, in units of its prior's scale."""
    coordinates: dict[Site, Array] = {}

    def realise(site: Site, evaluation: Evaluation) -> Array:
        if site.is_data:
            return filled(density.data_of(given["data"], site))
        formulas = density.bind(site, evaluation)[0]
        coordinates[site] = formulas.colour(density.coordinates_of(given["innovations"], site)).stored()
        return formulas.constraint.constrain(coordinates[site])

    density.evaluate(realise, density.labels_of(given["data"]))
    return {"u": density.nodes_of(coordinates)}


def uncentre(density: Density, given: Arrays) -> Arrays:
    """The inverse of ``centre``, and log |d u / d innovations|."""
    evaluation = density.given_discrete(given["u"], given["data"], None).evaluation
    innovations, log_scales = dict[Site, Array](), dict[Site, Array]()
    for site in density.graph.latents.sites:
        own = density.coordinates_of(given["u"], site)
        innovations[site], log_scales[site] = density.bind(site, evaluation)[0].whiten(own)
    return {"innovations": density.nodes_of(innovations), "log_det": density.nodes_of(log_scales).sum()}
