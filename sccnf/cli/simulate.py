"""`sccnf simulate`."""

import argparse

from sccnf.cli.model_options import add_model, inputs_of, model_of
from sccnf.cli.options import Commands, add_command, add_seed_and_device, whole_number


def register(commands: Commands) -> None:
    parser = add_command(commands, "simulate", "draw data sets from a model", run)
    add_model(parser)
    parser.add_argument("-n", type=whole_number(1), default=1000, help="how many data sets (default 1000)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="CSV, TSV, JSON or npz (default: CSV on standard output)"
    )
    parser.add_argument("--truth", metavar="FILE", help="also write the latents and reports behind them")
    parser.add_argument("--data", metavar="TABLE", help="take sizes, inputs and blanks from this table")
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    from sccnf.files import output
    from sccnf.files.atomic import check_outputs

    check_outputs([options.output, options.truth], inputs_of(options))
    for path in (options.output, options.truth):
        output.check_format(path, "data sets", ".json", ".npz")
    model = model_of(options)
    values = model.simulate(options.n, seed=options.seed, data=options.data, device=options.device)
    arrays = {name: x.cpu().numpy() for name, x in values.items()}
    data = {
        name: x for name, x in arrays.items() if name in model.data_names or name not in model.result_names
    } or arrays
    if options.truth:
        output.write_arrays(options.truth, {name: arrays[name] for name in model.result_names})
    output.write_arrays(options.output, data)
