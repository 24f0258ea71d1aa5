"""Runs LLVM's code generator on the machine's cores, while Python writes the next module.

Parsing and freeing stay on the calling thread: a helper would wait milliseconds for the GIL after every call.
"""

import threading
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host.cores import usable_cores
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph.deadlines import check_time, is_timed

_MOST_HELPERS = 6  # Python writes modules no faster than these compile them
_BACKLOG = 2  # modules for each helper; more would only take memory


@dataclass(eq=False)
class _Job:
    module: Any
    resources: ExitStack
    output: machine.Output | None = None


class ParallelEmitter:
    def __init__(self, isa: Isa) -> None:
        cores = usable_cores() if machine.ALLOWS_THREADS else 1
        self._isa, self._most_helpers = isa, min(cores - 1, _MOST_HELPERS)
        self._objects: list[bytes] = []
        self._unread: dict[int, _Job] = {}
        self._waiting: deque[_Job] = deque()
        self._helpers: list[threading.Thread] = []
        self._at_work: list[threading.Lock] = []  # each helper holds one while it may touch a job
        self._idle_targets: list[Any] = []  # setting one up takes longer than a small kernel does
        self._resources = ExitStack()

    def __enter__(self) -> "ParallelEmitter":
        with ExitStack() as resources:
            resources.enter_context(machine.without_idle_passes(self._isa))
            self._target = resources.enter_context(machine.target_machine(self._isa))
            self._resources = resources.pop_all()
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
            for job in self._unread.values():
                job.resources.close()
        if interruption:
            raise interruption

    def submit(self, source: str) -> None:
        self._add(source)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most_helpers:
            with suppress(RuntimeError):  # no thread may start
                self._start_helper()
        self._work(self._target, leaving=_BACKLOG * len(self._helpers))
        self._collect()

    def finish(self, last_source: str) -> list[bytes]:
        """The object files, in the order of their sources."""
        self._add(last_source)
        self._work(self._target)
        self._join()
        self._collect()
        check_time()
        assert not self._unread
        return self._objects

    def _add(self, source: str) -> None:
        resources = ExitStack()
        module = resources.enter_context(machine.parsed(source, self._target))
        job = self._unread[len(self._objects)] = _Job(module, resources)
        self._objects.append(b"")
        self._waiting.append(job)

    def _collect(self) -> None:
        for number, job in list(self._unread.items()):
            if job.output:
                with self._unread.pop(number).resources:
                    self._objects[number] = job.output.contents()

    def _start_helper(self) -> None:
        idle = self._idle_targets
        target = idle.pop() if idle else self._resources.enter_context(machine.target_machine(self._isa))
        self._at_work.append(lock := threading.Lock())
        # A compile that is done aside is ended at exit, but only after the wait for all that are no daemons.
        self._helpers.append(threading.Thread(None, self._help, "nnkiln compiler", (lock, target), daemon=is_timed()))
        try:
            self._helpers[-1].start()
        except RuntimeError:
            self._helpers.pop()
            self._most_helpers = 0
            raise

    def _work(self, target: Any, leaving: int = 0) -> None:
        with suppress(IndexError):
            while len(self._waiting) > leaving:
                check_time()
                job = self._waiting.popleft()
                job.output = machine.generate(target, job.module)

    def _help(self, lock: "threading.Lock", target: Any) -> None:
        with lock:
            self._work(target)
            self._idle_targets.append(target)

    def _join(self) -> None:
        """Once no job is waiting. Ctrl-C in `Thread.join` may mark a running thread as ended."""
        for lock in self._at_work:
            with lock:
                pass
        for helper in self._helpers:
            if helper.is_alive():
                helper.join()
