"""The lock that is held while anything is surveyed, compiled or loaded, and that a fork waits for.

Compiling imports modules, fills cached properties and calls LLVM. The locks of all those would stay taken in a child.
One handler takes them all, since separate ones would run in the order of imports, and could wait for each other.
"""

import os
import threading

COMPILING = threading.RLock()  # LLVM lets in one thread at a time anyway
TAKEN_AFTER_COMPILING: "list[threading.RLock]" = []  # by a fork; add to it only while holding COMPILING


def _take() -> None:
    COMPILING.acquire()
    for lock in TAKEN_AFTER_COMPILING:
        lock.acquire()


def _release() -> None:
    for lock in (*TAKEN_AFTER_COMPILING, COMPILING):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take, after_in_parent=_release, after_in_child=_release)
