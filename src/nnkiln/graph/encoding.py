"""Between a constant's stored bytes and a NumPy array of its elements, for every stored form."""

import math
from itertools import pairwise

import numpy as np

from nnkiln.graph import ggml, memory, minifloats
from nnkiln.graph.dtypes import Array, DType, Shape
from nnkiln.graph.errors import ModelError


def stored_bytes(dtype: DType, shape: Shape) -> int | None:
    """How many bytes hold a tensor of this type and shape; None where that depends on its contents."""
    count = math.prod(shape)
    if dtype in ggml.BLOCKS:
        return ggml.block_count(shape) * ggml.BLOCKS[dtype].itemsize
    return (count * dtype.bits + 7) // 8 if dtype.bits else None


def check(data: Array, dtype: DType, shape: Shape) -> None:
    """Raise ModelError unless `decode` can take these arguments."""
    if dtype is DType.STRING:
        _string_bounds(data, math.prod(shape))
    elif (needed := stored_bytes(dtype, shape)) is None:
        raise ModelError(f"a {dtype} tensor cannot be a constant")
    elif data.size != needed:
        raise ModelError(f"it has {data.size:,} bytes of data, but its shape and type need {needed:,}")


def decode(data: Array, dtype: DType, shape: Shape) -> Array:
    """The elements that the bytes `data` hold, read-only: a view of them wherever the type allows."""
    count = math.prod(shape)
    if dtype is DType.STRING:
        elements = np.empty(count, object)
        elements[:] = [data[start:end].tobytes() for start, end in pairwise(_string_bounds(data, count))]
    elif dtype in ggml.BLOCKS:
        elements = ggml.decode(data, dtype)
    elif dtype in minifloats.TYPES:
        elements = minifloats.decode(data, dtype)
    elif dtype.bits < 8:
        elements = _unpack(data, dtype)[:count]
    elif dtype is DType.BOOL:
        elements = data != 0  # NumPy and generated code both count on 0 and 1
    else:
        elements = data.view(dtype.numpy)
        if not elements.flags.aligned:  # files promise only four bytes
            elements = elements.copy()
    elements.flags.writeable = False
    return elements.reshape(shape)


def encode(value: Array, dtype: DType) -> Array:
    """The bytes that store `value`, rounded where the type is narrower."""
    if dtype is DType.STRING:
        return _encode_strings(value)
    elements = np.ascontiguousarray(value, dtype.numpy).reshape(-1)
    if dtype in ggml.BLOCKS:
        return ggml.encode(elements.reshape(ggml.block_count(value.shape), ggml.BLOCK_SIZE), dtype)
    if dtype in minifloats.TYPES:
        return minifloats.encode(elements, dtype)
    if not dtype.bits:
        raise ModelError(f"a {dtype} tensor cannot be a constant")
    return _pack(elements, dtype) if dtype.bits < 8 else elements.view(np.uint8)


def _unpack(data: Array, dtype: DType) -> Array:
    """The first element is in the lowest bits. Shifting each to the top and back extends its sign."""
    to_top = np.arange(8 - dtype.bits, -1, -dtype.bits, dtype=np.uint8)
    elements: Array = (data[:, None] << to_top).view(dtype.numpy) >> (8 - dtype.bits)
    return elements.reshape(-1)


def _pack(elements: Array, dtype: DType) -> Array:
    least, greatest = dtype.limits
    if elements.size and not least <= elements.min() <= elements.max() <= greatest:
        raise ModelError(f"{dtype} holds only the values {least} to {greatest}")
    shifts = np.arange(0, 8, dtype.bits, dtype=np.uint8)
    fields = np.pad(elements.view(np.uint8) & ((1 << dtype.bits) - 1), (0, -elements.size % shifts.size))
    packed: Array = np.bitwise_or.reduce(fields.reshape(-1, shifts.size) << shifts, axis=1)
    return packed


def _string_bounds(data: Array, count: int) -> list[int]:
    """Strings are stored as their count, the offset of each and of the end, and then their bytes."""
    if count == 0:
        return []
    header_bytes = 4 * (count + 2)
    if data.size >= header_bytes:
        stated, *bounds = data[:header_bytes].view("<i4").tolist()
        if stated == count and header_bytes <= bounds[0] and bounds == sorted(bounds) and bounds[-1] <= data.size:
            return list(bounds)
    raise ModelError(f"its data is not a table of {count:,} string(s)")


def _encode_strings(value: Array) -> Array:
    strings = [item.encode() if isinstance(item, str) else bytes(item) for item in value.reshape(-1)]
    bounds = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
    memory.require(2 * int(bounds[-1]), "a constant of strings")
    header = np.array([len(strings), *bounds], "<i4")
    return np.frombuffer(header.tobytes() + b"".join(strings), np.uint8)
