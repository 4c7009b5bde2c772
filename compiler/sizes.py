"""How the shapes of a model's arrays follow its sizes, so that sizes can be read from data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from sccnf.compiler.driver import Compilation
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.program import Program, Shape, ShapeSignature


@dataclass(frozen=True, slots=True)
class Length:
    """An axis whose length is ``factor × size + offset``."""

    name: str
    axis: int
    size: str
    factor: int
    offset: int


def array_shapes(program: Program) -> dict[str, Shape]:
    shapes = {name: variable.shape for name, variable in program.variables.items()}
    return shapes | {name: grouping.groups.shape for name, grouping in program.groupings.items()}


def largest_shape(shapes: Sequence[Shape]) -> Shape:
    """One that holds them all. An array whose loop is empty does not know the shape of its rows."""
    return tuple(map(max, zip_longest(*shapes, fillvalue=0)))


def free_sizes(compilation: Compilation, program: Program) -> list[str]:
    return [size for size in program.sizes if size not in compilation.given]


def resize(compilation: Compilation, program: Program, changes: Mapping[str, int]) -> Program | None:
    """The program with some sizes changed, upwards if that compiles and otherwise downwards."""
    if not changes:
        return None
    for sign in (1, -1):
        sizes = tuple((size, max(0, value + sign * changes.get(size, 0))) for size, value in program.sizes.items())
        try:
            return compilation.check(ShapeSignature(sizes))
        except CompileError:
            continue
    return None


def at_other_sizes(compilation: Compilation, program: Program) -> Program | None:
    """The program with each free size changed by a different amount, or None if it has no such size."""
    changes = {size: 1 + k for k, size in enumerate(free_sizes(compilation, program))}
    return resize(compilation, program, changes)


def find_lengths(compilation: Compilation, example: Program) -> list[Length]:
    """The axes that follow exactly one size, found by changing each size in turn."""
    before, found = array_shapes(example), []
    for size in free_sizes(compilation, example):
        if (other := resize(compilation, example, {size: 1})) is None or other.sizes == example.sizes:
            continue
        for name, shape in array_shapes(other).items():
            for axis, (old, new) in enumerate(zip(before[name], shape, strict=False)):
                if factor := (new - old) * (other.sizes[size] - example.sizes[size]):
                    found.append(Length(name, axis, size, factor, old - factor * example.sizes[size]))
    axes = [(length.name, length.axis) for length in found]
    return [length for length in found if axes.count((length.name, length.axis)) == 1]
