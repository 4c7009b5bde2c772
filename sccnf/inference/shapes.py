"""The shapes of a table's results: as large as its largest data set needs, with a place for every group's label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sccnf.compiler.program import Shape
from sccnf.compiler.sizes import largest_shape
from sccnf.files.layout import Axis
from sccnf.files.table import Array
from sccnf.runtime.binding import Binder, Group
from sccnf.runtime.extents import Labels


@dataclass(frozen=True)
class Shapes:
    """``axes`` has those of the ``results``, then those of the observed arrays."""

    results: Sequence[str]
    axes: Mapping[str, Sequence[Axis]]

    @classmethod
    def of(cls, binder: Binder, groups: Iterable[Group]) -> "Shapes":
        example, labels, longest = binder.runtime.example, dict[str, dict[str, None]](), dict[str, Shape]()
        names = [*example.results, *(name for name, roles in example.roles.items() if "observed" in roles)]
        for group in groups:
            variables = binder.runtime.at(group.extent).program.variables
            longest = {name: largest_shape([longest.get(name, ()), variables[name].shape]) for name in names}
            for size, own in group.labels.items():
                labels.setdefault(size, {}).update(dict.fromkeys(own))
        sizes = {(x.name, x.axis): x.size for x in binder.lengths if (x.factor, x.offset) == (1, 0)}

        def axis(size: str | None, length: int) -> Axis:
            return Axis(tuple(labels[size]) if size in labels else length, size)

        shapes = longest or {name: example.variables[name].shape for name in names}
        axes = {name: [axis(sizes.get((name, k)), n) for k, n in enumerate(shape)] for name, shape in shapes.items()}
        return cls(example.results, axes)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Shapes":
        """The inverse of ``dataclasses.asdict``."""
        return cls(saved["results"], {name: [Axis(**x) for x in axes] for name, axes in saved["axes"].items()})

    @property
    def observed(self) -> list[str]:
        return [name for name in self.axes if name not in self.results]

    def shape(self, name: str) -> Shape:
        return tuple(len(axis.ticks) for axis in self.axes[name])

    def elements(self, names: Iterable[str]) -> int:
        return sum(math.prod(self.shape(name)) for name in names)

    def places(self, name: str, shape: Sequence[int], labels: Labels) -> list[Array]:
        """Along each axis, where the elements of a data set with this ``shape`` and these ``labels`` go."""
        return [
            np.array([self._numbers[axis.size][label] for label in labels[axis.size]], np.int64)
            if axis.size is not None and axis.size in labels
            else np.arange(length)
            for axis, length in zip(self.axes[name], shape, strict=False)
        ]

    @cached_property
    def _numbers(self) -> dict[str | None, dict[object, int]]:
        labelled = {x.size: x for axes in self.axes.values() for x in axes if not isinstance(x.labels, int)}
        return {size: {label: k for k, label in enumerate(axis.ticks)} for size, axis in labelled.items()}
