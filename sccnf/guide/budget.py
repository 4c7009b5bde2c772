"""How long a guide trains. Everything is counted in steps and not by the clock, so a seed repeats a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from sccnf.backends.instance import Instance
from sccnf.training.schedule import Plateau, Schedule

_WITHOUT_A_DENSITY = Plateau(gain=0.02, relative_gain=0, min_steps=1000, max_steps=20_000)  # -log q has no zero
_WITH_A_DENSITY = Plateau(gain=0.004, relative_gain=0.15, enough=0.01, min_steps=100, patience=1000, max_steps=12_000)
_ROWS_FOR_A_STEP_OF_PATIENCE = 12


@dataclass(frozen=True)
class JobCosts:
    """The time of a whole job, in training steps, as measured on the example models.

    With K the symmetric KL of the start, n steps leave a KL of about K / (1 + n / h). A data set then takes
    a √KL longer to answer than it would with a perfect guide. So for R data sets, training can lower

        n + R a √(K / (1 + n / h)),    which is least at    1 + n / h = (R a √K / 2h) ^ (2/3).

    Attributes:
        halving_steps: h.
        small_price: a, for a model with up to ``small_nodes`` latents; measured, 0.3 to 1. It grows as their number to
            the power 1.5: hierarchies of 10 and 103 latents gave 3 and about 50.
        large_nodes: Beyond this a falls as fast again, since the samplers then owe less and less to the flow.
        ode_factor: On a. Solving dwarfs the network, and a data set needs more solves than a step does.
        overhead: What it costs to train at all.
        worst_kl: The highest K that counts.
    """

    halving_steps: float = 12.0
    small_price: float = 0.5
    small_nodes: int = 5
    large_nodes: int = 100
    ode_factor: float = 3.0
    overhead: float = 20.0
    worst_kl: float = 16.0

    def price(self, instance: Instance) -> float:
        """The model's a."""
        nodes = max(self.small_nodes, len(instance.mask))
        price = self.small_price * (min(nodes, self.large_nodes**2 / nodes) / self.small_nodes) ** 1.5
        return price * self.ode_factor if instance.ode_states else price

    def best_steps(self, rows: int, price: float, kl: float) -> int:
        """The number of steps that makes the job shortest, which is 0 unless they save more than the overhead."""
        untrained = rows * price * math.sqrt(max(0.0, min(self.worst_kl, kl)))
        gain = max(1.0, untrained / (2 * self.halving_steps)) ** (2 / 3)
        steps = round(self.halving_steps * (gain - 1))
        if self.overhead + steps + untrained / math.sqrt(gain) >= untrained:
            return 0
        return steps


@dataclass(frozen=True)
class Budget:
    """With neither limit, training lasts as long as it pays: for a table of ``rows``, or else for any number."""

    seconds: float | None = None
    steps: int | None = None
    rows: int | None = None
    costs: JobCosts = JobCosts()

    def __post_init__(self) -> None:
        Schedule(self.seconds, self.steps)  # refuses a wrong limit before any work is done

    def schedule(self, instance: Instance, start_kl: Callable[[], float]) -> Schedule | None:
        """The schedule for a model at its largest signature, or None if its table is best answered untrained.

        ``start_kl`` measures the symmetric KL of the untrained guide. It is called only if that can matter.
        """
        if not instance.program.has_density:
            return Schedule(self.seconds, self.steps, _WITHOUT_A_DENSITY)
        if self.rows is None or self.seconds is not None or self.steps is not None:
            return Schedule(self.seconds, self.steps, _WITH_A_DENSITY)

        price = self.costs.price(instance)
        if not self.costs.best_steps(self.rows, price, self.costs.worst_kl):
            return None
        kl = start_kl()
        steps = self.costs.best_steps(self.rows, price, kl)
        if not steps or kl <= _WITH_A_DENSITY.enough:
            return None
        patience = min(_WITH_A_DENSITY.patience, self.rows // _ROWS_FOR_A_STEP_OF_PATIENCE)
        schedule = Schedule(steps=steps, plateau=replace(_WITH_A_DENSITY, patience=patience), may_end_early=True)
        schedule.warmup_steps = min(schedule.warmup_steps, math.ceil(steps / 5))
        return schedule
