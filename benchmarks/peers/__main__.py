"""Measure sccnf beside sbi, BayesFlow and NumPyro's NUTS, and print the tables."""

import argparse
import os
from dataclasses import fields, replace
from pathlib import Path

from benchmarks.peers.jobs import JOBS
from benchmarks.peers.problems import PROBLEMS
from benchmarks.peers.report import print_report
from benchmarks.peers.study import QUICK, Budget, Study
from benchmarks.peers.worker import launch


def parse() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(PROBLEMS)}")
    choices = list(dict.fromkeys([*(job.contender for job in JOBS.values()), *JOBS]))
    parser.add_argument("--only", action="append", choices=choices, help="measure this again and keep the rest")
    parser.add_argument("--report", action="store_true", help="measure nothing: print the stored results")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--out", type=Path, help="the folder of data and results (default out/peers, or peers-quick)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds after which a job counts as failed")
    for size in fields(Budget):
        meaning = f"{size.metadata['help']} (default {size.default})"
        parser.add_argument(f"--{size.name.replace('_', '-')}", type=type(size.default), metavar="N", help=meaning)
    options = parser.parse_args()
    if unknown := set(options.names) - PROBLEMS.keys():
        parser.error(f"unknown model {', '.join(sorted(unknown))}: use {', '.join(PROBLEMS)}")
    return options


def main() -> None:
    options = parse()
    given = {size.name: x for size in fields(Budget) if (x := getattr(options, size.name)) is not None}
    budget = replace(QUICK if options.quick else Budget(), **given)
    root = (options.out or Path("out", "peers-quick" if options.quick else "peers")).resolve()
    studies = [Study(name, root, budget) for name in options.names or PROBLEMS]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the jobs inherit it
    for name, job in JOBS.items():
        if not options.report and (not options.only or {name, job.contender} & set(options.only)):
            for study in studies:
                launch(name, study, options.timeout)
    print_report(studies)


if __name__ == "__main__":
    main()
