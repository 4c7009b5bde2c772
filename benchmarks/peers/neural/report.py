"""The stored records as a Markdown table."""

from collections.abc import Sequence

from benchmarks.common import print_row
from benchmarks.peers.jobs import Record, has_result
from benchmarks.peers.neural.scores import DRAWS, TRIMMED
from benchmarks.peers.neural.study import Study, job_name


def _cell(record: Record) -> str:
    if has_result(record):
        return f"{record['loss']:.3f}, {record['ess']:.1%} ({record['seconds']:.0f} s)"
    return f"failed: {record['failure']}" if record else "not run"


def print_report(studies: Sequence[Study], tools: Sequence[str], times: Sequence[float]) -> None:
    """Print a row for each model and time, with a column for each tool."""
    print(
        f"Held-out -log q (the mean without {TRIMMED:.0%} at each end), and the median ESS of {DRAWS} importance "
        "weights as a share of them, after equal CPU times on one core. In brackets are the seconds really spent: "
        "BayesFlow's compiling comes on top of its time, and sccnf's is part of it.\n"
    )
    print_row("model", "CPU seconds", *tools, is_header=True)
    for study in studies:
        for seconds in times:
            print_row(study.name, f"{seconds:g}", *(_cell(study.read(job_name(tool, seconds))) for tool in tools))
