"""One optimiser step, which leaves the weights alone if its gradient is not finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError, is_solver_failure
from sccnf.training.replay import Replay


class Step:
    """Differentiate ``loss(done)``, clip the gradient and apply it.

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
        self._loss, self._optimizer, self._max_norm, self._done = loss, optimizer, max_gradient_norm, 0.0
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.device = self._weights[0].device
        self._replay = Replay(self._backward, self.device) if capture and self.device.type == "cuda" else None
        self.skipped = torch.zeros((), dtype=torch.int64, device=self.device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)

    def __call__(self, done: float) -> None:
        self._done = done
        failed = (self._replay or self._backward)()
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
            norm = torch.nn.utils.clip_grad_norm_(self._weights, self._max_norm, foreach=True)
        except (SolverError, AssertionError) as error:
            if not is_solver_failure(error):
                raise
            norm = torch.full((), math.nan, device=self.device)
        failed = ~norm.isfinite()
        self.skipped.add_(failed)
        self.skipped_in_a_row.add_(1).mul_(failed)
        return failed
