"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient covariance."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _DECAY, _BASIS_DECAY = 0.9, 0.99, 0.95
_STEPS_BETWEEN_STATISTICS = 2
_STEPS_BETWEEN_BASES = 20
_LARGEST_SIDE, _MOST_MATRICES = 96, 64  # past these, rotating costs more than it gains


class Soap(torch.optim.Optimizer):
    """The SOAP optimiser, for parameters that are stacks of small matrices.

    A parameter of three axes is a stack of matrices. Any other gets plain Adam.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    # torch's own versions of the next two import its compiler, which takes most of a second.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [
                parameter for parameter in group["params"] if parameter.grad is not None and parameter.numel()
            ]
            states = [self._state_of(parameter) for parameter in parameters]
            gradients = [parameter.grad for parameter in parameters]
            means, squares = [state["mean"] for state in states], [state["square"] for state in states]
            counts = [int(state["step"].add_(1)) for state in states]
            for state, gradient, count in zip(states, gradients, counts, strict=True):
                _follow_basis(state, gradient, count)

            rotated = [_rotate(state, gradient) for state, gradient in zip(states, gradients, strict=True)]
            torch._foreach_lerp_(means, rotated, 1 - _MOMENTUM)
            torch._foreach_lerp_(squares, torch._foreach_mul(rotated, rotated), 1 - _DECAY)
            scales = torch._foreach_rsqrt(torch._foreach_add(squares, 1e-20))
            for parameter, state, update, count in zip(
                parameters, states, torch._foreach_mul(means, scales), counts, strict=True
            ):
                debias = (1 - _DECAY**count) ** 0.5 / (1 - _MOMENTUM**count)
                parameter.add_(_rotate(state, update, back=True), alpha=-float(group["lr"]) * debias)

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        state = self.state[parameter]
        if not state:
            state |= {
                "step": torch.zeros(()),
                "mean": torch.zeros_like(parameter),
                "square": torch.zeros_like(parameter),
            }
            for side, axis in (("left", 1), ("right", 2)):
                if (
                    parameter.ndim == 3
                    and len(parameter) <= _MOST_MATRICES
                    and 1 < parameter.shape[axis] <= _LARGEST_SIDE
                ):
                    identity = torch.eye(parameter.shape[axis], dtype=parameter.dtype, device=parameter.device)
                    state[side] = identity.repeat(len(parameter), 1, 1)
                    state[f"{side}_covariance"] = torch.zeros_like(state[side])
        return state


def _rotate(state: dict[str, Any], matrix: Tensor, back: bool = False) -> Tensor:
    if "left" in state:
        matrix = torch.bmm(state["left"] if back else state["left"].mT, matrix)
    if "right" in state:
        matrix = torch.bmm(matrix, state["right"].mT if back else state["right"])
    return matrix


def _follow_basis(state: dict[str, Any], gradient: Tensor, count: int) -> None:
    """Track the covariances, and now and then turn the basis by one step of orthogonal iteration."""
    if count % _STEPS_BETWEEN_STATISTICS:
        return
    for side, axis in (("left", 1), ("right", 2)):
        if side not in state:
            continue
        rows = gradient if side == "left" else gradient.mT
        covariance, basis = state[f"{side}_covariance"], state[side]
        covariance.baddbmm_(rows, rows.mT, beta=_BASIS_DECAY, alpha=1 - _BASIS_DECAY)
        if count % _STEPS_BETWEEN_BASES == 0:
            # The ridge keeps the columns independent where the gradient has been zero.
            size = covariance.diagonal(0, 1, 2).amax(1)[:, None, None]
            turned = torch.baddbmm(basis, covariance / (size + 1e-30), basis, beta=1e-6)
            order = (basis * turned).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
            new_basis = torch.linalg.qr(turned.take_along_dim(order, 2)).Q
            overlap = new_basis.mT @ basis
            for name, change in (("mean", overlap), ("square", overlap.square())):
                state[name].copy_(change @ state[name] if axis == 1 else state[name] @ change.mT)
            basis.copy_(new_basis)
