"""Wall time and peak memory of `sccnf infer` as the table grows, and what a second core adds. Linux only."""

import argparse
import contextlib
import itertools
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import sccnf
from benchmarks import common

COLUMNS = ("data sets", "cores", "table, MB", "seconds", "CPU seconds", "data sets/s", "speed-up", "peak, MB", "ok")
_ROWS_AT_ONCE, _POLL_SECONDS = 50_000, 0.2
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Run:
    """A command's time, its peak memory, and its message if it failed."""

    clock: common.Clock
    peak_bytes: int
    failure: str


def write_table(name: str, rows: int, path: Path) -> None:
    """Simulate and write a piece at a time."""
    model = common.example(name)

    def pieces() -> Iterator[pd.DataFrame]:
        for first in range(0, rows, _ROWS_AT_ONCE):
            values = common.simulated(model, name, min(_ROWS_AT_ONCE, rows - first), seed=1 + first)
            yield common.wide_frame(common.data_of(model, values), first)

    frames = pieces()
    first = next(frames)
    schema = pyarrow.Schema.from_pandas(first, preserve_index=False)
    open_writer = pyarrow.parquet.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter
    with open_writer(str(path), schema) as writer:
        for frame in itertools.chain([first], frames):
            writer.write_table(pyarrow.Table.from_pandas(frame.reindex(columns=first.columns), schema))


def _family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from _family(int(child))


def _bytes(pid: int, file: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


def memory(pid: int) -> int:
    """What a process and its descendants hold now, shared pages counted once, or the peak of any one if higher."""
    family = list(_family(pid))
    held = sum(_bytes(member, "smaps_rollup", "Pss") for member in family)
    return max(held, *(_bytes(member, "status", "VmHWM") for member in family))


def watch(command: Sequence[str], cores: Sequence[int]) -> Run:
    """Run a command on the given cores, and measure it."""
    environment = {key: value for key, value in os.environ.items() if key not in _THREAD_LIMITS}
    allowed, peak = os.sched_getaffinity(0), 0
    with tempfile.TemporaryFile("w+") as messages:
        with common.timed() as clock:
            os.sched_setaffinity(0, cores)  # the command inherits it
            process = subprocess.Popen(command, env=environment, stderr=messages)
            os.sched_setaffinity(0, allowed)
            while process.poll() is None:
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # one ended meanwhile
                    peak = max(peak, memory(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        messages.seek(0)
        last = messages.read().strip().rpartition("\n")[2]
    return Run(clock, peak, f"exit status {process.returncode}: {last}" if process.returncode else "")


def _count_ok(summary: Path) -> int:
    with pd.read_csv(summary, usecols=["verdict"], chunksize=_ROWS_AT_ONCE) as frames:
        return sum(int((frame["verdict"] == "ok").sum()) for frame in frames)


def measure(guide: Path, table: Path, rows: int, core_counts: Sequence[int]) -> None:
    """The speed-up is over the first count of cores."""
    allowed, summary, seconds = sorted(os.sched_getaffinity(0), reverse=True), table.with_name("summary.csv"), []
    for count in core_counts:
        start = (f"{rows:,}", count, f"{table.stat().st_size / 1e6:,.1f}")
        if count > len(allowed):
            common.print_row(*start, f"not measured: this process may use only {len(allowed)} core(s)")
        elif (run := watch(common.command("infer", guide, table, "-o", summary), allowed[:count])).failure:
            common.print_row(*start, run.failure)
        else:
            seconds.append(run.clock.seconds)
            times = (f"{seconds[-1]:.1f}", f"{run.clock.cpu_seconds:.1f}", f"{rows / seconds[-1]:,.0f}")
            ends = (f"{run.peak_bytes / 1e6:,.0f}", f"{_count_ok(summary) / rows:.2%}")
            common.print_row(*start, *times, f"{seconds[0] / seconds[-1]:.2f}×", *ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help="sizes of the table")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2], help="counts of cores to compare")
    parser.add_argument(
        "--compare-up-to", type=int, default=100_000, help="a larger table runs once, on the most cores"
    )
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    parser.add_argument("--model", default="diffusion_mri", help="an example model")
    parser.add_argument("--guide", type=Path, help="a trained guide for that model")
    parser.add_argument("--seconds", type=float, default=30, help="of training, without --guide")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sccnf.SccnfWarning)
    most = min(max(options.cores), len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        guide, table = options.guide or Path(folder, "guide.sccnf"), Path(folder, f"table.{options.format}")
        if options.guide is None:
            common.train_for(options.model, seconds=options.seconds).save(guide)
        common.print_row(*COLUMNS, is_header=True)
        for rows in options.rows:
            write_table(options.model, rows, table)
            measure(guide, table, rows, options.cores if rows <= options.compare_up_to else [most])


if __name__ == "__main__":
    main()
