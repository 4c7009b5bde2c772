"""`sccnf compile`, which never imports torch."""

import argparse
import json

from sccnf.cli.model_options import add_model, compilation_of, inputs_of
from sccnf.cli.options import Commands, add_columns, add_command, columns_of


def register(commands: Commands) -> None:
    parser = add_command(commands, "compile", "check a model and show its inverse factorisation", run)
    add_model(parser)
    parser.add_argument("--data", metavar="TABLE", help="take sizes and groups from this table's first data set")
    add_columns(parser)
    listings = parser.add_mutually_exclusive_group()
    listings.add_argument("--json", action="store_true", help="list the graph and its inverse element by element")
    listings.add_argument("--ir", action="store_true", help="print the log density as the back ends receive it")
    parser.add_argument("--plot", metavar="FILE", help="draw graph, inverse and mask to a .png, .svg or .pdf file")


def run(options: argparse.Namespace) -> None:
    from sccnf.compiler.analysis.describe import as_json, as_text
    from sccnf.compiler.frontend.program import ShapeSignature
    from sccnf.data.signatures import Signatures
    from sccnf.files.atomic import check_outputs, replacing

    check_outputs([options.plot], inputs_of(options))
    columns, compilation = columns_of(options), compilation_of(options)
    inverse = compilation.at(
        ShapeSignature() if options.data is None else Signatures(compilation).first_in(options.data, columns)
    )
    if options.plot:
        from sccnf.compiler.analysis.plot import draw, picture_format

        kind, figure = picture_format(options.plot), draw(inverse)
        with replacing(options.plot) as file:
            figure.savefig(file, format=kind, dpi=110)
    if options.ir:
        from sccnf.compiler.ir.listing import density_listing

        print(density_listing(inverse))
        return
    print(json.dumps(as_json(inverse)) if options.json else as_text(inverse))
