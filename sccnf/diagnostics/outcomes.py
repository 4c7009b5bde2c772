"""How a table's answers came about: their verdicts and methods, and the quality of the flow's weights."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from sccnf.diagnostics.trials import DRAWS, Trials
from sccnf.files.table import Array
from sccnf.samplers.weights import HIGHEST_K_HAT

_MOST_EXAMPLES, _LONGEST_TEXT = 3, 300
_WORST_K_HAT = 99.0


def describe_outcomes(flow: Trials, checked: Trials) -> dict[str, Any]:
    """Count the ``checked`` answers by method and reason, and summarise the ESS and k̂ of the raw ``flow``."""
    columns, is_ok = checked.columns, checked.columns["verdict"] == "ok"
    # Where the flow's draws were not even finite, it has no weights to speak of.
    efficiency = np.nan_to_num(flow.columns["ess"] / DRAWS)
    k_hat = np.fmin(flow.columns["k_hat"], _WORST_K_HAT)
    return {
        "data_sets": len(is_ok),
        "methods": {name: (is_ok & (columns["method"] == name)).sum() for name in ("flow", "adapted", "smc")},
        "unreliable": (~is_ok).sum(),
        "reasons": [shortened(reason) for reason, _ in Counter(columns["reason"][~is_ok]).most_common(_MOST_EXAMPLES)],
        "atypical": (columns["atypical"] == 1).sum(),
        "efficiency": {**_spread(efficiency), **histogram(efficiency, 0, 1)},
        "k_hat": {**_spread(k_hat), "too_high": (k_hat > HIGHEST_K_HAT).mean(), **histogram(k_hat, -0.5, 1.5)},
    }


def histogram(values: Array, low: float, high: float) -> dict[str, Any]:
    """The share of the values in each bin. The outer bins take in all that lies beyond them."""
    counts, _ = np.histogram((values.clip(low, high) - low) / (high - low), 20, (0, 1))
    return {"low": low, "high": high, "shares": counts / max(1, len(values))}


def examples(ids: Iterable[str]) -> list[str]:
    """The first few ids, shortened."""
    return [shortened(name) for name, _ in zip(ids, range(_MOST_EXAMPLES), strict=False)]


def shortened(text: str) -> str:
    """The text, cut off with an ellipsis if it is long."""
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def _spread(values: Array) -> dict[str, float]:
    return dict(zip(("q10", "median", "q90"), np.quantile(values, [0.1, 0.5, 0.9]), strict=True))
