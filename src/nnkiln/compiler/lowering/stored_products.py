"""Products of float rows with quantised weights that stay as the model stores them, on targets that can read those."""

from functools import partial

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Type, View
from nnkiln.compiler.ir.stored import GRAIN, StoredMatrix
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.emitter import Element
from nnkiln.compiler.lowering.numerics.hybrid import quantize_rows, quantize_rows_to_bytes
from nnkiln.graph import Array, DType, Tensor, ggml
from nnkiln.ops.weighted import Hybrid, Real

_FEWEST_CHANNELS = 16  # a register's worth
_FEWEST_BYTES = 1 << 16  # of int8 weights. Fewer take little room in any form, and get the very best tiles.
_LARGEST_HALF = 65504
_SIGNED = (DType.INT2, DType.INT4, DType.INT8)


def stored_matrix(lowering: Lowering, tensor: Tensor, *, is_hybrid: bool) -> StoredMatrix | None:
    """None where the ordinary kernels serve as well, or must."""
    if lowering.bits_by_bytes is None:
        return None
    if (key := (tensor, is_hybrid)) not in lowering.matrices:
        lowering.matrices[key] = _described(tensor, is_hybrid=is_hybrid)
    return lowering.matrices[key]


def _described(tensor: Tensor, *, is_hybrid: bool) -> StoredMatrix | None:
    channels, depth = tensor.shape
    if tensor.data is None or tensor.is_variable or tensor.sparsity:
        return None
    if channels < _FEWEST_CHANNELS or not depth or depth % GRAIN:
        return None
    if tensor.dtype in ggml.BLOCKS:
        return _of_ggml(tensor.data, tensor.dtype, channels, depth)
    block = tensor.quantization.block_size if tensor.quantization else 0
    if tensor.dtype not in (*_SIGNED, DType.UINT4) or block % GRAIN or (block and depth % block):
        return None
    if not (block or tensor.size >= _FEWEST_BYTES or (is_hybrid and tensor.dtype.bits < 8)):
        return None
    return _of_tflite(tensor, tensor.data.reshape(channels, -1), block or depth)


def multiply_stored(lowering: Lowering, arithmetic: Real | Hybrid, output: View, x: View, bias: View | None) -> bool:
    """A fully connected layer over `x`, the node's first input. False if its weights are not for this."""
    matrix = stored_matrix(lowering, arithmetic.weights.tensor, is_hybrid=isinstance(arithmetic, Hybrid))
    if matrix is None or lowering.bits_by_bytes is None:
        return False
    biases = bias and lowering.reshape(bias, (bias.size,))

    def finish(total: Expr, _: Expr, channel: Expr) -> Expr:
        return ir.clamp(total + biases[channel] if biases else total, *arithmetic.limits)

    if isinstance(arithmetic, Real):
        multiply_floats(lowering, output, x, matrix, finish)
        return True
    asymmetric, zero_points = arithmetic.asymmetric, None
    if asymmetric and matrix.bits <= lowering.bits_by_bytes:
        rows, scales, zero_points = lowering.once(
            0, "bytes", matrix.depth, make=partial(quantize_rows_to_bytes, lowering, x)
        )
    else:
        rows, scales = lowering.once(0, asymmetric, matrix.depth, make=partial(quantize_rows, lowering, x, asymmetric))
    multiply_floats(
        lowering, output, rows, matrix, lambda total, row, at: finish(total * scales[row], row, at), zero_points
    )
    return True


def multiply_floats(
    lowering: Lowering, output: View, rows: View, matrix: StoredMatrix, finish: Element, zero_points: View | None = None
) -> None:
    """output[row, channel] = finish(a float sum, row, channel), whatever the type of `rows`."""
    total, weights = (
        ir.variable(Type.F32),
        Buffer(DType.FLOAT32, matrix.channels * matrix.depth, ir.Role.CONSTANT, "", matrix.dense),
    )
    image = output.broadcast_to((1, 1, *output.shape))
    epilogue = ir.Map.of(image, lambda _, __, row, channel: ir.const(finish(total, row, channel)))
    lowering.steps.append(
        ir.Contraction(
            output=image,
            indices=epilogue.indices,
            value=epilogue.value,
            origins=lowering.origins,
            input=rows.broadcast_to((1, 1, *rows.shape)),
            weights=View.dense(weights, (1, matrix.channels, 1, 1, matrix.depth)),
            accumulator=total,
            weight_zero_points=np.zeros(1, np.int64),
            stored=matrix,
            row_zero_points=zero_points,
        )
    )


def _of_tflite(tensor: Tensor, rows: Array, block: int) -> StoredMatrix:
    (channels, depth), bits, quantization = tensor.shape, tensor.dtype.bits, tensor.quantization
    assert quantization is not None
    is_signed = tensor.dtype in _SIGNED
    signs = np.uint8(sum(1 << at for at in range(bits - 1, 8, bits)) * is_signed)
    points = quantization.zero_points
    has_shifts = not is_signed or bool((points if any(points.strides) else points[:1]).any())  # millions may share one

    def by_block(values: Array) -> Array:
        return np.broadcast_to(values, channels * depth // block).reshape(channels, -1)

    def factors(some: slice) -> Array:
        scales = by_block(quantization.scales)[some]
        if not has_shifts:
            return scales[:, None]
        centres = by_block(quantization.zero_points)[some] - (0 if is_signed else 1 << bits - 1)
        return np.stack([scales, -centres.astype(np.float32) * scales], 1)

    form = channels, depth, tensor.dtype, bits, block, has_shifts, not has_shifts and _are_halves(quantization.scales)
    return StoredMatrix(
        *form, lambda some: rows[some] ^ signs, factors, rows, (quantization.scales, quantization.zero_points)
    )


def _are_halves(scales: Array) -> bool:
    """By their bits, since converting millions takes long: no more digits than the exponent leaves room for."""
    steps = scales * np.float32(1 << 24) if np.abs(scales).max() <= _LARGEST_HALF else None
    return steps is not None and not (scales.view(np.uint32) & 0x1FFF).any() and bool((np.trunc(steps) == steps).all())


def _of_ggml(data: Array, dtype: DType, channels: int, depth: int) -> StoredMatrix:
    blocks, bits = data.view(ggml.BLOCKS[dtype]).reshape(channels, -1), 8 * ggml.BLOCKS[dtype]["steps"].itemsize // 32

    def fields(some: slice) -> Array:
        steps = blocks["steps"][some].view(np.uint8)
        if bits == 8:
            return np.reshape(steps ^ 0x80, (len(steps), -1))
        in_order = np.concatenate([steps & 15, steps >> 4], axis=2).reshape(len(steps), -1)
        return np.asarray(in_order[:, 0::2] | in_order[:, 1::2] << 4)

    def factors(some: slice) -> Array:
        scales = blocks["scale"][some].astype(np.float32)
        return np.stack([scales, blocks["least"][some] + 8 * scales], 1) if has_shifts else scales[:, None]

    has_shifts = dtype is DType.GGML_Q4_1
    return StoredMatrix(
        channels, depth, dtype, bits, ggml.BLOCK_SIZE, has_shifts, not has_shifts, fields, factors, data, None
    )
