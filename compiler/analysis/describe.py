"""A compiled model for people, in plate notation, and for programs, element by element."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.analysis.graph import Graph, Numbering
from sccnf.compiler.analysis.inverse import Inverse
from sccnf.compiler.analysis.masks import build_mask
from sccnf.compiler.frontend.program import Ints, Site, Variable
from sccnf.errors import SccnfError

_MOST_LINES = 40
_MOST_TERMS = 12
_INDEX = re.compile(r"(?<=[\[,:])(\d+)(?=[\],:])")


def as_json(inverse: Inverse) -> dict[str, Any]:
    """What `sccnf compile --json` prints: each element's parents in the model and in its inverse.

    Noise appears only among the parents, since it is never inferred.
    """
    graph = inverse.graph
    _check_printable(inverse)
    latents = [graph.latents.name(k) for k in range(len(graph.latents))]
    data = [graph.data.name(k) for k in range(len(graph.data))]
    parents: dict[str, list[str]] = {}
    for site in graph.program.body.sites:
        names = data if site.is_data else latents
        for own, latent_parents, data_parents in graph.factors(site):
            shared = [*(latents[k] for k in sorted(latent_parents)), *(data[k] for k in sorted(data_parents))]
            parents |= {names[k]: shared + [names[j] for j in own[:place]] for place, k in enumerate(own)}
    seen, inferred = inverse.data_parents(), _inferred(inverse)
    return {
        "latents": [latents[k] for k in inferred],
        "observed": [name for k, name in enumerate(data) if graph.data.site(k).role == "observed"],
        "inputs": [name for k, name in enumerate(data) if graph.data.site(k).role == "input"],
        "parents": parents,
        "inverse": {
            latents[k]: [*(latents[j] for j in inverse.parents[k]), *(data[j] for j in seen[k])] for k in inferred
        },
    }


def as_text(inverse: Inverse) -> str:
    """What `sccnf compile` prints: the statements, the inverse factorisation and the size of the mask."""
    graph, program, mask = inverse.graph, inverse.graph.program, build_mask(inverse)
    lines = [f"model {program.span.source.name}", *_statements(graph)]
    if program.sizes:
        lines.append("  shown at " + ", ".join(f"{name} = {size}" for name, size in program.sizes.items()))
    lines += ["", f"inverse, in sampling order ({inverse.mode} mode, {inverse.edges:,} edges)"]
    if inverse.edges > limits.PRINTED_EDGES:
        return "\n".join([*lines, "  too large to list"])

    seen, inferred = inverse.data_parents(), set(_inferred(inverse))
    for letter, latents, note in (
        ("q", inverse.continuous, ""),
        ("p", inverse.hidden, "   # exact: summed out, then drawn"),
        ("p", inverse.barren, "   # its prior: nothing observed depends on it"),
    ):
        factors = []
        for latent in (k for k in latents if k in inferred):
            given = _terms(graph.latents, np.array(inverse.parents[latent], np.int64))
            given += _terms(graph.data, seen[latent])
            shown = ", ".join(given if len(given) <= _MOST_TERMS else [*given[:_MOST_TERMS], "..."])
            name = graph.latents.name(latent)
            factors.append(f"{letter}({name} | {shown})" if given else f"{letter}({name})")
        lines += _shortened([f"  {line}{note}" if line.endswith(")") else f"  {line}" for line in _folded(factors)])

    allowed = sum(1 + len(inverse.parents[latent]) + len(seen[latent]) for latent in inverse.continuous)
    possible = len(mask) * (len(mask) + len(graph.data))
    size = f"{len(mask):,} latents × ({len(mask):,} latents + {len(graph.data):,} data)"
    density = f"density {allowed / max(1, possible):.3g} ({allowed:,} of {possible:,})"
    return "\n".join([*lines, "", "mask", f"  {size}, {density}, drawn in {len(mask.levels):,} levels"])


def _inferred(inverse: Inverse) -> list[int]:
    return [latent for latent in inverse.rank if inverse.graph.latents.site(latent).role == "latent"]


def _check_printable(inverse: Inverse) -> None:
    graph = inverse.graph
    edges = inverse.edges + sum(
        site.factors * sum(map(len, parents[site])) // len(parents[site])
        for parents in (graph.latent_parents, graph.data_parents)
        for site in parents
    )
    if edges > limits.PRINTED_EDGES:
        raise SccnfError(f"the graphs have {edges:,} edges, and at most {limits.PRINTED_EDGES:,} can be listed")


def _statements(graph: Graph) -> list[str]:
    by_span: dict[int, list[Site]] = {}
    for site in graph.program.body.sites:
        by_span.setdefault(site.span.start, []).append(site)
    lines = []
    for sites in by_span.values():
        count = sum(site.target.coordinates[0].size for site in sites)
        lines.append(f"  {sites[0].role:<8} {f'× {count:,}' if count > 1 else '':<9} {sites[0].span.text}")
    return _shortened(lines)


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], f"  ... and {len(lines) - _MOST_LINES + 1:,} more; --json lists them all"]


def _terms(numbering: Numbering, numbers: Ints) -> list[str]:
    """Sorted numbers as few slices as possible."""
    positions: dict[Variable, list[Ints]] = {}
    cuts = np.searchsorted(numbers, numbering.starts)
    for k in np.flatnonzero(np.diff(cuts)):
        chosen = numbering.positions[numbers[cuts[k] : cuts[k + 1]]]
        positions.setdefault(numbering.sites[k].target.variable, []).append(chosen)
    return [term for variable, parts in positions.items() for term in _slices(variable, np.sort(np.concatenate(parts)))]


def _slices(variable: Variable, positions: Ints) -> list[str]:
    if not variable.shape:
        return [variable.name]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1)[: _MOST_TERMS + 1] + 1)
    terms: list[str] = []
    for run in runs:
        start, stop = int(run[0]), int(run[0]) + len(run)
        while start < stop and len(terms) <= _MOST_TERMS:
            axis, stride = len(variable.shape) - 1, 1
            while axis and start % (wider := stride * variable.shape[axis]) == 0 and start + wider <= stop:
                axis, stride = axis - 1, wider
            *outer, first = np.unravel_index(start, variable.shape)[: axis + 1]
            count = min((stop - start) // stride, variable.shape[axis] - int(first))
            last = str(first) if count == 1 else f"{first}:{first + count}"
            terms.append(f"{variable.name}[{','.join([*map(str, outer), last])}]")
            start += count * stride
    return terms


def _folded(lines: Sequence[str]) -> Iterable[str]:
    """A block of lines that repeats with its indices moving in step is shown once, over a counter."""
    pieces = [_INDEX.split(line) for line in lines]
    words = [piece[::2] for piece in pieces]
    indices = [[int(index) for index in piece[1::2]] for piece in pieces]

    def block(start: int, height: int) -> Ints:
        return np.array([index for row in indices[start : start + height] for index in row], np.int64)

    def repeats(start: int, height: int) -> int:
        count, end = 1, start + height
        while words[end : end + height] == words[start : start + height]:
            step = block(start + height, height) - block(start, height)
            if abs(step[step != 0][0]) != 1 or (block(end, height) - block(end - height, height) != step).any():
                break
            count, end = count + 1, end + height
        return count

    start = 0
    while start < len(lines):
        height, count = next(((h, n) for h in range(1, 9) if (n := repeats(start, h)) >= 3), (1, 1))
        if count == 1:
            yield lines[start]
        else:
            step = block(start + height, height) - block(start, height)
            first, direction = block(start, height)[step != 0][0], step[step != 0][0]
            terms = map(_in_terms_of_counter, step * direction, block(start, height) - step * direction * first)
            yield f"for i = {first} to {first + direction * (count - 1)}:"
            for row in words[start : start + height]:
                yield "  " + "".join(word + next(terms) for word in row[:-1]) + row[-1]
        start += height * count


def _in_terms_of_counter(slope: int, offset: int) -> str:
    if not slope:
        return str(offset)
    return ("i" if slope == 1 else f"{slope}i") + (f"{offset:+d}" if offset else "")
