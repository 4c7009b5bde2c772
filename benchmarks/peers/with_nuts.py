"""NUTS from CSV to CSV, on the first data sets of the table."""

import os
from collections.abc import Sequence

import numpy as np
import numpyro
import pandas as pd

from benchmarks import common, nuts
from benchmarks.common import Arrays
from benchmarks.peers import numpyro_models
from benchmarks.peers.chains import BATCH, WARM_UP, Sampler
from benchmarks.peers.problem import head
from benchmarks.peers.study import ESS, Record, Study

_TRIAL_DRAWS = 200
# XLA then compiles a whole trajectory as one function instead of dispatching each operation: over twice as fast.
_FUSED_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"


def _arguments(frame: pd.DataFrame, names: Sequence[str]) -> Arrays:
    columns = {name: frame[name] if name in frame else frame.filter(regex=rf"^{name}\[") for name in names}
    return nuts.masked({name: x.to_numpy(float) for name, x in columns.items()})


def _trial(sampler: Sampler, data: Arrays, is_vmapped: bool) -> Record:
    """The time to compile a form, and that of a short chain for each data set."""
    with common.timed() as compiling:
        chains = sampler.start(data if is_vmapped else head(data, 1))
        sampler.advance(chains, 1, is_vmapped)
    with common.timed() as running:
        sampler.advance(chains := sampler.start(data), WARM_UP + _TRIAL_DRAWS, is_vmapped)
    return {"compile_seconds": compiling.cpu_seconds, "seconds_a_chain": running.cpu_seconds / len(chains)}


def _summaries(sampler: Sampler, data: Arrays, first_id: int, is_vmapped: bool) -> pd.DataFrame:
    chains = sampler.start(data, first_id)
    ess = np.array([reached for _, reached in sorted(sampler.finish(chains, ESS, is_vmapped))])
    draws = [chain.kept for chain in chains]
    estimates = np.stack([[x.mean(0), x.std(0), *np.quantile(x, [0.05, 0.5, 0.95], axis=0)] for x in draws], 1)
    named = dict(zip(("mean", "sd", "q5", "q50", "q95"), estimates, strict=True))
    return common.wide_frame({"ess": ess, "draws": [len(x) for x in draws], **named}, first_id)


def table(study: Study) -> Record:
    """A row is `ok` once its bulk ESS suffices. Divergences and lost modes are not held against it."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FUSED_LOOPS}"
    numpyro.enable_validation(False)
    path, names = study.table(), study.problem.compile().data_names
    sampler = Sampler(numpyro_models.for_sampling(study.name), list(study.problem.latents))
    first = _arguments(pd.read_csv(path, nrows=BATCH), names)
    trials = {form: _trial(sampler, first, form == "vmapped") for form in ("looped", "vmapped")}
    form = min(trials, key=lambda form: trials[form]["seconds_a_chain"])

    parts: list[pd.DataFrame] = []
    block = 4 * BATCH if form == "vmapped" else BATCH
    with common.timed() as clock, pd.read_csv(path, chunksize=block) as frames:
        deadline = common.cpu_time() + study.budget.nuts_seconds
        for frame in frames:
            parts.append(_summaries(sampler, _arguments(frame, names), block * len(parts), form == "vmapped"))
            if common.cpu_time() > deadline:
                break
        summary = pd.concat(parts)
        summary.to_csv(study.folder / "nuts-summary.csv", index=False)
    answered = summary["ess"][summary["ess"] >= ESS]
    counts = {"rows": len(summary), "ok": len(answered), "ess": float(answered.sum())}
    return {"seconds": clock.cpu_seconds, **counts, "form": form, "trials": trials}
