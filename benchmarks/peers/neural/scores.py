"""How every guide is scored, whoever trained it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from benchmarks.common import Arrays
from benchmarks.peers.jobs import Record
from benchmarks.peers.neural.study import Study

TRIMMED = 0.01  # at each end: one failed ODE solve would otherwise decide the mean
DRAWS = 400  # for each data set's ESS


def score(study: Study, log_q: Callable[[Arrays], Any], sample: Callable[[Arrays], Arrays]) -> Record:
    """Both functions take padded simulations. ``sample`` draws the latents anew, once for each data set."""
    held_out = study.held_out()
    repeated = {name: np.repeat(x[: study.ess_sets], DRAWS, 0) for name, x in held_out.items()}
    drawn = repeated | sample(repeated)
    log_weights = by_size(study.problem.compile().log_prob, drawn) - log_q(drawn)
    return held_out_loss(log_q(held_out)) | {"ess": float(np.median(relative_ess(log_weights.reshape(-1, DRAWS))))}


def held_out_loss(log_q: Any) -> Record:
    """The trimmed and the plain mean of -log q. A density that is not finite counts as an infinite loss."""
    losses = np.where(np.isfinite(log_q), -log_q, np.inf)
    return {"loss": float(stats.trim_mean(losses, TRIMMED)), "untrimmed_loss": float(losses.mean())}


def relative_ess(log_weights: Any) -> Any:
    """(Σw)² / (n Σw²) for each row of n draws. A weight that is not finite counts as 0."""
    finite = np.where(np.isfinite(log_weights), log_weights, -np.inf)
    with np.errstate(invalid="ignore"):  # a row without weight
        log_ess = 2 * special.logsumexp(finite, 1) - special.logsumexp(2 * finite, 1)
    return np.nan_to_num(np.exp(log_ess)) / log_weights.shape[1]


def by_size(function: Callable[[Arrays], Any], values: Arrays) -> Any:
    """Apply a function that needs data sets of one size to padded ones. Only arrays over the size N may be padded."""
    if "N" not in values:
        return np.asarray(function(values))
    places, results = [], []
    for size in np.unique(values["N"]).astype(int):
        places.append(rows := np.flatnonzero(values["N"] == size))
        results.append(function({name: x[rows, :size] if x.ndim > 1 else x[rows] for name, x in values.items()}))
    return np.concatenate(results)[np.argsort(np.concatenate(places))]
