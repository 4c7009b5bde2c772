"""`sccnf infer`."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sccnf.cli.model_options import SETTINGS, add_model, add_training, guide_of, inputs_of, model_of, training_of
from sccnf.cli.options import (
    Commands,
    add_columns,
    add_command,
    add_seed_and_device,
    columns_of,
    saved_file,
    whole_number,
)
from sccnf.errors import SccnfError
from sccnf.launch import is_leader

if TYPE_CHECKING:
    from sccnf.api import Guide, Model
    from sccnf.results.display import Tally
    from sccnf.results.result import Result

_ONLY_FOR_MODELS = (*SETTINGS, "seconds", "steps", "const", "set", "inverse", "save")


def register(commands: Commands) -> None:
    parser = add_command(commands, "infer", "give a checked posterior for every data set in a table", run)
    add_model(parser, "MODEL.ppl|MODEL.sccnf")
    parser.add_argument("data", metavar="DATA", help="a wide or long table (CSV, TSV, Parquet, xlsx), JSON, npz or -")
    parser.add_argument("-o", "--output", metavar="FILE", help="the summary: CSV, TSV or Parquet (default: print it)")
    parser.add_argument("--draws", metavar="FILE", help="also write as many draws as --ess: .npz, .parquet or .nc")
    parser.add_argument("--predictive", action="store_true", help="add posterior predictive draws to that file")
    add_columns(parser)
    parser.add_argument(
        "--ess", type=whole_number(2), default=400, help="effective draws for each data set (default 400)"
    )
    parser.add_argument("--raw", action="store_true", help="give the flow's own draws, uncorrected and unchecked")
    parser.add_argument("--strict", action="store_true", help="fail if any data set has no estimates")
    parser.add_argument(
        "--save", type=saved_file, metavar="FILE.sccnf", help="keep the guide that is trained for a .ppl model"
    )
    parser.add_argument(
        "--resume", action="store_true", help="fail if the checkpoint is another run's (its own is always taken up)"
    )
    parser.add_argument(
        "--shard-size", type=whole_number(1), metavar="N", help="the most data sets in a shard (default 4,096)"
    )
    add_training(parser)
    add_seed_and_device(parser)


def run(options: argparse.Namespace) -> None:
    from sccnf.files.atomic import check_outputs
    from sccnf.files.draws import check_draws_format
    from sccnf.files.output import check_format

    if options.predictive and not options.draws:
        options.parser.error("--predictive adds to the file of --draws: name one")
    check_outputs([options.output, options.draws, options.save], inputs_of(options))
    check_format(options.output, "the summary")
    check_draws_format(options.draws)
    subject = _model_or_guide(options)

    from sccnf.files.locks import claimed
    from sccnf.results.store import CheckpointStore

    with claimed(options.output), claimed(options.draws), _checkpoint(options) as folder:
        result = _infer(subject, options, folder)
        if is_leader():
            _write(result, options)
        tally = result.tally
        result.discard()
        if is_leader():  # the output is written, so earlier tries at it are spent too
            CheckpointStore(folder).clear()
    if is_leader():
        _conclude(tally, options.strict)


@contextmanager
def _checkpoint(options: argparse.Namespace) -> Iterator[Path]:
    """The checkpoint folder: beside the first output that is a file, or else a temporary one."""
    from sccnf.files.atomic import is_stream

    files = [path for path in (options.output, options.draws) if path and not is_stream(path)]
    if not files:
        with tempfile.TemporaryDirectory(prefix="sccnf-") as scratch:
            yield Path(scratch)
        return
    folder = Path(f"{os.path.realpath(files[0]) if os.path.islink(files[0]) else files[0]}.checkpoint")
    try:
        yield folder
    except (SccnfError, KeyboardInterrupt) as error:
        if folder.is_dir():
            print(f"\nfinished work is kept in {folder}: the same command goes on from there", file=sys.stderr)
        raise KeyboardInterrupt if isinstance(error, KeyboardInterrupt) else error from None


def _model_or_guide(options: argparse.Namespace) -> "Model | Guide":
    if Path(options.model).suffix.lower() != ".sccnf":
        return model_of(options)
    for name in _ONLY_FOR_MODELS:
        if getattr(options, name) is not None:
            options.parser.error(f"--{name} applies to a .ppl model: {options.model} is already trained")
    return guide_of(options.model, options)


def _infer(subject: "Model | Guide", options: argparse.Namespace, checkpoint: Path) -> "Result":
    import sccnf

    request = {name: getattr(options, name) for name in ("ess", "raw", "predictive", "resume")}
    request |= {"draws": bool(options.draws), "columns": columns_of(options), "checkpoint": checkpoint}
    if options.shard_size is not None:
        request["limits"] = sccnf.Limits(shard_sets=options.shard_size)
    if isinstance(subject, sccnf.Model):
        return sccnf.infer(subject, options.data, save=options.save, **request, **training_of(options))
    return subject.infer(options.data, seed=options.seed, progress=True, **request)


def _write(result: "Result", options: argparse.Namespace) -> None:
    from sccnf.progress import stopwatch

    if options.output is None and sys.stdout.isatty():
        print(result.table())
    else:
        with stopwatch("writing the summary", shown=options.output is not None):
            result.save(options.output)
    if options.draws:
        with stopwatch("writing the draws", shown=True):
            result.save_draws(options.draws)


def _conclude(tally: "Tally", strict: bool) -> None:
    for failure in tally.failures:
        print(failure, file=sys.stderr)
    if tally.failed > len(tally.failures):
        print(f"the summary's `reason` explains {tally.failed - len(tally.failures):,} more", file=sys.stderr)
    print(tally, file=sys.stderr)
    if tally.failed == tally.verdicts.total():
        raise SccnfError("no data set has estimates")
    if strict and tally.failed:
        raise SccnfError(f"{tally.failed:,} of {tally.verdicts.total():,} data sets have no estimates")
