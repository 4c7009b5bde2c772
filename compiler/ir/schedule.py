"""An order in which steps can run. Only a true recursion is cut into waves of items that do not read each other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from sccnf.compiler.frontend.program import Ints, Shape
from sccnf.compiler.ir.arrays import Buffer, Loop, Read, Step


@dataclass(frozen=True)
class Schedule:
    """``runs`` lists a step and the range of its items; a step in ``orders`` has its items renumbered so first."""

    runs: list[tuple[Step, int, int]]
    orders: dict[Step, Ints]


def item_count(step: Step) -> int:
    return math.prod(step.shape) if isinstance(step, Loop) else len(step.targets()[0])


def spread_over(table: np.ndarray, shape: Shape) -> np.ndarray:
    """One entry for each element of a loop. For small tables this is several times faster than ``broadcast_to``."""
    return (table if table.shape == shape else np.full(shape, table)).reshape(-1)


def cells_by_item(step: Step, x: Read) -> Ints:
    """The cells of a step's array, with its items along the first axis."""
    return spread_over(x.cells, step.shape) if isinstance(step, Loop) else x.cells


def schedule(reads: Mapping[Step, Sequence[Read]]) -> Schedule:
    """Each item comes after all items that write to a cell that it reads."""
    steps = list(reads)
    numbers = {step: k for k, step in enumerate(steps)}
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(steps)))
    for number, step in enumerate(steps):
        for buffer in dict.fromkeys(read.buffer for read in reads[step]):
            graph.add_edges_from((number, numbers[writer]) for writer in buffer.writers)

    found = Schedule([], {})
    for component in nx.strongly_connected_components(graph):  # each comes after those that it reads
        members = [steps[k] for k in sorted(component)]
        if len(members) == 1 and not graph.has_edge(*component, *component):
            found.runs.append((members[0], 0, item_count(members[0])))
            continue
        waves: list[tuple[int, Step, int, int]] = []
        for step, depths in zip(members, _depths(members), strict=True):
            found.orders[step] = np.argsort(depths, kind="stable")
            levels, counts = np.unique(depths, return_counts=True)
            ends = np.cumsum(counts).tolist()
            waves += zip(levels.tolist(), [step] * len(ends), [0, *ends], ends, strict=False)
        found.runs.extend(wave[1:] for wave in sorted(waves, key=lambda wave: wave[0]))
    return found


def _depths(steps: Sequence[Step]) -> list[Ints]:
    """For each item of each step, the longest chain of items that leads to it, by Kahn's algorithm."""
    first_items = np.cumsum([0, *map(item_count, steps)])
    first_cells: dict[Buffer, int] = {}
    vertices = int(first_items[-1])  # the items, and then the cells that they write
    for buffer in dict.fromkeys(target.buffer for step in steps for target in step.targets()):
        first_cells[buffer] = vertices
        vertices += buffer.size

    def touched(step: Step, first_item: int, x: Read) -> Ints:
        cells = (cells_by_item(step, x)[..., None] + np.arange(x.span)).reshape(item_count(step), -1)
        items = np.repeat(first_item + np.arange(len(cells)), cells.shape[1])
        return np.stack([items, first_cells[x.buffer] + cells.ravel()])

    edges = []
    for step, first_item in zip(steps, first_items.tolist(), strict=False):
        edges += [touched(step, first_item, x) for x in step.targets()]
        edges += [touched(step, first_item, x)[::-1] for x in step.reads() if x.buffer in first_cells]
    starts, ends = np.concatenate(edges, 1)
    order = np.argsort(starts, kind="stable")
    following, bounds = ends[order].tolist(), np.searchsorted(starts[order], np.arange(vertices + 1)).tolist()
    counts = np.bincount(ends, minlength=vertices)
    waiting, depths = counts.tolist(), [0] * vertices
    ready = np.flatnonzero(counts == 0).tolist()
    items = int(first_items[-1])
    for vertex in ready:
        depth = depths[vertex] + (vertex < items)
        for other in following[bounds[vertex] : bounds[vertex + 1]]:
            if depth > depths[other]:
                depths[other] = depth
            waiting[other] -= 1
            if not waiting[other]:
                ready.append(other)
    assert len(ready) == vertices, "a cell depends on itself"
    return np.split(np.array(depths[:items]), first_items[1:-1])
