"""What making a network ready has to do with other threads, with forks and with Ctrl-C.

It imports modules, fills cached properties and calls LLVM. The locks of all those would stay taken in a child, so a
fork waits for it. One handler takes all: separate ones would run in the order of imports, and could deadlock.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nnkiln.backends import progress
from nnkiln.graph.deadlines import aside
from nnkiln.graph.limits import MAX_LATE_COMPILE_SECONDS

TAKEN_BY_A_FORK: "list[threading.RLock]" = []  # add to it only `before_any_fork`

_T = TypeVar("_T")
_PREPARING: dict[object, int] = {}  # the thread of each visit
_GUARD = threading.RLock()  # taken directly: Ctrl-C within a Condition's own `with` may leave it taken
_CHANGE = threading.Condition(_GUARD)


@contextmanager
def before_any_fork() -> Iterator[None]:
    """Any number of threads may be in this at once."""
    visit = object()
    try:
        with _GUARD:
            _PREPARING[visit] = threading.get_ident()
        yield
    finally:
        with _GUARD:
            _PREPARING.pop(visit, None)
            _CHANGE.notify_all()


def prepared(make: Callable[[], _T]) -> _T:
    """Surveys, compiles or loads, aside. Past a timeout that goes on, or a hurried caller would never get its code."""

    def make_before_any_fork() -> _T:
        with before_any_fork():
            return make()

    if threading.get_ident() in list(_PREPARING.values()):
        return make()
    shown = progress.current()
    shown.begin()
    try:
        return aside(make_before_any_fork, grace=MAX_LATE_COMPILE_SECONDS, meanwhile=shown.meanwhile)
    finally:
        shown.end()


def _take() -> None:
    _GUARD.acquire()
    try:
        _wait_for_others()
    finally:
        for lock in TAKEN_BY_A_FORK:
            lock.acquire()


def _wait_for_others() -> None:
    try:
        _CHANGE.wait_for(lambda: set(_PREPARING.values()) <= {threading.get_ident()})
    except BaseException:  # Python forks whatever a handler raises, so not even Ctrl-C may end the wait
        _wait_for_others()
        raise


def _release() -> None:
    for lock in TAKEN_BY_A_FORK:
        lock.release()
    _GUARD.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take, after_in_parent=_release, after_in_child=_release)
