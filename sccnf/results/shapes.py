"""The shapes of a table's results: as large as its largest data set needs, with a place for every group's label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.sizes import largest_shape
from sccnf.data.binding import Binder, Group
from sccnf.data.signatures import Labels, in_order
from sccnf.files.dimensions import Dimension
from sccnf.files.table import Array


@dataclass(frozen=True)
class Shapes:
    """``axes`` has those of the ``results``, then those of the ``observed`` arrays and the other inputs."""

    results: Sequence[str]
    observed: Sequence[str]
    axes: Mapping[str, Sequence[Dimension]]

    @classmethod
    def of(cls, binder: Binder, groups: Iterable[Group]) -> "Shapes":
        example, labels, longest = binder.runtime.example, dict[str, set[str]](), dict[str, Shape]()
        observed = [name for name, roles in example.roles.items() if "observed" in roles]
        names = [*example.results, *observed, *(name for name, roles in example.roles.items() if roles == {"input"})]
        for group in groups:
            variables = binder.runtime.at(group.signature).program.variables
            longest = {name: largest_shape([longest.get(name, ()), variables[name].shape]) for name in names}
            for size, own in group.labels.items():
                labels.setdefault(size, set()).update(own)
        sizes = {(x.name, x.axis): x.size for x in binder.lengths if (x.factor, x.offset) == (1, 0)}

        def axis(size: str | None, length: int) -> Dimension:
            return Dimension(in_order(labels[size]) if size in labels else length, size)

        shapes = longest or {name: example.variables[name].shape for name in names}
        axes = {name: [axis(sizes.get((name, k)), n) for k, n in enumerate(shape)] for name, shape in shapes.items()}
        return cls(example.results, observed, axes)

    @property
    def data(self) -> list[str]:
        return [name for name in self.axes if name not in self.results]

    @property
    def labels(self) -> dict[str, tuple[str, ...]]:
        axes = (axis for own in self.axes.values() for axis in own)
        return {x.size: tuple(x.labels) for x in axes if x.size is not None and not isinstance(x.labels, int)}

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
    def _numbers(self) -> dict[str, dict[str, int]]:
        return {size: {label: k for k, label in enumerate(own)} for size, own in self.labels.items()}
