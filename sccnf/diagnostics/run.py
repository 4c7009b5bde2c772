"""The check from start to end. What cannot be measured is listed under `left_out`, with the reason."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from tqdm import tqdm

from sccnf.compiler.analysis.describe import as_json, as_text
from sccnf.compiler.analysis.masks import Mask
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Binder
from sccnf.data.designs import Designs
from sccnf.data.samples import SETS_READ_AT_ONCE, take
from sccnf.devices import seeded
from sccnf.diagnostics import comparison
from sccnf.diagnostics.divergences import divergences
from sccnf.diagnostics.leftovers import unused_information
from sccnf.diagnostics.outcomes import describe_outcomes, examples, shortened
from sccnf.diagnostics.quantities import FEWEST_SETS, describe_quantities
from sccnf.diagnostics.report import Report
from sccnf.diagnostics.sampling import TableSample, sample_table
from sccnf.diagnostics.trials import Answerer, simulate
from sccnf.diagnostics.verdict import judge
from sccnf.errors import SccnfError
from sccnf.files.data import Data
from sccnf.files.table import Headings
from sccnf.guide.training import Trained
from sccnf.progress import progress_bar

_FORMAT = 1
_USUAL_SIMULATIONS, _FEWEST_SIMULATIONS, _MOST_SIMULATIONS = 1000, 100, 100_000
_USUAL_WORK, _COST_OF_FFJORD = 60_000, 10
_CHECKED_SHARE, _FEWEST_CHECKED = 0.25, 40
_MOST_LISTED_EDGES, _MOST_DRAWN_ENTRIES, _MOST_RECORDS = 5000, 1_000_000, 200
_ATYPICAL_BY_CHANCE = 0.005  # the flag aims at 0.001, but only roughly


@torch.no_grad()
@np.errstate(over="ignore", invalid="ignore")  # a vague prior's simulations can be near the largest float
def check(
    trained: Trained,
    binder: Binder,
    data: "Data | None",
    columns: Headings | None,
    simulations: int | None,
    seed: int,
    progress: bool,
) -> Report:
    """Test a guide by simulation-based calibration (Talts et al. 2018), and compare ``data`` with the model.

    The number of ``simulations`` defaults to what the model's size affords.
    """
    runtime = trained.network.runtime
    if simulations is not None and simulations not in range(FEWEST_SETS, _MOST_SIMULATIONS + 1):
        raise SccnfError(f"simulations must be between {FEWEST_SETS} and {_MOST_SIMULATIONS:,}, not {simulations}")
    mask = runtime.at(ShapeSignature()).mask
    is_drawn = len(mask) * (len(mask) + len(mask.inverse.graph.data)) <= _MOST_DRAWN_ENTRIES
    found: dict[str, Any] = {"model": _model(trained, mask), "training": _training(trained), "seed": seed}
    found |= dict.fromkeys(("simulations", "divergences", "answers", "unused_information", "data"))
    found |= {"calibration": {}, "levels": [], "quantities": [], "left_out": {}}
    if not is_drawn:
        found["left_out"]["picture"] = "The graph and its mask are too large to draw."
    stages = 3 + 2 * (data is not None)
    bar = progress_bar("checking", progress, total=stages, bar_format="{l_bar}{bar}| {elapsed}")
    with seeded(seed, runtime.device), bar:
        rng, sample = np.random.default_rng(seed), None
        if data is not None:
            sample = sample_table(binder.pieces(data, SETS_READ_AT_ONCE, designs_only=True, columns=columns), rng)
            bar.update()
        try:
            designs = Designs(runtime, sample.first() if sample else None)
        except SccnfError:
            found["left_out"]["simulations"] = (
                "This guide took its sizes or inputs from a table, so it needs such a table to simulate from."
            )
        else:
            # The answers must not reuse the random numbers that made the truth.
            answerer = Answerer(trained, binder, (seed + 1) % 2**32, rng)
            count = int(simulations or _affordable(trained, designs))
            checked = min(count, max(_FEWEST_CHECKED, int(_CHECKED_SHARE * count)))
            _on_simulations(found, answerer, designs, count, checked, bar)
            if sample is not None:
                _on_data(found, answerer, sample, checked)
        bar.update(stages - bar.n)
    return Report({"format": _FORMAT, "verdict": judge(found), **found}, mask if is_drawn else None)


def _affordable(trained: Trained, designs: Designs) -> int:
    work = designs.runtime.at(designs.largest).work
    most = _USUAL_SIMULATIONS // (_COST_OF_FFJORD if trained.network.settings.flow == "ffjord" else 1)
    return max(_FEWEST_SIMULATIONS, min(most, round(_USUAL_WORK // max(1, work), -2)))


def _model(trained: Trained, mask: Mask) -> dict[str, Any]:
    source, inverse = trained.network.runtime.compilation.source, mask.inverse
    graph, listing, reads = inverse.graph, None, None
    if inverse.edges <= _MOST_LISTED_EDGES and len(graph.data) + len(graph.latents) <= _MOST_LISTED_EDGES:
        listing, names = as_json(inverse), [graph.latents.name(latent) for latent in mask.latents]
        reads = {
            name: [*(names[k] for k in parents), *map(graph.data.name, data)]
            for name, parents, data in zip(names, mask.parents, mask.data(), strict=True)
        }
    return {
        "name": Path(source.name).name,
        "source": source.text,
        "has_density": graph.program.has_density,
        "nodes": len(trained.network.indices(trained.network.reference)),
        "shown_at": dict(graph.program.sizes),
        "inverse": as_text(inverse).partition("\n")[2],
        "graph": listing,
        "mask": reads,
    }


def _training(trained: Trained) -> dict[str, Any]:
    history = trained.history
    kept = np.unique(np.linspace(0, len(history.records) - 1, min(_MOST_RECORDS, len(history.records))).round())
    return {
        "settings": asdict(trained.network.settings),
        "steps": history.steps,
        "seconds": history.seconds,
        "skipped": history.skipped,
        "sizes": trained.sizes,
        "score": "symmetric KL" if trained.network.runtime.example.has_density else "-log q",
        "curve": [asdict(history.records[int(k)]) for k in kept],
    }


def _on_simulations(
    found: dict[str, Any], answerer: Answerer, designs: Designs, count: int, checked: int, bar: "tqdm[Any]"
) -> None:
    simulations, left_out = simulate(designs, count, answerer.rng), found["left_out"]
    table = simulations.table
    found["simulations"] = {"requested": count, "finite": len(table.ids), "failures": designs.describe_failures()}
    if len(table.ids) < FEWEST_SETS:
        left_out["simulations"] = f"Only {len(table.ids)} of {count:,} simulations were finite, too few to test on."
        return
    answers = {"flow": answerer(table, True, simulations.truth)}
    bar.update()
    if designs.runtime.example.has_density:
        answers["checked"] = answerer(take(table, np.arange(min(checked, len(table.ids)))), False, simulations.truth)
        bar.update()
        log_evidence = answers["checked"].columns["log_evidence"]
        found["divergences"] = divergences(answerer.trained.network, simulations, log_evidence)
        found["answers"] = describe_outcomes(answers["flow"], answers["checked"])
    else:
        found["unused_information"] = unused_information(table, answers["flow"].ranks)
        left_out["density"] = (
            "This model has no density, so there are no checked answers, divergences, weights or residuals."
        )
    found |= describe_quantities(simulations.truth, answers)
    for kind in sorted(answers.keys() - found["calibration"].keys()):
        source = "the checked answers" if kind == "checked" else "the flow alone"
        left_out[kind] = f"Fewer than {FEWEST_SETS} simulations got estimates from {source}, too few for calibration."
    bar.update()


def _on_data(found: dict[str, Any], answerer: Answerer, table: TableSample, count: int) -> None:
    runtime, left_out = answerer.binder.runtime, found["left_out"]
    sample, sizes = table.first(count), answerer.trained.sizes
    if not all(group.is_observed for group in sample.groups):
        left_out["data"] = "The table lacks observations, so it only supplied sizes and inputs for the simulations."
        return
    outside = [own for own in table.counts.sizes if any(not sizes[size][0] <= n <= sizes[size][1] for size, n in own)]
    found["data"] = data = {
        "data_sets": table.counts.data_sets,
        "sampled": len(sample.ids),
        "invalid": table.counts.invalid,
        "faults": [{"id": shortened(name), "reason": shortened(reason)} for name, reason in table.counts.faults],
        "outside_trained_sizes": sum(table.counts.sizes[own] for own in outside),
        "ranges": comparison.compare_with_prior(runtime, sample),
        "answers": None,
        "atypical": None,
        "residuals": [],
    }
    if not runtime.example.has_density:
        return
    checked = answerer(sample, False)
    data["answers"] = describe_outcomes(answerer(sample, True), checked)
    rows, simulated = np.flatnonzero(checked.columns["atypical"] == 1), found["answers"]
    chance = max(_ATYPICAL_BY_CHANCE, simulated["atypical"] / simulated["data_sets"] if simulated else 0)
    data["atypical"] = {
        "expected_share": chance,
        "passed": stats.binom.sf(len(rows) - 1, len(sample.ids), chance) > comparison.FALSE_ALARM_FOR_RANGES,
        "examples": examples(sample.ids[row] for row in rows),
    }
    if comparison.has_feedback(runtime.at(sample.groups[0].signature)):
        left_out["residuals"] = "Residuals are not tested, since latents of this model depend on earlier observations."
    else:
        data["residuals"] = comparison.compare_with_fit(runtime, sample, checked, answerer.rng)
