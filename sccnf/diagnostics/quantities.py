"""Calibration, coverage, recovery and contraction, for each element of the latents and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from sccnf.compiler.frontend.program import element_name
from sccnf.diagnostics.calibration import FALSE_ALARM, LEVELS, band, chance_of, counts_below, extremity, folded
from sccnf.diagnostics.trials import Trials
from sccnf.files.table import Array

FEWEST_SETS = 20
_MOST_SHOWN = 12
_MOST_POINTS = 60

Element = tuple[str, tuple[int, ...]]


def describe_quantities(truth: Mapping[str, Array], answers: Mapping[str, Trials]) -> dict[str, Any]:
    """Every element is tested. Of many, only the worst are described, and first the worst of each array.

    ``answers`` has the `flow`'s own, and the `checked` ones if the model has a density.
    """
    elements = [(name, index) for name, x in truth.items() for index in np.ndindex(x.shape[1:])]
    elements = [element for element in elements if len(np.unique(_known(truth, element))) > 1]
    shares = {kind: {x: _known(trials.ranks, x) for x in elements} for kind, trials in answers.items()}
    shares = {kind: {x: own for x, own in found.items() if len(own) >= FEWEST_SETS} for kind, found in shares.items()}
    shares = {kind: found for kind, found in shares.items() if found}
    extremities = {
        kind: {x: min(extremity(own), extremity(folded(own))) for x, own in found.items()}
        for kind, found in shares.items()
    }
    # Two tests for each element, of its ranks and of its coverage, share the chance of a false alarm.
    tests = {kind: 2 * len(found) for kind, found in shares.items()}

    def p_value(kind: str, element: Element) -> float:
        return min(1.0, tests[kind] * chance_of(extremities[kind][element], len(shares[kind][element])))

    calibration = {}
    for kind, found in extremities.items():
        # A p-value is never far below its extremity, which spares most elements the recursion.
        suspects = sorted((x for x in found if found[x] * tests[kind] <= 2 * FALSE_ALARM), key=found.__getitem__)
        failed = [x for x in suspects if p_value(kind, x) <= FALSE_ALARM]
        pooled = np.concatenate(list(shares[kind].values()))
        calibration[kind] = {
            "data_sets": max(map(len, shares[kind].values())),
            "tested": len(found),
            "failed": len(failed),
            "worst": [element_name(*x) for x in failed[:3]],
            "p_value": min(p_value(kind, x) for x in (*failed[:1], min(found, key=found.__getitem__))),
            "coverage": {f"{level}": (folded(pooled) <= level / 100).mean() for level in (50, 80, 90, 95)},
        }

    worst = {x: min(found.get(x, 2.0) for found in extremities.values()) for x in elements if extremities}
    described = []
    for element in _shown([x for x in worst if worst[x] <= 1], worst):
        tested = [kind for kind in shares if element in shares[kind]]
        curves = {kind: _curves(shares[kind][element], tests[kind], p_value(kind, element)) for kind in tested}
        best = answers["checked" if "checked" in tested else "flow"]
        described.append({"name": element_name(*element), **curves, **_recovery(truth, best, element)})
    return {"calibration": calibration, "levels": LEVELS, "quantities": described}


def _of(arrays: Mapping[str, Array], element: Element) -> Array:
    return np.moveaxis(arrays[element[0]], 0, len(element[1]))[element[1]]


def _known(arrays: Mapping[str, Array], element: Element) -> Array:
    return (values := _of(arrays, element))[~np.isnan(values)]


def _shown(elements: Sequence[Element], extremities: Mapping[Element, float]) -> list[Element]:
    by_extremity = sorted(elements, key=extremities.__getitem__)
    leaders = set({element[0]: element for element in reversed(by_extremity)}.values())
    chosen = set(sorted(by_extremity, key=lambda element: element not in leaders)[:_MOST_SHOWN])
    return [element for element in elements if element in chosen]


def _curves(shares: Array, tests: int, p_value: float) -> dict[str, Any]:
    low, high = band(len(shares), FALSE_ALARM / tests)
    counts = {"ranks": counts_below(shares), "coverage": counts_below(folded(shares)), "low": low, "high": high}
    curves = {name: x / len(shares) for name, x in counts.items()}
    return {"data_sets": len(shares), "p_value": p_value, "passed": p_value > FALSE_ALARM, **curves}


def _recovery(truth: Mapping[str, Array], trials: Trials, element: Element) -> dict[str, Any]:
    """Contraction is 1 - posterior variance / prior variance, from 90% widths, which heavy tails do not upset."""
    prior, quantiles = _known(truth, element), _of(trials.quantiles, element)
    points = np.column_stack([_of(truth, element)[: len(quantiles)], quantiles])
    points = points[np.isfinite(points).all(1)]
    prior_width = np.diff(np.quantile(prior, [0.05, 0.95], method="nearest"))[0]
    has_width = len(points) and 0 < prior_width < np.inf
    varies = len(points) and (np.ptp(points[:, [0, 2]], axis=0) > 0).all()
    return {
        "contraction": 1 - (np.median(points[:, 3] - points[:, 1]) / prior_width) ** 2 if has_width else None,
        "correlation": stats.spearmanr(points[:, 0], points[:, 2]).statistic if varies else None,
        "recovery": dict(zip(("truth", "q5", "q50", "q95"), points[:_MOST_POINTS].T, strict=True)),
    }
