"""NumPyro's NUTS from CSV to CSV, on the first data sets of the table."""

import os
from typing import Any

import numpyro

from benchmarks import common, nuts
from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.speed.cases import ESS, Study
from benchmarks.peers.speed.chains import BATCH, WARM_UP, Sampler
from benchmarks.peers.speed.nuts_table import Table, import_seconds

_TRIAL_DRAWS = 200
# XLA then compiles a whole trajectory as one function instead of dispatching each operation: over twice as fast.
_FUSED_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"


def _compile_seconds(sampler: Sampler, data: Arrays, is_vmapped: bool) -> float:
    """A first short run, less a second."""
    seconds = []
    for _ in range(2):
        with common.timed() as clock:
            sampler.advance(sampler.start(data), 1, is_vmapped)
        seconds.append(clock.cpu_seconds)
    return seconds[0] - seconds[1]


def _trial_seconds(sampler: Sampler, data: Arrays, is_vmapped: bool) -> float:
    with common.timed() as clock:
        sampler.advance(sampler.start(data), WARM_UP + _TRIAL_DRAWS, is_vmapped)
    return clock.cpu_seconds


def measure(study: Study, job: str) -> Record:
    """Chains are looped over or vmapped, as is faster. Large models leave no idle lanes, so they are looped over."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FUSED_LOOPS}"
    numpyro.enable_validation(False)
    table, case = Table(study), study.case
    sampler = Sampler(nuts.for_sampling(study.name), case.latents, dense_mass=not (case.is_large or case.is_curved))
    record: Record = {"compile_seconds": _compile_seconds(sampler, nuts.masked(table.head(1)), is_vmapped=False)}
    is_vmapped, block = False, 1
    if not case.is_large:
        first = nuts.masked(table.head(BATCH))
        sampler.advance(sampler.start(first), 1, is_vmapped=True)  # compiles
        looped, vmapped = _trial_seconds(sampler, first, False), _trial_seconds(sampler, first, True)
        record["trial_seconds"] = {"looped": looped, "vmapped": vmapped}
        is_vmapped = vmapped < looped
        block = 4 * BATCH if is_vmapped else BATCH

    def sample(data: Arrays, first_id: int) -> list[tuple[Any, float]]:
        chains = sampler.start(nuts.masked(data), first_id)
        return [(chains[place].kept, ess) for place, ess in sorted(sampler.finish(chains, ESS, is_vmapped))]

    record |= {"start_up_seconds": import_seconds("numpyro", "pandas"), "form": "vmapped" if is_vmapped else "looped"}
    return table.answer(job, sample, block) | record
