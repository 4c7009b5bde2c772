"""Exact derivatives of the IR, as more IR.

Each step is first made to keep its partial derivatives, which turns the program into a sparse linear map
(Griewank and Walther 2008). Tangents apply that map, and gradients its transpose. Since writes add up and
the order of steps is found afterwards, neither has to know of recursions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import rules
from sccnf.compiler.ir.arrays import (
    Array,
    Buffer,
    Const,
    Loop,
    Op,
    Operand,
    Read,
    Step,
    lift,
    reached_from,
    steps_behind,
    zeros,
)
from sccnf.compiler.ir.matrices import Call
from sccnf.compiler.ir.repeat import Repeat

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class _Link:
    """The ``target`` moves by the sum of each partial derivative times the move of its source. All broadcast."""

    target: Read
    terms: list[tuple[Array, Read]]


class Linearisation:
    """The derivatives of some ``outputs`` by some ``inputs``, each of which must be all of a buffer, in order."""

    def __init__(self, outputs: Sequence[Array], inputs: Sequence[Read]) -> None:
        self._inputs = inputs
        self._outputs = {x: x.as_read() for x in outputs}
        steps = steps_behind(list(self._outputs.values()))
        edges = [edge for step in steps for edge in _smooth_edges(step)]
        self._moving = reached_from([x.buffer for x in inputs], edges)
        self._moving &= reached_from([x.buffer for x in self._outputs.values()], [edge[::-1] for edge in edges])
        self._links: list[_Link] = []
        self._calls: list[Call] = []
        sources = {x.buffer for x in inputs}
        for step in steps:
            if not any(x.buffer in self._moving and x.buffer not in sources for x in step.targets()):
                continue
            if isinstance(step, Loop):
                self._links += _linearise_loop(step, self._moving)
            elif isinstance(step, Repeat):
                self._links += _linearise_repeat(step, self._moving)
            elif isinstance(step, Call):
                self._calls.append(step)

    def tangents(self, directions: Sequence[Operand]) -> dict[Array, Array]:
        """How each output that depends on the inputs moves, as (directions, *shape).

        ``directions`` has the moves of each input, shaped in the same way. Constant zeros in them cost nothing.
        """
        count, reach = len(lift(directions[0])), self._reach(directions)
        moves = {buffer: Buffer(count * buffer.size) for buffer in self._moving}

        def move(x: Read, axes: int, chosen: Sequence[int] = range(count)) -> Read:
            first = np.array(chosen, np.int64).reshape(-1, *[1] * axes) * x.buffer.size
            return Read(moves[x.buffer], first + x.cells, x.offset, x.span)

        for x, direction in zip(self._inputs, directions, strict=True):
            if x.buffer in moves:
                move(x, x.ndim).add(direction)
        for link in self._links:
            axes = max(link.target.ndim, *(x.ndim for term in link.terms for x in term))
            alike: dict[tuple[bool, ...], list[int]] = {}  # the directions that move the same sources
            for direction, flags in enumerate(zip(*(reach.of(x).tolist() for _, x in link.terms), strict=True)):
                alike.setdefault(flags, []).append(direction)
            for flags, chosen in alike.items():
                terms = [fn.times(partial, move(x, axes, chosen)) for partial, x in compress(link.terms, flags)]
                if terms:
                    move(link.target, axes, chosen).add(sum(terms[1:], terms[0]))
        for call in self._calls:
            for k, operand in enumerate(call.operands):
                if operand.buffer in moves and (chosen := np.flatnonzero(reach.of(operand)).tolist()):
                    change = rules.push_forward(call.name, k, call.result, call.operands, move(operand, 3, chosen))
                    move(call.result, 3, chosen).add(change)
        return {x: move(read, read.ndim) for x, read in self._outputs.items() if read.buffer in moves}

    def moved_by(self, directions: Sequence[Operand]) -> dict[Array, Flags]:
        """For each of the ``tangents``, the directions in which it may differ from 0."""
        reach = self._reach(directions)
        return {x: reach.of(read) for x, read in self._outputs.items() if read.buffer in self._moving}

    def _reach(self, directions: Sequence[Operand]) -> "_Reach":
        edges = [(source, link.target.buffer) for link in self._links for _, source in link.terms]
        edges += [(x, call.result.buffer) for call in self._calls for x in call.operands]
        return _Reach({x.buffer: lift(own) for x, own in zip(self._inputs, directions, strict=True)}, edges)

    def gradients(self, weights: Mapping[Array, Operand]) -> list[Array]:
        """The gradient by each input of the weighted sum of some outputs."""
        adjoints = {buffer: Buffer(buffer.size) for buffer in (*self._moving, *(x.buffer for x in self._inputs))}

        def adjoint(x: Read) -> Read:
            return Read(adjoints[x.buffer], x.cells, x.offset, x.span)

        for output, weight in weights.items():
            if self._outputs[output].buffer in adjoints:
                adjoint(self._outputs[output]).add(weight)
        for link in self._links:
            shapes = [x.shape for term in link.terms for x in term]
            loop = Loop(np.broadcast_shapes(link.target.shape, *shapes))
            for partial, source in link.terms:
                loop.write(adjoint(source), fn.times(partial, adjoint(link.target)))
        for call in self._calls:
            for k, operand in enumerate(call.operands):
                if operand.buffer in self._moving:
                    adjoint(operand).add(
                        rules.pull_back(call.name, k, call.result, call.operands, adjoint(call.result))
                    )
        return [adjoint(x) for x in self._inputs]


class _Reach:
    """Which directions move a read: cell by cell in an input, and elsewhere for a whole buffer."""

    def __init__(self, directions: Mapping[Buffer, Array], edges: Sequence[tuple[Read, Buffer]]) -> None:
        self._count = len(next(iter(directions.values())))
        self._by_cell = {
            x: own.value.reshape(self._count, -1) != 0 for x, own in directions.items() if isinstance(own, Const)
        }
        self._whole = {x: np.ones(self._count, bool) for x in directions}
        following: dict[Buffer, list[tuple[Read, Buffer]]] = {}
        for source, target in edges:
            following.setdefault(source.buffer, []).append((source, target))
        pending = list(directions)
        while pending:
            for source, target in following.get(pending.pop(), []):
                moved = self.of(source)
                if target not in self._whole or (moved > self._whole[target]).any():
                    self._whole[target] = moved | self._whole.get(target, False)
                    pending.append(target)

    def of(self, x: Read) -> Flags:
        if x.buffer in self._by_cell and x.offset is None:
            return self._by_cell[x.buffer][:, np.unique(x.cells)].any(1)
        return self._whole.get(x.buffer, np.zeros(self._count, bool))


def _smooth_operands(loop: Loop, node: Array) -> list[tuple[int, Array]]:
    """The operands through which a derivative passes, with their places."""
    if not isinstance(node, Op) or node.name in rules.FLAT:
        return []
    return [(k, x) for k, x in enumerate(loop.operands(node)) if rules.PARTIALS[node.name][k] is not None]


def _smooth_sources(loop: Loop, value: Array) -> dict[Array, set[Buffer]]:
    """For each part of a value, the buffers that it is a smooth function of."""
    sources: dict[Array, set[Buffer]] = {}
    for node in loop.nodes([value]):
        sources[node] = {node.buffer} if isinstance(node, Read) else set()
        for _, operand in _smooth_operands(loop, node):
            sources[node] |= sources[operand]
    return sources


def _smooth_edges(step: Step) -> list[tuple[Buffer, Buffer]]:
    if isinstance(step, Loop):
        return [
            (source, target.buffer)
            for target, value in step.writes
            for source in _smooth_sources(step, value)[step.resolve(value)]
        ]
    reads, targets = step.reads(), step.targets()
    if isinstance(step, Repeat):
        steering = len(step.state) - step.smooth
        reads, targets = reads[steering:], targets[steering:]
    return [(read.buffer, target.buffer) for read in reads for target in targets]


def _linearise_loop(loop: Loop, moving: set[Buffer]) -> list[_Link]:
    """One reverse sweep of each formula. The loop itself then writes the partial derivatives, from its own terms."""
    links = []
    for target, value in list(loop.writes):
        if target.buffer not in moving:
            continue
        sources = _smooth_sources(loop, value)
        slopes: dict[Array, Array] = {loop.resolve(value): lift(1.0)}
        terms: list[tuple[Array, Read]] = []
        for node in reversed(sources):
            if node not in slopes or sources[node].isdisjoint(moving):
                continue
            if isinstance(node, Read):
                terms.append((_kept(loop, slopes[node]), node))
            for k, operand in _smooth_operands(loop, node):
                if not sources[operand].isdisjoint(moving):
                    assert isinstance(node, Op)
                    rule = rules.PARTIALS[node.name][k]
                    assert rule is not None
                    slope = fn.times(slopes[node], rule(node, *loop.operands(node)))
                    slopes[operand] = slopes[operand] + slope if operand in slopes else slope
        if terms:
            cells = np.broadcast_to(target.cells, loop.shape)
            links.append(_Link(Read(target.buffer, cells, target.offset, target.span), terms))
    return links


def _kept(loop: Loop, partial: Array) -> Array:
    if not isinstance(partial, Op) or partial.storage is not None or partial.size < np.prod(loop.shape):
        return partial.stored()
    kept = zeros(partial.shape)
    loop.write(kept, partial)
    return kept


def _linearise_repeat(step: Repeat, moving: set[Buffer]) -> list[_Link]:
    """The repetition carries the derivatives of its state by each element of its moving operands."""
    count, own, steering = len(step.state[0]), len(step.state), len(step.state) - step.smooth
    operands = [*step.state[steering:], *step.fixed]
    sizes = [x.size // count if x.buffer in moving else 0 for x in operands]
    identity = np.split(np.eye(sum(sizes)), np.cumsum(sizes[:-1]), 1)
    seeds = [
        columns.reshape(-1, *x.shape[1:]) if size else np.zeros((sum(sizes), *x.shape[1:]))
        for x, size, columns in zip(operands[: step.smooth], sizes, identity, strict=False)
    ]
    fixed_seeds = {
        k: identity[step.smooth + k].reshape(-1, *x.shape[1:])
        for k, x in enumerate(step.fixed)
        if sizes[step.smooth + k]
    }
    update = step.update

    def update_with_tangents(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        new = [lift(x).broadcast_to(old.shape) for x, old in zip(update(state[:own], fixed), state, strict=False)]
        inputs = [x.as_read() for x in (*state[steering:own], *(fixed[k] for k in fixed_seeds))]
        tangents = Linearisation(new[steering:], inputs).tangents([*state[own:], *fixed_seeds.values()])
        return [*new, *(tangents.get(x, 0.0) for x in new[steering:])]

    jacobians = [zeros((count, *seed.shape)) for seed in seeds]
    for seed, jacobian in zip(seeds, jacobians, strict=True):
        step.state.append(Const(seed).as_read().rearranged(lambda x: np.broadcast_to(x, (count, *x.shape))))
        step.results.append(jacobian)
        jacobian.buffer.writers.append(step)
    step.update = update_with_tangents
    step.smooth += len(jacobians)  # so that these can be differentiated in turn

    links, starts = [], np.cumsum([0, *sizes])
    for result, jacobian in zip(step.results[steering:own], jacobians, strict=True):
        target, partials = result.reshape(count, 1, -1).as_read(), jacobian.reshape(count, sum(sizes), -1)
        for operand, start, size in zip(operands, starts, sizes, strict=False):
            if size and result.buffer in moving:
                source = operand.reshape(count, size, 1).as_read()
                links.append(_Link(target, [(partials[:, start : start + size], source)]))
    return links
