"""What the compiler asks a back end. The compiler itself names no instruction set."""

from dataclasses import dataclass
from typing import Protocol

from nnkiln.compiler.ir import Filter
from nnkiln.graph import DType


@dataclass(frozen=True)
class InputFormat:
    """How a filter kernel wants its input stored. Its channels always lie side by side."""

    dtype: DType
    bias: int = 0  # stored = value − bias
    halo: bool = False  # the padding is in memory, so the kernel has no edges
    slack_bytes: int = 0  # it may read this far past the end


class Target(Protocol):
    def input_format(self, kernel: Filter) -> InputFormat | None:
        """None if the target has no such kernel, which then runs as a plain Map."""
