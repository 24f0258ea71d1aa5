"""A buffer is a flat run of elements. Shapes and strides belong to views of it."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import Array, DType, TooLargeToCompile
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS
from nnkiln.graph.sizes import narrow

_KEPT_BYTES = 1 << 16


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
    source: Array | Callable[[], Array] | None = None  # a constant's elements, flat; or what unpacks them
    promised_bounds: tuple[int, int] | None = None  # that whatever is stored keeps within
    slack_bytes: int = 0  # past the end, that a kernel may read and ignore

    def __post_init__(self) -> None:
        if not narrow(self.size) and self.size > MAX_COMPILED_ELEMENTS:
            raise TooLargeToCompile(f"a buffer of {self.size:,} elements")

    @staticmethod
    def constant(data: ArrayLike, name: str = "") -> "Buffer":
        flat = np.ascontiguousarray(data).reshape(-1)
        return Buffer(DType.of(flat.dtype), flat.size, Role.CONSTANT, name, flat)

    @staticmethod
    def unpacked(dtype: np.dtype[Any], size: int, unpack: Callable[[], Array], name: str = "") -> "Buffer":
        """A constant that is stored in another form. A large one is unpacked anew for each look in passing."""
        if size * dtype.itemsize < _KEPT_BYTES:
            return Buffer.constant(unpack(), name)
        return Buffer(DType.of(dtype), size, Role.CONSTANT, name, unpack)

    @cached_property
    def data(self) -> Array | None:
        """A constant's elements, flat. From here on, the buffer keeps them."""
        return self.data_in_passing()

    def data_in_passing(self) -> Array | None:
        if not callable(self.source):
            return self.source
        kept: Array | None = vars(self).get("data")
        return np.ascontiguousarray(self.source()).reshape(-1) if kept is None else kept

    @property
    def element_bytes(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.element_bytes

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value in an integer buffer."""
        if (data := self.data_in_passing()) is not None and self.size:
            return int(data.min()), int(data.max())
        return self.promised_bounds or self.dtype.limits
