"""A compiled program as plain data: machine code, constants and tables. It holds no address."""

from dataclasses import dataclass

from nnkiln.graph import Array


@dataclass(frozen=True)
class KernelRecord:
    """One kernel of the program, for errors and profiles."""

    name: str
    operators: tuple[tuple[int, int, str], ...]  # subgraph, index and name of each whose work it does
    multiply_adds: int
    problems: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Image:
    code: bytes  # an object file
    constants: tuple[Array, ...]
    places: Array  # pairs of a base's number and an offset from it
    argument_count: int
    arena_bytes: int
    scratch_bytes: int  # for each thread
    uses_threads: bool
    kernels: tuple[KernelRecord, ...]
