"""Answering data sets for the check, and keeping only what it needs of each answer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.runtime import Runtime
from sccnf.batch import answerer as run
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.sizes import largest_shape
from sccnf.data.binding import Binder, DataSets, Group
from sccnf.data.designs import Designs
from sccnf.data.samples import take
from sccnf.diagnostics.calibration import ranks
from sccnf.files.table import Array
from sccnf.guide.training import Trained
from sccnf.results.answers import Answers
from sccnf.results.shapes import Shapes

DRAWS = 400
_MOST_DESIGNS = 8
_NUMBERS_AT_ONCE = 16_000_000


@dataclass(frozen=True)
class Simulations:
    """Simulated data sets, with the values that generated them.

    ``u`` has the true unconstrained latents for each of the table's groups. ``truth`` has latents and reports,
    padded with NaN.
    """

    table: DataSets
    u: list[Tensor]
    truth: dict[str, Array]


@dataclass(frozen=True)
class Trials:
    """The summary's columns; and for each name, arrays that start with the data sets and are NaN where unanswered.

    Attributes:
        quantiles: The 5%, 50% and 95% points, on a last axis.
        draw: One draw from each answer.
        ranks: Of the truth, where it is known.
    """

    columns: dict[str, Array]
    quantiles: dict[str, Array]
    draw: dict[str, Array]
    ranks: dict[str, Array]


def simulate(designs: Designs, count: int, rng: np.random.Generator) -> Simulations:
    """Up to ``count`` finite simulations over a few designs, in random order."""
    runtime, parts = designs.runtime, defaultdict(list)
    for share in np.array_split(np.arange(count), min(count, _MOST_DESIGNS if designs.ranges or designs.groups else 1)):
        signature, group = designs.choose()
        parts[signature].append(designs.simulate(signature, group, len(share)))
    total = sum(int(is_finite.sum()) for found in parts.values() for _, is_finite in found)
    shapes = result_shapes(runtime, list(parts))
    truth, order = {name: np.full((total, *shape), np.nan) for name, shape in shapes.items()}, rng.permutation(total)
    groups, nodes = [], []
    for signature, found in parts.items():
        data = torch.cat([simulation.data[:, is_finite] for simulation, is_finite in found], 1)
        rows, order = np.split(order, [data.shape[1]])
        if len(rows):
            groups.append(Group(signature, rows, data, {}, True))
            nodes.append(torch.cat([simulation.u[..., is_finite] for simulation, is_finite in found], -1))
            for name in runtime.example.results:
                _place(truth[name], rows, torch.cat([x.values[name][kept] for x, kept in found]).cpu().numpy())
    return Simulations(DataSets([str(row) for row in range(total)], groups, {}), nodes, truth)


def result_shapes(runtime: Runtime, signatures: list[ShapeSignature]) -> dict[str, tuple[int, ...]]:
    """For each latent and report, a shape that holds it at all the signatures."""
    programs = [runtime.at(signature).program for signature in signatures]
    return {name: largest_shape([x.variables[name].shape for x in programs]) for name in runtime.example.results}


@dataclass(frozen=True)
class Answerer:
    """Answers a table, raw or checked, and keeps each answer's quantiles, one draw and the ranks of the truth."""

    trained: Trained
    binder: Binder
    seed: int
    rng: np.random.Generator

    def __call__(self, table: DataSets, raw: bool, truth: Mapping[str, Array] | None = None) -> Trials:
        count, shapes = len(table.ids), result_shapes(self.binder.runtime, [group.signature for group in table.groups])

        def blank(*more: int) -> dict[str, Array]:
            return {name: np.full((count, *shape, *more), np.nan) for name, shape in shapes.items()}

        trials, columns = Trials({}, blank(3), blank(), blank()), defaultdict(list)
        for rows, answers in self._in_chunks(table, raw, sum(map(math.prod, shapes.values()))):
            for name, column in {**answers.text, **answers.numbers}.items():
                columns[name].append(column)
            for name, draws in answers.draws.items():
                _place(trials.quantiles[name], rows, answers.estimates[name][..., -3:])
                _place(trials.draw[name], rows, draws[:, 0])
                if truth is not None:
                    own = truth[name][corner(rows, draws.shape[2:])]
                    _place(trials.ranks[name], rows, ranks(own, draws, self.rng))
        return replace(trials, columns={name: np.concatenate(parts) for name, parts in columns.items()})

    def _in_chunks(self, table: DataSets, raw: bool, size: int) -> Iterator[tuple[Array, Answers]]:
        request = run.Request(ess=DRAWS, raw=raw, keep_draws=True, seed=self.seed)
        chunks = min(len(table.ids), math.ceil(len(table.ids) * DRAWS * max(1, size) / _NUMBERS_AT_ONCE))
        for rows in np.array_split(np.arange(len(table.ids)), chunks):
            shard = take(table, rows)
            answer = run.Answerer(self.trained, Shapes.of(self.binder, shard.groups), request)
            yield rows, answer(shard)


def corner(rows: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The index of some rows' own elements in an array that is padded to a larger shape."""
    return (rows, *map(slice, shape))


def _place(padded: Array, rows: Array, values: Array) -> None:
    padded[corner(rows, values.shape[1:])] = values
