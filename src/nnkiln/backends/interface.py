"""What the runtime asks of a back end that compiles."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.graph import Array

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Program
    from nnkiln.ops import Node
    from nnkiln.ops.state import Home

# An array for each input, output and state. The executable's `home`, if any, holds the states, and may hold the others.
Arguments: TypeAlias = tuple[Any, ...]
Call: TypeAlias = Callable[[Arguments], None]
Timer: TypeAlias = Callable[[Arguments], Array]


class Described(Protocol):
    """What a profile needs of an image."""

    @property
    def kernels(self) -> Sequence[KernelRecord]: ...

    @property
    def allocations(self) -> Sequence[Allocation]: ...


class Executable(Protocol):
    """Compiled code with its weights. Several threads may call it at once."""

    backend_name: str

    @property
    def image(self) -> Described: ...

    @property
    def arena_bytes(self) -> int: ...

    @property
    def home(self) -> "Home | None":
        """Where it keeps state; None for the host's memory."""

    def __call__(self, arguments: Arguments, /) -> None:
        """Run on one C-contiguous, aligned array of the right type and size for each of the program's arguments.

        Nothing is checked. Raises ExecutionError if a kernel finds its data wrong.
        """

    def timer(self) -> Timer:
        """Like a call, for one thread, but it returns a row for each kernel: its nanoseconds and how often it ran."""


class Resizable(Protocol):
    """The executable of a back end that `takes_run_time_sizes`."""

    def at(self, symbols: Sequence[int]) -> Executable:
        """The same code and weights, for these values of its program's symbols."""


class Backend(Protocol):
    @property
    def takes_run_time_sizes(self) -> bool: ...

    @property
    def bits_by_bytes(self) -> int | None:
        """None unless it reads quantised weights as they are stored. See `Lowering`."""

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> object:
        """Plain data that differs wherever an image would: the device, and the versions of its compiler.

        None keeps its images out of the disk cache.
        """

    @property
    def image_kinds(self) -> tuple[type, ...]:
        """The dataclasses that an image is made of."""

    def compile(self, program: "Program") -> Any:
        """Fuse, plan and compile a freshly lowered program to an image: plain data, which the disk cache can keep."""

    def load(self, image: Any) -> Executable: ...


@runtime_checkable
class Accelerator(Protocol):
    """A back end that leaves some operators to the CPU's."""

    def obstacle(self, node: "Node") -> str:
        """Why a node that can be lowered should not run here; empty if it should."""
