"""A compiled program as plain data: machine code, constants and tables. It holds no address."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.backends.cpu.sharing import share_out
from nnkiln.backends.elf import Linked
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.cache.codec import Deferred
from nnkiln.graph import Array
from nnkiln.graph.formulas import Formulas, filled
from nnkiln.graph.frozen import frozen


@frozen(eq=False)
class General:
    """What an image lacks until its sizes are known. A Word stands for each such size."""

    formulas: Formulas
    positions: Array  # among the places
    words: Array  # the number of the word for each
    # Of each kernel: where its places start, the number of the word for its work or −1, and the cycles of a unit.
    shared: tuple[tuple[int, int, float], ...]


@frozen(eq=False)
class Description:
    """What only a profile or an error needs."""

    kernels: tuple[KernelRecord, ...]
    allocations: tuple[Allocation, ...]
    formulas: Formulas | None = None  # for their words


@frozen(eq=False)
class Image:
    code: bytes  # an object file, with the entry points
    pieces: Linked | tuple[bytes, ...]  # further code, of kernels alone
    piece_symbols: tuple[str, ...]
    constants: tuple[Array, ...]
    places: Array  # for each kernel: its items, threads and chunks; then its own, as `function` says
    argument_count: int
    arena_bytes: int
    scratch_bytes: int  # for each thread
    uses_threads: bool
    description: Deferred[Description]
    general: General | None = None

    @property
    def kernels(self) -> tuple[KernelRecord, ...]:
        return self.description.get().kernels

    @property
    def allocations(self) -> tuple[Allocation, ...]:
        return self.description.get().allocations

    def at(self, symbols: Sequence[int], threads: int) -> "Image":
        """Ready to run, but not `described`."""
        if self.general is None:
            return self
        words, places = self.general.formulas.at(symbols), self.places.copy()
        places[self.general.positions] = np.array(words, np.int64)[self.general.words]
        cycles = {start: words[work] * each if work >= 0 else each for start, work, each in self.general.shared}
        arena_bytes, scratch_bytes = filled((self.arena_bytes, self.scratch_bytes), words)
        uses_threads = share_out(places, cycles, threads)
        return replace(
            self, places=places, arena_bytes=arena_bytes, scratch_bytes=scratch_bytes, uses_threads=uses_threads
        )

    def described(self, symbols: Sequence[int]) -> "Image":
        if (formulas := self.description.get().formulas) is None:
            return self
        description = Description(*filled((self.kernels, self.allocations), formulas.at(symbols)))
        return replace(self, description=Deferred(lambda: description))
