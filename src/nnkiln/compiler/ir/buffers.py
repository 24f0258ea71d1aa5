"""A buffer is a flat run of elements. Shapes and strides belong to views of it."""

from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import Array, DType, TooLargeToCompile
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS
from nnkiln.graph.sizes import narrow


class Role(Enum):
    INPUT = auto()  # the caller's; never written
    OUTPUT = auto()  # the caller's
    STATE = auto()  # the network's; keeps its contents between runs
    CONSTANT = auto()
    TEMPORARY = auto()  # placed in the arena
    SCRATCH = auto()  # starts at the running thread's own scratch, and lasts for one kernel


@frozen(eq=False)
class Buffer:
    dtype: DType
    size: int
    role: Role = Role.TEMPORARY
    name: str = ""
    data: Array | None = None  # a constant's elements, flat
    promised_bounds: tuple[int, int] | None = None  # that whatever is stored keeps within
    slack_bytes: int = 0  # past the end, that a kernel may read and ignore

    def __post_init__(self) -> None:
        if not narrow(self.size) and self.size > MAX_COMPILED_ELEMENTS:
            raise TooLargeToCompile(f"a buffer of {self.size:,} elements")

    @staticmethod
    def constant(data: ArrayLike, name: str = "") -> "Buffer":
        flat = np.ascontiguousarray(data).reshape(-1)
        return Buffer(DType.of(flat.dtype), flat.size, Role.CONSTANT, name, flat)

    @property
    def element_bytes(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.element_bytes

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value in an integer buffer."""
        if self.data is not None and self.size:
            return int(self.data.min()), int(self.data.max())
        return self.promised_bounds or self.dtype.limits
