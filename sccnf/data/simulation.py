"""Simulated data sets for users, as named arrays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.backends.instance import Instance, Simulation
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.sizes import array_shapes, largest_shape
from sccnf.data.binding import site_values
from sccnf.data.designs import Designs
from sccnf.data.signatures import Labels, Signatures, in_order
from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.files.output import is_table, write_arrays
from sccnf.files.table import Array

_MOST_VALUES = 2**30
_MOST_SIGNATURES = 256


@dataclass(frozen=True)
class Simulated:
    """Arrays have the data set first. ``labels`` names the groups of each part of the rows."""

    signatures: Signatures
    arrays: dict[str, Tensor]
    labels: list[tuple[Array, Labels]]

    def save_data(self, path: str | None) -> None:
        results, given = self.signatures.example.results, self.signatures.schema("input", "observed").required
        names = [name for name in self.arrays if name in given or name not in results] or self.arrays
        write_arrays(path, {name: self._with_labels(name) for name in names})

    def save_truth(self, path: str) -> None:
        if not is_table(path):
            write_arrays(path, {name: self._with_labels(name) for name in self.signatures.example.results})
            return
        spread = {name: self._by_label(name) for name in self.signatures.example.results}
        write_arrays(path, {k: x[0] for k, x in spread.items()}, {k: x[1] for k, x in spread.items()})

    def _with_labels(self, name: str) -> Array:
        """An array as it is, unless it numbers groups: then their labels, padded with blanks."""
        numbers = self.arrays[name].cpu().numpy()
        if name not in self.signatures.labelled:
            return numbers
        texts = np.full(numbers.shape, "", object)
        for rows, labels in self.labels:
            names = np.array([*labels[self.signatures.labelled[name]], ""], object)
            texts[rows] = names[np.nan_to_num(numbers[rows], nan=-1).astype(int)]
        return texts.astype(str)

    def _by_label(self, name: str) -> tuple[Array, list[Sequence[object]]]:
        """An array with a place for every label on each axis over groups, as in a summary, and its axes."""
        array = self.arrays[name].cpu().numpy()
        axes: list[Sequence[object]] = list(map(range, array.shape[1:]))
        for x in self.signatures.lengths:
            if x.name == name and x.size in self.signatures.labelled.values() and (x.factor, x.offset) == (1, 0):
                every = in_order(label for _, labels in self.labels for label in labels[x.size])
                place, own = {label: k for k, label in enumerate(every)}, np.moveaxis(array, 1 + x.axis, 1)
                spread = np.full((len(own), len(every), *own.shape[2:]), np.nan)
                for rows, labels in self.labels:
                    places = np.array([place[label] for label in labels[x.size]], int)
                    spread[rows[:, None], places] = own[rows, : len(places)]
                array, axes[x.axis] = np.moveaxis(spread, 1, 1 + x.axis), list(every)
        return array, axes


def simulate_given(
    instance: Instance, data: Tensor, latents: Mapping[str, Tensor], repeats: int, seeds: Tensor | None = None
) -> Simulation:
    """Each data set again, ``repeats`` times, from its inputs and any ``latents``, shaped (sets × repeats, ...)."""
    data = data.repeat_interleave(repeats, 1)
    given = instance.inputs_in(data)
    given |= {x: site_values(x, latents[x.name]) for x in instance.sites if x.role == "latent" and x.name in latents}
    return instance.simulate(data.shape[-1], given, seeds)


def simulate(signatures: Signatures, designs: Designs, count: int) -> Simulated:
    """Latents, reports and data. Where sizes vary, NaN pads the arrays and each size is given."""
    runtime, device = designs.runtime, designs.runtime.device
    largest = runtime.at(designs.largest)
    if count < 1 or count * sum(variable.size for variable in largest.program.variables.values()) > _MOST_VALUES:
        raise SccnfError(
            f"cannot simulate {count:,} data sets: it takes at least one, and at most {_MOST_VALUES:,} values in all"
        )
    choices = [designs.choose() for _ in range(min(count, _MOST_SIGNATURES) if designs.ranges or designs.groups else 1)]
    rows: dict[tuple[ShapeSignature, int], list[Tensor]] = defaultdict(list)
    groups, labels = {id(group): group for _, group in choices}, []
    for (signature, group), own in zip(
        choices, torch.randperm(count, device=HOST).tensor_split(len(choices)), strict=True
    ):
        rows[signature, id(group)].append(own)

    programs = [runtime.at(signature).program for signature, _ in rows]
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
    for ((signature, key), parts), program in zip(rows.items(), programs, strict=True):
        group = groups[key]
        numbered = {x.size: tuple(map(str, range(program.sizes[x.size]))) for x in program.groupings.values()}
        labels.append((torch.cat(parts).numpy(), group.labels if group else numbered))
        fixed = {name: x.groups for name, x in program.groupings.items()} | dict(program.sizes)
        for part in torch.cat(parts).to(device).split(sets_at_once(runtime.at(signature).elements, device)):
            values = designs.simulate(signature, group, len(part))[0].values
            values = {k: torch.tensor(x, dtype=torch.float64, device=device)[None] for k, x in fixed.items()} | values
            for name, array in arrays.items():
                if values[name].numel():
                    array[(part, *map(slice, values[name].shape[1:]))] = values[name]
    designs.warn_of_failures("Those hold NaN or infinity")
    return Simulated(signatures, arrays, labels)
