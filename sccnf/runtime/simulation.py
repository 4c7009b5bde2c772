"""Simulated data sets for users, as named arrays."""

from collections import defaultdict

import torch
from torch import Tensor

from sccnf.compiler.program import Extent
from sccnf.compiler.sizes import array_shapes, largest_shape
from sccnf.errors import SccnfError
from sccnf.runtime.designs import Designs

_MOST_VALUES = 2**30
_ELEMENTS_AT_ONCE = 4_000_000
_MOST_EXTENTS = 256


def simulate_arrays(designs: Designs, count: int) -> dict[str, Tensor]:
    """Latents, reports and data, data set first. Where sizes vary, NaN pads the arrays and each size is given."""
    runtime, device = designs.runtime, designs.runtime.device
    largest = runtime.at(designs.largest)
    if count < 1 or count * sum(variable.size for variable in largest.program.variables.values()) > _MOST_VALUES:
        raise SccnfError(
            f"cannot simulate {count:,} data sets: it takes at least one, and at most {_MOST_VALUES:,} values in all"
        )
    choices = [designs.choose() for _ in range(min(count, _MOST_EXTENTS) if designs.ranges or designs.groups else 1)]
    rows: dict[tuple[Extent, bool], list[Tensor]] = defaultdict(list)
    for (extent, group), own in zip(choices, torch.randperm(count).tensor_split(len(choices)), strict=True):
        rows[extent, group is not None].append(own)

    programs = [runtime.at(extent).program for extent, _ in rows]
    shapes = defaultdict(list)
    for program in programs:
        for name, shape in array_shapes(program).items():
            if program.roles.get(name) != frozenset({"noise"}) and name not in runtime.compilation.given:
                shapes[name].append(shape)
    shapes |= {size: [()] for size in designs.ranges}
    arrays = {
        name: torch.full((count, *largest_shape(found)), torch.nan, dtype=torch.float64, device=device)
        for name, found in shapes.items()
    }
    for ((extent, from_table), parts), program in zip(rows.items(), programs, strict=True):
        group = designs.group_at(extent) if from_table else None
        fixed = {name: x.groups for name, x in program.groupings.items()} | dict(program.sizes)
        for part in torch.cat(parts).to(device).split(max(1, _ELEMENTS_AT_ONCE // runtime.at(extent).elements)):
            values = designs.simulate(extent, group, len(part))[0].values
            values |= {name: torch.tensor(x, dtype=torch.float64, device=device)[None] for name, x in fixed.items()}
            for name, array in arrays.items():
                if values[name].numel():
                    array[(part, *map(slice, values[name].shape[1:]))] = values[name]
    designs.warn_of_failures("Those hold NaN or infinity")
    return arrays
