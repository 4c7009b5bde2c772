"""A summary that fits on a terminal."""

from typing import TYPE_CHECKING

from sccnf.inference.answers import STATISTICS

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS, _MOST_ESTIMATES, _MOST_COLUMNS = 10, 40, 6


def as_text(summary: "pd.DataFrame") -> str:
    """One data set gets a row for each estimate; more get a row each, with their first few means."""
    import pandas as pd

    names = [column.removesuffix(".mean") for column in summary.columns if column.endswith(".mean")]
    if len(summary) == 1:
        row = summary.iloc[0]
        if row["verdict"] in ("unreliable", "invalid"):
            return f"{row['verdict']}: {row['reason']}"
        checks = [
            f"{name} {row[name]:.{digits}f}"
            for name, digits in (("ess", 0), ("k_hat", 2), ("log_evidence", 2))
            if pd.notna(row[name])
        ]
        heading = ", ".join([f"{row['verdict']} by {row['method']}", *checks, *filter(None, [row["reason"]])])
        table = pd.DataFrame(
            [[row[f"{name}.{x}"] for x in STATISTICS] for name in names], index=names, columns=list(STATISTICS)
        )
        return f"{heading}\n{table.to_string(max_rows=_MOST_ESTIMATES, float_format='{:.4g}'.format)}"
    shown = summary[["id", "verdict", "method", "ess", *(f"{name}.mean" for name in names[:_MOST_COLUMNS])]].head(
        _MOST_ROWS
    )
    text = shown.to_string(index=False, float_format="{:.4g}".format, na_rep="")
    return f"{text}\nshowing {len(shown)} of {len(summary):,} rows and {shown.shape[1]} of {summary.shape[1]} columns"
