"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from sccnf.files.table import Headings

    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse.Action


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """Add a subcommand that calls ``run`` with its options, and return its parser."""
    parser = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
    parser.set_defaults(run=run, parser=parser)
    return parser


def add_seed_and_device(parser: argparse.ArgumentParser) -> None:
    """Add --seed and --device."""
    parser.add_argument("--seed", type=whole_number(0), default=0, help="seed of all random numbers (default 0)")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:N or auto")


def add_budget(parser: argparse.ArgumentParser) -> None:
    """Add --seconds and --steps, of which at most one may be given."""
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--seconds", type=positive_number, metavar="S", help="train this long (default: as long as it pays)"
    )
    budget.add_argument("--steps", type=whole_number(0), metavar="N", help="train for this many steps")


def add_columns(parser: argparse.ArgumentParser) -> None:
    """Add the options that match a table's headings to the model's names."""
    parser.add_argument(
        "--columns",
        action="append",
        type=_naming,
        metavar="NAME=HEADING",
        help="what the table calls a name of the model, or id; for an array also a stem, A,B,C or A..C (repeatable)",
    )
    parser.add_argument(
        "--by-column",
        action="append",
        type=_naming,
        metavar="NAME=HEADINGS",
        help="read each of these columns as one data set's NAME, such as od=A1..H12; other columns belong to all",
    )


def columns_of(options: argparse.Namespace) -> "Headings":
    """Return --columns and --by-column as the readers take them."""
    from sccnf.files.table import with_by_column

    if (options.columns or options.by_column) and options.data is None:
        option = "--columns" if options.columns else "--by-column"
        options.parser.error(f"{option} describes a table: give one with --data")
    return with_by_column(_by_name(options.columns or []), _by_name(options.by_column or []))


def _by_name(pairs: list[tuple[str, str]]) -> dict[str, str | list[str]]:
    """A name that is given several times gets the list of its headings."""
    given: dict[str, list[str]] = {}
    for name, heading in pairs:
        given.setdefault(name, []).append(heading)
    return {name: headings[0] if len(headings) == 1 else headings for name, headings in given.items()}


def _naming(text: str) -> tuple[str, str]:
    name, _, heading = map(str.strip, text.partition("="))
    if not name or not heading:
        raise argparse.ArgumentTypeError(f'`{text}` is not NAME=HEADING, such as x="log dose"')
    return name, heading


def saved_file(text: str) -> str:
    """Any other name is most likely a slip that would destroy a model or a table."""
    if not text.lower().endswith(".sccnf"):
        raise argparse.ArgumentTypeError(f"`{text}` must end in .sccnf")
    return text


def whole_number(least: int) -> Callable[[str], int]:
    """An option's type: a whole number of ``least`` or more."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"`{text}` is not a whole number of {least} or more")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    """An option's type: a finite number above 0."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"`{text}` is not a positive number")
