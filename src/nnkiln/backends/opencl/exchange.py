"""The buffer through which the host's arrays reach the kernels, and the results come back.

It holds the inputs, the outputs that update one, a status word and the other outputs, in that order. So one copy takes
all that a small run needs to the device, and one brings back all that it gives.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnkiln.backends.opencl import copying
from nnkiln.backends.opencl.copying import Copy
from nnkiln.backends.opencl.image import ALIGNMENT, STATUS_ARGUMENT, Argument
from nnkiln.backends.opencl.memory import DeviceMemory
from nnkiln.backends.opencl.queues import Queue
from nnkiln.graph import Array, memory

_STATUS = Argument(4, is_sent=True, is_fetched=True)
_Span = tuple[int, int, int]  # an argument's position, and where it starts and stops


class Exchange:
    """The kernels use the very memory that the host fills and reads. It is mapped between runs."""

    def __init__(self, queue: Queue) -> None:
        self.buffer: Any = None
        self.offsets: dict[int, int] = {}
        self._queue, self._room = queue, 0
        self._host: Array = np.empty(0, np.uint8)
        self._copies: list[tuple[int, Copy]] = []  # under way, each with where it stops

    @staticmethod
    def on(home: DeviceMemory, queue: Queue) -> "Exchange":
        return Exchange(queue) if home.is_the_hosts else PinnedExchange(queue)

    def lay_out(self, arguments: Mapping[int, Argument]) -> None:
        """For those, by position, that the host has."""
        placed = [(at, each) for at, each in arguments.items() if each.is_sent or each.is_fetched]
        placed.append((STATUS_ARGUMENT, _STATUS))
        placed.sort(key=lambda entry: (not entry[1].is_sent, entry[1].is_fetched))
        self.offsets, end = dict.fromkeys(arguments, 0), 0
        self._sent: list[_Span] = []
        self._fetched: list[_Span] = []
        for at, each in placed:
            start = self.offsets[at] = end + -end % ALIGNMENT
            end = start + each.nbytes
            if at != STATUS_ARGUMENT and each.nbytes:
                self._sent += [(at, start, end)] * each.is_sent
                self._fetched += [(at, start, end)] * each.is_fetched
        self._status, self._nbytes = self.offsets[STATUS_ARGUMENT], end
        self._fetch_from = min([self._status, *(start for _, start, _ in self._fetched)])
        self._is_small = max(self._status, end - self._fetch_from) <= copying.CHUNK_BYTES
        if end > self._room:
            room = self._queue.grown(self._room, end + -end % ALIGNMENT)
            memory.require(room, "the arguments of a run")
            self._allocate(room)
            self._room = room

    def fill(self, arrays: Sequence[Array]) -> None:
        """Begins to take the arrays that are to be sent."""
        host = self._host
        host[self._status : self._status + _STATUS.nbytes] = 0
        if self._is_small:
            for at, start, stop in self._sent:
                host[start:stop] = bytes_of(arrays[at])
        else:
            for start, part in _chunks(self._sent, arrays):
                self._copies.append((start + part.size, Copy(host[start : start + part.size], part)))

    def send(self) -> None:
        self._finish_copies()
        self._queue.unmap(self._host)

    def fetch(self, arrays: Sequence[Array]) -> int:
        """Waits for the run, and gives its status. If that is zero, the arrays have their results."""
        self._receive()
        host = self._host
        if status := int.from_bytes(host[self._status : self._status + _STATUS.nbytes].data, "little"):
            return status
        if self._is_small:
            for at, start, stop in self._fetched:
                bytes_of(arrays[at])[:] = host[start:stop]
        else:
            for start, part in self._arriving(arrays):
                self._copies.append((0, Copy(part, host[start : start + part.size])))
            self._finish_copies()
        return 0

    def abandon(self) -> None:
        copying.cancel(copy for _, copy in self._copies)

    def _allocate(self, nbytes: int) -> None:
        self.buffer = self._queue.allocate(nbytes, is_mappable=True)
        self._host = self._queue.map(self.buffer, nbytes)

    def _receive(self) -> None:
        self._host = self._queue.map(self.buffer, self._room)

    def _arriving(self, arrays: Sequence[Array]) -> Iterator[tuple[int, Array]]:
        return _chunks(self._fetched, arrays)

    def _finish_copies(self) -> None:
        for _, copy in self._copies:
            copy.finish()
        self._copies.clear()


class PinnedExchange(Exchange):
    """For a device with memory of its own. Each part of a large array is on its way while the next are copied."""

    def send(self) -> None:
        queue, sent = self._queue, 0
        for stop, copy in self._copies[:-1]:
            copy.finish()
            if stop - sent >= 2 * copying.CHUNK_BYTES:
                queue.write(self.buffer, sent, self._host[sent:stop])
                queue.flush()
                sent = stop
        self._finish_copies()
        queue.write(self.buffer, sent, self._host[sent : self._status + _STATUS.nbytes])

    def _allocate(self, nbytes: int) -> None:
        self.buffer = self._queue.allocate(nbytes)
        self._host = self._queue.map(self._queue.allocate(nbytes, is_mappable=True), nbytes)

    def _receive(self) -> None:
        """As far as the status at least."""
        start = self._fetch_from
        self._received = min(self._nbytes, self._status + _STATUS.nbytes + 2 * copying.CHUNK_BYTES)
        self._queue.read(self.buffer, start, self._host[start : self._received], waits=True)

    def _arriving(self, arrays: Sequence[Array]) -> Iterator[tuple[int, Array]]:
        for start, part in _chunks(self._fetched, arrays):
            if start + part.size > self._received:
                first, self._received = self._received, min(self._nbytes, start + 2 * copying.CHUNK_BYTES)
                self._queue.read(self.buffer, first, self._host[first : self._received], waits=True)
            yield start, part


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _chunks(spans: Sequence[_Span], arrays: Sequence[Array]) -> Iterator[tuple[int, Array]]:
    """The arrays' bytes in parts, each with its place in the buffer."""
    for at, start, stop in spans:
        flat = bytes_of(arrays[at])
        for first in range(0, stop - start, copying.CHUNK_BYTES):
            yield start + first, flat[first : first + copying.CHUNK_BYTES]
