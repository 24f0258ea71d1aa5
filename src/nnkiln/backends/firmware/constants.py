"""Keeps constants as narrow in flash as they were in the model's file: lowering widens some, and folding others."""

from collections.abc import Callable

import numpy as np

from nnkiln.compiler.ir import Buffer, Expr, Op, Type, load
from nnkiln.compiler.ir.rewrite import rewrite
from nnkiln.graph import Array, DType

_WORTH_DECODING = 256  # elements: a smaller table would not pay for the code

Reader = Callable[..., Expr]  # from an offset, and maybe a guard, to the element


class Narrower:
    def __init__(self, stored_bits: int) -> None:
        """`stored_bits` is the width of the model's narrowest weights. None is packed tighter: decoding takes time."""
        self._stored_bits = stored_bits
        self._readers: dict[Buffer, Reader | None] = {}

    def __call__(self, value: Expr) -> Expr:
        return rewrite(value, self._narrowed)

    def packed_bits(self, buffer: Buffer) -> int | None:
        """The bits of each element, where several will share a byte."""
        if buffer.dtype not in (DType.INT8, DType.UINT8) or buffer.size < _WORTH_DECODING:
            return None
        least, greatest = buffer.bounds
        return next((bits for bits in (2, 4) if bits >= self._stored_bits and greatest - least < 1 << bits), None)

    def _narrowed(self, node: Expr) -> Expr | None:
        if node.op is not Op.LOAD or node.attr.data is None or not node.attr.size:
            return None
        if node.attr not in self._readers:
            self._readers[node.attr] = self._reader(node.attr, node.attr.data)
        reader = self._readers[node.attr]
        return reader(*node.args) if reader else None

    def _reader(self, buffer: Buffer, data: Array) -> Reader | None:
        if bits := self.packed_bits(buffer):
            return _bit_fields(data, bits)
        if buffer.dtype in (DType.INT16, DType.INT32, DType.INT64):
            least, greatest = buffer.bounds
            for dtype in (DType.INT8, DType.UINT8, DType.INT16, DType.INT32):
                if dtype.bits < buffer.dtype.bits and dtype.limits[0] <= least and greatest <= dtype.limits[1]:
                    return _converted(data.astype(dtype.numpy), Type.of(buffer.dtype))
        if buffer.dtype is not DType.FLOAT32 or buffer.size < _WORTH_DECODING:
            return None
        if self._stored_bits <= 8 and (reader := _palette(data)):
            return reader
        with np.errstate(over="ignore"):
            halves = data.astype(np.float16)
        return _converted(halves, Type.F32) if self._stored_bits <= 16 and np.array_equal(halves, data) else None


def _converted(narrow: Array, type: Type) -> Reader:
    buffer = Buffer.constant(narrow)
    return lambda *place: load(buffer, *place).cast(type)


def _bit_fields(data: Array, bits: int) -> Reader:
    least, per_byte = int(data.min()), 8 // bits
    fields = np.pad(data.astype(np.int32) - least, (0, -data.size % per_byte)).reshape(-1, per_byte)
    buffer = Buffer.constant((fields << bits * np.arange(per_byte)).sum(axis=1).astype(np.uint8))

    def read(offset: Expr, *guard: Expr) -> Expr:
        field = load(buffer, offset // per_byte, *guard) >> offset % per_byte * bits & (1 << bits) - 1
        return field + (guard[0].cast(Type.I32) * least if guard else least)

    return read


def _palette(data: Array) -> Reader | None:
    """Weights that were dequantised with one scale have few distinct values."""
    patterns, choices = np.unique(data.view(np.uint32), return_inverse=True)
    if patterns.size > min(256, data.size // 2):
        return None
    values, numbers = Buffer.constant(patterns.view(np.float32)), Buffer.constant(choices.astype(np.uint8))
    return lambda offset, *guard: load(values, load(numbers, offset, *guard), *guard)
