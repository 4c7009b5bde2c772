"""One optimiser step, which leaves the weights alone if its gradient is not finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError, is_solver_failure
from sccnf.process_group import current_group
from sccnf.training.checkpoint import weights_of
from sccnf.training.replay import Replay


class Step:
    """Differentiate ``loss(done)``, clip the gradient, average it over all processes and apply it.

    With ``capture``, a GPU replays all but the optimiser's part as one graph. A fused torch optimiser
    also decides on the device whether to skip, so that the host never waits; any other is asked only
    once the gradient is known to be finite.

    Attributes:
        skipped: Steps skipped so far, shape ``()``, on the device.
        skipped_in_a_row: The same since the last step that was taken.
    """

    def __init__(
        self,
        loss: Callable[[float], Tensor],
        optimizer: torch.optim.Optimizer,
        max_gradient_norm: float,
        capture: bool = False,
    ) -> None:
        self._loss = loss
        self._optimizer = optimizer
        self._max_norm = max_gradient_norm
        self._done = 0.0
        self._weights = weights_of(optimizer)
        self._group = current_group()
        self.device = self._weights[0].device
        self._replay = Replay(self._backward, self.device) if capture and self.device.type == "cuda" else None
        self.skipped = torch.zeros((), dtype=torch.int64, device=self.device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)

    def __call__(self, done: float) -> None:
        self._done = done
        failed = (self._replay or self._backward)()
        if self._group.size > 1:
            failed = self._average_gradients(failed)
        self.skipped.add_(failed)
        self.skipped_in_a_row.add_(1).mul_(failed)
        if self.device.type == "cuda" and self._optimizer.defaults.get("fused"):
            vars(self._optimizer)["found_inf"] = failed.float()  # as torch's own GradScaler tells it
            self._optimizer.step()
            del vars(self._optimizer)["found_inf"]
        elif not failed:
            self._optimizer.step()

    def _backward(self) -> Tensor:
        """Leave a clipped gradient on the weights, and return whether it is unusable."""
        self._optimizer.zero_grad()
        try:
            self._loss(self._done).backward()
            norm = self._clip()
        except (SolverError, AssertionError) as error:
            if not is_solver_failure(error):
                raise
            norm = torch.full((), math.nan, device=self.device)
        return ~norm.isfinite()

    def _clip(self) -> Tensor:
        """Scale the gradient down to the largest norm, and return the norm that it had."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        torch._foreach_mul_(gradients, (self._max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _average_gradients(self, failed: Tensor) -> Tensor:
        """Over the members whose own is usable, in one message. The step fails only if none is."""
        for weight in self._weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        flat = torch.cat([*(x.reshape(-1) for x in gradients), gradients[0].new_ones(1)])
        flat = self._group.sum(torch.where(failed, 0, flat))
        means = (flat[:-1] / flat[-1].clamp(min=1)).split([x.numel() for x in gradients])
        torch._foreach_copy_(gradients, [mean.view(x.shape) for mean, x in zip(means, gradients, strict=True)])
        return flat[-1] == 0
