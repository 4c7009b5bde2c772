"""Binding a user's arrays to a model: sizes, groups, shapes and supports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.backends.runtime import Runtime
from sccnf.compiler.analysis.graph import Numbering
from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.arrays import show
from sccnf.compiler.frontend.program import Shape, ShapeSignature, Site, element_name
from sccnf.compiler.sizes import array_shapes
from sccnf.data.observations import ROUNDING, find_faults, settle_limits
from sccnf.data.signatures import Labels, Signatures
from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.files.data import Data, read_chunks
from sccnf.files.table import UNLIMITED, Array, Block, Headings, Table

_Part = tuple[Block, ShapeSignature, Labels]


@dataclass(frozen=True)
class Group:
    """The valid data sets of one signature: their rows in the table, and their data as (elements, sets)."""

    signature: ShapeSignature
    rows: Array
    data: Tensor
    labels: Labels
    is_observed: bool  # or else these are only designs, with 1 in place of each observation


@dataclass(frozen=True)
class DataSets:
    """``faults`` says, by row, why a data set is invalid."""

    ids: list[str]
    groups: list[Group]
    faults: dict[int, str]


class Binder(Signatures):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.compilation)
        self.runtime = runtime

    def bind(self, data: Data, designs_only: bool = False, columns: Headings | None = None) -> DataSets:
        """The whole table. With ``designs_only``, the observations may be absent."""
        (whole,) = self.pieces(data, UNLIMITED, designs_only, columns)
        return whole

    def pieces(
        self, data: Data, size: int, designs_only: bool = False, columns: Headings | None = None
    ) -> Iterator[DataSets]:
        """Consecutive pieces of ``size`` data sets, the last fewer, each with its rows numbered from 0."""
        schema = self.schema("input") if designs_only else self.schema("input", "observed")
        if not designs_only and not any("observed" in roles for roles in self.example.roles.values()):
            raise SccnfError("the model observes nothing: write `observe` before each statement about data")
        instance = self.runtime.at(ShapeSignature())
        latents = {name for name, roles in self.example.roles.items() if roles == {"latent"}}
        informed = {site.name for site in instance.sites if not instance.density.is_all_barren(site)}
        schema = replace(schema, informed=frozenset(latents & informed), uninformed=frozenset(latents - informed))
        return map(self._bound, read_chunks(data, schema, size, columns))

    def _bound(self, table: Table) -> DataSets:
        faults, groups = dict(table.faults), []
        for block, signature, labels in self._joined_across_groupings(self.split(table, faults)):
            try:
                groups.append(self._group(block, signature, labels, faults))
            except SccnfError as error:
                reason = f"{error.span}: {error.message}" if isinstance(error, CompileError) else str(error)
                faults |= dict.fromkeys(block.rows.tolist(), reason)
        return DataSets(table.ids, merged([group for group in groups if len(group.rows)]), faults)

    def _joined_across_groupings(self, parts: Iterable[_Part]) -> Iterator[_Part]:
        """Where the model can read its labels with the data, they leave the signature and become an array."""
        alike: dict[object, list[_Part]] = defaultdict(list)
        for block, signature, labels in parts:
            shared = ShapeSignature(signature.sizes)
            if not signature.groups or not self._reads_labels(shared):
                yield block, signature, labels
                continue
            ((name, groups),) = signature.groups
            arrays = {**block.arrays, name: np.tile(groups, (len(block.rows), 1))}
            key = (shared, *labels.items(), *((name, x.shape[1:]) for name, x in arrays.items()), *block.censored)
            alike[key].append((Block(block.rows, arrays, block.censored), shared, labels))
        for same in alike.values():
            blocks, (first, signature, labels) = [part[0] for part in same], same[0]
            rows = np.concatenate([x.rows for x in blocks])
            arrays = {name: np.concatenate([x.arrays[name] for x in blocks]) for name in first.arrays}
            censored = {name: np.concatenate([x.censored[name] for x in blocks]) for name in first.censored}
            yield Block(rows, arrays, censored).take(rows.argsort()), signature, labels

    def _reads_labels(self, signature: ShapeSignature) -> bool:
        try:
            return self.example.labels_only_index and self.runtime.at(signature).density.labelling is not None
        except SccnfError:  # each data set then gets the error that its own grouping gives
            return False

    def _group(self, block: Block, signature: ShapeSignature, labels: Labels, faults: dict[int, str]) -> Group:
        instance = self.runtime.at(signature)
        program, count = instance.program, len(block.rows)
        check_shapes({name: x.shape[1:] for name, x in block.arrays.items()}, instance)
        for name, value in {**program.constants, **{k: np.array(x) for k, x in program.sizes.items()}}.items():
            if name not in block.arrays:
                continue
            for k, *index in np.argwhere(~np.isclose(block.arrays[name], value, ROUNDING, 0)):
                given, expected = block.arrays[name][(k, *index)], value[tuple(index)]
                reason = f"{element_name(name, tuple(index))} is {given:g} in the data, but {expected:g} in the model"
                faults.setdefault(int(block.rows[k]), reason)

        def flat(arrays: Mapping[str, Array], absent: float) -> Tensor:
            names = {site.name for site in instance.graph.data.sites}
            shapes = {name: (count, *program.variables[name].shape) for name in names}
            tensors = {
                name: torch.tensor(arrays.get(name, np.full(shape, absent)), device=HOST).double()
                for name, shape in shapes.items()
            }
            return flatten(instance.graph.data, tensors, count).to(self.runtime.device)

        data = flat(block.arrays, 1.0)
        if instance.density.labelling is not None:
            data = torch.cat([data, data.new_tensor(block.arrays[instance.density.labelling.name].T)])
        is_observed = all(site.name in block.arrays for site in instance.graph.data.sites)
        found = find_faults(instance, data, only_inputs=not is_observed)
        found = settle_limits(instance, data, flat(block.censored, 0.0)) | found
        for k, reason in found.items():
            faults.setdefault(int(block.rows[k]), reason)
        valid = np.flatnonzero(~np.isin(block.rows, list(faults)))
        return Group(signature, block.rows[valid], data[:, valid], labels, is_observed)


def check_shapes(shapes: Mapping[str, Shape], instance: Instance) -> None:
    program = instance.program
    expected = array_shapes(program) | {name: value.shape for name, value in program.constants.items()}
    for name, shape in shapes.items():
        if tuple(shape) != expected.get(name, ()) and not (0 in shape and 0 in expected.get(name, (0,))):
            at = (
                " at " + ", ".join(f"{size} = {value}" for size, value in program.sizes.items())
                if program.sizes
                else ""
            )
            raise SccnfError(f"{name} has {show(tuple(shape))}, but the model{at} needs {show(expected.get(name, ()))}")


def site_values(site: Site, array: Tensor) -> Tensor:
    """A site's elements of its variable, from (sets, *shape) to (*site.shape, 1, sets)."""
    positions = torch.as_tensor(site.target.positions(), device=array.device)
    return array.reshape(len(array), -1).T[positions].unsqueeze(-2)


def flatten(numbering: Numbering, arrays: Mapping[str, Tensor], sets: int) -> Tensor:
    parts = [site_values(site, arrays[site.name]).flatten(0, -2) for site in numbering.sites]
    return torch.cat(parts) if parts else torch.zeros(0, sets, dtype=torch.float64, device=HOST)


def merged(groups: Sequence[Group]) -> list[Group]:
    """In the order of the table, so that its layout has no bearing on the results."""
    alike: dict[object, list[Group]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.rows[0]):
        alike[group.signature, tuple(sorted(group.labels.items())), group.is_observed].append(group)
    return [parts[0] if len(parts) == 1 else joined(parts) for parts in alike.values()]


def joined(parts: Sequence[Group]) -> Group:
    rows = np.concatenate([x.rows for x in parts])
    order = rows.argsort()
    return replace(parts[0], rows=rows[order], data=torch.cat([x.data for x in parts], 1)[:, order])
