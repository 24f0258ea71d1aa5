"""A compiled program as plain data: machine code, constants and tables. It holds no address."""

from dataclasses import dataclass

from nnkiln.backends.cpu.elf import Linked
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.graph import Array


@dataclass(frozen=True, eq=False)
class Image:
    code: bytes  # an object file, with the entry points
    pieces: Linked | tuple[bytes, ...]  # further code, of kernels alone
    piece_symbols: tuple[str, ...]
    constants: tuple[Array, ...]
    places: Array  # pairs of a base's number and an offset from it
    argument_count: int
    arena_bytes: int
    scratch_bytes: int  # for each thread
    uses_threads: bool
    kernels: tuple[KernelRecord, ...]
    allocations: tuple[Allocation, ...]
