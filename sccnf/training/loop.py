"""The training loop that every flow uses."""

import sys
import time
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from sccnf.cnf.solve import SolverError
from sccnf.errors import SccnfError
from sccnf.training.schedule import Record, Schedule

_MAX_SKIPS_IN_A_ROW = 100


class Task(Protocol):
    """What is being learned."""

    score_name: str

    def loss(self, done: float) -> Tensor:
        """The loss on a fresh batch, when a share ``done`` of the budget is spent."""

    def score(self) -> float:
        """A figure on held-out data that falls as the model improves."""


@dataclass
class History:
    steps: int = 0
    seconds: float = 0.0
    skipped: int = 0
    records: list[Record] = field(default_factory=list)


def fit(
    task: Task,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    *,
    max_gradient_norm: float,
    progress: bool,
) -> History:
    """Train until the schedule ends. A batch whose gradient is not finite is counted and skipped."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    history, skips_in_a_row, next_review = History(), 0, 50
    started = time.perf_counter()
    with _progress_bar(progress) as bar:

        def review() -> None:
            with torch.no_grad():
                history.records.append(Record(history.steps, history.seconds, task.score()))
            bar.set_postfix_str(f"{task.score_name} {history.records[-1].score:.3g}", refresh=False)

        while (done := schedule.done(history.steps, history.seconds)) < 1:
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * schedule.rate(history.steps, done)
            optimizer.zero_grad()
            if _backward(task, done, parameters, max_gradient_norm):
                optimizer.step()
                skips_in_a_row = 0
            else:
                history.skipped += 1
                skips_in_a_row += 1
            if skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
                raise SccnfError(f"training failed: {skips_in_a_row} batches in a row had no finite gradient")
            history.steps += 1
            history.seconds = time.perf_counter() - started
            if history.steps >= next_review:
                next_review += max(50, history.steps // 8)
                review()
                schedule.review(history.records)
            bar.total = max(history.steps, round(history.steps / done)) if done else None
            bar.update()
        review()
        bar.total = history.steps
    return history


def _backward(task: Task, done: float, parameters: list[Tensor], max_norm: float) -> bool:
    """Leave a clipped gradient on the parameters, and say whether it is finite."""
    try:
        task.loss(done).backward()
    except SolverError:
        return False
    return bool(torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True).isfinite())


def _progress_bar(shown: bool) -> "tqdm[None]":
    # A log file gets a line now and then rather than ten a second.
    return tqdm(
        desc="training", unit=" steps", disable=not shown, mininterval=0.2 if sys.stderr.isatty() else 10
    )
