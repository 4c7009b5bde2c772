"""`sccnf train`."""

import argparse
import sys

from sccnf.cli.model_options import add_model, add_training, inputs_of, model_of, training_of
from sccnf.cli.options import Commands, add_columns, add_command, add_seed_and_device, columns_of, saved_file
from sccnf.launch import is_leader


def register(commands: Commands) -> None:
    parser = add_command(commands, "train", "train a guide that answers any data set of a model", run)
    add_model(parser)
    parser.add_argument("-o", "--output", required=True, type=saved_file, metavar="MODEL.sccnf")
    parser.add_argument("--data", metavar="TABLE", help="cover this table's sizes, inputs, blanks and data sets")
    add_columns(parser)
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint of an unfinished run")
    add_training(parser)
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    import sccnf
    from sccnf.files.atomic import check_outputs

    check_outputs([options.output], inputs_of(options))
    model, table = model_of(options), {"data": options.data, "columns": columns_of(options)}
    guide = sccnf.train(model, **table, output=options.output, resume=options.resume, **training_of(options))

    if is_leader():
        print(f"wrote {options.output}: {str(guide).strip('<>').partition(': ')[2]}", file=sys.stderr)
