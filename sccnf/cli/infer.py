"""`sccnf infer`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from sccnf.cli.model_options import SETTINGS, add_model, add_training, inputs_of, model_of, training_of
from sccnf.cli.options import Commands, add_command, add_seed_and_device, whole_number
from sccnf.errors import SccnfError

if TYPE_CHECKING:
    from sccnf.api import Result

_ONLY_FOR_MODELS = (*SETTINGS, "seconds", "steps", "const", "set", "inverse", "save")
_SHOWN_FAILURES = 3


def register(commands: Commands) -> None:
    parser = add_command(commands, "infer", "give a checked posterior for every data set in a table", run)
    add_model(parser, "MODEL.ppl|MODEL.sccnf")
    parser.add_argument("data", metavar="DATA", help="a wide or long CSV or TSV table, JSON or npz")
    parser.add_argument("-o", "--output", metavar="FILE", help="the summary, as CSV or TSV (default: standard output)")
    parser.add_argument("--draws", metavar="FILE.npz", help="also write equally weighted draws, as many as --ess")
    parser.add_argument(
        "--ess", type=whole_number(2), default=400, help="effective draws for each data set (default 400)"
    )
    parser.add_argument("--raw", action="store_true", help="give the flow's own draws, uncorrected and unchecked")
    parser.add_argument("--strict", action="store_true", help="fail if any data set has no estimates")
    parser.add_argument("--save", metavar="FILE.sccnf", help="keep the guide that is trained for a .ppl model")
    add_training(parser)
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    from sccnf.files import output
    from sccnf.files.atomic import check_outputs

    check_outputs([options.output, options.draws, options.save], inputs_of(options))
    output.check_format(options.output, "the summary")
    output.check_format(options.draws, "draws", ".npz", text=False)
    result = _infer(options)
    if options.output:
        result.save(options.output)
    elif sys.stdout.isatty():
        print(result)
    else:
        output.write_rows(sys.stdout, output.frame_columns(result.summary))
    if options.draws:
        result.save_draws(options.draws)
    _conclude(result, options.strict)


def _infer(options: argparse.Namespace) -> "Result":
    import sccnf

    request = {"ess": options.ess, "raw": options.raw, "draws": bool(options.draws)}
    if Path(options.model).suffix.lower() != ".sccnf":
        return sccnf.infer(model_of(options), options.data, save=options.save, **request, **training_of(options))
    for name in _ONLY_FOR_MODELS:
        if getattr(options, name) is not None:
            options.parser.error(f"--{name} applies to a .ppl model: {options.model} is already trained")
    guide = sccnf.load(options.model, device=options.device)
    if not isinstance(guide, sccnf.Guide):
        raise SccnfError(f"{options.model} holds a field: use `sccnf field`")
    return guide.infer(options.data, seed=options.seed, progress=True, **request)


def _conclude(result: "Result", strict: bool) -> None:
    summary = result.summary
    failed = summary[summary["verdict"].isin(["unreliable", "invalid"])]
    for _, row in failed.head(_SHOWN_FAILURES).iterrows():
        print(f"data set {row['id']!r} is {row['verdict']}: {row['reason']}", file=sys.stderr)
    counts = [f"{count:,} {verdict}" for verdict, count in result.verdicts.items()]
    atypical = int(summary["atypical"].sum())
    print(", ".join(counts) + f"; {atypical:,} atypical for the model" * bool(atypical), file=sys.stderr)
    if len(failed) == len(summary):
        raise SccnfError("no data set has estimates")
    if strict and len(failed):
        raise SccnfError(f"{len(failed):,} of {len(summary):,} data sets have no estimates")
