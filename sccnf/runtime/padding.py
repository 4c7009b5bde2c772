"""Putting data sets of nearby sizes into one batch, since every batch has a fixed cost."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sccnf.backends.runtime import Runtime
from sccnf.compiler.padding import can_be_padded
from sccnf.data.binding import Group, joined

_CELLS_WORTH_A_BATCH = {"cpu": 12_000, "cuda": 1_000_000}  # blank cells that cost as much as one more batch


def merge_by_padding(runtime: Runtime, groups: Sequence[Group]) -> list[Group]:
    for size, _ in groups[0].signature.sizes if len(groups) > 1 else ():
        if can_be_padded(runtime.compilation.module, size):
            groups = _merge_along(runtime, groups, size)
    return list(groups)


def _merge_along(runtime: Runtime, groups: Sequence[Group], size: str) -> list[Group]:
    merged: list[list[Group]] = []
    latest: dict[object, list[Group]] = {}  # for each setting of the other sizes
    for group in sorted(groups, key=lambda x: -dict(x.signature.sizes)[size]):
        rest = (*(x for x in group.signature.sizes if x[0] != size), group.signature.groups, *group.labels.items())
        data = _padded(runtime, group, latest[rest][0], size) if rest in latest else None
        if data is None:
            latest[rest] = []
            merged.append(latest[rest])
        latest[rest].append(group if data is None else replace(group, data=data))
    return list(map(joined, merged))


def _padded(runtime: Runtime, group: Group, larger: Group, size: str) -> Tensor | None:
    """Added observations are blank, and added inputs repeat the first row's. ``None`` if that does not pay."""
    short, long = (dict(x.signature.sizes)[size] for x in (group, larger))
    own, other = (runtime.at(x.signature).graph.data for x in (group, larger))
    waste = (len(other) - len(own)) * len(group.rows)
    if not short or len(own.sites) != len(other.sites) or waste > _CELLS_WORTH_A_BATCH[group.data.device.type]:
        return None
    parts = []
    for site, counterpart in zip(own.sites, other.sites, strict=True):
        parts.append(cells := group.data[own.slices[site]])
        if added := math.prod(counterpart.shape) - len(cells):
            if added * short != len(cells) * (long - short):  # the rows differ in length
                return None
            filling = cells[: len(cells) // short].repeat(long - short, 1)
            parts.append(filling if site.role == "input" else torch.full_like(filling, math.nan))
    return torch.cat(parts)
