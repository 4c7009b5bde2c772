"""`sccnf simulate`."""

import argparse
from typing import TYPE_CHECKING

from sccnf.cli.model_options import add_model, compilation_of, inputs_of
from sccnf.cli.options import Commands, add_columns, add_command, add_seed_and_device, columns_of, whole_number

if TYPE_CHECKING:
    from sccnf.compiler.driver import Compilation
    from sccnf.files.table import Headings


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
    from sccnf.compiler.program import Extent
    from sccnf.files import output
    from sccnf.files.atomic import check_outputs

    check_outputs([options.output, options.truth], inputs_of(options))
    for path in (options.output, options.truth):
        output.check_format(path, "data sets", ".json", ".npz")
    columns, compilation = columns_of(options), compilation_of(options)
    compilation.check(Extent())  # a wrong program should not have to wait for torch to load
    _simulate(options, compilation, columns)


def _simulate(options: argparse.Namespace, compilation: "Compilation", columns: "Headings") -> None:
    from sccnf.devices import choose_device, seeded
    from sccnf.files.output import is_table, write_arrays
    from sccnf.runtime.binding import Binder
    from sccnf.runtime.designs import Designs
    from sccnf.runtime.model import Runtime
    from sccnf.runtime.simulation import simulate

    binder = Binder(runtime := Runtime(compilation, choose_device(options.device)))
    table = None if options.data is None else binder.bind(options.data, designs_only=True, columns=columns)
    with seeded(options.seed, runtime.device):
        simulated = simulate(Designs(runtime, table), options.n)
    results, given = binder.example.results, binder.schema("input", "observed").required
    if options.truth and is_table(options.truth):
        spread = {name: simulated.by_label(binder, name) for name in results}
        write_arrays(options.truth, {k: x[0] for k, x in spread.items()}, {k: x[1] for k, x in spread.items()})
    elif options.truth:
        write_arrays(options.truth, {name: simulated.with_labels(binder, name) for name in results})
    names = [name for name in simulated.arrays if name in given or name not in results] or simulated.arrays
    write_arrays(options.output, {name: simulated.with_labels(binder, name) for name in names})
