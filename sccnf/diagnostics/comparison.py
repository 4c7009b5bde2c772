"""A user's data sets against the model's simulations of the same design.

Two kinds of *replicate* have a data set's own sizes, inputs and blanks. Those from the prior show whether
training ever met such data. Those from one posterior draw are, under the model, exchangeable with the data set,
so any feature of its residuals has a uniform rank among theirs. That shows misfit which a free noise scale absorbs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.backends.instance import Instance
from sccnf.backends.runtime import Runtime
from sccnf.data.binding import DataSets
from sccnf.data.simulation import simulate_given
from sccnf.diagnostics.calibration import FALSE_ALARM, ranks
from sccnf.diagnostics.outcomes import examples, histogram
from sccnf.diagnostics.trials import Trials, corner
from sccnf.files.table import Array

# Laxer than the other tests, so that a table of one data set can be called out.
FALSE_ALARM_FOR_RANGES = 0.01
_TOP_SHARE = 0.1
_FEWEST_REPLICATES, _MOST_REPLICATES, _REPLICATE_WORK = 39, 4999, 8_000_000
_FEWEST_RESIDUALS = 4
_MOST_SHOWN = 12


def compare_with_prior(runtime: Runtime, table: DataSets) -> list[dict[str, Any]]:
    """A prior predictive check of the average and the spread of each observed array.

    It counts the data sets that lie beyond all their replicates, which are simulated with the same design.
    """
    work = sum(len(group.rows) * runtime.at(group.signature).work for group in table.groups)
    count = min(_MOST_REPLICATES, max(_FEWEST_REPLICATES, _REPLICATE_WORK // work))
    found: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
    for name, rows, x in _replicates(runtime, table, count, {}):
        average = x.nanmean(-1)
        spread = (x - average[..., None]).square().nanmean(-1).sqrt()
        found[name, "average" if x.shape[-1] > 1 else "value"].append((rows, average.cpu().numpy()))
        if x.shape[-1] > 1:
            found[name, "spread"].append((rows, spread.cpu().numpy()))

    features = []
    for (name, feature), parts in found.items():
        rows, values = (np.concatenate(x) for x in zip(*parts, strict=True))
        is_usable = np.isfinite(values[:, 0]) & np.isfinite(values[:, 1:]).any(1)
        if not is_usable.any():
            continue
        rows, own, others = rows[is_usable], values[is_usable, 0], values[is_usable, 1:]
        is_finite = np.isfinite(others)
        others = np.where(is_finite, others, np.nan)
        is_beyond = (own < np.nanmin(others, 1)) | (own > np.nanmax(others, 1))
        ends = np.concatenate([np.quantile(x, [0.02, 0.98]) for x in (own, others[is_finite])])
        margin = 0.03 * np.ptp(ends) or 0.5 * max(1.0, abs(ends[0]))
        low, high = ends.min() - margin, ends.max() + margin
        pictures = {"yours": histogram(own, low, high), "simulated": histogram(others[is_finite], low, high)}
        chance = float(np.mean(2 / (1 + is_finite.sum(1))))
        features.append({**_tally(name, feature, table, rows, is_beyond, chance), **pictures})
    return _judged(features, FALSE_ALARM_FOR_RANGES)


def compare_with_fit(
    runtime: Runtime, table: DataSets, checked: Trials, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """A posterior predictive check for runs and outliers among each observed array's residuals.

    It counts the data sets that are in the top tenth of their replicates.
    """
    found: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
    for name, rows, x in _replicates(runtime, table, _FEWEST_REPLICATES, checked.draw):
        is_blank = x[:, :1].isnan()
        is_usable = (x.isfinite() | is_blank).flatten(1).all(1) & ((~is_blank).sum((1, 2)) >= _FEWEST_RESIDUALS)
        if not (usable := is_usable.cpu().numpy() & (checked.columns["verdict"][rows] == "ok")).any():
            continue
        residuals = x[usable] - x[usable].median(1, keepdim=True).values
        residuals = (residuals / residuals.abs().mean(1, keepdim=True)).nan_to_num(0)
        runs = (residuals[..., 1:] * residuals[..., :-1]).sum(-1) / residuals.square().sum(-1)
        for feature, value in (("runs", runs), ("outliers", residuals.abs().amax(-1) / residuals.abs().sum(-1))):
            values = value.nan_to_num(0).cpu().numpy()
            found[name, feature].append((rows[usable], ranks(values[:, 0], values[:, 1:], rng) > 1 - _TOP_SHARE))
    features = []
    for (name, feature), parts in found.items():
        rows, is_top = (np.concatenate(x) for x in zip(*parts, strict=True))
        features.append(_tally(name, feature, table, rows, is_top, _TOP_SHARE))
    return _judged(features, FALSE_ALARM)


def has_feedback(instance: Instance) -> bool:
    """Whether a latent that bears on the data itself reads an observation.

    Simulating the data again with such a latent held fixed would not give replicates.
    """
    graph = instance.graph
    sites = [site for site in graph.latents.sites if not instance.density.is_all_barren(site)]
    read = frozenset[int]().union(*(parents for site in sites for parents in graph.data_parents[site].flat))
    return any(graph.data.site(number).role == "observed" for number in read)


def _replicates(
    runtime: Runtime, table: DataSets, count: int, latents: Mapping[str, Array]
) -> Iterator[tuple[str, Array, Tensor]]:
    """Each observed array for some rows, shaped (sets, 1 + count, elements) with the real one first."""
    for group in table.groups:
        instance = runtime.at(group.signature)
        numbering, batch = instance.graph.data, sets_at_once(4 * count * instance.elements, runtime.device)
        places = defaultdict(list)
        for site in (site for site in numbering.sites if site.role == "observed"):
            places[site.name].append(numbering.of(site).ravel())
        for start in range(0, len(group.rows), batch):
            rows, data = group.rows[start : start + batch], group.data[:, start : start + batch]
            shapes = {site.name: site.target.variable.shape for site in instance.graph.latents.sites}
            drawn = {
                name: torch.as_tensor(latents[name][corner(rows, shape)], device=data.device).repeat_interleave(
                    count, 0
                )
                for name, shape in shapes.items()
                if name in latents
            }
            simulated = simulate_given(instance, data.nan_to_num(1.0), drawn, count)
            both = torch.cat([data[..., None], simulated.data.unflatten(1, (len(rows), count))], -1)
            both = both.masked_fill(data.isnan()[..., None], torch.nan)
            for name, numbers in places.items():
                yield name, rows, both[np.concatenate(numbers)].movedim(0, -1)


def _tally(name: str, feature: str, table: DataSets, rows: Array, is_odd: Array, chance: float) -> dict[str, Any]:
    return {
        "name": name,
        "feature": feature,
        "data_sets": len(rows),
        "unusual": int(is_odd.sum()),
        "expected_share": chance,
        "p_value": stats.binom.sf(is_odd.sum() - 1, len(rows), chance),
        "examples": examples(table.ids[row] for row in np.sort(rows[is_odd])),
    }


def _judged(features: list[dict[str, Any]], false_alarm: float) -> list[dict[str, Any]]:
    """The worst few, in their own order, with the chance of a false alarm shared among all."""
    worst = sorted(range(len(features)), key=lambda k: features[k]["p_value"])[:_MOST_SHOWN]
    p_values = {k: min(1.0, len(features) * features[k]["p_value"]) for k in sorted(worst)}
    return [{**features[k], "p_value": p, "passed": p > false_alarm} for k, p in p_values.items()]
