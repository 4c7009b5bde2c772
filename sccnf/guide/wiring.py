"""A guide's wiring as a file holds it: which weights belong to which latent, and what each one reads.

Weights mean nothing without their wiring, so it is stored rather than found again by heuristics that a later
release may change. Statements are named by their rank in the source, and elements by their place in a statement.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from sccnf.compiler.analysis.inverse import Elimination, RandomEdges
from sccnf.compiler.analysis.keys import origins, stored_keys
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.analysis.plates import Layout, Pool
from sccnf.compiler.frontend.program import Program, ShapeSignature
from sccnf.errors import SccnfError
from sccnf.files.table import Array


def encode(
    layout: Layout, mask: Mask, reference: ShapeSignature, widest_refresh: int, random_seed: int | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """A header that suits JSON, and integer or boolean tables, for a layout and its ``mask`` at the ``reference``.

    ``random_seed`` is that of a random mask, whose edges are stored too. If the reference has a grouping, the
    order and the edges are left out: they hold for that grouping alone, which is the user's data.
    """
    inverse, graph = mask.inverse, mask.inverse.graph
    rank_of = {origin: rank for rank, origin in enumerate(origins(graph.program))}
    header = {
        "statements": _statement_names(graph.program),
        "widest_refresh": widest_refresh,
        "random_seed": random_seed,
        "columns": [(rank_of[origin], count) for origin, count in layout.columns.items()],
        "pools": [(rank_of[origin], asdict(pool)) for origin, pool in layout.pools.items()],
        "has_messages": layout.has_messages,
        "near_slots": layout.near_slots,
        "shares_globals": layout.shares_globals,
    }
    slots = [
        (family, *role) for family, roles in enumerate(layout.slots) for role in sorted(roles, key=roles.__getitem__)
    ]
    tables = {
        "families": _table([(rank_of[origin], k) for origin, k in layout.families], 2),
        "slots": _table(slots, 3),
        "direct": _table([(rank_of[origin], k) for origin, k in layout.direct], 2),
        "direct_slots": layout.direct_slots.astype(np.int32),
    }
    if not reference.groups:
        keys = stored_keys(graph.latents, graph.program)
        order = [latent for latent in inverse.continuous + inverse.hidden if latent not in graph.noise]
        tables["order"] = _table([keys[latent] for latent in order], 2)
        if random_seed is not None:
            edges = mask.random_edges(random_seed)
            tables |= {"random_parents": edges.parents, "random_data": edges.data}
    return header, tables


def decode_elimination(
    header: Mapping[str, Any], tables: Mapping[str, Array], reference: ShapeSignature
) -> Elimination:
    """How the guide's latents were ordered."""
    if "order" not in tables:
        return Elimination(header["widest_refresh"])
    edges = None
    if "random_parents" in tables:
        edges = RandomEdges(header["random_seed"], tables["random_parents"], tables["random_data"])
    order = tuple((statement, k) for statement, k in tables["order"].tolist())
    return Elimination(header["widest_refresh"], reference, order, edges)


def decode_layout(header: Mapping[str, Any], tables: Mapping[str, Array], program: Program) -> Layout:
    """The layout, given the ``program`` at the reference."""
    if _statement_names(program) != header["statements"]:
        raise SccnfError(
            "this release finds other statements in the guide's model than it was trained on: train it again"
        )
    origin_of = origins(program)
    families = {(origin_of[rank], k): family for family, (rank, k) in enumerate(tables["families"].tolist())}
    slots: list[dict[tuple[int, int], int]] = [{} for _ in families]
    for family, parent_family, nearness in tables["slots"].tolist():
        slots[family][parent_family, nearness] = len(slots[family])
    return Layout(
        columns={origin_of[rank]: count for rank, count in header["columns"]},
        families=families,
        slots=slots,
        pools={origin_of[rank]: Pool(**pool) for rank, pool in header["pools"]},
        direct=tuple((origin_of[rank], k) for rank, k in tables["direct"].tolist()),
        direct_slots=tables["direct_slots"].astype(np.int64),
        has_messages=header["has_messages"],
        near_slots=header["near_slots"],
        shares_globals=header["shares_globals"],
    )


def _statement_names(program: Program) -> list[str]:
    name_of = {site.span.start: site.name for site in program.body.sites}
    return [name_of[origin] for origin in origins(program)]


def _table(rows: list[Any], width: int) -> Array:
    return np.array(rows, np.int32).reshape(len(rows), width)
