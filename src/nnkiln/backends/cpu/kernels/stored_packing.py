"""The one layout of a `StoredMatrix`, for any number of rows: a run of 32-bit words for each register of channels.

A word holds neighbouring fields of one channel, in such an order that a shift and a mask give the operand of a `Dot`.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnkiln.backends.cpu.kernels.matrix_unit import ROWS
from nnkiln.cache.weights import packed
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Buffer, Contraction
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.target import InputFormat
from nnkiln.graph import Array, DType, memory
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import same, typical

_SHORTEST_MATRIX_RUN = 128
_PACKED_AT_ONCE = 1 << 17  # bytes, whose copies stay in the cache


@frozen(eq=False, kw_only=True)
class Streamed(Schedule):
    dot: Dot
    is_signed: bool  # its fields; or else each is half its range too large
    words: Buffer  # [vector, word, lane]
    factors: Buffer  # [vector, block, scale or shift, lane]

    def reads(self, kernel: Contraction) -> list[Buffer]:
        unpacked = [buffer for buffer in kernel.factors if buffer is not kernel.weights.buffer]
        return [*unpacked, self.words, self.factors, *kernel.loaded]


def stored_dot(kernel: Contraction, matrix: StoredMatrix, isa: Isa) -> Dot:
    if kernel.input.type.is_float:
        return isa.float_dot
    return isa.byte_dot or (isa.nibble_dot if matrix.bits <= 4 else isa.stored_byte_dot) or isa.word_dot


def suits_matrix_unit(kernel: Contraction, matrix: StoredMatrix, isa: Isa) -> bool:
    """Each block's sums must go through memory to meet their scale."""
    is_large = typical(kernel.output.shape[2]) >= ROWS and matrix.block >= _SHORTEST_MATRIX_RUN
    is_dense = same(kernel.input.strides[2], matrix.depth)
    return isa.has_matrix_unit and kernel.input.type.is_integer and is_large and is_dense


def stored_format(kernel: Contraction, matrix: StoredMatrix, isa: Isa) -> InputFormat:
    dtype = stored_dot(kernel, matrix, isa).input
    slack_bytes = 2 * ROWS * matrix.depth * suits_matrix_unit(kernel, matrix, isa)
    return InputFormat(dtype, -128 if dtype is DType.UINT8 else 0, slack_bytes=slack_bytes)


def pack_stored(kernel: Contraction, matrix: StoredMatrix, isa: Isa) -> Streamed:
    dot, lanes = stored_dot(kernel, matrix, isa), isa.lanes
    vectors, words = -(-matrix.channels // lanes), matrix.depth * matrix.bits // 32
    memory.require(vectors * words * lanes * 4, "packing a layer's weights")

    is_signed = isa.architecture == "aarch64" and dot.input is DType.INT8
    signs = np.uint32(sum(1 << top for top in range(matrix.bits - 1, 32, matrix.bits)))

    def fill_words(runs: Array) -> None:
        for some, part in _in_parts(runs):
            fields = np.ascontiguousarray(matrix.fields(some)).view(np.uint32)
            _put(part, _for_steps(fields ^ signs if is_signed else fields, matrix.bits, dot.depth))

    def fill_factors(runs: Array) -> None:
        for some, part in _in_parts(runs):
            _put(part, matrix.factors(some).transpose(0, 2, 1))

    runs = packed(
        (vectors, words, lanes), np.uint32, fill_words, matrix.source, "words", matrix.kind, dot.depth, is_signed
    )
    shape = vectors, matrix.depth // matrix.block, 1 + matrix.has_shifts, lanes
    dtype = np.float16 if isa.converts_halves and matrix.has_half_factors else np.float32
    factors = packed(shape, dtype, fill_factors, matrix.source, "factors", matrix.factor_source)
    return Streamed(dot=dot, is_signed=is_signed, words=Buffer.constant(runs), factors=Buffer.constant(factors))


def _in_parts(runs: Array) -> Iterator[tuple[slice, Array]]:
    """Some channels, and their vectors of `runs`."""
    step, lanes = max(_PACKED_AT_ONCE // runs[0].nbytes, 1), runs.shape[-1]
    for first in range(0, len(runs), step):
        yield slice(first * lanes, (first + step) * lanes), runs[first : first + step]


def _put(part: Array, by_channel: Array) -> None:
    lanes = part.shape[-1]
    if missing := -len(by_channel) % lanes:
        by_channel = np.pad(by_channel, [(0, missing)] + [(0, 0)] * (by_channel.ndim - 1))
    part[...] = np.moveaxis(by_channel.reshape(-1, lanes, *by_channel.shape[1:]), 1, -1)


def _for_steps(words: Array, bits: int, depth: int) -> Array:
    """A word has `depth` equal parts. The fields of a step go to the same place in each."""
    masks: defaultdict[int, int] = defaultdict(int)  # of the fields that move equally far
    for field in range(32 // bits):
        step, part = divmod(field, depth)
        masks[part * 32 // depth + (step - field) * bits] |= (1 << bits) - 1 << field * bits
    moved = words & np.uint32(masks.pop(0))
    for distance, mask in masks.items():
        fields = words & np.uint32(mask)
        moved |= fields << distance if distance > 0 else fields >> -distance
    return np.asarray(moved)
