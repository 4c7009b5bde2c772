"""Whether a flow leaves information in the data unused.

A flow that returned the prior would have perfectly uniform ranks. With a density the divergences expose it.
Without one, this does: under the exact posterior a rank is also independent of the data, so nothing predicts it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from sccnf.compiler.frontend.program import element_name
from sccnf.data.binding import DataSets
from sccnf.diagnostics.calibration import FALSE_ALARM, folded
from sccnf.files.table import Array

_MOST_ELEMENTS = 64


def unused_information(table: DataSets, ranks: Mapping[str, Array]) -> dict[str, Any]:
    """Test whether the ranks of the true values depend on the data, as under an exact posterior they do not.

    For each feature f of the data, z = Σ f (rank - ½) / √(Σ f² / 12) over the data sets, and likewise for folded
    ranks. The p-values are Gaussian tail bounds with a Bonferroni correction. ``ranks`` are (sets, *shape).
    """
    features, z = _features(table), dict[str, float]()
    for name, own in ranks.items():
        flat = own.reshape(len(own), -1)
        centred = np.nan_to_num(np.stack([flat.T, folded(flat).T]) - 0.5)
        variance = ~np.isnan(flat.T) @ features**2 / 12
        scores = np.abs(centred @ features) / np.sqrt(variance.clip(min=1e-300))
        z |= {element_name(name, k): x for k, x in zip(np.ndindex(own.shape[1:]), scores.max((0, 2)), strict=True)}
    # A weighted sum of uniform variables has tails below those of this Gaussian bound.
    p_values = {name: min(1.0, 4 * len(z) * features.shape[1] * np.exp(-(x**2) / 2)) for name, x in z.items()}
    failed = sorted((name for name in z if p_values[name] <= FALSE_ALARM), key=z.__getitem__, reverse=True)
    return {"failed": len(failed), "worst": failed[:3], "p_value": min(p_values.values(), default=1.0)}


def _features(table: DataSets) -> Array:
    """For some elements, their mean and their spread: the rank among the data sets, and how extreme that is."""
    count = min(_MOST_ELEMENTS, max(len(group.data) for group in table.groups))
    values = np.zeros((len(table.ids), count + 2))
    for group in (group for group in table.groups if len(group.data)):
        data = group.data.nan_to_num(0).asinh().cpu().numpy()
        chosen = data[np.linspace(0, len(data) - 1, count).round().astype(int)]
        values[group.rows] = np.column_stack([*chosen, data.mean(0), data.std(0)])
    shares = stats.rankdata(values, axis=0) / (len(values) + 1)
    features = np.hstack([shares, folded(shares)])
    return features - features.mean(0)
