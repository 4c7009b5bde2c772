"""The progress bar of every long job."""

import sys
import threading
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from sccnf.launch import is_leader

if TYPE_CHECKING:
    _Bar = tqdm[Any]
else:
    _Bar = tqdm

_SECONDS_BETWEEN_TICKS = 0.25


class _TickingBar(_Bar):
    """A bar whose clock keeps running during one long call, so that a slow job never looks like a hung one."""

    def __init__(self, **options: Any) -> None:
        self._closed, self._updating = threading.Event(), threading.RLock()
        # Ticks count nothing, which would mislead a smoothed rate.
        super().__init__(miniters=0, smoothing=0, **options)
        if not self.disable:
            threading.Thread(target=self._tick, name="progress", daemon=True).start()

    def update(self, n: Any = 1) -> bool | None:
        with self._updating:
            return super().update(n)

    def close(self) -> None:
        self._closed.set()
        with self._updating:
            super().close()

    def _tick(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_TICKS):
            self.update(0)


def progress_bar(title: str, shown: bool, **options: Any) -> "tqdm[Any]":
    """A bar that only the leader of a process group shows. It is redrawn at least every two seconds until closed."""
    options.setdefault("mininterval", 0.2 if sys.stderr.isatty() else 1.5)
    return _TickingBar(desc=title, disable=not (shown and is_leader()), **options)


def stopwatch(title: str, shown: bool) -> "tqdm[Any]":
    """The time spent on work that has nothing to count. It shows only if that work is slow, and leaves no line."""
    return progress_bar(title, shown, bar_format="{desc}: {elapsed}", delay=0.4, mininterval=0.4, leave=False)
