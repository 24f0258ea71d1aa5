"""Feeds a batch to the kernels in pieces. Copies have a queue of their own, so that they run beside the kernels.

OpenCL lets only one queue at a time use a buffer. So each piece has its own, and the device copies between those and
the arena, which takes a hundredth of the time that the bytes need to arrive.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nnkiln.backends.interface import Arguments
from nnkiln.backends.opencl.exchange import Exchange, PinnedExchange, bytes_of
from nnkiln.backends.opencl.image import Argument, Link, Pieces
from nnkiln.backends.opencl.memory import DeviceArray
from nnkiln.backends.opencl.queues import Queue
from nnkiln.graph import Array


class Stream:
    def __init__(self, index: int, kernels: Queue) -> None:
        self._kernels, self._copies = kernels, Queue(index)
        self._exchanges: list[Exchange] = []
        self._laid_out: tuple[dict[int, Argument], int] = {}, 0
        self._results: list[tuple[Exchange, Any, Sequence[Array]]] = []  # with the event after which each is there

    def perform(self, pieces: Pieces, arguments: Arguments, arena: Any, body: Callable[[], None]) -> None:
        """The results that are the host's are left for `collect`."""
        links, starts = pieces.taken + pieces.given, pieces.starts
        hosts = {
            slot: Argument(pieces.images * link.image_bytes, slot < len(pieces.taken), slot >= len(pieces.taken))
            for slot, link in enumerate(links)
            if link.whole.argument is not None and type(arguments[link.whole.argument]) is not DeviceArray
        }
        self._lay_out(hosts, len(starts))

        def part(slot: int, start: int) -> Array:
            link, first = links[slot], start * links[slot].image_bytes
            return bytes_of(arguments[link.whole.argument or 0])[first : first + hosts[slot].nbytes]

        def places(slot: int, link: Link, exchange: Exchange, start: int) -> tuple[tuple[Any, int], tuple[Any, int]]:
            """Of the piece: outside the kernels' reach, and within it."""
            if slot in hosts:
                return (exchange.buffer, exchange.offsets[slot]), (arena, link.piece)
            buffer = arena if link.whole.argument is None else arguments[link.whole.argument].buffer
            return (buffer, link.whole.offset + start * link.image_bytes), (arena, link.piece)

        parts: list[Any] = [{slot: part(slot, start) for slot in hosts} for start in starts]
        for exchange, arrays in zip(self._exchanges, parts, strict=False):
            exchange.fill(arrays)
        for exchange, arrays, start in zip(self._exchanges, parts, starts, strict=False):
            exchange.send()
            self._kernels.wait_for(self._copies.mark())
            for slot, link in enumerate(pieces.taken):
                outer, inner = places(slot, link, exchange, start)
                self._kernels.move(*inner, *outer, pieces.images * link.image_bytes)
            body()
            for slot, link in enumerate(pieces.given, len(pieces.taken)):
                outer, inner = places(slot, link, exchange, start)
                self._kernels.move(*outer, *inner, pieces.images * link.image_bytes)
            if any(each.is_fetched for each in hosts.values()):
                self._results.append((exchange, self._kernels.mark(), arrays))
            self._kernels.flush()

    def collect(self) -> None:
        self._kernels.flush()  # later layers run while the host waits here
        for exchange, done, arrays in self._results:
            self._copies.wait_for(done)
            exchange.fetch(arrays)
        self._results.clear()
        self._copies.finish()  # or a queue that only sends would keep a record of every copy

    def abandon(self) -> None:
        for exchange in self._exchanges:
            exchange.abandon()

    def _lay_out(self, arguments: dict[int, Argument], count: int) -> None:
        if (arguments, count) != self._laid_out:
            self._exchanges += (PinnedExchange(self._copies) for _ in range(count - len(self._exchanges)))
            for exchange in self._exchanges[:count]:
                exchange.lay_out(arguments)
            self._laid_out = arguments, count
