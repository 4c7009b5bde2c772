"""A program as straight-line array instructions, from which ``dependencies`` finds what each element reads.

A statement runs once for all its passes unless it is part of a true recursion, which runs in waves of
independent passes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.frontend.definitions import per_pass
from sccnf.compiler.frontend.program import (
    Apply,
    Assign,
    Body,
    Constant,
    Elements,
    Expr,
    Ints,
    Shape,
    Site,
    Statement,
    Take,
    Variable,
    reads,
)
from sccnf.compiler.frontend.scope import too_many_operations


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """Its result has ``shape``, pass axis first. ``inputs`` are the numbers of earlier instructions."""

    inputs: tuple[int, ...]
    shape: Shape


@dataclass(frozen=True, eq=False, slots=True)
class Load(Instruction):
    """A constant."""


@dataclass(frozen=True, eq=False, slots=True)
class Gather(Instruction):
    """Pick from the inputs' elements, laid end to end. No ``index`` means all of them, in order."""

    index: Ints | None
    input_shapes: tuple[Shape, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Call(Instruction):
    expr: Apply


@dataclass(frozen=True, eq=False, slots=True)
class Realise(Instruction):
    """The value of a site in some of its passes, or all for ``None``. The inputs are what it needs."""

    site: Site
    passes: Ints | None


@dataclass(frozen=True, eq=False, slots=True)
class Passes(Instruction):
    """The passes of one wave, out of a value that was computed for all."""

    passes: Ints


@dataclass(frozen=True, eq=False, slots=True)
class Tape:
    """Each step is an instruction's number, the instruction, and the results that it is the last to read."""

    steps: tuple[tuple[int, Instruction, tuple[int, ...]], ...]
    outputs: dict[Expr, int]


def record(body: Body, needs: Callable[[Site], tuple[Expr, ...]], outputs: Sequence[Expr]) -> Tape:
    """The instructions that compute ``outputs``, and no others."""
    recorder = _Recorder(body, needs)
    for group in recorder.groups():
        recorder.run_group(group)
    numbers = {expr: recorder.evaluate(expr) for expr in outputs}
    live, steps = set(numbers.values()), []
    for number in reversed(range(len(recorder.instructions))):
        if number in live:
            spent = tuple(set(recorder.instructions[number].inputs) - live)
            steps.append((number, recorder.instructions[number], spent))
            live.update(spent)
    return Tape(tuple(reversed(steps)), numbers)


@dataclass(frozen=True, slots=True)
class _Wave:
    """Passes of one statement that do not read each other, and the instructions that their expressions have."""

    statement: int
    passes: Ints
    results: dict[Expr, int]


class _Recorder:
    def __init__(self, body: Body, needs: Callable[[Site], tuple[Expr, ...]]) -> None:
        self.body = body
        self.needed = [needs(s) if isinstance(s, Site) else s.operands() for s in body.statements]
        self.instructions: list[Instruction] = []
        self.results: dict[Expr, int] = {}
        self.carried: dict[Expr, bool] = {}
        self.positions: dict[Elements, Ints] = {}
        # For each element of each variable: its statement and pass, then its instruction and place in it.
        self.writers: dict[Variable, Ints] = {}
        self.places: dict[Variable, Ints] = {}
        for number, statement in enumerate(body.statements):
            variable, positions = statement.target.variable, self._positions(statement.target)
            if variable not in self.writers:
                self.writers[variable], self.places[variable] = np.zeros((2, 2, variable.size), np.int64)
            self.writers[variable][0, positions] = number
            self.writers[variable][1, positions] = per_pass(np.arange(len(positions)), positions)
        self.sources = [{w for read in reads(*needed) for w in self._writers(read)} for needed in self.needed]

    def groups(self) -> list[list[int]]:
        """Statements that need each other form one group; groups come in an order that can run."""
        if all(max(sources, default=-1) <= number for number, sources in enumerate(self.sources)):
            return [[number] for number in range(len(self.sources))]
        import networkx as nx  # slow to load, and few programs come this far

        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(range(len(self.sources)))
        graph.add_edges_from((source, number) for number, found in enumerate(self.sources) for source in found)
        condensed = nx.condensation(graph)
        members = {node: sorted(condensed.nodes[node]["members"]) for node in condensed}
        return [members[node] for node in nx.lexicographical_topological_sort(condensed, lambda n: members[n][0])]

    def run_group(self, group: list[int]) -> None:
        if len(group) == 1 and group[0] not in self.sources[group[0]]:
            self._run(group[0], None)
            return
        self.carried, members, waves = {}, set(group), []
        for number, depths in self._depths(group).items():
            for expr in self.needed[number]:
                self._find_carried(expr, members)
            order = np.argsort(depths, kind="stable")
            levels, starts = np.unique(depths[order], return_index=True)
            pieces = np.split(order, starts[1:])
            waves += [(level, _Wave(number, x, {})) for level, x in zip(levels.tolist(), pieces, strict=True)]
        for _, wave in sorted(waves, key=lambda pair: pair[0]):
            self._run(wave.statement, wave)

    def evaluate(self, expr: Expr, wave: _Wave | None = None) -> int:
        results = self.results if wave is None else wave.results
        if expr not in results:
            is_hoisted = wave is not None and not self.carried[expr]
            results[expr] = self._hoist(expr, wave) if wave and is_hoisted else self._compute(expr, wave)
        return results[expr]

    def _positions(self, elements: Elements) -> Ints:
        if elements not in self.positions:
            self.positions[elements] = elements.positions()
        return self.positions[elements]

    def _writers(self, read: Elements) -> set[int]:
        writers = self.writers[read.variable][0, self._positions(read)].ravel()
        return {int(writers[0])} if (writers == writers[0]).all() else set(writers.tolist())

    def _find_carried(self, expr: Expr, group: set[int]) -> bool:
        """Note whether an expression and its parts depend on the recursion."""
        if expr not in self.carried:
            operands = expr.operands if isinstance(expr, Take | Apply) else ()
            found = [self._find_carried(operand, group) for operand in operands]
            self.carried[expr] = any(found) or (
                isinstance(expr, Elements) and not group.isdisjoint(self._writers(expr))
            )
        return self.carried[expr]

    def _depths(self, group: list[int]) -> dict[int, Ints]:
        """For each pass of each statement, the longest chain of passes in the group that leads to it."""
        moments = self.body.moments
        starts = np.zeros(len(moments) + 1, np.int64)
        starts[np.array(group) + 1] = [len(moments[number]) for number in group]
        starts = np.cumsum(starts)
        edges = []
        for number in group:
            for read in reads(*self.needed[number]):
                statements, passes = self.writers[read.variable][:, self._positions(read)]
                own = per_pass(np.arange(len(moments[number])), passes)
                columns = np.broadcast_arrays(moments[number][own], starts[number] + own, starts[statements] + passes)
                inside = np.broadcast_to(np.isin(statements, group), columns[0].shape)
                edges.append(np.stack([column[inside] for column in columns]))
        in_time = np.concatenate(edges, axis=1)
        depths = [0] * starts[-1]
        for reader, source in zip(*in_time[1:, np.argsort(in_time[0], kind="stable")].tolist(), strict=True):
            depths[reader] = max(depths[reader], depths[source] + 1)
        if max(depths) > limits.OPERATIONS:
            raise too_many_operations(self.body.statements[group[0]].span)
        return {number: np.array(depths[starts[number] : starts[number + 1]]) for number in group}

    def _run(self, number: int, wave: _Wave | None) -> None:
        statement: Statement = self.body.statements[number]
        positions = self._positions(statement.target)
        positions = positions if wave is None else positions[wave.passes]
        inputs = tuple(self.evaluate(expr, wave) for expr in self.needed[number])
        if isinstance(statement, Assign):
            result = inputs[0]
        else:
            result = self._add(Realise(inputs, positions.shape, statement, None if wave is None else wave.passes))
        shape = self.instructions[result].shape
        places = self.places[statement.target.variable]
        places[0, positions], places[1, positions] = result, np.arange(math.prod(shape)).reshape(shape)
        if len(self.instructions) > limits.OPERATIONS:
            raise too_many_operations(statement.span)

    def _add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def _hoist(self, expr: Expr, wave: _Wave) -> int:
        """What a recursion does not carry is computed once for all passes, and dealt out to the waves."""
        everything = self.evaluate(expr)
        shape = self.instructions[everything].shape
        if shape[0] == 1:
            return everything
        return self._add(Passes((everything,), (len(wave.passes), *shape[1:]), wave.passes))

    def _compute(self, expr: Expr, wave: _Wave | None) -> int:
        def in_wave(index: Ints) -> Ints:
            return index if wave is None or len(index) == 1 else index[wave.passes]

        if isinstance(expr, Constant):
            return self._add(Load((), expr.value.shape))
        if isinstance(expr, Elements):
            results, index = self.places[expr.variable][:, in_wave(self._positions(expr))]
            if results.size == 1 or (results == results.flat[0]).all():
                return self._gather([int(results.flat[0])], index)
            sources, which = np.unique(results, return_inverse=True)
            starts = np.cumsum([0, *(math.prod(self.instructions[source].shape) for source in sources)])
            return self._gather(sources.tolist(), starts[which.reshape(index.shape)] + index)

        inputs = [self.evaluate(operand, wave) for operand in expr.operands]
        passes = [self.instructions[source].shape[0] for source in inputs]
        if isinstance(expr, Apply):
            return self._add(Call(tuple(inputs), (max(passes), *expr.shape), expr))
        index, counts = in_wave(expr.index), np.array(passes)
        if max(passes) > 1:
            sizes = np.array([math.prod(operand.shape) for operand in expr.operands])
            which = np.searchsorted(np.cumsum(sizes), index, side="right")
            moved = np.cumsum(sizes * (counts - 1)) - sizes * (counts - 1)
            index = index + moved[which] + per_pass(np.arange(max(passes)), index) * (sizes * (counts > 1))[which]
        return self._gather(inputs, index)

    def _gather(self, inputs: Sequence[int], index: Ints) -> int:
        shapes = tuple(self.instructions[source].shape for source in inputs)
        in_order = index.size == sum(map(math.prod, shapes)) and (index.ravel() == np.arange(index.size)).all()
        if in_order and shapes == (index.shape,):
            return inputs[0]
        return self._add(Gather(tuple(inputs), index.shape, None if in_order else index, shapes))
