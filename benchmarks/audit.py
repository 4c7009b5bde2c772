"""Can a verdict of `ok` be trusted? Calibration over many simulations, and long NUTS runs on some.

Each model is audited with a trained guide, with one trained for a few steps, and on misspecified data.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

import sccnf
from benchmarks import common, nuts

STANDARD_ERRORS = 5  # chance alone passes this about once in 100,000 data sets
COLUMNS = (
    "model",
    "case",
    "ok",
    "flow / adapted / smc",
    "atypical",
    "calibration p",
    "compared / differ / wrong",
    "ms a data set",
)


def misspecified(data: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Outliers in a tenth of the values; for the counts, participants who guess in a third of the blocks."""
    rng, data = np.random.default_rng(0), dict(data)
    if name == "psychometric":
        guesses = rng.binomial(np.nan_to_num(data["n"]).astype(int), 0.5)
        data["k"] = np.where((rng.random(guesses.shape) < 1 / 3) & ~np.isnan(data["k"]), guesses, data["k"])
    else:
        data["y"] = data["y"] * np.where(rng.random(data["y"].shape) < 0.1, rng.lognormal(0, 0.7, data["y"].shape), 1)
    return data


def calibration(result: sccnf.Result, truth: Mapping[str, Any], latents: list[str]) -> float:
    """The least p-value of a uniform rank among the latents, times their number."""
    is_ok = (result.summary["verdict"] == "ok").to_numpy()
    ranks = [(result.draws[name][is_ok, :99] < truth[name][is_ok, None]).sum(1) for name in latents]
    return min(1.0, len(latents) * min(stats.chisquare(np.bincount(rank // 5, minlength=20)).pvalue for rank in ranks))


def brute_force(model: sccnf.Model, data: Mapping[str, Any], latents: Sequence[str]) -> dict[str, Any]:
    """The same moments for one data set, by weighing ten million draws of the prior."""
    observed, draws, log_weights = model.data_names[-1], [], []
    for seed in range(100):
        values = model.simulate(100_000, seed=seed, data={k: x for k, x in data.items() if k != observed} or None)
        values = {name: values[name] for name in latents} | dict(data)
        log_weights.append(model.log_prob(values) - model.log_prob(values | {observed: data[observed] * np.nan}))
        draws.append(torch.stack([values[name] for name in latents]))
    x, weights = torch.cat(draws, 1), torch.cat(log_weights).softmax(0)
    mean = x @ weights
    variance, fourth = ((x - mean[:, None]) ** power @ weights for power in (2, 4))
    moments = [
        mean,
        variance.sqrt(),
        fourth / variance**2,
        *torch.tensor([[1 / weights.square().sum()], [1]]).expand(2, len(x)),
    ]
    return dict(zip(latents, torch.stack(moments, 1)[:, None].numpy(), strict=True))


def disagreements(summary: pd.DataFrame, reference: Mapping[str, Any]) -> tuple[Any, Any]:
    """Which rows are `ok` with a converged reference, and which of those differ beyond Monte Carlo error."""
    mean, sd, kurtosis, ess, r_hat = np.stack(list(reference.values())).transpose(2, 1, 0)
    rows = summary.iloc[: len(mean)]
    own_mean, own_sd = (rows[[f"{name}.{x}" for name in reference]].to_numpy() for x in ("mean", "sd"))
    error = STANDARD_ERRORS * np.sqrt(1 / rows["ess"].to_numpy()[:, None] + 1 / np.abs(ess))
    differs = (np.abs(own_mean - mean) > error * sd) | (np.abs(own_sd / sd - 1) > error * np.sqrt((kurtosis - 1) / 4))
    compared = (rows["verdict"] == "ok").to_numpy() & (r_hat < 1.01).all(1)
    return compared, differs.any(1) & compared


def count_wrong(
    model: sccnf.Model, data: Mapping[str, Any], summary: pd.DataFrame, reference: Mapping[str, Any]
) -> str:
    """NUTS can miss a mode too, so brute force settles each disagreement. If it cannot, that counts against us."""
    compared, differs = disagreements(summary, reference)
    wrong = 0
    for row in np.flatnonzero(differs).tolist():
        length = int((~np.isnan(data[model.data_names[-2 if len(data) > 1 else -1]][row])).sum())
        settled = brute_force(
            model, {k: x[row][:length] if x.ndim > 1 else x[row] for k, x in data.items()}, list(reference)
        )
        is_decisive = next(iter(settled.values()))[0, 3] >= 2000
        print(f"row {row}: {next(iter(settled.values()))[0, 3]:.0f} effective draws by brute force", file=sys.stderr)
        wrong += not is_decisive or disagreements(summary.iloc[[row]], settled)[1][0]
    return f"{compared.sum()} / {differs.sum()} / {wrong}"


def audit(name: str, rows: int, compared: int, seconds: float) -> None:
    """Print calibration and agreement with NUTS for a trained guide, a hasty one, and misspecified data."""
    model = common.example(name)
    trained, hasty = common.train_for(name, seconds=seconds), common.train_for(name, steps=5)
    truth = {key: x.numpy() for key, x in common.simulated(model, name, rows, seed=1).items()}
    clean = common.data_of(model, truth)
    odd = misspecified(clean, name)
    references = [nuts.moments(name, {key: x[:compared] for key, x in data.items()}) for data in (clean, odd)]
    cases = (("trained", trained, clean), ("5 steps", hasty, clean), ("misspecified", trained, odd))
    for case, guide, data in cases:
        with common.timed() as clock:
            result = guide.infer(data)
        summary, reference = result.summary, references[data is odd]
        is_ok = summary["verdict"] == "ok"
        methods = " / ".join(str((summary["method"][is_ok] == method).sum()) for method in ("flow", "adapted", "smc"))
        uniform = calibration(result, truth, list(reference)) if data is clean else ""
        shares = (f"{share:.2%}" for share in (is_ok.mean(), summary["atypical"].mean()))
        common.print_row(
            name,
            case,
            next(shares),
            methods,
            next(shares),
            uniform,
            count_wrong(model, data, summary, reference),
            1000 * clock.seconds / rows,
        )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(nuts.MODELS))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--compared", type=int, default=40, help="data sets that NUTS also runs on")
    parser.add_argument("--seconds", type=float, default=20, help="of training")
    options = parser.parse_args()
    common.begin(options)
    common.print_row(*COLUMNS, is_header=True)
    for name in options.names:
        audit(name, options.rows, options.compared, options.seconds)


if __name__ == "__main__":
    main()
