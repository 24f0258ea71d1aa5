"""What every back end keeps of each kernel, for errors and profiles."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnkiln.graph import ExecutionError

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Kernel


@dataclass(frozen=True)
class KernelRecord:
    name: str
    operators: tuple[tuple[int, int, str], ...]  # subgraph, index and name of each whose work it does
    multiply_adds: int
    problems: tuple[str, ...]

    @staticmethod
    def of(kernel: "Kernel", name: str, problems: tuple[str, ...]) -> "KernelRecord":
        operators = tuple((origin.subgraph, origin.index, origin.name) for origin in kernel.origins)
        return KernelRecord(name, operators, kernel.multiply_adds, problems)

    def error(self) -> ExecutionError:
        """For a run in which this kernel found its data wrong."""
        operators = ", ".join(f"{name} (operator {index})" for _, index, name in self.operators)
        return ExecutionError(f"{operators}: {' or '.join(self.problems)}")
