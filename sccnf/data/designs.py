"""Simulating whole data sets: the sizes, inputs and blanks that the model states, or else a user's table has."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sccnf.backends.instance import Simulation
from sccnf.backends.runtime import Runtime
from sccnf.compiler.frontend.program import ShapeSignature, Site
from sccnf.compiler.sizes import free_sizes
from sccnf.data.binding import DataSets, Group
from sccnf.errors import SccnfError, SccnfWarning


class Designs:
    """Simulations that are undefined or overflow are counted, with the first statement at fault."""

    def __init__(self, runtime: Runtime, table: DataSets | None) -> None:
        self.runtime, self.groups = runtime, table.groups if table else []
        program = runtime.example
        self.ranges = {size: program.ranges[size] for size in free_sizes(runtime.compilation, program)}
        inputs = [site for site in program.body.sites if site.role == "input"]
        lacking = [f"the input `{site.name}` has no distribution" for site in inputs if site.distribution is None]
        lacking += [f"the size `{size}` has no range" for size, covered in self.ranges.items() if covered is None]
        if table is not None and not self.groups:
            row, reason = min(table.faults.items())
            raise SccnfError(f"no data set is valid; in the first, `{table.ids[row]}`, {reason}")
        if lacking and not self.groups:
            raise SccnfError(f"{lacking[0]}: give it one in the model, fix it with --set, or give a table with --data")
        # What the model states is covered besides the table, as far as it stands without the table.
        self._is_self_contained = not lacking
        self._states_anything = any(site.distribution for site in inputs) or any(self.ranges.values())
        self.has_blanks = any(bool(group.data.isnan().any()) for group in self.groups)
        self.simulated, self.failures = 0, Counter[str]()

    @property
    def largest(self) -> ShapeSignature:
        signatures = [group.signature for group in self.groups]
        if self._is_self_contained:
            signatures.append(
                ShapeSignature(tuple((size, covered[1]) for size, covered in self.ranges.items() if covered))
            )
        return max(signatures, key=lambda signature: sum(size for _, size in signature.sizes))

    def size_ranges(self) -> dict[str, tuple[int, int]]:
        """The smallest and largest value of each size among the designs."""
        seen = {
            size: [*covered] if covered and self._is_self_contained else [] for size, covered in self.ranges.items()
        }
        for group in self.groups:
            for size, value in group.signature.sizes:
                seen[size].append(value)
        return {size: (min(values), max(values)) for size, values in seen.items()}

    def choose_group(self) -> Group:
        return self.groups[int(torch.tensor([float(len(group.rows)) for group in self.groups]).multinomial(1))]

    def choose(self) -> tuple[ShapeSignature, Group | None]:
        """A signature, with the table's data sets of it unless the design is the model's own."""
        if self.groups and not (self._is_self_contained and self._states_anything and torch.rand(()) < 0.5):
            group = self.choose_group()
            return group.signature, group
        sizes = [(size, int(torch.randint(ends[0], ends[1] + 1, ()))) for size, ends in self.ranges.items() if ends]
        return ShapeSignature(tuple(sizes)), None

    def group_at(self, signature: ShapeSignature) -> Group | None:
        return next((group for group in self.groups if group.signature == signature), None)

    def simulate(
        self, signature: ShapeSignature, group: Group | None, sets: int, is_rough: bool = False
    ) -> tuple[Simulation, Tensor]:
        """Also returns which simulations are finite. ``is_rough`` ones solve ODEs less precisely."""
        instance, inputs = self.runtime.at(signature), {}
        instance = instance.rough if is_rough else instance
        is_blank = torch.zeros(1, 1, dtype=torch.bool, device=self.runtime.device)
        if group is not None:
            designs = group.data[:, torch.randint(len(group.rows), (sets,), device=group.data.device)]
            is_blank, inputs = designs.isnan(), instance.inputs_in(designs.nan_to_num(1.0))
            # An input's own distribution is covered by the model's designs where it has them, and otherwise here.
            if not self._is_self_contained and torch.rand(()) >= 0.5:
                inputs = {x: value for x, value in inputs.items() if not isinstance(x, Site) or x.distribution is None}
        simulation = instance.simulate(sets, inputs)
        is_finite = (simulation.data.isfinite() | is_blank).all(0) & simulation.u.isfinite().all((0, 1))
        self._count(simulation.failures, is_finite)
        if is_blank.any():
            simulation = replace(simulation, data=simulation.data.masked_fill(is_blank, torch.nan))
            for site in instance.graph.data.sites:
                flat = simulation.values[site.name].reshape(sets, -1).clone()
                flat[:, site.target.positions().ravel()] = simulation.data[instance.graph.data.slices[site]].T
                simulation.values[site.name] = flat.view(simulation.values[site.name].shape)
        return simulation, is_finite

    def _count(self, failures: dict[Site, Tensor], is_finite: Tensor) -> None:
        self.simulated += len(is_finite)
        unexplained = ~is_finite
        if not unexplained.any():
            return
        for site, failed in failures.items():
            self.failures[f"{site.span}: `{site.span.text}`"] += int((failed & unexplained).sum())
            unexplained = unexplained & ~failed

    def describe_failures(self) -> Sequence[str]:
        return [
            f"{place} overflowed or was undefined in {100 * count / self.simulated:.3g}% of the simulations"
            for place, count in self.failures.most_common()
            if count
        ]

    def nothing_finite(self) -> SccnfError:
        return SccnfError(f"no simulation is finite, so there is nothing to train on: {self.describe_failures()[0]}")

    def warn_of_failures(self, consequence: str) -> None:
        for failure in self.describe_failures():
            warnings.warn(f"{failure}. {consequence}", SccnfWarning, stacklevel=2)
