"""Fisher scoring, written in the IR so that a whole climb is one call of a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.frontend.program import Site
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Operand, lift, zeros
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.information import Information, Local, by_factor, tempered
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.repeat import repeat
from sccnf.compiler.ir.sparse import Factor
from sccnf.laplace.curvature import information_of

_CLOSE_ENOUGH = 0.01  # squared distance to the optimum, in posterior standard deviations
_ON_THE_RIDGE = 0.2  # the same for a profile, whose heights need only be right to a tenth of a nat
_OVERLAP = 0.7  # Gaussians with this sd, one step apart, add up to a density that is flat to 1e-4
_LONGEST_STEP = 2.0  # in prior spreads
_LEAST_TRUST = 1e-12
_RIDGE = 1e-6  # of the prior's precision, so that the information is never singular
_LEAST_SQUARE = 0.02  # of standardised residuals; below it the prior, and not the data, is what lowers a scale
_LARGEST_PRIOR_SHARE = 0.999


@dataclass(frozen=True)
class Scored:
    """The quadratic approximation at one point.

    Attributes:
        is_usable: Whether the density is positive there, and its factor finite.
        gradient: Of the objective that ``score`` describes.
        direction: The step to the approximation's maximum.
        leverages: For each site of ``local.spreads``, the posterior variance of each standardised residual.
    """

    local: Local
    factor: Factor
    is_usable: Array
    gradient: Array
    direction: Array
    leverages: dict[Site, Array]


def score(
    density: Density, information: Information, u: Array, data: Array, spread: Array, power: Array, for_search: bool
) -> Scored:
    """``spread`` is that of each node's prior, and the continuous priors are raised to the ``power``.

    The joint mode of a hierarchy has its scales at 0. So, as in EM, each scale sees its group's residuals with
    their posterior variance added. A search treats a noise scale likewise, where the data could be fitted exactly.
    """
    sparsity = information.sparsity
    local = information.at(density, u.as_read(), data, spread, power, spreads_noise=for_search)
    sparsity.rows(local.precision)[:, 0].add(_RIDGE * power / fn.square(spread))
    factor = sparsity.factorise(local.precision)
    is_finite = fn.all_of(factor.variances > 0) & fn.all_of(fn.isfinite(factor.slopes), (0, 1))

    gradient, leverages = fn.concatenate([local.gradient, lift(np.zeros(1))]).in_buffer(), {}
    covariance = sparsity.covariance(factor)
    for site, own in local.spreads.items():
        exists = own.nodes < sparsity.size
        rows, first, second = np.nonzero(exists[:, :, None] & exists[:, None])
        near = covariance[sparsity.entries(own.nodes[rows, first], own.nodes[rows, second])]
        variances = zeros(own.residual.shape[:2])
        variances[rows].add(near[:, None] * own.residual[rows, :, first] * own.residual[rows, :, second])
        leverages[site] = (fn.clip(variances, 0, 1) * power.equals(1)).stored()
        gradient[own.nodes[:, None]].add(leverages[site][..., None] * own.log_scale)
    direction = sparsity.solve(factor, gradient[:-1])
    is_usable = (fn.isfinite(local.log_prob) & is_finite).stored()
    return Scored(local, factor, is_usable, gradient[:-1], direction, leverages)


def _with_true_scale_steps(here: Scored, direction: Array) -> Array:
    """The step with each noise scale's part mended, since a quadratic in log σ is poor far from the mode.

    If the residuals are r standard deviations in size, scoring takes the step δ = (r² - 1) / 2, and the best is
    log r. Nor should σ rise for the part of the residuals that the other nodes' step is about to remove.
    """
    is_scale = here.local.is_noise_scale.astype(float)
    if not is_scale.any():
        return direction
    excess = (fn.maximum(here.gradient, 0) * is_scale).sum().stored()
    removed = fn.maximum((direction * here.gradient * (1 - is_scale)).sum(), 0)
    left = fn.where(excess > removed, 1 - removed / excess, 0).stored()
    step = fn.where(direction > 0, left * direction, direction).stored()
    return fn.where(
        is_scale, fn.minimum(step, 0.5 * fn.log(fn.maximum(1 + 2 * step, _LEAST_SQUARE))), direction
    ).stored()


def climb(density: Density, given: Arrays, for_search: bool = False) -> Arrays:
    """From `u`, take at most `iterations` steps. Returns the end's `centre`, `log_prob`, `variances` and `slopes`, and
    whether the climb `is_unfinished`.

    Each step is the best of three: a full one, a shorter one, and a cautious one that shrinks until it gains.
    A search's cautious step is Levenberg and Marquardt's, which falls into a thin, curved valley at once.
    Where the density is never positive, the prior's spread remains.
    """
    information = information_of(density, for_search)

    def step(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        _going, steps_left, trust, u, *_ = state
        data, spread, power = fixed
        here = score(density, information, u, data, spread, power, for_search)
        decrement = (here.direction * here.gradient).sum()
        going = (
            here.is_usable
            & (decrement > _CLOSE_ENOUGH)
            & (trust > (_LEAST_TRUST**2 if for_search else _LEAST_TRUST))
            & (steps_left > 0)
        ).stored()

        limit, direction = _LONGEST_STEP * spread, here.direction
        cautious = direction * (0.2 * trust / fn.maximum(fn.amax(abs(direction) / limit), 1))
        if for_search:
            direction = _with_true_scale_steps(here, direction)
            damped = here.local.precision.in_buffer()
            information.sparsity.rows(damped)[:, 0].add(1 / (trust * fn.square(spread)))
            cautious = information.sparsity.solve(information.sparsity.factorise(damped), here.gradient)
        best, highest = u, lift(0)
        for move in (direction, fn.clip(0.55 * direction, -limit, limit), cautious):
            candidate = (u + move).stored()
            gain = _gain(density, here, candidate, data, power).stored()
            best, highest = fn.where(going & (gain > highest), candidate, best), fn.maximum(gain, highest)
        trust = fn.where((gain if for_search else highest) > 0, fn.minimum(4 * trust, 1), 0.1 * trust)
        variances = fn.where(here.is_usable, here.factor.variances, fn.square(spread))
        slopes = fn.where(here.is_usable, here.factor.slopes, 0)
        # A point whose curvature overflows may be very high, but its volume is nothing.
        log_prob = fn.where(here.is_usable, here.local.log_prob, -math.inf) if for_search else here.local.log_prob
        return [going, steps_left - 1, trust, best, log_prob, variances, slopes]

    parents = information.sparsity.parents
    state: list[Operand] = [
        1.0,
        given["iterations"],
        1.0,
        given["u"],
        0.0,
        np.zeros(len(parents)),
        np.zeros(parents.shape),
    ]
    found = repeat(step, state, [given["data"], given["spread"], given["power"]])
    ends = dict(zip(("centre", "log_prob", "variances", "slopes"), found[3:], strict=True))
    return ends | {"is_unfinished": found[1] < 0}


def climb_in_state(density: Density, given: Arrays) -> Arrays:
    """A search's ``climb`` with the `discrete` latents held at these values."""
    data = fn.concatenate([given["data"], given["discrete"]])
    return climb(density.pinned(), {**given, "data": data}, for_search=True)


def correct(density: Density, given: Arrays) -> Arrays:
    """Climb from `u` for a few `iterations`, with the one node that `held` marks kept still.

    Returns the end's `centre` and `log_prob`; the `gain` on the way to the ridge, and what is still `expected`; the
    held node's `log_marginal` density and `sd` by Laplace's approximation; the ridge's `tangent`; and the `variances`
    and `slopes` of the Gaussian there that reaches along the ridge as far as a `step` of that node.
    """
    sparsity, held = information_of(density, for_search=True).sparsity, given["held"]
    _, _, gain, centre, expected, log_prob, volume, column, precision = _corrected(density, given, False)
    variance, precision = (column * held).sum(), precision.in_buffer()
    sparsity.rows(precision)[:, 0].add(held * (1 / fn.square(_OVERLAP * given["step"]) - 1 / variance))
    factor = sparsity.factorise(precision)
    is_usable = fn.all_of(fn.isfinite(factor.variances) & (factor.variances > 0))
    return {
        "centre": centre,
        "log_prob": log_prob,
        "gain": gain,
        "expected": expected,
        "log_marginal": fn.where(is_usable, log_prob + volume, -math.inf),
        "sd": fn.sqrt(variance),
        "tangent": column / variance,
        "variances": factor.variances,
        "slopes": factor.slopes,
    }


def _corrected(density: Density, given: Arrays, ends_with_a_step: bool) -> list[Array]:
    """The last state of the climb with one node held."""
    information = information_of(density, for_search=True)
    sparsity = information.sparsity

    def step(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        _going, steps_left, gained, u, *_ = state
        data, spread, held = fixed
        here = score(density, information, u, data, spread, lift(1), for_search=True)
        column = sparsity.solve(here.factor, held)
        direction = here.direction - column * ((here.direction * held).sum() / (column * held).sum())
        direction = fn.where(held, 0, direction).stored()
        decrement = (direction * here.gradient).sum().stored()
        going = (here.is_usable & (decrement > _ON_THE_RIDGE) & (steps_left > 0)).stored()
        best, highest, direction = u, lift(0), _with_true_scale_steps(here, direction)
        for share in (1.0, 0.3):
            candidate = (u + share * direction).stored()
            gain = _gain(density, here, candidate, data, lift(1)).stored()
            best, highest = fn.where(going & (gain > highest), candidate, best), fn.maximum(gain, highest)
        going = (going & (highest > 0)).stored()
        volume = 0.5 * (fn.log(here.factor.variances).sum() - fn.log((column * held).sum()))
        log_prob = fn.where(here.is_usable, here.local.log_prob, -math.inf)
        gained = gained + fn.where(going, highest, 0)
        if ends_with_a_step:
            going, log_prob = going & (steps_left > 1), log_prob + fn.where(going, highest, 0)
        return [going, steps_left - 1, gained, best, 0.5 * decrement, log_prob, volume, column, here.local.precision]

    held, vector, matrix = given["held"], np.zeros(sparsity.size), np.zeros(sparsity.zeros().shape)
    state: list[Operand] = [1.0, given["iterations"], 0.0, given["u"], 0.0, 0.0, 0.0, vector, matrix]
    return repeat(step, state, [given["data"], given["spread"], held])


def adapt_others(density: Density, given: Arrays) -> Arrays:
    """The `centre` and `log_prob` after ``correct``'s steps, without its look at the curvature there."""
    _, _, _, centre, _, log_prob, *_ = _corrected(density, given, ends_with_a_step=True)
    return {"centre": centre, "log_prob": log_prob}


def _gain(density: Density, here: Scored, candidate: Array, data: Array, power: Array) -> Array:
    """In the objective whose gradient ``score`` follows."""
    joint, losses = density.joint(candidate, data), []
    for site, leverage in here.leverages.items():
        term = joint.terms[site]
        assert term.formulas is not None and term.value is not None
        proxy = term.formulas.proxy_at(term.value)
        assert proxy is not None
        ratio = here.local.spreads[site].scale / by_factor(site, proxy[1], term.value)
        losses.append(0.5 * fn.times(leverage, fn.square(ratio) - 1))
    return impossible_if_undefined(tempered(joint, power) - here.local.log_prob - fn.total(losses))


def funnels(density: Density, given: Arrays) -> Arrays:
    """For each node that is drawn after its prior's parents, how that prior follows them near the `centre`.

    Returns the prior's `share` of the node's precision, given its `scale`; and along a second axis, for the prior's
    mean and for the change of its log scale, the `offsets` and the `slopes` on the parents.
    """
    information = information_of(density)
    sparsity, centre, scale = information.sparsity, given["centre"], given["scale"]
    local = information.at(density, centre.as_read(), given["data"], scale)
    residuals, log_scales, offsets = sparsity.zeros(), sparsity.zeros(), zeros(centre.shape)
    for site, spread in local.spreads.items():
        own = density.mask.node_of[density.graph.latents.of(site)]
        for part, node in enumerate(own.T):  # a factor's later elements do not bear on its earlier ones
            is_read = (spread.nodes < sparsity.size) & ~(spread.nodes[..., None] == own[:, None, part + 1 :]).any(-1)
            is_last = (np.where(is_read, spread.nodes, -1).max(1) == node) & (node >= 0)
            rows, places = np.nonzero(is_last[:, None] & (spread.nodes <= node[:, None]))
            entries = sparsity.entries(node[rows], spread.nodes[rows, places])
            residuals[entries].add(spread.residual[rows, part, places])
            log_scales[entries].add(spread.log_scale[rows, part, places])
            offsets[node[is_last]].add(spread.offset[is_last, part])
    own_slope, on_parents = sparsity.rows(residuals)[:, 0], sparsity.rows(residuals)[:, 1:]
    slopes = fn.finite_or(fn.stack([-on_parents / own_slope[:, None], sparsity.rows(log_scales)[:, 1:]], 1), 0).stored()
    at_centre = fn.finite_or(fn.stack([centre - offsets, 0.0], 1), 0)
    parents = fn.concatenate([centre, lift(np.zeros(1))])[sparsity.parents]
    share = fn.minimum(fn.finite_or(fn.square(own_slope * scale), 0), _LARGEST_PRIOR_SHARE)
    return {"share": share, "offsets": at_centre - (slopes * parents[:, None]).sum(), "slopes": slopes}
