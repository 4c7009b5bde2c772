"""A summary that fits on a terminal or in a notebook."""

import html
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sccnf.files.table import Array
from sccnf.results.answers import Answers
from sccnf.results.summaries import STATISTICS

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 10
_MOST_ESTIMATES = 40
_MOST_NAMES = 3
_MOST_FAILURES = 3
_FAILED = ("unreliable", "invalid")


@dataclass
class Tally:
    """How many data sets got each verdict. ``failures`` describes the first few data sets that have no estimates."""

    verdicts: Counter[str] = field(default_factory=Counter)
    atypical: int = 0
    failures: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, shards: Iterable[Answers]) -> "Tally":
        tally = cls()
        for shard in shards:
            verdicts, reasons = shard.text["verdict"], shard.text["reason"]
            tally.verdicts.update(verdicts.tolist())
            tally.atypical += int(np.nansum(shard.numbers["atypical"]))
            failed = np.flatnonzero(np.isin(verdicts, _FAILED))[: _MOST_FAILURES - len(tally.failures)]
            tally.failures += [f"data set {shard.ids[k]!r} is {verdicts[k]}: {reasons[k]}" for k in failed]
        return tally

    @property
    def failed(self) -> int:
        return sum(self.verdicts[verdict] for verdict in _FAILED)

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(self.verdicts.items()))
        if self.atypical:
            return f"{counts}; {self.atypical:,} atypical for the model"
        return counts


def as_frame(shards: Sequence[Mapping[str, Array]]) -> "pd.DataFrame":
    """Join the summary columns of several shards."""
    import pandas as pd

    atypical = np.ma.concatenate([shard["atypical"] for shard in shards])
    columns = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
    return pd.DataFrame(columns | {"atypical": pd.arrays.BooleanArray(atypical.data, np.ma.getmaskarray(atypical))})


def as_text(head: "pd.DataFrame", sets: int) -> str:
    """The ``head`` of a summary of ``sets`` data sets, for a terminal."""
    heading, table = _shortened(head, sets)
    if table is None:
        return heading
    text = table.to_string(index=sets == 1, max_rows=_MOST_ESTIMATES, float_format="{:.4g}".format, na_rep="")
    return f"{heading}\n{text}" if sets == 1 else f"{text}\n{heading}"


def as_html(head: "pd.DataFrame", sets: int) -> str:
    """The ``head`` of a summary of ``sets`` data sets, for a notebook."""
    heading, table = _shortened(head, sets)
    body = ""
    if table is not None:
        body = table.to_html(index=sets == 1, max_rows=_MOST_ESTIMATES, float_format="{:.4g}".format, na_rep="")
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(heading)}</p>{body}</div>'


def _shortened(head: "pd.DataFrame", sets: int) -> "tuple[str, pd.DataFrame | None]":
    """One data set gets a row for each estimate; more get a row each, with their first few estimates."""
    import pandas as pd

    names = [column.removesuffix(".mean") for column in head.columns if column.endswith(".mean")]
    if sets > 1:
        estimates = [f"{name}.{statistic}" for name in names[:_MOST_NAMES] for statistic in ("mean", "sd")]
        shown = head[["id", "verdict", "atypical", *estimates]][:_MOST_ROWS].astype({"atypical": object})
        shown["atypical"] = shown["atypical"].map({True: "yes"}).fillna("")
        return f"showing {len(shown)} of {sets:,} rows and {shown.shape[1]} of {head.shape[1]} columns", shown
    row = head.iloc[0]
    if row["verdict"] in _FAILED:
        return f"{row['verdict']}: {row['reason']}", None
    digits = {"ess": 0, "k_hat": 2, "log_evidence": 2}
    checks = [f"{name} {row[name]:.{places}f}" for name, places in digits.items() if pd.notna(row[name])]
    heading = ", ".join([f"{row['verdict']} by {row['method']}", *checks, *filter(None, [row["reason"]])])
    rows = [[row[f"{name}.{x}"] for x in STATISTICS] for name in names]
    return heading, pd.DataFrame(rows, index=names, columns=list(STATISTICS))
