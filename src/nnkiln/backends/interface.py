"""What the runtime asks of a back end that compiles."""

from typing import Protocol

from nnkiln.compiler.ir import Program
from nnkiln.graph import Array


class Executable(Protocol):
    """Compiled code with its weights. Several threads may call it at once."""

    @property
    def arena_bytes(self) -> int: ...

    def __call__(self, arguments: tuple[Array, ...], /) -> None:
        """Run on one C-contiguous, aligned array of the right type and size for each of the program's arguments.

        Nothing is checked. Raises ExecutionError if a kernel finds its data wrong.
        """


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def build(self, program: Program) -> Executable:
        """Fuse, plan and compile a freshly lowered program."""
