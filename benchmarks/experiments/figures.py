"""The look that the experiments' figures share."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

from benchmarks.experiments.study import Run, median

BLUE = "#1f5fa8"
ORANGE = "#d9730d"
GREEN = "#2a9d6f"
PURPLE = "#9b59a8"
GREY = "#555b66"
_FLOOR = 1e-3


def band(axes: Axes, groups: Sequence[Sequence[Run]], x: str, y: str, colour: str, **style: Any) -> None:
    """A line through each group's medians, shaded from its least to its most."""
    places = [median(runs, x) for runs in groups]
    axes.plot(places, [median(runs, y) for runs in groups], color=colour, **{"marker": "o", "ms": 3, **style})
    low, high = ([end(run[y] for run in runs) for runs in groups] for end in (min, max))
    axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)


def log_axis(axes: Axes, which: str) -> None:
    """With plain numbers, at 1, 2 and 5 if the range is short."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    is_short = high < 100 * low
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_short else (1,), numticks=12 if is_short else 6))
    axis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x / 1e3:g}k" if x >= 1e3 else f"{x:g}")
    axis.set_minor_locator(NullLocator())


def divergence_axis(axes: Axes) -> None:
    """Logarithmic. An exact guide's figure is noise about 0, and is drawn on the floor."""
    for line in axes.lines:
        line.set_ydata(np.maximum(line.get_ydata(), _FLOOR))
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    values = np.append(values[np.isfinite(values)], [] if np.isfinite(values).any() else [1.0])
    axes.set_ylim(values.min() / 2, values.max() * 2)
    log_axis(axes, "y")


def picture_rows(axes: Axes, rows: dict[str, Any], **style: Any) -> None:
    """Labelled rows of equally many pictures of one size, with gaps between them. Blanks show in blue."""
    pictures = np.array(list(rows.values()), float)
    gap, height = max(1, pictures.shape[-1] // 10), pictures.shape[2]
    margins = ((0, 0), (0, 0), (0, gap), (0, gap))

    def tiled(parts: Any, filler: float) -> Any:
        return np.block([list(row) for row in np.pad(parts, margins, constant_values=filler)])

    axes.imshow(tiled(pictures, np.nan), interpolation="nearest", **{"cmap": "gray", "vmin": 0, "vmax": 1, **style})
    blanks = tiled(np.where(np.isnan(pictures), 0.8, np.nan), np.nan)
    axes.imshow(blanks, interpolation="nearest", cmap="Blues", vmin=0, vmax=1)
    axes.set_yticks((height + gap) * np.arange(len(rows)) + (height - 1) / 2, list(rows))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def save(figure: Figure, path: Path) -> None:
    """With a palette, which makes the file a third of the size."""
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=100)
    Image.open(drawn).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        path, optimize=True
    )


def draw_inverse(axes: Axes, graph: dict[str, Any]) -> None:
    """The adjacency matrix of ``Model.graph()``'s inverse: a row for each latent, in sampling order."""
    latents, observed = graph["latents"], graph["observed"]
    column_of = {name: column for column, name in enumerate(latents + observed)}
    matrix = np.zeros((len(latents), len(column_of)))
    for row, latent in enumerate(latents):
        matrix[row, [column_of[parent] for parent in graph["inverse"][latent]]] = 1
    possible = np.arange(len(column_of)) >= len(latents)
    possible = possible | np.tri(*matrix.shape, k=-1, dtype=bool)
    colours = ListedColormap(["white", "#e3e6ea", BLUE])
    axes.imshow(matrix + possible, cmap=colours, vmin=0, vmax=2, interpolation="nearest", aspect="auto")
    axes.axvline(len(latents) - 0.5, color="black", linewidth=0.8)
    places = [len(latents) / 2, len(latents) + len(observed) / 2]
    axes.set_xticks(places, [f"{len(latents)} latents", f"{len(observed)} observed"])
    axes.tick_params(axis="x", length=0)
    axes.set_ylabel("latent, in sampling order")
    axes.set_title(f"Each latent reads the blue: {matrix.sum():,.0f} of {possible.sum():,} edges")
