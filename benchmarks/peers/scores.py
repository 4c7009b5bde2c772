"""How every guide is scored, whoever trained it."""

from typing import Any

import numpy as np
from scipy import stats

import sccnf
from benchmarks.common import Arrays
from benchmarks.peers.study import Record

TRIMMED = 0.01  # at each end: a Cauchy prior or one failed ODE solve would otherwise decide the mean


def held_out_loss(log_q: Any) -> Record:
    """The trimmed and the plain mean of -log q. A density that is not finite counts as an infinite loss."""
    losses = np.where(np.isfinite(log_q), -log_q, np.inf)
    return {"loss": float(stats.trim_mean(losses, TRIMMED)), "untrimmed_loss": float(losses.mean())}


def repeated(values: Arrays, draws: int) -> Arrays:
    """Each data set ``draws`` times in a row."""
    return {name: np.repeat(x, draws, 0) for name, x in values.items()}


def lower_bounds(model: sccnf.Model, values: Arrays, log_q: Any, draws: int) -> list[float]:
    """E[log p - log q] for each data set, from its consecutive draws. The log evidence less this is the backward KL."""
    log_weights = model.log_prob(values).numpy() - log_q
    return np.where(np.isnan(log_weights), -np.inf, log_weights).reshape(-1, draws).mean(1).tolist()
