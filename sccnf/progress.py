"""The progress bar of every long job."""

import sys
from typing import Any

from tqdm import tqdm

from sccnf.process_group import is_leader


def progress_bar(title: str, shown: bool, **options: Any) -> "tqdm[Any]":
    """A log file gets a line now and then rather than five a second, and only from a team's leader."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=title, disable=not (shown and is_leader()), mininterval=interval, **options)
