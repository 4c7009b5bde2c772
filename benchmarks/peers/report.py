"""The stored records as Markdown tables, with ratios and targets."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks.common import print_row
from benchmarks.peers.jobs import JOBS, NEURAL, best_peer
from benchmarks.peers.scores import TRIMMED
from benchmarks.peers.study import ESS, Record, Study

REACH_TARGET = 20
KL_TARGET = 0.012
RATE_TARGET = 20
WHOLE_TARGET = 10


def _cell(record: Record, describe: Callable[[Record], str]) -> str:
    return "not run" if not record else "failed" if "failure" in record else describe(record)


def _has_results(*records: Record) -> bool:
    return all(record and "failure" not in record for record in records)


def _ratio(ratio: float, target: float | None) -> str:
    return f"{ratio:,.1f}×" + ("" if target is None else ", met" if ratio >= target else ", **missed**")


def _trained(record: Record) -> str:
    return f"{record['loss']:.3f} ({record['seconds']:.0f} s, {record['stopped_by']})"


def _reach(study: Study) -> Iterator[str]:
    yield from (_cell(study.read(job), _trained) for job in NEURAL)
    best, own = best_peer(study), study.read("sccnf-reach")
    if best is None or not _has_results(own):
        yield from (_cell(own, lambda _: "no peer"), "")
    else:
        peer = study.read(best)
        reached = next((x for x in own["tries"] if x["loss"] <= peer["loss"]), None)
        shown = reached or own["tries"][-1]
        yield f"{shown['loss']:.3f} ({shown['seconds']:.2f} s, {shown['steps']:,} steps)"
        yield _ratio(peer["seconds"] / shown["seconds"], REACH_TARGET) if reached else "**not reached**"
    yield _cell(study.read("sccnf-table"), lambda x: f"{x['loss']:.3f} ({x['guide_seconds']:g} s)")


def _backward_kl(study: Study) -> Iterator[str]:
    own = study.read("sccnf-table")

    def median(record: Record) -> float:
        return float(np.nanmedian(np.subtract(own["log_evidence"], record["lower_bounds"])))

    for job in NEURAL:
        yield _cell(study.read(job), lambda x: f"{median(x):.3g} ({x['seconds']:.0f} s)")
    yield f"{median(own):.2g} ({own['guide_seconds']:g} s)"
    yield "met" if median(own) <= KL_TARGET else "**missed**"


def _share_ok(record: Record) -> str:
    return f"{record['ok'] / record['rows']:.1%} of {record['rows']:,}"


def _rates(study: Study) -> Iterator[str]:
    nuts, own = study.read("nuts"), study.read("sccnf-table")
    for record in (nuts, own):
        yield _cell(record, lambda x: f"{x['ess'] / x['seconds']:,.0f}")
        yield _cell(record, _share_ok)
    for credit, target in (("ess", None if study.problem.is_costly else RATE_TARGET), ("ok", None)):
        is_comparable = _has_results(nuts, own) and nuts["ok"]
        yield _ratio(own[credit] / own["seconds"] / (nuts[credit] / nuts["seconds"]), target) if is_comparable else ""


def _whole_job(study: Study) -> Iterator[str]:
    nuts, own = study.read("nuts"), study.read("sccnf-whole")
    scaled = nuts["seconds"] / nuts["rows"] * own.get("rows", study.rows) if _has_results(nuts) else 0
    yield _cell(nuts, lambda _: f"{scaled:,.1f}")
    yield _cell(nuts, lambda x: f"{x['form']}, {x['trials'][x['form']]['compile_seconds']:.0f} s")
    yield _cell(own, lambda x: f"{x['seconds']:.1f}")
    yield _cell(own, _share_ok)
    target = None if study.problem.is_costly else WHOLE_TARGET
    yield _ratio(scaled / own["seconds"], target) if _has_results(nuts, own) else ""


def _table(title: str, columns: Sequence[str], row: Callable[[Study], Iterator[str]], studies: Sequence[Study]) -> None:
    if studies:
        print(f"{title}\n")
        print_row("model", *columns, is_header=True)
        for study in studies:
            print_row(study.name, *row(study))
        print()


def print_report(studies: Sequence[Study]) -> None:
    """Print every table of the comparison."""
    _table(
        f"Held-out -log q (mean without {TRIMMED:.0%} at each end), and sccnf's time to the best peer's. "
        f"Target: {REACH_TARGET}× sooner.",
        (*NEURAL, "sccnf", "sooner", "sccnf, trained on"),
        _reach,
        studies,
    )
    _table(
        f"Median backward KL. Target: {KL_TARGET}.",
        (*NEURAL, "sccnf", "target"),
        _backward_kl,
        [study for study in studies if "log_evidence" in study.read("sccnf-table")],
    )
    _table(
        f"Checked effective draws a second, CSV to CSV, crediting each `ok` row its own ESS. Target: {RATE_TARGET}×.",
        ("NUTS", "ok", "sccnf", "ok", "faster", f"crediting {ESS} a row"),
        _rates,
        studies,
    )
    _table(
        f"Seconds for the table at ESS {ESS}, training included; NUTS's are scaled up. Target: {WHOLE_TARGET}×.",
        ("NUTS", "its form and compiling, not charged", "sccnf", "ok", "faster"),
        _whole_job,
        studies,
    )
    print("Times are CPU seconds on one core.")
    for study in studies:
        for job in JOBS:
            if failure := study.read(job).get("failure"):
                print(f"{job} failed on {study.name}: {failure}")
