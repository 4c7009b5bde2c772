"""Time sccnf beside the NUTS of NumPyro and CmdStan from CSV to CSV, and print the tables."""

import argparse
from pathlib import Path

from benchmarks.peers import jobs
from benchmarks.peers.speed.cases import CASES, SHORT_TABLES, Study
from benchmarks.peers.speed.report import NUTS, print_report

# In the order in which they run: a function, and its further arguments.
JOBS: dict[str, tuple[str, tuple[object, ...]]] = {
    "numpyro": ("with_numpyro:measure", ()),
    "stan": ("with_stan:measure", ()),
    "guide": ("with_sccnf:train", ()),
    "trained": ("with_sccnf:trained", ()),
    "command": ("with_sccnf:trained_command", ()),
    "no-flow": ("with_sccnf:without_flow", ()),
    "whole": ("with_sccnf:whole_job", ()),
    **{f"whole-{rows}": ("with_sccnf:whole_job", (rows,)) for rows in SHORT_TABLES},
}
GROUPS = {"nuts": NUTS, "sccnf": tuple(job for job in JOBS if job not in NUTS)}


def parse() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.speed", description=__doc__)
    jobs.add_options(parser, CASES, [*GROUPS, *JOBS], Path("out", "speed"))
    for name, kind, meaning in (
        ("nuts_seconds", float, "how long each NUTS works through a table"),
        ("guide_seconds", float, "how long the job `guide` trains"),
        ("most_rows", int, "cut the tables short"),
    ):
        option, default = f"--{name.replace('_', '-')}", getattr(Study, name)
        parser.add_argument(option, type=kind, default=default, metavar="N", help=f"{meaning} (default {default})")
    return parser.parse_args()


def main() -> None:
    options = parse()
    sizes = (options.nuts_seconds, options.guide_seconds, options.most_rows)
    studies = [Study(name, options.out.resolve(), *sizes) for name in options.names or CASES]
    chosen = {job for name in options.only or JOBS for job in GROUPS.get(name, [name])}
    if not options.report:
        jobs.keep_to_one_core()
        for study in studies:
            for job, (function, arguments) in JOBS.items():
                if job in chosen:
                    jobs.run(study, job, f"benchmarks.peers.speed.{function}", *arguments, limit=options.limit)
    print_report(studies, list(JOBS))


if __name__ == "__main__":
    main()
