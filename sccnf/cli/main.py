"""The `sccnf` command. Exit status: 0 done, 1 failed, 2 bad command line."""

import argparse
import gc
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module

from sccnf.errors import SccnfError

# Each module has `register(commands)`, and imports the library only once its command runs.
_COMMANDS = ("compile", "simulate", "train", "infer", "check", "field")
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("sccnf", import_module("importlib.metadata").version("sccnf"))
        parser.exit()


def run_and_exit() -> None:
    """Run the command line, and end the process with its status."""
    # Imports and compiling make many lasting objects. Searching them for garbage would add a third to a short job.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = main()
    if status != 0 and any(x.name.startswith("sccnf") for x in threading.enumerate()):
        # Python would wait for the pool's abandoned shards, whose answers nobody will keep.
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="sccnf", description="Write a model once, train once, and get a checked posterior for every data set."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        import_module(f"sccnf.cli.{name}").register(commands)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            options.run(options)
        sys.stdout.flush()
    except SccnfError as error:
        print(error.report(), file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `sccnf ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as stop:
        print(": ".join(["\ninterrupted", *stop.args]), file=sys.stderr)
        return 130
    return 0
