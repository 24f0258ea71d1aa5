"""GGML's block types, in which Circle stores language models' weights: 32 elements of a row and their float16 scale.

Q4_0: scale × (nibble − 8)     Q4_1: scale × nibble + least     Q8_0 and Q8_1: scale × byte

The low nibbles of a block are its first 16 elements, and the high nibbles the rest.
"""

import math

import numpy as np

from nnkiln.graph.dtypes import Array, DType, Shape
from nnkiln.graph.errors import ModelError

BLOCK_SIZE = 32
BLOCKS = {
    DType.GGML_Q4_0: np.dtype([("scale", "<f2"), ("steps", "u1", 16)]),
    DType.GGML_Q4_1: np.dtype([("scale", "<f2"), ("least", "<f2"), ("steps", "u1", 16)]),
    DType.GGML_Q8_0: np.dtype([("scale", "<f2"), ("steps", "i1", 32)]),
    DType.GGML_Q8_1: np.dtype([("scale", "<f2"), ("sum", "<f2"), ("steps", "i1", 32)]),
}


def block_count(shape: Shape) -> int:
    if not shape or shape[-1] % BLOCK_SIZE:
        raise ModelError(f"GGML types need rows of whole blocks of {BLOCK_SIZE}, which the shape {list(shape)} lacks")
    return math.prod(shape) // BLOCK_SIZE


@np.errstate(all="ignore")
def decode(data: Array, dtype: DType) -> Array:
    blocks = data.view(BLOCKS[dtype])
    steps = blocks["steps"]
    if dtype in (DType.GGML_Q4_0, DType.GGML_Q4_1):
        steps = np.concatenate([steps & 15, steps >> 4], axis=1).view(np.int8) - (8 if dtype is DType.GGML_Q4_0 else 0)
    values: Array = blocks["scale"].astype(np.float32)[:, None] * steps
    if dtype is DType.GGML_Q4_1:
        values += blocks["least"][:, None]
    return values.reshape(-1)


def encode(values: Array, dtype: DType) -> Array:
    """Quantise float32 `values`, one block to a row."""
    blocks = np.zeros(len(values), BLOCKS[dtype])
    if dtype is DType.GGML_Q4_1:
        blocks["least"] = least = values.min(axis=1)
        values = values - least[:, None]
    peak = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    scale = {DType.GGML_Q4_0: peak / -8, DType.GGML_Q4_1: peak / 15}.get(dtype, np.abs(peak) / 127)
    blocks["scale"] = scale
    steps = np.rint(values / np.where(scale == 0, 1, scale)[:, None])
    if dtype in (DType.GGML_Q4_0, DType.GGML_Q4_1):
        nibbles = np.minimum(steps + (8 if dtype is DType.GGML_Q4_0 else 0), 15).astype(np.uint8)
        steps = nibbles[:, :16] | nibbles[:, 16:] << 4
    elif dtype is DType.GGML_Q8_1:
        blocks["sum"] = scale * steps.sum(axis=1)
    blocks["steps"] = steps
    return blocks.view(np.uint8)
