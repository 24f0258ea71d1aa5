"""What LLVM keeps for the whole process, and so all that call its code generator must share."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from nnkiln.backends.locks import TAKEN_BY_A_FORK, before_any_fork
from nnkiln.graph.deadlines import check_time

# llvmlite lets one thread into LLVM at a time, and the collector may free an engine in any thread.
with before_any_fork():
    TAKEN_BY_A_FORK.append(ffi.lib._lock._lock)

_NAMED_VALUES = {"pre-RA-sched": ("default", "source")}  # on and off
_SWITCHING = threading.Lock()
_SWITCHED: dict[object, tuple[str, ...]] = {}  # the passes that each visit wants off


@contextmanager
def switched_off(passes: tuple[str, ...] = ()) -> Iterator[None]:
    """LLVM's switches are global, and Numba may share them. Threads that want the same ones may be in this at once."""

    def switch(is_off: bool) -> None:
        for name in passes:
            value = _NAMED_VALUES[name][is_off] if name in _NAMED_VALUES else int(is_off == name.startswith("disable"))
            llvm.set_option("nnkiln", f"-{name}={value}")

    def enter() -> bool:
        with _SWITCHING:
            if any(other != passes for other in _SWITCHED.values()):
                return False
            _SWITCHED[visit] = passes
            if len(_SWITCHED) == 1:
                switch(True)
            return True

    visit = object()
    with before_any_fork():
        try:
            while not enter():
                check_time()
                time.sleep(0.01)
            yield
        finally:
            with _SWITCHING:
                if _SWITCHED.pop(visit, None) and not _SWITCHED:
                    switch(False)
