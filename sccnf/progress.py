"""The progress bar of every long job."""

import sys
from typing import Any

from tqdm import tqdm

from sccnf.process_group import is_leader


def progress_bar(title: str, shown: bool, **options: Any) -> "tqdm[Any]":
    """A bar that only the leader of a process group shows. A log file gets a line every ten seconds."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(desc=title, disable=not (shown and is_leader()), mininterval=interval, **options)
