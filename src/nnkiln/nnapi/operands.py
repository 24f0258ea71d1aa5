"""Operand types and their rules, and the plain records that a model is made of."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, ModelError, Quantization, Shape
from nnkiln.graph.limits import MAX_RANK
from nnkiln.nnapi.codes import OperandCode, OperationCode
from nnkiln.nnapi.errors import bad_data, member, require_data

MAX_BYTES = 0xFFFFFFFF  # NNAPI counts an operand's bytes in 32 bits

DTYPES = {
    OperandCode.FLOAT32: DType.FLOAT32,
    OperandCode.FLOAT16: DType.FLOAT16,
    OperandCode.INT32: DType.INT32,
    OperandCode.UINT32: DType.UINT32,
    OperandCode.BOOL: DType.BOOL,
    OperandCode.MODEL: DType.UINT32,
    OperandCode.TENSOR_FLOAT32: DType.FLOAT32,
    OperandCode.TENSOR_FLOAT16: DType.FLOAT16,
    OperandCode.TENSOR_INT32: DType.INT32,
    OperandCode.TENSOR_BOOL8: DType.BOOL,
    OperandCode.TENSOR_QUANT8_ASYMM: DType.UINT8,
    OperandCode.TENSOR_QUANT8_ASYMM_SIGNED: DType.INT8,
    OperandCode.TENSOR_QUANT8_SYMM: DType.INT8,
    OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL: DType.INT8,
    OperandCode.TENSOR_QUANT16_ASYMM: DType.UINT16,
    OperandCode.TENSOR_QUANT16_SYMM: DType.INT16,
}
_TENSORS = frozenset(code for code in OperandCode if code.name.startswith("TENSOR"))
_ASYMMETRIC = frozenset(code for code in OperandCode if "ASYMM" in code.name)
_SCALED = _ASYMMETRIC | {OperandCode.TENSOR_QUANT8_SYMM, OperandCode.TENSOR_QUANT16_SYMM}


@dataclass(frozen=True, init=False)
class OperandType:
    """Among a tensor's `dimensions`, 0 is a size that is not known yet; none at all is a rank that is not."""

    code: OperandCode
    dimensions: Shape
    scale: float
    zero_point: int

    def __init__(self, code: int, dimensions: Sequence[int] = (), scale: float = 0.0, zero_point: int = 0) -> None:
        try:
            sizes, zero_point = tuple(map(operator.index, dimensions)), operator.index(zero_point)
            scale = float(np.float32(scale))
        except (TypeError, ValueError):
            raise bad_data("dimensions and a zero point must be integers, and a scale must be a number") from None
        vars(self).update(code=member(OperandCode, code), dimensions=sizes, scale=scale, zero_point=zero_point)
        if problem := self._problem():
            raise bad_data(f"{self}: {problem}")

    def _problem(self) -> str:
        if self.dimensions and not self.is_tensor:
            return "a scalar has no dimensions"
        if len(self.dimensions) > MAX_RANK or min(self.dimensions, default=0) < 0:
            return f"a tensor has at most {MAX_RANK} dimensions, and none is negative"
        if math.prod(filter(None, self.dimensions)) * self.dtype.itemsize > MAX_BYTES:
            return "an operand must be smaller than 4 GiB"
        if self.code in _SCALED and not 0 < self.scale < math.inf:
            return f"the scale must be positive, not {self.scale}"
        if self.code is OperandCode.TENSOR_INT32:
            return ""  # Android looks at its scale and zero point only in a finished model
        if self.scale and self.code not in _SCALED:
            return f"this type cannot have the scale {self.scale}"
        least, greatest = DTYPES[self.code].limits if self.code in _ASYMMETRIC else (0, 0)
        if not least <= self.zero_point <= greatest:
            return f"the zero point must be from {least} to {greatest}, not {self.zero_point}"
        return ""

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.code].numpy

    @property
    def is_tensor(self) -> bool:
        return self.code in _TENSORS

    @property
    def nbytes(self) -> int:
        """The bytes of a value; 0 while the rank or a size is not known."""
        return math.prod(self.dimensions) * self.dtype.itemsize if self.dimensions or not self.is_tensor else 0

    def __str__(self) -> str:
        return f"{self.code.name}{list(self.dimensions[:MAX_RANK]) if self.dimensions else ''}"


def same_elements(a: OperandType, b: OperandType) -> bool:
    """Whether the two differ in their dimensions at most."""
    return (a.code, a.scale, a.zero_point) == (b.code, b.scale, b.zero_point)


def merged(a: Shape, b: Shape) -> Shape | None:
    """The dimensions that two partly known sets agree on; None if they contradict each other."""
    if not a or not b:
        return a or b
    if len(a) != len(b) or any(x and y and x != y for x, y in zip(a, b, strict=True)):
        return None
    return tuple(map(max, a, b))


def allows(declared: Shape, shape: Shape) -> bool:
    """Whether an actual shape, in which 0 means empty, is one that the declared dimensions permit."""
    return not declared or merged(declared, shape) == shape != ()


def require_addressable(operand: "Operand", shape: Shape) -> None:
    if math.prod(shape) * operand.type.dtype.itemsize > MAX_BYTES:
        raise ModelError(f"{operand} comes out as {list(shape)}, but an operand must be smaller than 4 GiB")


def typed(raw: Array, type: OperandType, shape: Shape) -> Array:
    """A view of the first bytes of `raw` as elements."""
    return np.ndarray(shape, type.dtype, raw)


def as_truths(array: Array) -> Array:
    """To NNAPI any byte but 0 is true; NumPy and generated code know only 1."""
    return np.asarray(array.view(np.uint8) != 0)


def array_of(value: Any, what: str) -> Array:
    with suppress(ValueError):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    raise bad_data(f"{what} must be an array of numbers, not {value!r:.60}")


def bytes_of(value: Any, type: OperandType, what: str) -> Array:
    """A view of the bytes of an array or a buffer. Python numbers and lists are converted to the type."""
    if isinstance(value, np.ndarray):
        require_data(value.dtype == type.dtype, f"{what} takes an array of {type.dtype}, not {value.dtype}")
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    try:
        if isinstance(value, np.generic | int | float | list | tuple):
            given = np.asarray(value)
            converted = given.astype(type.dtype)
            require_data(type.dtype.kind == "f" or (converted == given).all(), f"{what} is {type} and cannot hold that")
            return bytes_of(converted, type, what)
        return np.frombuffer(value, np.uint8)
    except (TypeError, ValueError, OverflowError, BufferError):
        raise bad_data(f"{what} takes an array, numbers or a contiguous buffer") from None


class Lifetime(Enum):
    TEMPORARY = "a temporary"
    INPUT = "an input of the model"
    OUTPUT = "an output of the model"
    CONSTANT = "a constant"
    OMITTED = "omitted"
    MODEL = "a model"


@dataclass(eq=False)
class Operand:
    index: int
    type: OperandType
    lifetime: Lifetime = Lifetime.TEMPORARY
    data: Array | None = None  # a constant's bytes
    borrowed: bool = False  # `data` is the client's buffer, and is copied when the model is finished
    channels: Quantization | None = None
    model: "Definition | None" = None

    @property
    def quantization(self) -> Quantization | None:
        if self.channels is None and self.type.scale:
            return Quantization.of(self.type.scale, self.type.zero_point)
        return self.channels

    def __str__(self) -> str:
        return f"operand {self.index} ({self.type})"


@dataclass(frozen=True, eq=False)
class Operation:
    index: int  # in the order in which the client added them
    code: OperationCode
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    def __str__(self) -> str:
        return f"{self.code.name} (operation {self.index})"


@dataclass(eq=False)
class Definition:
    """What a model consists of. Once it is finished, nothing changes and the operations are in an order that runs."""

    operands: list[Operand] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    is_relaxed: bool = False  # float32 may be computed as float16
