"""A lock that a forked child can still take, even if another thread held it at the fork."""

import os
import threading
import weakref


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
