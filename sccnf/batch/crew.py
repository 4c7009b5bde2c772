"""Using every core. Torch's own threads gain little on work this fine, so each core gets a process.

A worker is a fresh interpreter that reads parcels from one pipe and writes parcels to another. A fork could
inherit locked threads, and `multiprocessing` would run the user's script again.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

import torch

_MOST_PROCESSES = 16  # each takes a few hundred MB


class WorkerLostError(Exception):
    pass


class Worker:
    def __init__(self, module: str) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.is_ready = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
        )

    def prepare(self, setup: bytes) -> None:
        self.ask(setup)
        self.is_ready = True

    def ask(self, parcel: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        try:
            _send(self._process.stdin, parcel)
            return _receive(self._process.stdout)
        except (OSError, EOFError) as error:
            raise WorkerLostError from error

    def stop(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._process:
            self.stop()


def serve(prepare: Callable[[bytes], Callable[[bytes], bytes]]) -> None:
    """The worker's side: set up from the first parcel, then answer the others until the pipe closes."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's stray print must not reach the pipe
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        answer = prepare(_receive(sys.stdin.buffer))
        _send(replies, b"")
        while True:
            _send(replies, answer(_receive(sys.stdin.buffer)))


@contextmanager
def one_thread_each() -> Iterator[int]:
    """Yields how many processes may take the place of torch's threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield min(threads, _MOST_PROCESSES)
    finally:
        torch.set_num_threads(threads)


def _send(stream: IO[bytes], parcel: bytes) -> None:
    stream.write(len(parcel).to_bytes(8))
    stream.write(parcel)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    if len(front := stream.read(8)) < 8 or len(parcel := stream.read(int.from_bytes(front))) < int.from_bytes(front):
        raise EOFError
    return parcel
