"""The thread pool that answers shards."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

Task = TypeVar("Task")
Done = TypeVar("Done")


@contextmanager
def single_threaded_torch() -> Iterator[int]:
    """Turn torch's own threads off within the block, and yield how many there were.

    They gain little on small tensors, and their number would change how sums are rounded.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def run_in_threads(
    work: Callable[[Task, Callable[[], None]], Done],
    tasks: Iterable[Task],
    keep: Callable[[Task, Done], None],
    threads: int,
) -> None:
    """Call ``work(task, check_cancelled)`` for every task, and pass each result to ``keep`` in the calling thread.

    At most ``threads + 1`` results exist at once. If a task fails, no other is begun, those under way end at
    their next call of ``check_cancelled``, and the failure is raised here. Ctrl-C does not wait for them.
    """
    if threads <= 1:
        for task in tasks:
            keep(task, work(task, lambda: None))
        return

    cancelled = threading.Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    def attempt(task: Task) -> Done:
        check_cancelled()
        try:
            return work(task, check_cancelled)
        except BaseException:
            cancelled.set()
            raise

    waiting = iter(tasks)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="sccnf")
    failure: BaseException | None = None
    try:
        # One task more than there are threads, so that none idles while a result is being kept.
        running = {pool.submit(attempt, task): task for task in itertools.islice(waiting, threads + 1)}
        while running:
            future = wait(running, return_when=FIRST_COMPLETED).done.pop()
            task = running.pop(future)
            error = future.exception()
            if error is None:
                keep(task, future.result())
            elif failure is None and not isinstance(error, CancelledError):
                failure = error
            if not cancelled.is_set():
                running |= {pool.submit(attempt, task): task for task in itertools.islice(waiting, 1)}
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
    if failure is not None:
        raise failure
