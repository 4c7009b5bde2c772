"""What a stage returns, and the attempt that most stages make."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.laplace.search import Survey
from sccnf.samplers.importance import Proposal, Sample, draw_until
from sccnf.samplers.settings import Settings


@dataclass(frozen=True)
class Outcome:
    """Where some data sets ended. ``sample.sets`` are their places in the target; with ``reasons`` they failed."""

    sample: Sample
    method: str
    reasons: Sequence[str] = ()

    def within(self, sets: Tensor) -> "Outcome":
        return replace(self, sample=self.sample.within(sets))


def attempt(
    proposal: Proposal,
    found: Survey,
    sets: Tensor,
    settings: Settings,
    budget: int,
    method: str,
    is_last: bool = False,
    most_dead: float = 1.0,
) -> Generator[Outcome, None, Tensor]:
    """Importance sampling for the ``sets`` of a survey. Yields the answers, and returns the sets that have none."""
    if not budget or not len(sets):
        return sets
    failed = []
    for sample in draw_until(proposal, found[sets].landmarks, settings, budget, is_last, most_dead):
        failed.append(sets[sample.sets[~sample.passed]])
        if sample.passed.any():
            yield Outcome(sample[sample.passed].within(sets), method)
    return torch.cat(failed).sort().values
