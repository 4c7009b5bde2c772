"""A model at one shape signature, on one device, with the back end that suits each query.

Tensors are float64. ``data`` is (data elements, sets), with NaN where blank. Whatever differs between draws ends in
(draws, sets), as ``u`` does, which is (nodes, draws, sets).
"""

import copy
import math
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.executable import Backend, Executable, Query
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.driver import without_collecting
from sccnf.compiler.frontend.program import Apply, Site, walk
from sccnf.compiler.ir import ode, queries
from sccnf.compiler.ir.density import Density

Kept = TypeVar("Kept")
_WORK_OF_AN_ODE_STATE = 3000  # elements: about 50 steps of 7 slopes and their sums


@dataclass(frozen=True)
class Simulation:
    """``values`` holds each named array as (sets, *shape). ``failures`` says which sets each site spoiled."""

    u: Tensor
    data: Tensor
    values: dict[str, Tensor]
    failures: dict[Site, Tensor]


class Instance:
    """``backend`` is for tests and benchmarks. Left to itself, each query takes the faster one that can run it."""

    def __init__(self, mask: Mask, device: torch.device, backend: Backend = "auto") -> None:
        self.density, self.device, self.backend = Density(mask), device, backend
        self.mask, self.inverse, self.graph = mask, mask.inverse, mask.inverse.graph
        self.program, self.sites = self.graph.program, self.density.sites
        self._effort = ode.Effort()
        self._kept: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def once(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """What ``make`` returned when it was first called with this key."""
        if key not in self._kept:
            with self._lock:
                if key not in self._kept:
                    self._kept[key] = make()
        return self._kept[key]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)

    @cached_property
    def rough(self) -> "Instance":
        """The same model with ODEs solved quickly, for work that only steers a search or trains a guide."""
        if not self.ode_states:
            return self
        other = copy.copy(self)
        other._effort = ode.ROUGH
        return other

    @cached_property
    def _calls(self) -> list[tuple[int, Apply]]:
        """Each function call, with the passes of its statement."""
        return [
            (len(statement.target.coordinates[0]), expr)
            for statement in self.program.body.statements
            for expr in walk(*statement.operands())
            if isinstance(expr, Apply)
        ]

    @cached_property
    def elements(self) -> int:
        """About how many numbers one draw's density touches."""
        widest = max((passes * math.prod(call.shape) for passes, call in self._calls), default=1)
        combinations = self.density.enumeration.combinations if self.density.enumeration else 1
        return (len(self.graph.data) + len(self.mask) + widest) * combinations

    @cached_property
    def ode_states(self) -> int:
        return sum(passes * math.prod(x.operands[0].shape) for passes, x in self._calls if x.derivative is not None)

    @property
    def work(self) -> int:
        """The same as a measure of time rather than memory, by which budgets are set."""
        return self.elements + _WORK_OF_AN_ODE_STATE * self.ode_states

    def run(
        self,
        query: Query,
        inputs: Mapping[Any, Tensor],
        fixed: Mapping[Any, Tensor],
        *settings: Hashable,
        is_brief: bool = False,
    ) -> dict[Any, Tensor]:
        """Run ``query(density, arrays, *settings)`` for each draw of each data set.

        Args:
            inputs: Shaped (..., draws, sets), as the results are. Either of the two may be 1 for all.
            fixed: The same for all draws, shaped (..., sets).
            is_brief: The work is too little to be worth compiling.
        """
        shapes = [(key, x.shape[:-2]) for key, x in inputs.items()]
        fixed_shapes = [(key, x.shape[:-1]) for key, x in fixed.items()]
        needs_graph = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs.values(), *fixed.values()))
        backend: Backend = "torch" if needs_graph or (is_brief and self.backend == "auto") else self.backend

        def build() -> Executable:
            def ask(density: Density, arrays: queries.Arrays) -> queries.Arrays:
                return query(density, arrays, *settings)

            with without_collecting():
                return Executable(
                    self.density, ask, dict(shapes), dict(fixed_shapes), self._effort, self.device, backend
                )

        return self.once((query, settings, *shapes, None, *fixed_shapes, self._effort, backend), build)(inputs, fixed)

    def part(self, data: Tensor, site: Site) -> Tensor:
        """A site's rows of the flat data, in the site's shape."""
        return data[self.graph.data.slices[site]].unflatten(0, site.shape)

    def inputs_in(self, data: Tensor) -> dict[Hashable, Tensor]:
        """What ``simulate`` needs to be given, to keep the design of these data sets."""
        given: dict[Hashable, Tensor] = {x: self.part(data[:, None], x) for x in self.sites if x.role == "input"}
        if self.density.labelling is not None:
            given["labels"] = data[len(self.graph.data) :, None]
        return given

    def seeds(self, draws: int, sets: int) -> Tensor:
        """Fresh ones from torch's own generator."""
        return torch.rand(draws, sets, dtype=torch.float64, device=self.device)

    def simulate(self, sets: int, given: Mapping[Hashable, Tensor], seeds: Tensor | None = None) -> Simulation:
        """Draw every site that is not ``given``, as (*site.shape, 1, sets). ``seeds`` is (1, sets)."""
        found = self.run(queries.simulate, {"seed": self.seeds(1, sets) if seeds is None else seeds, **given}, {})
        values = {key[1]: x[..., 0, :].movedim(-1, 0) for key, x in found.items() if isinstance(key, tuple)}
        failures = {site: found[site][0] != 0 for site in self.sites if site in found}
        return Simulation(found["u"], found["data"][:, 0], values, failures)

    def log_joint(self, u: Tensor, data: Tensor) -> Tensor:
        """log p(u, data), shaped (draws, sets), with discrete and barren latents summed out.

        Where the model is undefined the density is 0. NaN means that it could not be computed. It has a first
        derivative by ``u``.
        """
        if torch.is_grad_enabled() and u.requires_grad and not data.requires_grad:
            return _LogJoint.apply(u.expand(-1, -1, max(u.shape[-1], data.shape[-1])), data, self)
        return self.run(queries.log_joint, {"u": u}, {"data": data})["log_prob"]

    def log_joint_and_gradient(self, u: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        found = self.run(queries.log_joint_and_gradient, {"u": u}, {"data": data})
        return found["log_prob"], found["gradient"]

    def results(self, u: Tensor, data: Tensor, seeds: Tensor | None = None) -> dict[str, Tensor]:
        """Latents in their own units and reports, (*shape, draws, sets). The rest is drawn here, exactly."""
        seeds = self.seeds(u.shape[1], max(u.shape[2], data.shape[1])) if seeds is None else seeds
        return self.run(queries.results, {"u": u, "seed": seeds}, {"data": data})


class _LogJoint(torch.autograd.Function):
    """Hands autograd the IR's own gradient, so that it need not record every operation."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, data: Tensor, instance: Instance) -> Tensor:
        log_prob, gradient = instance.log_joint_and_gradient(u, data)
        ctx.save_for_backward(gradient)
        return log_prob.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None, None]:
        return torch.where(weight != 0, ctx.saved_tensors[0] * weight, 0.0), None, None
