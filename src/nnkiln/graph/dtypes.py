"""Element types: how wide each is in a file, and the NumPy type that holds it once decoded."""

from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class DType(Enum):
    """A tensor's element type, under the name that TFLite's or Circle's schema gives it."""

    label: str
    numpy: np.dtype[Any]
    bits: int  # per stored element; 0 where elements have no fixed width

    FLOAT8_E4M3FN = "float8_e4m3fn", "float32", 8
    FLOAT8_E5M2 = "float8_e5m2", "float32", 8
    FLOAT16 = "float16", "float16", 16
    BFLOAT16 = "bfloat16", "float32", 16
    FLOAT32 = "float32", "float32", 32
    FLOAT64 = "float64", "float64", 64
    INT2 = "int2", "int8", 2
    INT4 = "int4", "int8", 4
    UINT4 = "uint4", "uint8", 4
    INT8 = "int8", "int8", 8
    UINT8 = "uint8", "uint8", 8
    INT16 = "int16", "int16", 16
    UINT16 = "uint16", "uint16", 16
    INT32 = "int32", "int32", 32
    UINT32 = "uint32", "uint32", 32
    INT64 = "int64", "int64", 64
    UINT64 = "uint64", "uint64", 64
    BOOL = "bool", "bool", 8
    COMPLEX64 = "complex64", "complex64", 64
    COMPLEX128 = "complex128", "complex128", 128
    STRING = "string", "object", 0  # each element is a `bytes`
    RESOURCE = "resource", "int32", 32  # a handle
    VARIANT = "variant", "object", 0
    GGML_Q4_0 = "ggml_q4_0", "float32", 0  # blocks of 32 elements that carry their own scale
    GGML_Q4_1 = "ggml_q4_1", "float32", 0
    GGML_Q8_0 = "ggml_q8_0", "float32", 0
    GGML_Q8_1 = "ggml_q8_1", "float32", 0
    MXFP4 = "mxfp4", "float32", 0  # blocks that share a power of two; Circle has no stored form for them
    MXINT8 = "mxint8", "float32", 0

    def __init__(self, label: str, numpy_name: str, bits: int) -> None:
        self.label = label
        self.numpy = np.dtype(numpy_name)
        self.bits = bits

    def __str__(self) -> str:
        return self.label

    @staticmethod
    def of(numpy_type: DTypeLike) -> "DType":
        """The type that stores arrays of `numpy_type` as they are."""
        dtype = np.dtype(numpy_type)
        return DType.STRING if dtype.kind in "OSU" else DType[dtype.name.upper()]

    @property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.numpy.kind in "iu" and self is not DType.RESOURCE

    @property
    def working_type(self) -> "DType":
        """The type in which elements are computed with. A uint64 comes as its bits."""
        kind, width = self.numpy.kind, self.numpy.itemsize
        if kind == "f":
            return DType.FLOAT64 if width == 8 else DType.FLOAT32
        if kind in "iu":
            return DType.INT64 if width == 8 or self is DType.UINT32 else DType.INT32
        return self

    @property
    def finite_limits(self) -> tuple[float, float]:
        """`limits`, and for a float type the last values before the infinities."""
        if not self.is_float:
            return self.limits
        largest = float(np.finfo(self.numpy).max)
        return -largest, largest

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.numpy.kind == "u":
            return 0, (1 << self.bits) - 1
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1


MX_TYPES = (DType.MXFP4, DType.MXINT8)
