"""Ends work on time, and at Ctrl-C.

A limit on time holds for all that is done `within` it, and long work calls `check_time` as it goes. Work that
cannot do so often enough, such as one call of LLVM or NumPy, is done `aside`: on a thread that the caller may walk away
from. Python runs signal handlers on the main thread only, so no destructor or callback there can swallow a Ctrl-C.
"""

import atexit
import ctypes
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Generic, TypeVar

from nnkiln.graph.errors import Timeout

_T = TypeVar("_T")
_GLANCE_SECONDS = 0.05  # a signal that another thread receives wakes nobody
_SECONDS_BETWEEN_STOPS = 0.5
_LONGEST_WAIT_AT_EXIT = 0.5  # seconds, for work that may be left running


class _Stop(BaseException):
    """Not an Exception, so that nothing between the work and its limit takes it for a failure to work around."""


@dataclass(eq=False)
class _Limit:
    end: float = math.inf
    is_abandoned: bool = False  # nobody waits for the work


_LIMITS: ContextVar[tuple[_Limit, ...]] = ContextVar("limits", default=())


def within(seconds: float, problem: str, work: Callable[[], _T]) -> _T:
    """Do `work`, but raise Timeout, saying `problem`, if it checks the time after so many seconds."""
    limit, context = _Limit(time.monotonic() + seconds), copy_context()  # a copy, so that no Ctrl-C leaves it set
    context.run(_LIMITS.set, (*_LIMITS.get(), limit))
    try:
        return context.run(work)
    except _Stop as stop:
        if stop.args != (limit,):
            raise
        raise Timeout(problem) from None


def is_timed() -> bool:
    return bool(_LIMITS.get())


def check_time() -> None:
    for limit in _LIMITS.get():
        if time.monotonic() > limit.end:
            raise _Stop(limit)


class Holding:
    """`with lock`, but the wait for it ends on time.

    A signal's handler may raise after any call, and as any Python function begins. The lock must not stay taken then.
    """

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            while True:
                taken += filter(None, map(self._lock.acquire, [True], [_GLANCE_SECONDS]))  # takes and notes in one step
                if taken:
                    return
                check_time()
                if any(limit.is_abandoned for limit in _LIMITS.get()):
                    raise _Stop
        except BaseException:
            if taken:
                self._lock.release()
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__


def aside(
    work: Callable[[], _T],
    *,
    grace: float = 0,
    is_abrupt: bool = False,
    must_end: bool = False,
    meanwhile: Callable[[], object] = tuple,
) -> _T:
    """Do `work`, but return to the caller as soon as its time is up or a signal handler raises.

    The work then ends at its next check of the time; if time was up, at the first after `grace` more seconds. If it
    `is_abrupt`, it ends at its next bytecode instead, so it may take no lock. If it `must_end`, the caller waits for
    that. While the caller waits, it calls `meanwhile` now and then.
    """
    if not is_timed() and threading.current_thread() is not threading.main_thread():
        return work()
    errand = _Errand(work, is_abrupt)
    try:
        return errand.result(meanwhile) if errand.start() else work()
    except BaseException as error:
        errand.abandon(grace if isinstance(error, _Stop) else 0)
        if must_end:
            errand.wait()
        raise


def begun(work: Callable[[], _T]) -> Callable[[], _T]:
    """Start `work` beside the caller's. The function that this gives waits for its result, once."""
    errand = _Errand(work, is_abrupt=False)
    return (lambda: errand.result(tuple)) if errand.start() else work


class _Errand(Generic[_T]):
    def __init__(self, work: Callable[[], _T], is_abrupt: bool) -> None:
        self._is_abrupt, self._limit = is_abrupt, _Limit()
        self._results: list[_T] = []
        self._errors: list[BaseException] = []
        self._thread = threading.Thread(None, copy_context().run, "nnkiln", (self._run, work), daemon=True)
        self._guard, self._may_be_stopped = threading.Lock(), False
        self._unfinished = threading.Lock()  # Ctrl-C in `Thread.join` may mark a running thread as ended

    def start(self) -> bool:
        """False if no thread may start."""
        self._unfinished.acquire()
        try:
            self._thread.start()
        except RuntimeError:
            return False
        return True

    def result(self, meanwhile: Callable[[], object]) -> _T:
        while not self._unfinished.acquire(timeout=_GLANCE_SECONDS):
            check_time()
            meanwhile()
        self._thread.join()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def abandon(self, grace: float) -> None:
        with self._guard:
            self._limit.end, self._limit.is_abandoned = time.monotonic() + grace, True
        self._stop()

    def _stop(self) -> None:
        """Again and again, as a destructor or a weak reference's callback may swallow it."""
        with self._guard:
            if not self._may_be_stopped:
                return
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Stop))
        again = threading.Timer(_SECONDS_BETWEEN_STOPS, self._stop)
        again.daemon = True
        with suppress(RuntimeError):  # no thread may start
            again.start()

    def wait(self, *, at_exit: bool = False) -> None:
        if self._thread.is_alive():
            self._thread.join(_LONGEST_WAIT_AT_EXIT if at_exit and self._is_abrupt else None)

    def _run(self, work: Callable[[], _T]) -> None:
        _LIMITS.set((self._limit,))
        _RUNNING.add(self)
        try:
            try:
                with self._guard:
                    check_time()
                    self._may_be_stopped = self._is_abrupt
                self._results.append(work())
            finally:
                # A stop that is on its way arrives here. Taking it back would hang Python 3.11 under any profiler.
                with self._guard:
                    self._may_be_stopped = False
        except BaseException as error:
            with self._guard:
                self._may_be_stopped = False
            if not self._limit.is_abandoned:  # its traceback would keep the work's memory
                self._errors.append(error)
        finally:
            _RUNNING.discard(self)
            self._unfinished.release()


_RUNNING: set[_Errand] = set()  # type: ignore[type-arg]


@atexit.register
def _end_errands() -> None:
    """LLVM's globals are destroyed at exit, which a thread that is still in it would not survive."""
    errands = list(_RUNNING)
    for errand in errands:
        errand.abandon(0)
    for errand in errands:
        errand.wait(at_exit=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RUNNING.clear)
