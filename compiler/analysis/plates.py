"""How one set of weights serves a model at every signature.

Nodes of a plate form a *family* and share weights; any other node is a family of its own. A node's
parents go to numbered *slots* of its family. Data reach a node in one of two ways: the rows of a plate
are *pooled* over its subtree, and all other data are read *directly*, each in a slot.

A statement is known by its *origin*, where it starts in the source, which no signature changes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median

import numpy as np

from sccnf.compiler.analysis.exchangeable import Exchangeability
from sccnf.compiler.analysis.keys import Key, element_keys
from sccnf.compiler.analysis.masks import Mask, padded
from sccnf.compiler.frontend.program import Ints, Program, Site


@dataclass(frozen=True)
class LayoutRules:
    """The thresholds by which ``plan_layout`` shares weights and routes data.

    Attributes:
        few_nodes: A plate of fixed size with no more nodes keeps separate weights.
        few_parents: Nodes with more parents are a clique or a grid, whose places matter.
        small_grid: Up to this many nodes that differ in their number of parents can afford separate weights.
        most_columns: The most families of one plate.
        most_parents: The most parents that a node of a faithful mask reads.
        most_direct: The most data that a node reads directly.
        most_direct_slots: The most direct slots of all nodes together, before they turn to messages.
        most_row_features: The most values, and the most data parents, that are read of a pooled row.
        most_globals: With no more nodes outside plates, every node reads their summaries of the data.
        pools_grouped_rows: Pool all arrays of a model with groups. Slots would fit only one grouping, and record it.
    """

    few_nodes: int = 16
    few_parents: int = 8
    small_grid: int = 512
    most_columns: int = 8
    most_parents: int = 64
    most_direct: int = 1024
    most_direct_slots: int = 32_768
    most_row_features: int = 32
    most_globals: int = 16
    pools_grouped_rows: bool = True


DEFAULT_RULES = LayoutRules()


@dataclass(frozen=True, slots=True)
class Rows:
    """A pooled statement's factors: the data in each, padded with the number of data, and its node."""

    data: Ints
    nodes: Ints


@dataclass(frozen=True, slots=True)
class Pool:
    """The room in a row for the factor's own values and for its data parents."""

    values: int
    parents: int
    is_exchangeable: bool


@dataclass(frozen=True, eq=False)
class Wiring:
    """Index tables for one signature. An empty slot holds one more than the last index.

    Attributes:
        families: Each node's family.
        parents: For each node, the node in each slot.
        neighbours: For each node, the nodes whose summaries of the data it may read.
        direct: The data that are read directly.
        direct_slots: For each node, the place in ``direct`` of each slot.
    """

    families: Ints
    parents: Ints
    neighbours: Ints
    direct: Ints
    direct_slots: Ints
    rows: dict[int, Rows]


@dataclass(frozen=True, eq=False)
class Layout:
    """What all signatures share, as found on the largest one that training sees.

    Attributes:
        columns: For each origin with shared weights, its number of families.
        families: The number of each family, by the origin and the column or element that it stands for.
        pools: The statements whose data are pooled, by origin.
        direct: The data that are read directly.
        direct_slots: For each family, the place in ``direct`` of each slot.
        slots: For each family, the slot of its n-th nearest parent of each family.
        has_messages: Whether nodes need their descendants' summaries, as they do not read all data directly.
        near_slots: A node reads the summaries of the parents in this many of its first slots.
        shares_globals: Whether every node reads the summaries of all nodes that are outside plates.
    """

    columns: dict[int, int]
    families: dict[Key, int]
    slots: Sequence[dict[tuple[int, int], int]]
    pools: dict[int, Pool]
    direct: tuple[Key, ...]
    direct_slots: Ints
    has_messages: bool
    near_slots: int
    shares_globals: bool

    @property
    def width(self) -> int:
        return max(map(len, self.slots), default=0)

    def wire(self, mask: Mask) -> Wiring:
        """Apply the layout to the mask of any signature, matching nodes and data by their keys.

        What the largest signature lacked goes unread. That costs a guide precision, never correctness.
        """
        graph = mask.inverse.graph
        families = np.array([self.families.get(key, 0) for key in _node_keys(mask, self.columns)], np.int64)
        parents = np.full((len(mask), self.width), len(mask))
        for node, family in enumerate(families.tolist()):
            for role, parent in _roles(mask.parents[node], families):
                if role in self.slots[family]:
                    parents[node, self.slots[family][role]] = parent

        neighbours = np.column_stack([np.arange(len(mask)), parents[:, : self.near_slots]])
        if self.shares_globals:
            own = [family for (origin, _), family in self.families.items() if origin not in self.columns]
            node_of = dict(zip(families.tolist(), range(len(mask)), strict=True))
            everyone = np.tile(np.array([node_of.get(family, len(mask)) for family in own], np.int64), (len(mask), 1))
            neighbours = np.column_stack([neighbours, everyone]) if self.columns else everyone

        number_of = {key: number for number, key in enumerate(element_keys(graph.data))} if self.direct else {}
        direct = np.array([number_of.get(key, len(graph.data)) for key in self.direct], np.int64)
        by_origin = _by_origin(graph.program)
        rows = {origin: _rows(mask, by_origin[origin], pool) for origin, pool in self.pools.items()}
        return Wiring(families, parents, neighbours, direct, self.direct_slots[families], rows)


def plan_layout(mask: Mask, resized: Program | None, rules: LayoutRules = DEFAULT_RULES) -> Layout:
    """Decide which nodes share weights and how data reach them, from the ``mask`` at the largest signature.

    ``resized`` is the program at other sizes, which shows the statements that grow with them.
    """
    graph, is_faithful = mask.inverse.graph, mask.listed_data is None
    by_origin, others = _by_origin(graph.program), _by_origin(resized or graph.program)
    varying = {origin for origin, sites in by_origin.items() if _count(sites) != _count(others[origin])}
    columns = _shared_columns(mask, others, varying, rules) if is_faithful else {}

    keys = _node_keys(mask, columns)
    families = {key: family for family, key in enumerate(dict.fromkeys(keys))}
    node_families = np.array([families[key] for key in keys], np.int64)
    slots: list[dict[tuple[int, int], int]] = [{} for _ in families]
    for found, family in zip(mask.parents, node_families.tolist(), strict=True):
        for role, _ in _roles(found, node_families):
            if len(slots[family]) < rules.most_parents or not is_faithful:
                slots[family].setdefault(role, len(slots[family]))

    always_pooled = set(varying)
    if rules.pools_grouped_rows and graph.program.groupings:
        always_pooled |= {origin for origin, sites in by_origin.items() if sum(x.factors for x in sites) > 1}
    is_shared = np.array([origin in columns for origin, _ in keys] + [False])
    pools = dict(_find_pools(mask, always_pooled, is_shared, rules)) if is_faithful else {}
    read = mask.listed_data or _direct_data(mask, pools, is_shared, rules.most_direct)
    nearby = None
    if is_faithful and not (columns or pools):
        nearby = _nearby_data(mask, read, rules.most_direct_slots)
    read = nearby or read

    direct = sorted({number for numbers in read for number in numbers.tolist()})
    data_keys = element_keys(graph.data) if direct else []
    by_family = {
        family: np.searchsorted(direct, numbers).tolist()
        for family, numbers in zip(node_families.tolist(), read, strict=True)
    }
    return Layout(
        columns=columns,
        families=families,
        slots=slots,
        pools=pools,
        direct=tuple(data_keys[number] for number in direct),
        direct_slots=padded([by_family[family] for family in range(len(families))], len(direct)),
        has_messages=bool(columns or nearby),
        near_slots=rules.few_parents,
        shares_globals=sum(origin not in columns for origin, _ in families) <= rules.most_globals,
    )


def _shared_columns(mask: Mask, others: dict[int, list[Site]], varying: set[int], rules: LayoutRules) -> dict[int, int]:
    """For each statement whose nodes share weights, its number of families: one for each latent of a row."""
    graph, columns = mask.inverse.graph, {}
    for origin, sites in _by_origin(graph.program).items():
        nodes = [k for s in sites if not s.is_data for k in mask.node_of[graph.latents.slices[s]].tolist() if k >= 0]
        counts = [len(mask.parents[node]) for node in nodes]
        is_long = len(nodes) > rules.few_nodes and median(counts) <= rules.few_parents and not _is_grid(counts, rules)
        if nodes and (origin in varying or is_long):
            width, other_width = _row_width(sites[0]), _row_width((others[origin] or sites)[0])
            columns[origin] = width if width == other_width <= rules.most_columns else 1
    return columns


def _is_grid(parent_counts: Sequence[int], rules: LayoutRules) -> bool:
    """In a plate or a chain the counts repeat, row after row. In a grid they keep growing towards the root."""
    counts = Counter(parent_counts)
    if len(parent_counts) > rules.small_grid:
        return False
    return len(counts) > rules.most_columns and 2 * max(counts.values()) < counts.total()


def _by_origin(program: Program) -> dict[int, list[Site]]:
    """An unrolled loop gives one statement many sites."""
    sites = defaultdict(list)
    for site in program.body.sites:
        sites[site.span.start].append(site)
    return sites


def _count(sites: Sequence[Site]) -> int:
    return sum(site.target.coordinates[0].size for site in sites)


def _row_width(site: Site) -> int:
    """The latents in one row of its plate, which is the loop or else the first axis."""
    rows = site.shape[0] if site.target.span.text != site.name or len(site.shape) < 2 else site.shape[1]
    return 1 if site.event else site.factors // rows


def _node_keys(mask: Mask, columns: dict[int, int]) -> list[Key]:
    keys = element_keys(mask.inverse.graph.latents)
    chosen = (keys[latent] for latent in mask.latents.tolist())
    return [(origin, k % columns[origin] if origin in columns else k) for origin, k in chosen]


def _roles(parents: Sequence[int], families: Ints) -> Iterator[tuple[tuple[int, int], int]]:
    """Each parent with its role: its family, and how many parents of that family are nearer."""
    seen = Counter[int]()
    for parent in parents:
        family = int(families[parent])
        yield (family, seen[family]), parent
        seen[family] += 1


def _find_pools(
    mask: Mask, always_pooled: set[int], is_shared: np.ndarray, rules: LayoutRules
) -> Iterator[tuple[int, Pool]]:
    graph, exchangeability = mask.inverse.graph, Exchangeability(mask.inverse.graph.program.body)
    for origin, sites in _by_origin(graph.program).items():
        nodes = np.concatenate([mask.buckets[site] for site in sites])
        values = max(_count([site]) // site.factors for site in sites) if sites[0].is_data else 0
        parents = max(len(found) for site in sites for found in graph.data_parents[site])
        if (nodes < 0).all() or not values + parents:
            continue
        buckets = len(np.unique(nodes))
        is_exchangeable = (
            len(sites) == 1 and exchangeability.holds(sites[0]) and len(set(graph.scopes(sites[0]))) <= buckets
        )
        is_many = len(nodes) > rules.most_direct or (is_exchangeable and len(nodes) > buckets)
        if origin in always_pooled or is_shared[nodes].any() or is_many:
            most = rules.most_row_features
            yield origin, Pool(min(values, most), min(parents, most), is_exchangeable)


def _rows(mask: Mask, sites: Sequence[Site], pool: Pool) -> Rows:
    graph = mask.inverse.graph
    spare = len(graph.data)
    rows = Rows(np.zeros((0, pool.values + pool.parents), np.int64), np.zeros(0, np.int64))
    for site in sites:
        table = np.full((site.factors, pool.values + pool.parents), spare)
        if pool.values:
            own = graph.data.of(site)[:, : pool.values]
            table[:, : own.shape[1]] = own
        # The latest first, so that a lag keeps its column in the first rows of a recursion.
        read = padded([sorted(found, reverse=True)[: pool.parents] for found in graph.data_parents[site]], spare)
        table[:, pool.values : pool.values + read.shape[1]] = read
        used = mask.buckets[site] >= 0
        rows = replace(
            rows, data=np.vstack([rows.data, table[used]]), nodes=np.append(rows.nodes, mask.buckets[site][used])
        )
    return rows


def _direct_data(mask: Mask, pools: dict[int, Pool], is_shared: np.ndarray, most: int) -> list[Ints]:
    """The data of unpooled factors in each node's subtree, the nearest first."""
    graph = mask.inverse.graph
    found: list[dict[int, None]] = [{} for _ in range(len(mask) + 1)]
    for site in graph.program.body.sites:
        if site.span.start not in pools:
            for node, (own, _, parents) in zip(mask.buckets[site].tolist(), graph.factors(site), strict=True):
                found[node] |= dict.fromkeys([*(own if site.is_data else ()), *sorted(parents)])
    read = [np.zeros(0, np.int64)] * len(mask)
    for node in reversed(range(len(mask))):
        nearest = list(found[node])[:most]
        found[mask.tree[node]] |= dict.fromkeys(nearest)
        if not is_shared[node]:
            read[node] = np.array(nearest, np.int64)
    return read


def _nearby_data(mask: Mask, read: Sequence[Ints], most_slots: int) -> list[Ints] | None:
    """As in an image, each node's own factors may hold a small part of much data. Then it reads just these."""
    widest, graph = max(map(len, read), default=0), mask.inverse.graph
    if len(mask) * widest <= most_slots or mask.inverse.hidden:
        return None
    found: list[set[int]] = [set() for _ in range(len(mask) + 1)]
    for site in graph.program.body.sites:
        for scope, (own, _, parents) in zip(cycle(graph.scopes(site)), graph.factors(site)):
            for node in mask.node_of[list(scope)].tolist():
                found[node].update(own if site.is_data else (), parents)
                if node >= 0 and 4 * len(found[node]) > widest:
                    return None
    return [np.array(sorted(numbers), np.int64) for numbers in found[:-1]]
