"""What the engine asks of a flow, and the divergence that turns its velocity into a density."""

from collections.abc import Sequence
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

Divergence = Literal["exact", "hutchinson"]


class Velocity(Protocol):
    """The right-hand side of the ODE dz/dt = f(t, z, context) that defines a continuous flow."""

    def __call__(self, t: Tensor, z: Tensor, context: Sequence[Tensor], /) -> Tensor:
        """Return dz/dt, shaped like ``z``.

        Rows must not interact, since divergence and error control work row by row.

        Args:
            t: Time, shape ``()``.
            z: State, shape ``(rows, ...)``.
            context: Whatever the flow is conditioned on; may be empty.
        """


@runtime_checkable
class KnowsDivergence(Protocol):
    """A velocity whose structure gives its exact divergence more cheaply than autograd can."""

    def with_divergence(self, t: Tensor, z: Tensor, context: Sequence[Tensor], /) -> tuple[Tensor, Tensor]:
        """Return dz/dt and its divergence, shape ``(rows,)``."""


def velocity_and_divergence(
    velocity: Velocity, t: Tensor, z: Tensor, context: Sequence[Tensor], probe: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The velocity and the trace of its Jacobian J: exact, or Hutchinson's ``probeᵀ J probe``."""
    if probe is None and isinstance(velocity, KnowsDivergence):
        return velocity.with_divergence(t, z, context)
    return autograd_divergence(velocity, t, z, context, probe)


def autograd_divergence(
    velocity: Velocity, t: Tensor, z: Tensor, context: Sequence[Tensor], probe: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The same for any velocity: one backward pass with a probe, else one for each coordinate."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        z = z if differentiable and z.requires_grad else z.detach().requires_grad_()
        dz = velocity(t, z, context)

        def quadratic_form(direction: Tensor) -> Tensor:
            (pulled,) = torch.autograd.grad(
                dz, z, direction, retain_graph=True, create_graph=differentiable, materialize_grads=True
            )
            return (pulled * direction).flatten(1).sum(1)

        trace = z.new_zeros(len(z))
        if dz.requires_grad and probe is not None:
            trace = quadratic_form(probe)
        elif dz.requires_grad:
            coordinates = torch.arange(z.shape[1:].numel(), device=z.device).view(z.shape[1:])
            for coordinate in range(coordinates.numel()):
                trace = trace + quadratic_form((coordinates == coordinate).to(dz.dtype).expand_as(dz))
    return (dz, trace) if differentiable else (dz.detach(), trace.detach())


def rademacher_like(z: Tensor) -> Tensor:
    """Random signs shaped like ``z``: a probe for Hutchinson's estimator of a trace."""
    return torch.randint_like(z, 2) * 2 - 1
