"""Weighted moments and quantiles over draws, as native kernels that need no sorting and no temporary arrays.

``values`` are (elements, draws, sets). The ``weights`` are (draws, sets) or shaped like them, and sum to 1 over the
draws. A draw without weight may hold anything. Results are (elements, sets).
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from sccnf.backends import torch_reductions
from sccnf.backends.native import exponential, grid
from sccnf.backends.native.emit import DOUBLES, Value, Variable, fma, where
from sccnf.backends.native.formulas import at_least, at_most, is_nan
from sccnf.devices import prefers_native_code


class Moments(NamedTuple):
    """With d the distance of a draw from the ``mean``, and w its weight.

    Attributes:
        variance: Σ w d².
        error_of_mean: Σ w² d², the Monte Carlo variance of the mean.
        variance_of_squares: Σ w (d² - variance)².
        error_of_variance: Σ w² (d² - variance)², the Monte Carlo variance of the variance.
    """

    mean: Tensor
    variance: Tensor
    error_of_mean: Tensor
    variance_of_squares: Tensor
    error_of_variance: Tensor


def moments(values: Tensor, weights: Tensor) -> Moments:
    if not prefers_native_code(values.device):
        return Moments(*torch_reductions.moments(values, weights))
    return Moments(*_reduce(_Moments(), values, weights, len(Moments._fields)))


def quantiles(values: Tensor, weights: Tensor, levels: tuple[float, ...]) -> Tensor:
    """For each level along a first axis, the lowest draw at which the cumulative weight reaches it. NaN if any is."""
    if not prefers_native_code(values.device):
        return torch_reductions.quantiles(values, weights, levels)
    return _reduce(_Quantiles(levels), values, weights, len(levels))


def mean_log1p(rates: Tensor, x: Tensor) -> Tensor:
    """The mean over the draws of log(1 + rate x), from ``rates`` (elements, sets) and ``x`` (draws, sets)."""
    if not prefers_native_code(x.device):
        return torch.log1p(rates[:, None] * x).mean(1)
    found = torch.empty_like(rates)
    arrays = {"rates": rates, "x": x[:, None], "found": found}
    grid.run(_MeanLog1p(), grid.Arguments((len(rates), rates.shape[1]), arrays, sizes={"draws": len(x)}))
    return found


def _reduce(program: grid.Program, values: Tensor, weights: Tensor, results: int) -> Tensor:
    elements, _, sets = values.shape
    found = values.new_empty(results, elements, sets, dtype=torch.float64)
    weights = weights[None] if weights.ndim == 2 else weights
    arrays = {"values": _for_teams(values), "weights": _for_teams(weights), "found": found}
    grid.run(program, grid.Arguments((elements, sets), arrays, sizes={"draws": len(arrays["values"])}, has_teams=True))
    return found


def by_draws(x: Tensor) -> Tensor:
    """The same (..., draws, sets) with each data set's draws side by side in memory, where reductions want them."""
    if x.stride(-2) == 1:
        return x
    by_set = x.flatten(0, -2).T.contiguous()  # torch transposes a matrix faster than a batch of them
    return by_set.unflatten(1, x.shape[:-1]).movedim(0, -1)


def _for_teams(x: Tensor) -> Tensor:
    """As (draws, elements, sets), with enough zeros after the draws for a whole team."""
    if added := -x.shape[1] % grid.LARGEST_TEAM:
        x = torch.nn.functional.pad(x, (0, 0, 0, added)).contiguous()
    return by_draws(x.double()).transpose(0, 1)


@contextmanager
def _each_draw(point: grid.Point, without_weight: float, totals: grid.Totals) -> Iterator[tuple[Value, Value]]:
    """A loop that yields each draw's value and weight, and gathers the ``totals``."""
    with point.reducing(point.sizes["draws"], totals) as draw:
        weight = point.load_step("weights", draw)
        yield where(weight > 0, point.load_step("values", draw), without_weight), weight


def _start(point: grid.Point, *numbers: float) -> list[Variable]:
    return [Variable(point.function.constant(DOUBLES, number)) for number in numbers]


@dataclass(frozen=True)
class _Moments:
    def write(self, point: grid.Point) -> None:
        rough, shift, variance, *sums = _start(point, 0, 0, 0, 0, 0, 0)
        with _each_draw(point, 0, {rough: add}) as (x, weight):
            rough.set(fma(weight, x, rough.get()))
        # A second pass mends the rounding of the first, which matters where the spread is tiny beside the mean.
        with _each_draw(point, 0, {shift: add, variance: add}) as (x, weight):
            offset = where(weight > 0, x - rough.get(), 0)
            shift.set(fma(weight, offset, shift.get()))
            variance.set(fma(weight * offset, offset, variance.get()))
        mean, guess = rough.get() + shift.get(), variance.get() - shift.get() * shift.get()
        variance.set(point.function.constant(DOUBLES, 0))
        with _each_draw(point, 0, dict.fromkeys((variance, *sums), add)) as (x, weight):
            offset = where(weight > 0, x - mean, 0)
            square = offset * offset
            weighted, excess = weight * square, weight * (square - guess) * (square - guess)
            terms = (weighted, weight * weighted, excess, weight * excess)
            for total, term in zip((variance, *sums), terms, strict=True):
                total.set(total.get() + term)
        for row, result in enumerate([mean, variance.get(), *(total.get() for total in sums)]):
            point.store(result, "found", row)


@dataclass(frozen=True)
class _MeanLog1p:
    def write(self, point: grid.Point) -> None:
        rate, (total,) = point.load("rates"), _start(point, 0)
        with point.function.loop(0, point.sizes["draws"]) as draw:
            total.set(total.get() + exponential.log1p(rate * point.load_often("x", draw)))
        point.store(total.get() / point.sizes["draws"].to("double"), "found")


@dataclass(frozen=True)
class _Quantiles:
    """By bisection. The ends of the bracket move to the nearest draws, so about log₂(draws) passes are enough."""

    levels: tuple[float, ...]

    def write(self, point: grid.Point) -> None:
        lowest, highest, undefined = _start(point, math.inf, -math.inf, 0)
        with _each_draw(point, math.nan, {lowest: at_most, highest: at_least, undefined: add}) as (x, weight):
            lowest.set(at_most(lowest.get(), x))
            highest.set(at_least(highest.get(), x))
            undefined.set(where(is_nan(x) & (weight > 0), math.nan, undefined.get()))
        for row, level in enumerate(self.levels):
            found = _bisect(point, level, Variable(lowest.get()), Variable(highest.get()))
            point.store(where(lowest.get() <= highest.get(), found + undefined.get(), math.nan), "found", row)


def _bisect(point: grid.Point, level: float, low: Variable, high: Variable) -> Value:
    is_done = Variable(where(low.get() < high.get(), 0, 1))
    with point.function.while_below(is_done, 1):
        middle = low.get() * 0.5 + at_most(high.get(), sys.float_info.max) * 0.5
        pivot = where(middle < high.get(), at_least(middle, low.get()), low.get())
        mass, below, above = _start(point, 0, -math.inf, math.inf)
        with _each_draw(point, math.nan, {mass: add, below: at_least, above: at_most}) as (x, weight):
            is_below = x <= pivot
            mass.set(mass.get() + where(is_below, weight, 0))
            below.set(at_least(below.get(), where(is_below, x, -math.inf)))
            above.set(at_most(above.get(), where(x > pivot, x, math.inf)))
        is_open, is_reached = low.get() < high.get(), mass.get() >= level
        high.set(where(is_open & is_reached, below.get(), high.get()))
        low.set(where(is_open & ~is_reached, above.get(), low.get()))
        is_done.set(where(low.get() < high.get(), 0, 1))
    return low.get()
