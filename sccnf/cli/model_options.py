"""Options of the commands that take a model."""

import argparse
import gc
import json
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import sccnf
from sccnf.cli.options import add_budget, whole_number
from sccnf.errors import SccnfError

if TYPE_CHECKING:
    from sccnf.api import Guide, Model
    from sccnf.compiler.driver import Compilation

SETTINGS = ("objective", "flow", "mask", "start", "network", "width", "depth", "augment")


def add_model(parser: argparse.ArgumentParser, metavar: str = "MODEL.ppl") -> None:
    """Add the model's file, and the options that are needed to compile it."""
    parser.add_argument("model", metavar=metavar)
    add_constants(parser)


def add_constants(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how a model is compiled."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--const", action="append", metavar="[NAME=]FILE", help="constants from JSON, npz, safetensors or plain text"
    )
    group.add_argument(
        "--set",
        action="append",
        type=_assignment,
        metavar="NAME=VALUE",
        help="a constant, size or input, such as c=3 or b=[1,2]",
    )
    group.add_argument("--inverse", choices=("auto", "forward", "reverse"), help="NaMI's mode (default: the sparser)")


def add_training(parser: argparse.ArgumentParser) -> None:
    """Add the training budget and the guide's settings."""
    add_budget(parser)
    group = parser.add_argument_group("guide")
    group.add_argument(
        "--objective", choices=("symmetric", "forward", "backward"), help="the KL to minimise (default symmetric)"
    )
    group.add_argument("--flow", choices=("staged", "ffjord"), help="closed-form, or integrated (default staged)")
    group.add_argument(
        "--mask", choices=("faithful", "dense", "random", "none"), help="what each latent reads (default faithful)"
    )
    group.add_argument(
        "--start",
        choices=("auto", "anchor", "least-squares", "prior"),
        help="the Gaussian that the flow corrects (default auto)",
    )
    group.add_argument(
        "--network",
        choices=("auto", "shared", "generated"),
        help="staged: one network for all data sets, or a tiny one for each (default auto)",
    )
    group.add_argument("--width", type=whole_number(1), metavar="N", help="hidden channels for each latent")
    group.add_argument(
        "--depth", type=whole_number(1), metavar="N", help="hidden layers of a shared network (default 2)"
    )
    group.add_argument("--augment", type=whole_number(0), metavar="N", help="ffjord: extra dimensions for each latent")


def compilation_of(options: argparse.Namespace) -> "Compilation":
    """The model with its constants, without importing torch."""
    from sccnf.compiler.driver import Compilation, read_source
    from sccnf.files.data import as_constants, read_constants

    if options.model.lower().endswith(".sccnf"):
        raise SccnfError(f"{options.model} is a trained guide, but this command needs the model's .ppl file")
    given = {name: value for path in options.const or () for name, value in read_constants(path).items()}
    given |= as_constants(dict(options.set or ()), "--set")
    return Compilation(read_source(options.model), given, options.inverse or "auto")


def model_of(options: argparse.Namespace) -> "Model":
    """The compiled model that the options name."""
    from sccnf.progress import stopwatch

    with stopwatch("compiling", shown=True):
        from sccnf.compiler.frontend.program import ShapeSignature

        compilation = compilation_of(options)
        compilation.check(ShapeSignature())  # a wrong program should not have to wait for torch to load
        _import_library()
        return sccnf.Model(compilation)


def guide_of(path: str, options: argparse.Namespace) -> "Guide":
    """Open a saved guide on the chosen device."""
    from sccnf.progress import stopwatch

    with stopwatch("loading", shown=True):
        _import_library()
        guide = sccnf.load(path, device=options.device)
    if not isinstance(guide, sccnf.Guide):
        raise SccnfError(f"{path} holds a field: use `sccnf field`")
    return guide


def training_of(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``sccnf.train`` that the command line gave."""
    given = {name: getattr(options, name) for name in (*SETTINGS, "seconds", "steps", "seed", "device")}
    return {name: value for name, value in given.items() if value is not None} | {"progress": True}


def inputs_of(options: argparse.Namespace) -> list[str | None]:
    """The files that the command reads, which it must not write over."""
    from sccnf.files.paths import split_name

    return [options.model, getattr(options, "data", None), *(split_name(text)[1] for text in options.const or ())]


def _import_library() -> None:
    """Torch's import makes a million lasting objects, among which the garbage collector need never search."""
    from sccnf.compiler.driver import without_collecting

    if "sccnf.api" not in sys.modules:
        with without_collecting():
            import_module("sccnf.api")
            gc.freeze()


def _assignment(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    for parse in (float, json.loads):
        try:
            return name.strip(), parse(value)
        except (ValueError, RecursionError):
            continue
    raise argparse.ArgumentTypeError(f"`{text}` is not NAME=VALUE with a number or a list such as [1, 2.5]")
