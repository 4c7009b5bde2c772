"""Names for a program's statements and elements that do not depend on how the compiler numbers them.

A statement is known by its *origin*, the offset at which it starts in the source, which no shape signature
changes. A saved file uses its rank among the origins instead, which no change to the parser does either.
"""

from collections import Counter

from sccnf.compiler.analysis.graph import Numbering
from sccnf.compiler.frontend.program import Program

Key = tuple[int, int]  # a statement, and a count within it


def origins(program: Program) -> list[int]:
    """The origins of the statements that draw or observe, in written order."""
    return sorted({site.span.start for site in program.body.sites})


def element_keys(numbering: Numbering) -> list[Key]:
    """For each numbered latent or datum, its statement's origin and its place among that statement's elements."""
    keys: list[Key] = []
    taken = Counter[int]()
    for site, numbers in numbering.slices.items():
        origin, count = site.span.start, numbers.stop - numbers.start
        keys += [(origin, k) for k in range(taken[origin], taken[origin] + count)]
        taken[origin] += count
    return keys


def stored_keys(numbering: Numbering, program: Program) -> list[Key]:
    """The ``element_keys``, with each statement's rank in place of its origin."""
    rank_of = {origin: rank for rank, origin in enumerate(origins(program))}
    return [(rank_of[origin], k) for origin, k in element_keys(numbering)]
