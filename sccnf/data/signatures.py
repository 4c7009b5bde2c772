"""Reading sizes and groups from a user's arrays. This needs no torch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from sccnf.compiler.driver import Compilation
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.compiler.sizes import Length, array_shapes, find_lengths, free_sizes
from sccnf.errors import SccnfError
from sccnf.files.data import Data, read_chunks
from sccnf.files.table import Array, Block, Headings, Schema, Table

Labels = Mapping[str, tuple[str, ...]]  # for a size that counts groups, their names
_FIRST_CHUNK = 1024


class Signatures:
    """Finds the shape signature of each data set: the values of the model's sizes, and the group of each label.

    Attributes:
        example: The program at small default sizes.
        lengths: How the axes of its arrays depend on the sizes.
        free_sizes: The sizes that the data must settle.
        labelled: For each array of labels, the size that counts its groups.
    """

    def __init__(self, compilation: Compilation) -> None:
        self.example = compilation.check(ShapeSignature())
        self.lengths = find_lengths(compilation, self.example)
        self.free_sizes = free_sizes(compilation, self.example)
        self.labelled = {name: x.size for name, x in self.example.groupings.items() if name not in compilation.given}

    def schema(self, *roles: str) -> Schema:
        """Return what to look for in a table. Labels and the arrays of these roles are required."""
        program, shapes = self.example, array_shapes(self.example)
        required = (*(name for name, found in program.roles.items() if found.intersection(roles)), *self.labelled)
        optional = [name for name, found in program.roles.items() if "observed" in found and name not in required]
        axes = {name: len(shapes[name]) for name in (*required, *optional)}
        axes |= {name: value.ndim for name, value in program.constants.items()} | dict.fromkeys(program.sizes, 0)
        return Schema(axes, required, frozenset(self.labelled), frozenset(program.variables), tuple(optional))

    def first_in(self, data: Data, columns: Headings | None = None) -> ShapeSignature:
        """Return the signature of the first valid data set."""
        reason = ""
        for table in read_chunks(data, self.schema("input"), _FIRST_CHUNK, columns):
            faults = dict(table.faults)
            if found := [(block.rows[0], signature) for block, signature, _ in self.split(table, faults)]:
                return min(found, key=lambda pair: pair[0])[1]
            reason = reason or faults[0]
        raise SccnfError(f"no data set is valid; in the first, {reason}")

    def split(self, table: Table, faults: dict[int, str]) -> Iterator[tuple[Block, ShapeSignature, Labels]]:
        """Split a table into blocks of one signature each. Data sets that have none are added to ``faults``."""
        for whole in table.blocks:
            for block, sizes in self._by_size(whole, table.is_wide, faults):
                try:
                    signature, labels = self.signature_of({name: x[0] for name, x in block.arrays.items()}, sizes)
                    yield self._by_group(block, signature, table.by_line, faults), signature, labels
                except SccnfError as error:
                    faults |= dict.fromkeys(block.rows.tolist(), str(error))

    def signature_of(self, arrays: Mapping[str, Any], stated: Mapping[str, int]) -> tuple[ShapeSignature, Labels]:
        """Return one data set's signature and group labels, given its arrays and the sizes that it states."""
        sizes = dict(stated)
        labels, groups = {}, []
        texts = {name: [str(x) for x in arrays[name].tolist()] for name in self.labelled}
        for size in set(self.labelled.values()):
            found = {label for name, own in self.labelled.items() if own == size for label in texts[name]}
            labels[size] = in_order(found)
            expected = sizes.setdefault(size, len(found)) if size in self.free_sizes else self.example.sizes[size]
            if expected != len(found):
                raise SccnfError(f"{size} is {expected}, but the labels name {len(found)} groups")
        for name, size in self.labelled.items():
            if "" in texts[name]:
                raise SccnfError(f"{name}[{texts[name].index('')}] is blank, but every row needs its group")
            place = {label: k for k, label in enumerate(labels[size])}
            groups.append((name, tuple(place[label] for label in texts[name])))
        for length in self.lengths:
            if length.name in arrays:
                found_size = (arrays[length.name].shape[length.axis] - length.offset) // length.factor
                sizes.setdefault(length.size, max(0, found_size))
        for size in self.free_sizes:
            if size not in sizes:
                raise SccnfError(f"nothing in the data gives the size {size}: add it there, or use --set {size}=...")
        return ShapeSignature(tuple((size, sizes[size]) for size in self.free_sizes), tuple(groups)), labels

    def _by_group(
        self, block: Block, signature: ShapeSignature, by_line: frozenset[str], faults: dict[int, str]
    ) -> Block:
        """In a long table, an array over groups has each group's value on the group's lines."""
        arrays, censored = dict(block.arrays), dict(block.censored)
        groups = {self.labelled[name]: np.array(found) for name, found in signature.groups if name in by_line}
        for x in self.lengths:
            if x.name in by_line and x.size in groups and x.axis == 0:
                values, own = arrays[x.name], groups[x.size]
                lines = [np.flatnonzero(own == group) for group in range(own.max() + 1)]
                arrays[x.name] = np.stack([np.fmax.reduce(values[:, k], axis=1) for k in lines], 1)
                if x.name in censored:
                    censored[x.name] = np.stack([np.sign(censored[x.name][:, k].sum(1)) for k in lines], 1)
                differs = ~np.isnan(values) & (values != arrays[x.name][:, own])
                for row in block.rows[differs.reshape(len(values), -1).any(1)].tolist():
                    faults.setdefault(row, f"{x.name} changes within one group")
        return Block(block.rows, arrays, censored)

    def _by_size(self, block: Block, is_wide: bool, faults: dict[int, str]) -> Iterator[tuple[Block, dict[str, int]]]:
        """Split a block where sizes or labels differ, and cut off the blanks that pad a wide table."""
        lengths = [length for length in self.lengths if length.name in block.arrays]
        known = self._known_sizes(block, lengths if is_wide else [], faults)
        parts = [x.tolist() for x in known.values()] + [map(tuple, block.arrays[name]) for name in self.labelled]
        keys = zip(*parts, strict=True) if parts else repeat((), len(block.rows))
        members: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for k, key in enumerate(keys):
            if int(block.rows[k]) not in faults:
                members[key].append(k)
        for chosen in members.values():
            sizes = {size: int(x[chosen[0]]) for size, x in known.items()}
            yield _without_padding(block.take(np.array(chosen)), lengths, sizes, faults), sizes

    def _known_sizes(self, block: Block, padded: Sequence[Length], faults: dict[int, str]) -> dict[str, Array]:
        """Each data set's value of the sizes that it states, and of those that the ``padded`` arrays show."""
        known = {}
        for size in self.free_sizes:
            own = [length for length in padded if length.size == size]
            if size in block.arrays:
                known[size] = values = block.arrays[size]
                is_whole = (values >= 0) & (values < 2**31) & (values == np.floor(values))
                for row, value in zip(block.rows[~is_whole].tolist(), values[~is_whole], strict=True):
                    faults.setdefault(row, f"{size} is {value:g}, but must be a whole number, 0 or more")
            elif any("observed" not in self.example.roles.get(x.name, ()) for x in own):
                # Without an input to tell, a trailing blank is a missing observation rather than padding.
                needed = [-((x.offset - _filled_length(block.arrays[x.name], x.axis)) // x.factor) for x in own]
                known[size] = np.max(needed, axis=0).clip(min=0)
        return known


def _without_padding(block: Block, lengths: Sequence[Length], sizes: dict[str, int], faults: dict[int, str]) -> Block:
    """Cut each axis to its length at these sizes. A data set that has values beyond it gets a fault."""
    arrays, censored = dict(block.arrays), dict(block.censored)
    for x in lengths:
        if x.size not in sizes:
            continue
        end = max(0, x.factor * sizes[x.size] + x.offset)
        for row in block.rows[_filled_length(arrays[x.name], x.axis) > end].tolist():
            faults.setdefault(row, f"{x.size} is {sizes[x.size]}, but {x.name} has more values")
        kept = (slice(None),) * (1 + x.axis) + (slice(end),)
        arrays[x.name] = arrays[x.name][kept]
        if x.name in censored:
            censored[x.name] = censored[x.name][kept]
    return Block(block.rows, arrays, censored)


def _filled_length(array: Array, axis: int) -> Array:
    """For each data set, one more than the last place along an axis that is not blank."""
    filled = np.moveaxis(array != "" if array.dtype == object else ~np.isnan(array), 1 + axis, 1)
    filled = filled.any(axis=tuple(range(2, filled.ndim)))
    return (filled * np.arange(1, filled.shape[1] + 1)).max(axis=1, initial=0)


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the different labels in the order that groups have along any axis: numbers by value, then words."""
    return tuple(sorted(set(labels), key=_natural_order))


def _natural_order(label: str) -> tuple[float, str]:
    try:
        value = float(label.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.inf, label
    return (math.inf if math.isnan(value) else value), label
