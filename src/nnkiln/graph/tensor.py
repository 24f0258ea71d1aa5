"""A tensor's description: type, shape, quantisation and, for a constant, its bytes."""

import math
import weakref
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import encoding, memory
from nnkiln.graph.dtypes import Array, DType, Shape
from nnkiln.graph.sizes import same
from nnkiln.graph.sparsity import Sparsity

_KEPT_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale × (stored − zero_point), with one pair for the tensor or one for each index along `axis`.

    With a `block_size`, there is instead a pair for each run of that many elements along the last axis, in row-major
    order.
    """

    scales: Array  # float32, one-dimensional
    zero_points: Array  # int64, as long as `scales`
    axis: int = 0
    block_size: int = 0

    @staticmethod
    def of(scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0, block_size: int = 0) -> "Quantization":
        scales = np.array(scale, np.float32).reshape(-1)
        zero_points = np.broadcast_to(np.array(zero_point, np.int64).reshape(-1), scales.shape)
        return Quantization(scales, zero_points, axis, block_size)

    @property
    def per_channel(self) -> bool:
        """Whether there are several pairs, for channels or for blocks."""
        return self.scales.size > 1

    @property
    def scale(self) -> float:
        """The scale of a tensor that has just one."""
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        """The zero point of a tensor that has just one."""
        return int(self.zero_points[0])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantization)
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
            and self.block_size == other.block_size
            and (self.axis == other.axis or not self.per_channel)
        )

    def __hash__(self) -> int:
        return hash(self.scales.tobytes())


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None
    data: Array | None = None  # a constant's bytes as they are stored, usually a view of the model file
    shape_signature: Shape | None = None  # `shape` with -1 for each size that the author left open
    is_variable: bool = False  # keeps its value between runs, and operators update it in place
    sparsity: Sparsity | None = None  # `data` then holds only some elements, and the others are zero
    # Nothing computes with these three; they are kept so that a converted file says all that the original did.
    calibration: tuple[Array, Array] | None = None  # the least and the greatest real values that the converter saw
    has_rank: bool = True
    variant_elements: tuple["Tensor", ...] = ()
    sizes: tuple[int, ...] | None = None  # in a general program: its elements, flat, where run-time sizes give them
    block_axis: int | None = None  # of an MX type, and of no other; it may count from the end

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of its elements, dense and unpacked."""
        return self.size * self.dtype.numpy.itemsize

    @property
    def bytes_to_decode(self) -> int:
        """What `value` has yet to allocate, unless that is a view of `data`."""
        is_at_hand = self.data is None or (self.data.size == self.nbytes and not self.sparsity)
        return 0 if is_at_hand or self._known_value() is not None else self.nbytes

    @property
    def scale(self) -> float:
        """The per-tensor scale; 0 without quantisation, as in LiteRT."""
        return self.quantization.scale if self.quantization else 0.0

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0

    @property
    def value(self) -> Array | None:
        """A constant's elements, dense and unpacked; None for any other tensor.

        Large weights that had to be unpacked stay so only while somebody holds this array.
        """
        if self.data is None:
            return None
        if (value := self._known_value()) is None:
            value = self._decoded(self.data)
            is_kept = value.nbytes <= _KEPT_BYTES or np.may_share_memory(value, self.data)
            vars(self)["_value"] = value if is_kept else weakref.ref(value)
        return value

    def _known_value(self) -> Array | None:
        known: Array | weakref.ref[Array] | None = vars(self).get("_value")
        return known() if isinstance(known, weakref.ref) else known

    def _decoded(self, data: Array) -> Array:
        memory.require(self.bytes_to_decode * (1 if self.sparsity else 2), lambda: f"tensor {self}, unpacked")
        if self.sparsity is None:
            return encoding.decode(data, self.dtype, self.shape)
        positions = self.sparsity.positions(self.shape)
        dense = np.zeros(self.size, self.dtype.numpy)
        dense[positions] = encoding.decode(data, self.dtype, positions.shape)
        dense.flags.writeable = False
        return dense.reshape(self.shape)

    def __getstate__(self) -> dict[str, object]:
        return {name: item for name, item in vars(self).items() if name != "_value"}  # it follows from `data`

    def with_shape(self, shape: Shape) -> "Tensor":
        return self if same(shape, self.shape) else replace(self, shape=shape)

    def with_value(self, value: Array) -> "Tensor":
        """A constant of this name, type and quantisation."""
        return replace(self, shape=value.shape, data=encoding.encode(value, self.dtype), sparsity=None, sizes=None)

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype}{list(self.shape)})"
