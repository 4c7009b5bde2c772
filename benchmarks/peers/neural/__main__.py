"""Train sccnf, sbi and BayesFlow for equal CPU times, and print each guide's held-out -log q and ESS."""

import argparse
from pathlib import Path

from benchmarks.peers import jobs
from benchmarks.peers.neural.problems import PROBLEMS
from benchmarks.peers.neural.report import print_report
from benchmarks.peers.neural.study import Study, job_name

TOOLS = {
    "sbi-nsf": "with_sbi:nsf",
    "sbi-fmpe": "with_sbi:fmpe",
    "bayesflow": "with_bayesflow:coupling_flow",
    "sccnf": "with_sccnf:guide",
}
TIMES = (10.0, 60.0, 300.0)


def parse() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.neural", description=__doc__)
    jobs.add_options(parser, PROBLEMS, TOOLS, Path("out", "neural"))
    parser.add_argument("--seconds", type=float, action="append", metavar="S", help=f"repeatable (default {TIMES})")
    parser.add_argument("--held-out", type=int, default=Study.held_out_sets, metavar="N", help="data sets for -log q")
    parser.add_argument("--ess-sets", type=int, default=Study.ess_sets, metavar="N", help="data sets for the ESS")
    return parser.parse_args()


def main() -> None:
    options = parse()
    root, times = options.out.resolve(), options.seconds or TIMES
    studies = [Study(name, root, options.held_out, options.ess_sets) for name in options.names or PROBLEMS]
    if not options.report:
        jobs.keep_to_one_core()
        for seconds in times:
            for study in studies:
                for tool in options.only or TOOLS:
                    function = f"benchmarks.peers.neural.{TOOLS[tool]}"
                    jobs.run(study, job_name(tool, seconds), function, seconds, limit=options.limit)
    print_report(studies, list(TOOLS), times)


if __name__ == "__main__":
    main()
