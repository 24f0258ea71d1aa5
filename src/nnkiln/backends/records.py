"""What every back end keeps of each kernel and of its arena, for errors and profiles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from nnkiln.graph import ExecutionError, Fault, Shape
from nnkiln.graph.frozen import frozen

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Buffer, Kernel


@frozen
class KernelRecord:
    name: str
    operators: tuple[tuple[int, int, str], ...]  # subgraph, index and name of each whose work it does
    multiply_adds: int
    problems: tuple[str, ...]
    input_shapes: tuple[Shape, ...]  # of the first operator, but for its constants
    output_shapes: tuple[Shape, ...]  # of the last
    bytes_moved: int
    weight_bytes: int
    arithmetic: str
    is_fill: bool  # such as of the padding around another kernel's output

    @staticmethod
    def of(kernel: "Kernel", name: str, problems: tuple[str, ...]) -> "KernelRecord":
        from nnkiln.compiler.schedule import traffic  # not for a cached run

        origins, operators = kernel.origins, KernelRecord.operators_of(kernel)
        shapes = (origins[0].input_shapes, origins[-1].output_shapes) if origins else ((), ())
        moved = traffic.bytes_moved(kernel)
        kinds = traffic.arithmetic_of(kernel), traffic.is_fill(kernel)
        return KernelRecord(name, operators, traffic.multiply_adds(kernel), problems, *shapes, *moved, *kinds)

    @staticmethod
    def operators_of(kernel: "Kernel") -> tuple[tuple[int, int, str], ...]:
        return tuple((origin.subgraph, origin.index, origin.name) for origin in kernel.origins)

    def error(self) -> ExecutionError:
        """For a run in which this kernel found its data wrong."""
        return Fault(self.operators, " or ".join(self.problems)).error(ExecutionError)


@frozen
class Allocation:
    """A buffer's place in the arena, with the first and the last kernel that touch it."""

    name: str
    offset: int
    nbytes: int
    first: int
    last: int

    def moved(self, nbytes: int, numbers: Sequence[int]) -> "Allocation":
        """`numbers` has a new one for each kernel."""
        return Allocation(self.name, self.offset + nbytes, self.nbytes, numbers[self.first], numbers[self.last])


def allocations_of(kernels: Iterable["Kernel"], offsets: Mapping["Buffer", int]) -> tuple[Allocation, ...]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, kernel in enumerate(kernels):
        for buffer in (*kernel.reads(), *kernel.writes()):
            if buffer in offsets:
                spans[buffer] = spans.get(buffer, (number,))[0], number
    return tuple(Allocation(buffer.name, offsets[buffer], buffer.nbytes, *span) for buffer, span in spans.items())
