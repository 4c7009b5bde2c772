"""Answer a problem with sccnf's default settings, and hold each `ok` row against its truth."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

import sccnf
from benchmarks.audit.problem import Problem
from benchmarks.audit.truth import QUANTILES
from benchmarks.common import cpu_time


@dataclass(frozen=True)
class Score:
    """`rows` has the data sets whose truth converged, and `cells` a line for each estimate of those that are `ok`."""

    rows: pd.DataFrame
    cells: pd.DataFrame
    unconverged: int

    @property
    def wrong(self) -> pd.DataFrame:
        """The worst estimate of each wrong row, the worst of all first."""
        return self.cells[self.cells["excess"] > 0].sort_values("excess", ascending=False).drop_duplicates("row")

    @property
    def withheld(self) -> pd.DataFrame:
        return self.rows[self.rows["verdict"] != "ok"]


def answer(problem: Problem) -> tuple[pd.DataFrame, float]:
    """The summary, and the CPU seconds that it took. A refusal or a crash withholds every row."""
    started = cpu_time()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sccnf.SccnfWarning)
            summary = sccnf.infer(sccnf.compile_source(problem.text), {"y": problem.y}, draws=False).summary
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        summary = pd.DataFrame({"verdict": "failed", "reason": reason, "method": ""}, index=range(len(problem.y)))
    return summary.reset_index(drop=True), cpu_time() - started


def judge_column(summary: pd.DataFrame, truth: pd.DataFrame, column: str) -> pd.DataFrame:
    """Each estimate, its `error`, and its `excess`: how far it is outside its band, in widths of the band.

    The error of a mean is in sds, and that of an sd is relative. That of a quantile is in sds of the Normal whose
    band is as wide, since a quantile between two modes may be anywhere in the gap.
    """
    estimate = summary.reindex(columns=[column])[column].to_numpy(float, na_value=np.nan)
    exact, low, high = (truth[f"{part} {column}"].to_numpy() for part in ("exact", "low", "high"))
    name, _, statistic = column.rpartition(".")
    scale = np.ones(len(truth))
    if statistic in QUANTILES:
        scale = (high - low) / np.ptp(special.ndtri(QUANTILES[statistic]))
    elif name:
        scale = truth[f"exact {name}.sd"].to_numpy()
    if name == "k":
        scale = np.full(len(truth), np.nan)  # a discrete latent often has no spread to measure errors by

    rounding = 4 * np.spacing(np.abs(exact))
    outside = np.fmax(low - estimate, estimate - high)
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = np.where(outside > np.nan_to_num(rounding), outside / np.where(high > low, high - low, 1), 0)
        error = (estimate - exact) / scale
    excess[np.isnan(estimate) & ~np.isnan(exact)] = np.inf
    kurtosis = truth[f"kurtosis {name}"].to_numpy() if name else np.nan
    cells = {"row": truth.index, "column": column, "statistic": statistic, "estimate": estimate, "exact": exact}
    return pd.DataFrame(cells | {"low": low, "high": high, "excess": excess, "error": error, "kurtosis": kurtosis})


def judge(summary: pd.DataFrame, truth: pd.DataFrame) -> Score:
    """Compare a summary with the table of `truth.compute`."""
    rows = summary[["verdict", "reason", "method"]].assign(by_chance=truth["by_chance"])[truth["converged"]]
    answered = rows.index[rows["verdict"] == "ok"]
    columns = [name.removeprefix("exact ") for name in truth.columns if name.startswith("exact ")]
    summary, judged = summary.loc[answered], truth.loc[answered]
    cells = pd.concat([judge_column(summary, judged, column) for column in columns], ignore_index=True)
    return Score(rows, cells, len(truth) - len(rows))


def describe_cell(cell: pd.Series) -> str:
    digits = 5
    if cell["high"] > cell["low"]:
        digits = 4 + int(np.log10(1 + abs(cell["exact"]) / (cell["high"] - cell["low"])))
    estimate, exact, low, high = (f"{cell[part]:.{digits}g}" for part in ("estimate", "exact", "low", "high"))
    return f"row {cell['row']}: {cell['column']} {estimate}, not {exact} [{low}, {high}]"


def describe(score: Score) -> str:
    """A line on a model's wrong and withheld rows."""
    wrong, withheld = score.wrong, score.withheld
    parts = [f"{len(wrong)} wrong and {len(withheld)} withheld of {len(score.rows)}"]
    if len(wrong):
        parts.append(describe_cell(wrong.iloc[0]))
    if len(withheld):
        reasons = Counter(re.sub(r"\d[\d.,e+-]*", "#", " ".join(str(x).split())) for x in withheld["reason"])
        parts.append(reasons.most_common(1)[0][0][:160])
    return "; ".join(parts)


def totals(scores: list[Score]) -> dict[str, str]:
    """The figures of a whole audit, by their labels."""
    rows = pd.concat([score.rows for score in scores])
    cells = pd.concat([score.cells.assign(model=index) for index, score in enumerate(scores)], ignore_index=True)
    answered = rows[rows["verdict"] == "ok"]
    wrong = [len(score.wrong) for score in scores]

    def root_mean_square(errors: pd.Series) -> str:
        return f"{np.sqrt((errors**2).mean()):.4f} (median size {errors.abs().median():.4f})"

    # With a rare, far mode or a heavy tail, even an exact sampler's sd is mostly too low and now and then far too high.
    sds = cells.loc[(cells["statistic"] == "sd") & (cells["kurtosis"] < 20), "error"]
    is_heavy = (cells["statistic"] == "sd") & (cells["kurtosis"] >= 20)
    plainly_wrong = cells[(cells["excess"] > 0) & ~is_heavy].drop_duplicates(["model", "row"])
    methods = answered["method"].value_counts(normalize=True)
    return {
        "models": str(len(scores)),
        "rows": f"{len(rows):,}, and {sum(x.unconverged for x in scores):,} left out as their truth did not converge",
        "answered": f"{len(answered) / max(len(rows), 1):.3%}",
        "wrong under ok": f"{sum(wrong):,}, in {np.count_nonzero(wrong)} models",
        "wrong by chance": f"{answered['by_chance'].sum():,}, with 400 independent exact draws for each row",
        "wrong, heavy-tailed sds aside": f"{len(plainly_wrong):,}",
        "bias of sds": f"{sds.mean():+.2%} (median {sds.median():+.2%}), where the kurtosis is under 20",
        "rms error of means, in sds": root_mean_square(cells.loc[cells["statistic"] == "mean", "error"]),
        "rms relative error of those sds": root_mean_square(sds),
        "rms error of quantiles, in sds": root_mean_square(cells.loc[cells["statistic"].isin(QUANTILES), "error"]),
        "rms error of log evidence": root_mean_square(cells.loc[cells["statistic"] == "log_evidence", "error"]),
        "methods": ", ".join(f"{method} {share:.2%}" for method, share in methods.items()),
    }
