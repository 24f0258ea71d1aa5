"""What a network keeps between runs.

Each array lies with the back end that used it last. The reference and the CPU's code work on the very same NumPy
arrays. A device keeps them in its own memory, and they cross only when the other side asks for them.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nnkiln.graph import Array, DType, Shape, Tensor, memory
from nnkiln.graph.frozen import frozen

if TYPE_CHECKING:
    from typing_extensions import Self


OPERATOR = "operator"  # starts the key of an operator's own memory
# Stands for random bits in the initial value of an operator's memory. They are drawn when the state is made, since
# compiled code is cached, and would otherwise give each process the same ones.
ENTROPY = (1 << 63) - 1


@frozen
class Layout:
    """The part of the state that compiled code depends on."""

    variables: frozenset[tuple[int, Shape, np.dtype[Any]]] = frozenset()  # each assigned resource variable's handle
    called_once: frozenset[int] = frozenset()  # the subgraphs that CALL_ONCE has run


class Held(Protocol):
    """An array in a device's memory. It pickles as a NumPy array."""

    shape: Shape
    dtype: np.dtype[Any]
    nbytes: int

    @property
    def home(self) -> "Home": ...

    def fetch(self) -> Array: ...

    def copy(self) -> "Self": ...

    def read(self, into: Array) -> None:
        """Into a dense array of its size."""

    def write(self, source: "Array | Self") -> None: ...

    def __setitem__(self, everything: EllipsisType, source: "Array | Self") -> None: ...


class Home(Protocol):
    """A device's memory."""

    def hold(self, array: Array) -> Held: ...

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Held: ...

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Held: ...


@dataclass(eq=False)
class State:
    # A resource variable's key is its handle, and a variable tensor's is (subgraph, tensor index).
    arrays: dict[Hashable, Array | Held] = field(default_factory=dict)
    tables: dict[int, dict[Any, Any]] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)  # a new object whenever an array may have moved

    def array(self, key: Hashable, initial: Tensor) -> Array:
        """The array under `key`, to be updated in place. It starts as `initial` if that is a constant, else as zero."""
        if key not in self.arrays:
            memory.require(2 * initial.nbytes, lambda: f"the state {initial}")
            # LiteRT offsets no other type, and keeps the low byte of a zero point that is out of range.
            zero = (initial.zero_point + 128) % 256 - 128 if initial.dtype is DType.INT8 else 0
            start = np.full(initial.shape, zero, initial.dtype.numpy) if initial.value is None else initial.value
            if isinstance(key, tuple) and key[0] == OPERATOR and start.dtype == np.int64:
                start = np.where(start == ENTROPY, np.random.default_rng().integers(ENTROPY, size=start.shape), start)
            self.assign(key, start)
        array = self.arrays[key]
        if not isinstance(array, np.ndarray):
            self.layout = replace(self.layout)
            array = self.arrays[key] = array.fetch()
        return array

    def held(self, key: Hashable, initial: Tensor, home: Home) -> Held:
        """The same on a device."""
        held = self.arrays.get(key)
        if held is None or isinstance(held, np.ndarray) or held.home != home:
            array = self.array(key, initial)
            self.layout = replace(self.layout)
            held = self.arrays[key] = home.hold(array)
        return held

    def snapshot(self, key: Hashable) -> Array | None:
        """A copy of the array, which stays where it is; None if there is none yet."""
        array = self.arrays.get(key)
        return None if array is None else array.copy() if isinstance(array, np.ndarray) else array.fetch()

    def assign(self, key: Hashable, value: Array) -> None:
        array = self.arrays.get(key)
        if isinstance(array, np.ndarray) and (array.shape, array.dtype) == (value.shape, value.dtype):
            array[...] = value
            return
        memory.require(value.nbytes, "a variable")
        self.arrays[key] = value.copy()
        variables = ((key, a.shape, a.dtype) for key, a in self.arrays.items() if isinstance(key, int))
        self.layout = replace(self.layout, variables=frozenset(variables))

    def forget(self, keys: Iterable[Hashable]) -> None:
        """Let variable tensors start over."""
        for key in keys:
            if self.arrays.pop(key, None) is not None:
                self.layout = replace(self.layout)

    def mark_called(self, subgraph: int) -> None:
        self.layout = replace(self.layout, called_once=self.layout.called_once | {subgraph})

    def clear(self) -> None:
        self.arrays, self.tables, self.layout = {}, {}, Layout()

    def copy(self) -> "State":
        on_the_host = (array for array in self.arrays.values() if isinstance(array, np.ndarray))
        memory.require(sum(array.nbytes for array in on_the_host), "a copy of the state")
        arrays: dict[Hashable, Array | Held] = {key: array.copy() for key, array in self.arrays.items()}
        return State(arrays, dict(self.tables), self.layout)  # a table never changes once filled
