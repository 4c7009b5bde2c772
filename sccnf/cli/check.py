"""`sccnf check`."""

import argparse
import sys
from pathlib import Path

from sccnf.cli.model_options import guide_of
from sccnf.cli.options import Commands, add_columns, add_command, add_seed_and_device, columns_of, whole_number
from sccnf.errors import SccnfError


def register(commands: Commands) -> None:
    parser = add_command(commands, "check", "test a trained guide on simulations, and your data against them", run)
    parser.add_argument("guide", metavar="MODEL.sccnf")
    parser.add_argument("--data", metavar="TABLE", help="data sets to compare, and to take sizes and inputs from")
    add_columns(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the whole report, as .html or .json")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument(
        "--simulations", type=whole_number(1), metavar="N", help="how many (default: 1000, or fewer for a costly model)"
    )
    parser.add_argument("--strict", action="store_true", help="fail unless the guide passes every check")
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    columns = columns_of(options)
    if Path(options.guide).suffix.lower() == ".ppl":
        raise SccnfError(f"{options.guide} is a model, but this command checks a guide: make one with `sccnf train`")
    from sccnf.diagnostics.report import report_format
    from sccnf.files.atomic import check_outputs

    check_outputs([options.output], [options.guide, options.data])
    if options.output is not None:
        report_format(options.output)
    report = guide_of(options.guide, options).check(
        options.data, columns=columns, simulations=options.simulations, seed=options.seed, progress=True
    )
    if options.output:
        report.save(options.output)
    if options.json:
        print(report.as_json())
    print(report, file=sys.stderr if options.json or options.output else sys.stdout)
    if options.strict and report.status != "pass":
        raise SccnfError("the guide did not pass every check")
