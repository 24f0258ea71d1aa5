"""Worker processes on this machine. Each decodes, runs and encodes, so no step waits for another or for the GIL."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Protocol

from nnkiln.runtime import FallbackWarning
from nnkiln.tools.batch.job import Done, Job
from nnkiln.tools.batch.sources import Item

_MOST_ON_WINDOWS = 61  # that a pool can wait for there


class WorkerLost(Exception):
    """A worker died while it may have had these inputs."""


class Workers(Protocol):
    @property
    def count(self) -> int: ...

    def submit(self, items: Sequence[Item]) -> Callable[[], Done]:
        """Returns a function that waits for the results, or raises WorkerLost."""

    def recover(self) -> None:
        """Drop what was submitted, and get ready for more."""

    def close(self) -> None: ...


class LocalWorkers:
    def __init__(self, job: Job, count: int, uses_gpu: bool) -> None:
        # A fork shares the compiled code and the weights, but a GPU's driver does not survive one.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" and not uses_gpu else "spawn")
        self.count = count = min(count, _MOST_ON_WINDOWS) if sys.platform == "win32" else count
        self._new_pool = partial(ProcessPoolExecutor, count, context, _start, (job,))
        self._pool = self._new_pool()

    def submit(self, items: Sequence[Item]) -> Callable[[], Done]:
        future = None
        with suppress(BrokenProcessPool):
            future = self._pool.submit(_work, items)
        return partial(_result, future)

    def recover(self) -> None:
        self.close()
        self._pool = self._new_pool()

    def close(self) -> None:
        for worker in list((self._pool._processes or {}).values()):
            worker.kill()  # or a model that loops for ever would outlast Ctrl-C
        self._pool.shutdown()


def _result(future: Future[Done] | None) -> Done:
    if future is not None:
        with suppress(BrokenProcessPool):
            return future.result()
    raise WorkerLost


_job: Job  # a worker's


def _start(job: Job) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", FallbackWarning)  # the parent has said so
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(items: Sequence[Item]) -> Done:
    return _job(items)
