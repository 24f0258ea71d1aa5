"""Runs LLVM's code generator on several modules at once, and beside Python.

LLVM allows that for modules with a context and a target machine of their own, so this one call goes round llvmlite's
lock. All else stays on the calling thread: a helper would wait milliseconds for the GIL after every call.
"""

import ctypes
import sys
import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from llvmlite.binding import ffi

from nnkiln.backends.cpu import machine
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph import BackendError
from nnkiln.graph.deadlines import check_time, is_timed

_MOST_HELPERS = 4  # Python writes modules no faster than these compile them
IS_AVAILABLE = sys.platform == "linux"  # where llvmlite's LLVM is known to be built for threads


@dataclass(eq=False)
class _Job:
    target: Any
    module: Any
    error: ctypes.c_char_p = field(default_factory=ctypes.c_char_p)
    buffer: Any = None


class ParallelEmitter:
    def __init__(self, isa: Isa, threads: int) -> None:
        self._isa, self._most_helpers = isa, min(threads - 1, _MOST_HELPERS)
        self._emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._jobs: list[_Job] = []
        self._waiting: deque[_Job] = deque()
        self._helpers: list[threading.Thread] = []
        self._at_work: list[threading.Lock] = []  # each helper holds one while it may touch a job
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._resources.enter_context(machine.without_idle_passes(self._isa))
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        interruption = None
        while True:  # nothing may be freed under a helper
            try:
                self._join()
                break
            except BaseException as error:
                interruption = error
        with self._resources:
            for job in self._jobs:
                if job.buffer:
                    ffi.lib.LLVMPY_DisposeMemoryBuffer(job.buffer)
        if interruption:
            raise interruption

    def submit(self, source: str) -> None:
        self._add(source)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most_helpers:
            self._at_work.append(lock := threading.Lock())
            # A compile that is done aside is ended at exit, but only after the wait for all that are no daemons.
            self._helpers.append(threading.Thread(None, self._help, "nnkiln compiler", (lock,), daemon=is_timed()))
            with suppress(RuntimeError):  # no thread may start, so the caller does the work
                self._helpers[-1].start()

    def finish(self, last_source: str) -> list[bytes]:
        """The object files, in the order of their sources."""
        self._add(last_source)
        self._work()
        self._join()
        return [_contents(job) for job in self._jobs]

    def _add(self, source: str) -> None:
        self._jobs.append(_Job(*self._resources.enter_context(machine.parsed(source, self._isa))))
        self._waiting.append(self._jobs[-1])

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                check_time()
                job = self._waiting.popleft()
                job.buffer = self._emit(job.target, job.module, 1, ctypes.byref(job.error))

    def _help(self, lock: "threading.Lock") -> None:
        with lock:
            self._work()

    def _join(self) -> None:
        """Once no job is waiting. Ctrl-C in `Thread.join` may mark a running thread as ended."""
        for lock in self._at_work:
            with lock:
                pass
        for helper in self._helpers:
            if helper.is_alive():
                helper.join()


def _contents(job: _Job) -> bytes:
    if not job.buffer:
        raise BackendError(f"LLVM could not generate code: {(job.error.value or b'').decode(errors='replace')}")
    return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(job.buffer), ffi.lib.LLVMPY_GetBufferSize(job.buffer))
