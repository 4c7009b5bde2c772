"""Answer generated models with default settings, and hold every `ok` row against its exact posterior."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import sccnf
from benchmarks.audit import generator, scoring
from benchmarks.audit.one_model import audit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=300)
    parser.add_argument("--rows", type=int, default=750, help="of a model whose truth is cheap; others get fewer")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="these models; keep --rows as it was")
    parser.add_argument("--verbose", action="store_true", help="print each model, and its bad rows with their data")
    parser.add_argument("--examples", type=int, default=10, help="wrong rows, and withheld ones, that --verbose prints")
    parser.add_argument("--cache", type=Path, default=Path("out/audit"), help="the folder for the truths")
    parser.add_argument("--jobs", type=int, default=1, help="how many models run at once")
    options = parser.parse_args()
    if min(options.models, options.rows, options.jobs) < 1 or min(options.only or [options.first_seed]) < 0:
        parser.error("--models, --rows and --jobs must be positive, and seeds must not be negative")
    print(f"sccnf from {Path(sccnf.__file__).parent}, generator {generator.VERSION}", flush=True)

    seeds = options.only or range(options.first_seed, options.first_seed + options.models)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        scores, in_sccnf, for_truths = zip(*pool.map(partial(audit, options), seeds), strict=True)

    figures = scoring.totals(list(scores))
    figures["CPU seconds"] = f"{sum(in_sccnf):.1f} in sccnf, {sum(for_truths):.1f} for truths"
    for label, figure in figures.items():
        print(f"{label:>32}: {figure}")


if __name__ == "__main__":
    main()
