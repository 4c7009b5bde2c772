"""When one graph serves every grouping of a model's rows, so that the labels can be read with the data.

That is so if labels only choose which latents an observation reads, one label for each factor. The latents then
depend on each other in the same way whatever the grouping, since every group has at least one row.
"""

from dataclasses import dataclass, replace

import numpy as np

from sccnf.compiler.analysis.graph import Graph, build_graph
from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.frontend.program import Assign, Constant, Ints, Site


@dataclass(frozen=True)
class Labelling:
    """The labels of a grouping, as numbers from 0 that follow a data set's other data.

    Attributes:
        example: The labels for which the graph was built.
        rows: For each site that reads labels, the one that each of its factors reads.
        twins: For each such site and each group, a factor that has that label in the example. A factor with that
            label in any other grouping reads the same latents.
    """

    name: str
    example: Ints
    rows: dict[Site, Ints]
    twins: dict[Site, Ints]


def find_labelling(inverse: Inverse) -> Labelling | None:
    """``None`` unless the program was checked without labels, and its graph holds for all of them."""
    graph, program = inverse.graph, inverse.graph.program
    if not program.labels_only_index or inverse.hidden or inverse.barren:
        return None
    ((name, grouping),) = program.groupings.items()
    cut, row_of = _without_labelled_reads(graph)
    labelling = Labelling(name, grouping.groups, {}, {})
    for site in program.body.sites:
        parents = np.broadcast_to(cut.data_parents[site], site.factors)
        read = [{row_of[k] for k in found if k in row_of} for found in parents]
        if not any(read):
            continue
        other_data = [sum(k not in row_of for k in found) for found in parents]
        all_data = [len(found) for found in np.broadcast_to(graph.data_parents[site], site.factors)]
        is_plain = site.role == "observed" and other_data == all_data and len(set(cut.latent_parents[site])) == 1
        if not is_plain or any(len(found) != 1 for found in read):
            return None
        rows = np.array([found.pop() for found in read])
        groups, twins = np.unique(grouping.groups[rows], return_index=True)
        scopes = np.broadcast_to(graph.scopes(site), site.factors)
        covers_all = len(groups) == program.sizes[grouping.size] and len(set(rows.tolist())) == len(grouping.groups)
        if not covers_all or (scopes != scopes[twins[grouping.groups[rows]]]).any():
            return None
        labelling.rows[site], labelling.twins[site] = rows, twins
    return labelling


def _without_labelled_reads(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """The graph in which each value that a label chooses is an input instead, and the label's row for each of these."""
    body, statements, rows = graph.program.body, [], {}
    for statement in body.statements:
        if isinstance(statement, Assign) and statement.by_label is not None:
            index = statement.by_label.operands[1]
            assert isinstance(index, Constant)
            statement = Site("input", statement.target, None, statement.span)
            rows[statement] = np.broadcast_to(index.value, statement.shape).astype(np.int64)
        statements.append(statement)
    cut = build_graph(replace(graph.program, body=replace(body, statements=tuple(statements))))
    row_of: dict[int, int] = {}
    for site, own in rows.items():
        row_of |= zip(cut.data.of(site).ravel().tolist(), own.ravel().tolist(), strict=True)
    return cut, row_of
