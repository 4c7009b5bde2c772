"""One figure: the model's graph, its inverse and the mask."""

from pathlib import Path

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from sccnf.compiler import limits
from sccnf.compiler.analysis.describe import as_json
from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.analysis.masks import Mask, build_mask
from sccnf.errors import SccnfError

_MOST_NODES = 40  # beyond this, a node stands for a whole array
_MOST_TICKS = 48
_LATENT, _DATA = "#1f5fa8", "#8a8f98"


def picture_format(path: str | Path) -> str:
    """The picture format that a file's suffix names, or an error."""
    suffix = Path(path).suffix[1:].lower()
    if suffix not in {"png", "pdf", "svg", "jpg", "jpeg"} & set(FigureCanvasBase.get_supported_filetypes()):
        raise SccnfError(f"cannot draw to {path}: name a .png, .jpg, .svg or .pdf file")
    return suffix


def draw(inverse: Inverse, mask: Mask | None = None) -> Figure:
    """Three panels: the model's graph, its inverse and the ``mask``, by default the faithful one."""
    mask, graph = build_mask(inverse) if mask is None else mask, inverse.graph
    if len(mask) * (len(mask) + len(graph.data)) > limits.PRINTED_EDGES:
        raise SccnfError(f"a mask of more than {limits.PRINTED_EDGES:,} entries is too large to draw")
    listing = as_json(inverse)
    known = {*listing["observed"], *listing["inputs"]}
    figure = Figure(figsize=(15, 5), layout="constrained")
    model_axes, inverse_axes, mask_axes = figure.subplots(1, 3)
    by_array = len(listing["parents"]) > _MOST_NODES
    note = ", one node for each array" if by_array else ""
    _draw_graph(model_axes, listing["parents"], known, by_array, f"model{note}")
    _draw_graph(inverse_axes, listing["inverse"], known, by_array, f"inverse, {inverse.mode} mode{note}")

    rows = [graph.latents.name(latent) for latent in mask.latents]
    columns = rows + [graph.data.name(k) for k in range(len(graph.data))]
    mask_axes.set_title("mask: what each row's latent reads")
    if rows:
        shades = mask.matrix() * ([1.0] * len(rows) + [0.45] * len(graph.data))
        aspect = "equal" if len(columns) <= 4 * len(rows) else "auto"
        mask_axes.imshow(shades, cmap="Blues", vmin=0, vmax=1.2, aspect=aspect)
        mask_axes.axvline(len(rows) - 0.5, color="black", linewidth=0.8)
        for names, set_ticks, angle in ((rows, mask_axes.set_yticks, 0), (columns, mask_axes.set_xticks, 90)):
            stride = 1 + len(names) // _MOST_TICKS
            set_ticks(range(0, len(names), stride), names[::stride], fontsize=8, rotation=angle)
    return figure


def _draw_graph(axes: Axes, parents: dict[str, list[str]], known: set[str], by_array: bool, title: str) -> None:
    def label(name: str) -> str:
        return name.partition("[")[0] if by_array else name

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(map(label, parents))
    graph.add_edges_from((label(parent), label(child)) for child in parents for parent in parents[child])
    known = set(map(label, known))
    places = _layered(graph)
    size = min(1100, 9000 // max(1, max(sum(y == level for _, y in places.values()) for _, level in places.values())))
    for is_flat in (True, False):  # an edge that skips a layer bends round it
        edges = [(a, b) for a, b in graph.edges if (places[a][1] - places[b][1] == 1) == is_flat]
        colours = [_DATA if a in known else _LATENT for a, _ in edges]
        bend = f"arc3,rad={0 if is_flat else 0.22}"
        nx.draw_networkx_edges(graph, places, edges, ax=axes, edge_color=colours, node_size=size, connectionstyle=bend)
    fills = ["#d9dce1" if node in known else "white" for node in graph]
    nx.draw_networkx_nodes(graph, places, ax=axes, node_color=fills, edgecolors="black", node_size=size)
    nx.draw_networkx_labels(graph, places, ax=axes, font_size=7)
    axes.set_title(title)
    axes.set_axis_off()


def _layered(graph: "nx.DiGraph[str]") -> dict[str, tuple[float, float]]:
    """Parents above children, and each layer in the order of its nodes' parents."""
    groups, rank = nx.condensation(graph), {name: k for k, name in enumerate(graph)}
    places: dict[str, tuple[float, float]] = {}

    def pull(name: str) -> tuple[float, str, int]:
        above = [places[parent][0] for parent in graph.predecessors(name) if parent in places]
        return round(sum(above) / max(1, len(above)), 6), name.partition("[")[0], rank[name]

    for depth, generation in enumerate(nx.topological_generations(groups)):
        layer = sorted((name for group in generation for name in groups.nodes[group]["members"]), key=pull)
        places |= {name: ((k + 0.5) / len(layer), -depth) for k, name in enumerate(layer)}
    return places
