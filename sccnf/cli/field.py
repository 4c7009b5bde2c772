"""`sccnf field`: generative models of a user's own vectors or images."""

import argparse
import json
import math
import sys
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING

from sccnf.cli.options import (
    Commands,
    add_budget,
    add_command,
    add_seed_and_device,
    positive_number,
    saved_file,
    whole_number,
)
from sccnf.errors import SccnfError
from sccnf.files.atomic import check_outputs

if TYPE_CHECKING:
    from sccnf.fields import Field, Sampler, Samples

# The library's own lists sit behind an import of torch; a test keeps these equal to them.
METHODS = ("pfgm++", "pfgm", "ve", "vp", "subvp", "linear")
PRESETS = ("tiny", "small", "medium", "cifar10", "ffhq64")
SAMPLERS = ("ipndm", "heun", "euler", "langevin", "rk45")
MODES = ("plain", "fast", "compiled")


def register(commands: Commands) -> None:
    summary = "learn to generate vectors or images like your own"
    field = commands.add_parser("field", help=summary, description=summary.capitalize() + ".")
    actions = field.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _register_train(actions)

    parser = _add_field_command(actions, "sample", "draw samples from a field")
    parser.add_argument("-n", type=whole_number(1), default=64, help="how many (default 64)")
    _add_samples_output(parser)
    classes = parser.add_mutually_exclusive_group()
    classes.add_argument("--label", action="append", help="a class to draw; repeat it to share -n among several")
    classes.add_argument("--each-class", action="store_true", help="share -n equally among all classes")
    _add_sampler(parser)

    parser = _add_field_command(actions, "likelihood", "measure the density of data, in bits per dimension")
    _add_data(parser)
    parser.add_argument("-n", type=whole_number(1), help="use only this many rows, evenly spaced")
    parser.add_argument("-o", "--output", metavar="CSV", help="write the figures of each row")
    parser.add_argument("--tolerance", type=positive_number, default=1e-5, help="of the solver (default 1e-5)")
    parser.add_argument("--divergence", choices=("exact", "hutchinson"), help="default: exact up to 16 dimensions")

    parser = _add_field_command(actions, "interpolate", "pass from one row of data to another through latent space")
    _add_data(parser)
    parser.add_argument(
        "--rows", type=whole_number(0), nargs="+", default=[0, 1], metavar="ROW", help="counted from 0 (default 0 1)"
    )
    parser.add_argument("--frames", type=whole_number(2), default=8, help="from each row to the next (default 8)")
    _add_samples_output(parser)

    parser = _add_field_command(actions, "evaluate", "compare samples with data: Fréchet distance and classifier score")
    _add_data(parser)
    parser.add_argument("-n", type=whole_number(2), help="samples to draw (default: as many as rows, up to 10,000)")
    parser.add_argument(
        "--features", default="classifier", help="classifier (default; trained on DATA), raw or timm:NAME"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    _add_sampler(parser)


def _register_train(actions: Commands) -> None:
    parser = add_command(actions, "train", "train a field on vectors or images", _train)
    _add_data(parser)
    parser.add_argument(
        "-o", "--output", required=True, type=saved_file, metavar="FIELD.sccnf", help="where to save the field"
    )
    parser.add_argument("--unconditional", action="store_true", help="ignore the classes")
    parser.add_argument("--columns", metavar="A,B,...", help="the columns of a table to use (default: all)")
    parser.add_argument("--resize", type=whole_number(1), metavar="SIDE", help="crop and scale a folder's images")
    parser.add_argument("--method", choices=METHODS, default="pfgm++", help="default pfgm++")
    parser.add_argument("-D", type=_extra_dims, help="extra dimensions of pfgm++: default 128; inf is EDM")
    parser.add_argument("--objective", choices=("score", "flow"), help="what ve, vp, subvp or linear matches")
    parser.add_argument(
        "--references", type=whole_number(1), metavar="K", help="size of the reference batch; 1 for none"
    )
    parser.add_argument("--preset", choices=PRESETS, help="network size (default small, or medium on a GPU)")
    parser.add_argument("--batch", type=whole_number(1), help="rows in a step (default: the preset's)")
    parser.add_argument("--learning-rate", type=positive_number, metavar="RATE", help="default: the preset's")
    parser.add_argument("--augment", type=float, metavar="P", help="chance of each geometric change to an image")
    add_budget(parser)
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint of an unfinished run")
    _add_execution(parser)
    add_seed_and_device(parser)


def _add_field_command(actions: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    run = {"sample": _sample, "likelihood": _likelihood, "interpolate": _interpolate, "evaluate": _evaluate}[name]
    parser = add_command(actions, name, summary, run)
    parser.add_argument("field", metavar="FIELD.sccnf", help="a trained field")
    parser.add_argument("--bits", type=whole_number(1), help="first quantise the weights to this many bits")
    add_seed_and_device(parser)
    return parser


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=".npy, .npz, CSV, IDX, or a folder whose subfolders are classes")
    parser.add_argument("--labels", metavar="FILE|COLUMN", help="the class of each row")


def _add_samples_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=".npy, .npz, .csv, or a .png grid")


def _add_execution(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--execution",
        choices=MODES,
        default="fast",
        help="on a GPU: float32 (plain), bfloat16 in a CUDA graph (fast, default), or also torch.compile",
    )


def _add_sampler(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampler")
    group.add_argument("--sampler", choices=SAMPLERS, default="ipndm", help="default ipndm, at 17 evaluations")
    group.add_argument("--steps", type=whole_number(2), metavar="T", help="noise levels of a fixed grid")
    group.add_argument("--published-grid", action="store_true", help="ipndm: use the grid of heun")
    group.add_argument("--tolerance", type=positive_number, default=1e-4, help="of rk45 (default 1e-4)")
    group.add_argument("--anchor", choices=("time", "level"), default="time", help="rk45's clock: for pfgm, log z or z")
    group.add_argument("--noise", type=float, default=0.0, metavar="ALPHA", help="inject noise before each step")
    group.add_argument("--temperature", type=positive_number, default=1.0, help="scale the latents")
    group.add_argument("--clip-prior", action="store_true", help="pfgm: keep latents within the trained radii")
    _add_execution(parser)


def _extra_dims(text: str) -> float:
    return math.inf if text.lower() in ("inf", "infinity", "∞") else positive_number(text)


def _train(options: argparse.Namespace) -> None:
    from sccnf.fields import train_field

    names = "method D objective references preset batch learning_rate augment seconds steps resize output resume"
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        field = train_field(
            options.data,
            options.labels,
            columns=options.columns and [name.strip() for name in options.columns.split(",")],
            conditional=not options.unconditional,
            **{name: getattr(options, name) for name in [*names.split(), "seed", "device", "execution"]},
        )
    history = field.history
    skipped = f", {history.skipped} of them skipped as not finite" if history.skipped else ""
    print(
        f"{options.output}: {history.steps} steps in {history.seconds:.1f} s{skipped}; "
        f"held-out loss {history.records[-1].score:.4g}"
    )


def _sample(options: argparse.Namespace) -> None:
    field = _open_for_samples(options)
    if options.each_class and not field.classes:
        raise SccnfError(f"{options.field} is unconditional, so it has no classes to share the samples among")
    labels = field.classes if options.each_class else options.label
    samples = field.sample(
        options.n, labels, sampler=_sampler(options), seed=options.seed, execution=options.execution, progress=True
    )
    _write(samples, options.output)


def _interpolate(options: argparse.Namespace) -> None:
    field = _open_for_samples(options)
    _write(field.interpolate(options.data, options.labels, rows=options.rows, frames=options.frames), options.output)


def _likelihood(options: argparse.Namespace) -> None:
    import numpy as np

    from sccnf.fields.data import load_dataset
    from sccnf.fields.results import write_csv

    field = _open(options)
    dataset = load_dataset(options.data, options.labels, field.design.reading)
    count = min(options.n or len(dataset.values), len(dataset.values))
    rows = np.arange(count) * len(dataset.values) // count
    result = field.likelihood(
        dataset,
        rows=rows.tolist(),
        tolerance=options.tolerance,
        divergence=options.divergence,
        seed=options.seed,
        progress=True,
    )
    if options.output:
        write_csv(options.output, {"row": rows, "log_prob": result.log_prob, "bits_per_dim": result.bits_per_dim})
    print(result)


def _evaluate(options: argparse.Namespace) -> None:
    evaluation = _open(options).evaluate(
        options.data,
        options.labels,
        n=options.n,
        features=options.features,
        sampler=_sampler(options),
        seed=options.seed,
        execution=options.execution,
        progress=True,
    )
    print(json.dumps(asdict(evaluation), indent=2) if options.json else evaluation)


def _open(options: argparse.Namespace) -> "Field":
    check_outputs([vars(options).get("output")], [vars(options).get(name) for name in ("field", "data", "labels")])
    from sccnf.fields import Field

    field = Field.load(options.field, options.device)
    return field if options.bits is None else field.quantised(options.bits)


def _open_for_samples(options: argparse.Namespace) -> "Field":
    from sccnf.fields.results import check_sample_format

    field = _open(options)
    check_sample_format(options.output, field.design)
    return field


def _sampler(options: argparse.Namespace) -> "Sampler":
    from sccnf.fields import Sampler

    return Sampler(
        options.sampler,
        options.steps,
        options.tolerance,
        options.anchor,
        options.noise,
        options.temperature,
        options.clip_prior,
        options.published_grid,
    )


def _write(samples: "Samples", path: str) -> None:
    samples.save(path)
    print(f"{path}: {len(samples)} samples, at {samples.evaluations} network evaluations each")
