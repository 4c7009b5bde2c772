"""The training loop that every flow uses."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from sccnf.devices import reseed
from sccnf.errors import SccnfError
from sccnf.process_group import ProcessGroupError, current_group
from sccnf.progress import progress_bar
from sccnf.training.average import Average
from sccnf.training.checkpoint import Checkpoint, weights_of
from sccnf.training.schedule import Record, Schedule
from sccnf.training.step import Step

_MAX_SKIPS_IN_A_ROW = 100
_STEPS_BETWEEN_WAITS = 10  # how far the host may run ahead of a GPU


class Task(Protocol):
    """What ``fit`` trains on: a loss to differentiate, and a held-out score called ``score_name``."""

    score_name: str

    def loss(self, done: float) -> Tensor:
        """The loss on a fresh batch, when a share ``done`` of the budget is spent."""

    def score(self) -> float:
        """A figure on held-out data that falls as the model improves."""


@dataclass
class History:
    """The steps and seconds spent, the batches that were ``skipped`` as not finite, and the held-out scores."""

    steps: int = 0
    seconds: float = 0.0
    skipped: int = 0
    records: list[Record] = field(default_factory=list)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "History":
        """The inverse of ``dataclasses.asdict``."""
        return cls(**{**saved, "records": [Record(**record) for record in saved["records"]]})


def fit(
    task: Task,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    *,
    max_gradient_norm: float,
    progress: bool,
    average: Average[Any] | None = None,
    checkpoint: Checkpoint | None = None,
    capture: bool = False,
) -> History:
    """Train until the schedule ends. A batch whose gradient is not finite is counted and skipped.

    Under `torchrun` every process draws batches of its own, and all keep the same weights and the same clock.

    Args:
        average: Updated after every step.
        checkpoint: Written now and then, and on Ctrl-C or SIGTERM. A run that resumes from it counts the
            steps and seconds already spent, and on a CPU takes the very steps of an unbroken run.
        capture: On a GPU, record the loss and its gradient as a graph. The loss must suit ``Replay``, and
            so ignore ``done``. The first step, which tunes and compiles kernels, is then off the clock.
    """
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    if checkpoint and average:
        checkpoint = replace(checkpoint, parts={**checkpoint.parts, "average": average.model})
    history = _resume(checkpoint, optimizer, schedule)
    step = Step(task.loss, optimizer, max_gradient_norm, capture)
    step.skipped += history.skipped
    started, saved_at = time.perf_counter() - history.seconds, history.seconds
    off_the_clock = history.steps + 1 if capture and step.device.type == "cuda" else None
    processes = current_group()
    if processes.size > 1:
        schedule.seconds = processes.gather(schedule.seconds)[0]
        weights = weights_of(optimizer)
        if average:
            weights += average.model.parameters()
        processes.follow_leader(weights)
        reseed(int(torch.randint(2**31, ())) + processes.rank, step.device)

    def save() -> None:
        if checkpoint:
            history.skipped = int(step.skipped)
            checkpoint.save(optimizer, asdict(history))

    bar = progress_bar("training", progress, unit=" steps", initial=history.steps, total=schedule.steps)
    with bar, _deferred_signals(checkpoint is not None) as signals, _if_a_member_is_lost(save):

        def review() -> None:
            history.skipped = int(step.skipped)
            with torch.no_grad():
                processes.follow_leader(weights_of(optimizer))  # unlike processors round differently
                history.records.append(Record(history.steps, history.seconds, *processes.mean(task.score())))
            bar.set_postfix_str(f"{task.score_name} {history.records[-1].score:.3g}", refresh=False)

        while (done := schedule.done(history.steps, history.seconds)) < 1:
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * schedule.rate(history.steps, done)
            step(done)
            history.steps += 1
            if average:
                average.update(history.steps)
            if history.steps % _STEPS_BETWEEN_WAITS == 0:
                _check_skips(int(step.skipped_in_a_row))
            if history.steps == off_the_clock:
                started = time.perf_counter() - history.seconds
            history.seconds, is_stopping = processes.mean(time.perf_counter() - started, len(signals))
            if _review_is_due(history):
                review()
                schedule.review(history.records)
            if schedule.steps:
                bar.total = schedule.steps
            elif done:
                bar.total = max(history.steps, round(history.steps / done))
            bar.update()
            if checkpoint and (is_stopping or history.seconds - saved_at >= checkpoint.every_seconds):
                saved_at = history.seconds
                save()
            if is_stopping:
                raise KeyboardInterrupt(f"the same command with --resume goes on from {checkpoint and checkpoint.path}")
        review()
        bar.total = history.steps
    return history


def _resume(checkpoint: Checkpoint | None, optimizer: torch.optim.Optimizer, schedule: Schedule) -> History:
    saved = checkpoint.restore(optimizer) if checkpoint else None
    history = History() if saved is None else History.from_dict(saved)
    for count in range(len(history.records)):  # an open-ended schedule may already have set its end
        schedule.review(history.records[: count + 1])
    return history


def _review_is_due(history: History) -> bool:
    latest = history.records[-1].step if history.records else 0
    return history.steps >= latest + max(50, latest // 8)


def _check_skips(in_a_row: int) -> None:
    if in_a_row >= _MAX_SKIPS_IN_A_ROW:
        raise SccnfError(f"training failed: {in_a_row} batches in a row had no finite gradient")


@contextmanager
def _if_a_member_is_lost(save: Callable[[], None]) -> Iterator[None]:
    """Contact fails only between steps, or before one is applied."""
    try:
        yield
    except ProcessGroupError:
        save()
        raise


@contextmanager
def _deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Note a first Ctrl-C or SIGTERM instead of acting on it, as half a step is no state to save."""
    received: list[int] = []
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
