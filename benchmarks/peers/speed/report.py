"""The stored records as Markdown tables."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from benchmarks.common import print_row
from benchmarks.peers.jobs import Record, has_result
from benchmarks.peers.speed.cases import ESS, SHORT_TABLES, Study

NUTS = ("numpyro", "stan")
_FAR = 4  # Monte Carlo errors


def nuts_seconds(record: Record, rows: int, with_set_up: bool = False) -> float:
    """Scaled from the rows that were timed. The set-up is start-up and compiling."""
    set_up = record["start_up_seconds"] + record["compile_seconds"] if with_set_up else 0
    return set_up + record["seconds"] / record["rows"] * rows


def _fastest(study: Study, rows: int, with_set_up: bool) -> tuple[float, str] | None:
    records = {tool: study.read(tool) for tool in NUTS}
    times = [(nuts_seconds(record, rows, with_set_up), tool) for tool, record in records.items() if has_result(record)]
    return min(times, default=None)


def _cell(record: Record, describe: Callable[[Record], str]) -> str:
    if has_result(record):
        return describe(record)
    return "failed" if record else "not run"


def _nuts_cell(study: Study, rows: int, with_set_up: bool) -> str:
    fastest = _fastest(study, rows, with_set_up)
    return "not run" if fastest is None else f"{fastest[0]:,.1f} ({fastest[1]})"


def _own_cell(study: Study, job: str, with_set_up: bool) -> str:
    def describe(record: Record) -> str:
        fastest = _fastest(study, record["rows"], with_set_up)
        ratio = "" if fastest is None else f", **{fastest[0] / record['seconds']:,.1f}×**"
        length = "" if with_set_up or record["rows"] == study.rows else f" of {record['rows']:,}"
        return f"{record['seconds']:,.2f}{ratio}, {record['ok'] / record['rows']:.1%}{length}"

    return _cell(study.read(job), describe)


def _long_table(study: Study) -> Iterator[str]:
    yield f"{study.rows:,}"
    yield _nuts_cell(study, study.rows, with_set_up=False)
    for job in ("trained", "command", "whole", "no-flow"):
        yield _own_cell(study, job, with_set_up=False)


def _short_tables(study: Study) -> Iterator[str]:
    for rows in SHORT_TABLES:
        yield _nuts_cell(study, rows, with_set_up=True)
        yield _own_cell(study, f"whole-{rows}", with_set_up=True)


def errors_apart(peer: pd.DataFrame, own: pd.DataFrame) -> pd.DataFrame:
    """The differences between two summaries' means in Monte Carlo errors, for the rows that both answered."""
    peer, own = peer[peer["ess"] >= ESS], own[own["verdict"] == "ok"]
    rows = peer.index.intersection(own.index)
    peer, own = peer.loc[rows], own.loc[rows]
    apart = {}
    for name in (heading.removesuffix(".mean") for heading in peer.columns if heading.endswith(".mean")):
        error = own[f"{name}.sd"] * np.sqrt(1 / peer["ess"] + 1 / own["ess"])
        apart[name] = (peer[f"{name}.mean"] - own[f"{name}.mean"]) / error
    return pd.DataFrame(apart)


def _agreement(study: Study, tool: str) -> str:
    """Against the longest of sccnf's summaries."""
    records = {job: study.read(job) for job in ("trained", "command", "whole", *(f"whole-{n}" for n in SHORT_TABLES))}
    lengths = {job: record["rows"] for job, record in records.items() if has_result(record)}
    if not lengths:
        return ""
    summaries = (
        pd.read_csv(study.summary(job), index_col="id") for job in (tool, max(lengths, key=lengths.__getitem__))
    )
    apart = errors_apart(*summaries).abs().to_numpy()
    return f"{np.median(apart):.2f}, {(apart > _FAR).mean():.1%} ({len(apart)} rows)" if len(apart) else ""


def _peers(study: Study) -> Iterator[str]:
    for tool in NUTS:
        record = study.read(tool)
        yield _cell(record, lambda x: f"{1000 * nuts_seconds(x, 1):,.1f} ({x['form']})")
        if has_result(record):
            yield f"{record['ok'] / record['rows']:.0%} of {record['rows']:,}"
            yield f"{nuts_seconds(record, 0, with_set_up=True):.1f}"
            yield _agreement(study, tool)
        else:
            yield from ("", "", "")


def _table(title: str, columns: Sequence[str], row: Callable[[Study], Iterator[str]], studies: Sequence[Study]) -> None:
    print(f"{title}\n")
    print_row("model", *columns, is_header=True)
    for study in studies:
        print_row(study.name, *row(study))
    print()


def print_report(studies: Sequence[Study], jobs: Sequence[str]) -> None:
    """Print every table, and why any of the ``jobs`` failed."""
    _table(
        f"CPU seconds on one core from CSV to CSV, for ESS {ESS} on each row. sccnf's cells add how many times faster "
        "it is, and its share of `ok` rows. The faster NUTS is scaled up from the rows in the last table, and its "
        "start-up and compiling are not charged.",
        ("rows", "NUTS", "trained guide", "with start-up", "with start-up, compiling and training", "no flow"),
        _long_table,
        studies,
    )
    _table(
        "Short tables, with each side's start-up and compiling, and sccnf's training.",
        [f"{tool}, {rows}" for rows in SHORT_TABLES for tool in ("NUTS", "sccnf")],
        _short_tables,
        studies,
    )
    _table(
        "Each NUTS. `apart` is the median distance of its posterior means from sccnf's in Monte Carlo errors, about "
        f"0.67 or less if they agree, and the share past {_FAR}. One chain stays in one of SLCP's four modes, "
        "so two of its five latents differ.",
        [column for tool in NUTS for column in (f"{tool}, ms a row", f"ESS {ESS} on", "set-up, s", "apart")],
        _peers,
        studies,
    )
    for study in studies:
        for job in jobs:
            if failure := study.read(job).get("failure"):
                print(f"{job} failed on {study.name}: {failure}")
