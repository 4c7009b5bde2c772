"""When training stops, and its learning rate on the way: warm up, hold, then cool down linearly to 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sccnf.errors import SccnfError


@dataclass(frozen=True)
class Record:
    """One look at held-out data. The ``score`` is in the task's own units; lower is better."""

    step: int
    seconds: float
    score: float


@dataclass(frozen=True)
class Plateau:
    """The rule that ends training when the user sets no budget. It counts steps, so it is repeatable.

    Training has stopped paying once the score is ``enough``, or when the latest doubling of the steps
    lowered it by less than ``gain`` plus ``relative_gain`` of itself.
    Scores are noisy, so that second test waits for the ``patience``.
    """

    gain: float = 0.0
    relative_gain: float = 0.1
    enough: float = -math.inf
    min_steps: int = 200
    patience: int = 0
    max_steps: int = 50_000

    def reached(self, records: Sequence[Record]) -> bool:
        step = records[-1].step
        if step < self.min_steps:
            return False
        best = min(record.score for record in records)
        before = min((record.score for record in records if record.step <= step / 2), default=math.inf)
        stalled = before - best < self.gain + self.relative_gain * abs(best)
        return step >= self.max_steps or best <= self.enough or (stalled and step >= self.patience)


@dataclass
class Schedule:
    """A budget of ``seconds`` or ``steps``; with neither, the ``plateau`` rule sets ``steps`` on the way.

    With ``may_end_early``, that rule may also shorten the given ``steps``.
    """

    seconds: float | None = None
    steps: int | None = None
    plateau: Plateau = Plateau()
    warmup_steps: int = 30
    cooling_share: float = 0.4
    may_end_early: bool = False

    def __post_init__(self) -> None:
        if self.seconds is not None and self.steps is not None:
            raise SccnfError("give a budget in seconds or in steps, not both")
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise SccnfError(f"seconds must be a positive number, not {self.seconds}")
        if self.steps is not None and (self.steps < 0 or self.steps != int(self.steps)):
            raise SccnfError(f"steps must be a whole number, 0 or more, not {self.steps}")

    def done(self, step: int, seconds: float) -> float:
        """The share of the budget that is spent; 0 while the end is still open."""
        if self.seconds is not None:
            return seconds / self.seconds
        if self.steps is not None:
            return step / self.steps if self.steps else 1.0
        return 0.0

    def rate(self, step: int, done: float) -> float:
        """The factor on the peak learning rate."""
        return min(1.0, (step + 1) / self.warmup_steps, (1 - done) / self.cooling_share)

    def review(self, records: Sequence[Record]) -> None:
        """Start cooling down if the end is open and training no longer pays."""
        is_open = self.seconds is None and (self.steps is None or self.may_end_early)
        if is_open and self.plateau.reached(records):
            end = math.ceil(records[-1].step / (1 - self.cooling_share))
            self.steps = end if self.steps is None else min(self.steps, end)
