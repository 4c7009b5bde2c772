"""The largest programs that compile. Anything past a limit is refused before its memory is taken."""

import math
from collections.abc import Sequence

from sccnf.compiler.errors import CompileError, Span

SOURCE_CHARACTERS = 1_000_000
NESTING = 100  # of brackets, operators, loops and calls together
OPERATIONS = 200_000  # after inlining functions and unrolling recursions
AXES = 8
ELEMENTS = 10_000_000  # in one array, over all passes of its loops
LATENTS = 20_000
NOISE = 1_000_000  # values in one simulation
DEPENDENCIES = 30_000_000  # pairs of a value and a random element that it reads
INVERSE_EDGES = 2_000_000  # between latents
PRINTED_EDGES = 20_000_000
DISCRETE_STATES = 4096  # joint states of discrete latents that are summed out together


def check_size(shape: Sequence[int], span: Span, passes: int = 1) -> None:
    if len(shape) > AXES:
        raise CompileError(f"this array has {len(shape)} axes", span, f"the limit is {AXES}")
    if (count := passes * math.prod(max(1, length) for length in shape)) > ELEMENTS:
        shown = f"{count:,}" if count < 10**15 else "far too many"
        raise CompileError(f"this needs {shown} elements", span, f"the limit is {ELEMENTS:,} in one array")
