"""Eliminating a simulator's noise from the moral graph, in time that is linear in its size.

Whatever the order, eliminating a connected set of variables joins all their neighbours into one clique. So the
edges between noise values, of which a sum of n has n² / 2, are never made.
"""

from collections import defaultdict

# The latents that share a factor, with the data in such factors.
Cliques = dict[frozenset[int], list[int]]


def without_noise(cliques: Cliques, noise: frozenset[int]) -> tuple[Cliques, dict[int, tuple[int, ...]]]:
    """The cliques that remain once the ``noise`` is eliminated, and the latents next to each value's component."""
    if not noise:
        return cliques, {}
    component_of = _components([scope & noise for scope in cliques])
    remaining: Cliques = defaultdict(list)
    latents, data = defaultdict[int, set[int]](set), defaultdict[int, list[int]](list)
    for scope, seen in cliques.items():
        if own_noise := scope & noise:
            component = component_of[min(own_noise)]
            latents[component] |= scope - own_noise
            data[component] += seen
        else:
            remaining[scope] += seen
    for component, near in latents.items():
        remaining[frozenset(near)] += data[component]
    parents = {component: tuple(sorted(near)) for component, near in latents.items()}
    return remaining, {value: parents[component_of[value]] for value in sorted(component_of)}


def _components(groups: list[frozenset[int]]) -> dict[int, int]:
    """For each member of a group, one member that stands for all that are linked to it by overlapping groups."""
    leader = {member: member for group in groups for member in group}

    def find(member: int) -> int:
        while leader[member] != member:
            leader[member] = leader[leader[member]]
            member = leader[member]
        return member

    for group in groups:
        roots = {find(member) for member in group}
        leader.update(dict.fromkeys(roots, min(roots, default=0)))
    return {member: find(member) for member in leader}
