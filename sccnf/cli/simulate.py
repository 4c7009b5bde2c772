"""`sccnf simulate`."""

import argparse

from sccnf.cli.model_options import add_model, inputs_of, model_of
from sccnf.cli.options import Commands, add_columns, add_command, add_seed_and_device, columns_of, whole_number


def register(commands: Commands) -> None:
    parser = add_command(commands, "simulate", "draw data sets from a model", run)
    add_model(parser)
    parser.add_argument("-n", type=whole_number(1), default=1000, help="how many data sets (default 1000)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="CSV, TSV, Parquet, JSON or npz (default: CSV on standard output)"
    )
    parser.add_argument("--truth", metavar="FILE", help="also write the latents and reports behind them")
    parser.add_argument("--data", metavar="TABLE", help="take sizes, inputs and blanks from this table")
    add_columns(parser)
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    from sccnf.files.atomic import check_outputs
    from sccnf.files.output import check_format

    check_outputs([options.output, options.truth], inputs_of(options))
    for path in (options.output, options.truth):
        check_format(path, "data sets", ".json", ".npz")
    columns = columns_of(options)
    model = model_of(options)
    from sccnf.progress import stopwatch

    with stopwatch("simulating", shown=True):
        simulated = model._simulated(options.n, options.seed, options.data, columns, options.device)
    with stopwatch("writing", shown=options.output is not None):
        if options.truth:
            simulated.save_truth(options.truth)
        simulated.save_data(options.output)
