"""Locks that a forked child can still take, even if another thread held them when the fork was asked for."""

import os
import threading
import weakref

# Held while anything is surveyed or compiled, and a fork waits for it. Compiling imports modules and fills cached
# properties, and Python's locks for those would stay taken in the child. LLVM lets in one thread at a time anyway.
COMPILING = threading.RLock()


class Turns:
    """Use as `with turns.lock:`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _ALL.add(self)


_ALL: weakref.WeakSet[Turns] = weakref.WeakSet()


def _renew() -> None:
    for turns in _ALL:
        turns.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)
