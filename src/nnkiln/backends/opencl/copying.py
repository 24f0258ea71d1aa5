"""Large copies within the host's memory, by several threads. One core cannot keep a GPU's link busy."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

from nnkiln.graph import Array
from nnkiln.graph.cgroups import allowed_cores

CHUNK_BYTES = 1 << 20
_MOST_THREADS = 8


class Copy:
    """Begun by a helper, or else by the thread that asks for its end."""

    def __init__(self, target: Array, source: Array) -> None:
        self.nbytes, self._ends, self._turn = target.nbytes, [(target, source)], threading.Lock()
        if self.nbytes > CHUNK_BYTES // 2 and (waiting := _helpers()):
            waiting.put(self)

    def finish(self) -> None:
        with self._turn:
            if self._ends:
                target, source = self._ends.pop()
                target[:] = source

    def cancel(self) -> None:
        """From then on, neither array is touched."""
        with self._turn:
            self._ends.clear()


def cancel(copies: Iterable[Copy]) -> None:
    for copy in copies:
        copy.cancel()


@cache
def _helpers() -> "SimpleQueue[Copy] | None":
    waiting: SimpleQueue[Copy] = SimpleQueue()

    def serve() -> None:
        while True:
            waiting.get().finish()

    started = 0
    with suppress(RuntimeError):  # no more threads may start
        while started < min(allowed_cores(), _MOST_THREADS) - 1:
            threading.Thread(target=serve, name="nnkiln copies", daemon=True).start()
            started += 1
    return waiting if started else None
