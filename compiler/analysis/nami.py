"""NaMI (Webb et al. 2018): variable elimination that takes the cheapest latent of a moving frontier.

Sets of latents and of data are the bits of Python integers. Data are never joined to each other.
"""

import heapq
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# Past this many neighbours or rivals, their costs are not refreshed: that would be cubic, and any order is faithful.
WIDEST_REFRESH = 64


@dataclass(frozen=True, slots=True)
class Eliminated:
    """A latent, with its neighbours at the moment of its removal: its inverse parents."""

    latent: int
    parents: tuple[int, ...]
    data_count: int


def to_bits(numbers: Iterable[int]) -> int:
    """The integer whose set bits are the ``numbers``."""
    listed = list(numbers)
    if len(listed) < 32:
        return sum({1 << number for number in listed})
    low = min(listed)
    flags = np.zeros(max(listed) - low + 1, bool)
    flags[np.array(listed) - low] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little") << low


def members(bits: int) -> Iterator[int]:
    """The positions of the set bits, in rising order."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def eliminate(
    neighbours: list[int],
    data: list[int],
    upstream: Sequence[Iterable[int]],
    phases: Sequence[Sequence[int]],
    widest_refresh: int = WIDEST_REFRESH,
) -> Generator[tuple[int, int], None, list[Eliminated]]:
    """Remove the latents of each phase in turn. ``neighbours`` and ``data`` describe the moral graph.

    A latent joins the frontier once all of its phase that are ``upstream`` of it are gone. Before each
    removal this yields the edges that it is then committed to, in all and between latents, so that the
    caller can abandon an order that has already lost.
    """
    between = sum(bits.bit_count() for bits in neighbours) // 2
    edges = between + sum(bits.bit_count() for bits in data)

    def fill(latent: int) -> tuple[int, int]:
        """The edges that removing a latent would add: in all, and between latents."""
        near, seen = neighbours[latent], data[latent]
        pairs = sum((near & ~neighbours[other]).bit_count() - 1 for other in members(near)) // 2
        return pairs + sum((seen & ~data[other]).bit_count() for other in members(near)), pairs

    removed = []
    for phase in phases:
        downstream: dict[int, list[int]] = {latent: [] for latent in phase}
        waiting = dict.fromkeys(phase, 0)
        for latent in phase:
            for other in upstream[latent]:
                if other in downstream:
                    downstream[other].append(latent)
                    waiting[latent] += 1
        costs = {latent: fill(latent)[0] for latent in phase if not waiting[latent]}
        frontier = sorted((cost, latent) for latent, cost in costs.items())
        while frontier:
            cost, latent = heapq.heappop(frontier)
            if costs.get(latent) != cost:
                continue  # superseded
            del costs[latent]
            added, pairs = fill(latent)
            edges, between = edges + added, between + pairs
            yield edges, between

            near, changed = neighbours[latent], neighbours[latent]
            parents = tuple(members(near))
            for other in parents:
                gained = near & ~neighbours[other] & ~(1 << other)
                if len(parents) <= widest_refresh:
                    for third in members(gained):  # a new edge helps whoever sees both its ends
                        changed |= neighbours[other] & neighbours[third]
                if len(costs) <= widest_refresh and data[latent] & ~data[other]:
                    changed |= neighbours[other]
                neighbours[other] = (neighbours[other] | gained) & ~(1 << latent)
                data[other] |= data[latent]
            removed.append(Eliminated(latent, parents, data[latent].bit_count()))
            neighbours[latent] = data[latent] = 0

            stale = []
            if len(parents) <= widest_refresh:  # a hub has many neighbours, so walk whichever set is smaller
                candidates = costs if len(costs) < changed.bit_count() else members(changed)
                stale = [other for other in candidates if other in costs and changed >> other & 1]
            for other in downstream[latent]:
                waiting[other] -= 1
                if not waiting[other]:
                    stale.append(other)
            for other in stale:
                costs[other] = fill(other)[0]
                heapq.heappush(frontier, (costs[other], other))
    return removed


def eliminate_in_order(neighbours: list[int], data: list[int], order: Iterable[int]) -> list[Eliminated]:
    """Remove latents from the moral graph in a given order. Every order gives a faithful inverse."""
    removed = []
    for latent in order:
        parents = tuple(members(neighbours[latent]))
        for other in parents:
            neighbours[other] = (neighbours[other] | neighbours[latent]) & ~(1 << other | 1 << latent)
            data[other] |= data[latent]
        removed.append(Eliminated(latent, parents, data[latent].bit_count()))
    return removed
