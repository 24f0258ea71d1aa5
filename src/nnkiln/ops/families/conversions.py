"""From one element type to another: quantising, dequantising, casting, and reading bits as another type."""

import math

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import FLOATS, NARROW, WIDE, filled, formula
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.quantized import centred, rounded, scale_ratio, scaled, stored
from nnkiln.ops.numerics.rescale import round_half_away
from nnkiln.ops.registry import Shapes, define

_CODES = (*NARROW, DType.UINT16, DType.INT4, DType.UINT4, DType.INT2)
_UNSIGNED = (DType.UINT16, DType.UINT32, DType.UINT64)
_PLAIN = (*FLOATS, DType.FLOAT64, *NARROW, *_UNSIGNED, *WIDE, DType.BOOL, DType.COMPLEX64)
_CASTABLE = (*_PLAIN, DType.BFLOAT16, DType.INT4, DType.UINT4, DType.INT2)
_DECODED_FLOATS = (DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2, DType.GGML_Q4_0, DType.GGML_Q4_1, DType.GGML_Q8_0,
                   DType.GGML_Q8_1)  # fmt: skip


def _parameters(m: Algebra, tensor: Tensor) -> tuple[Number, Number]:
    """The scale and the zero point of each element."""
    node, quantization = m.node, tensor.quantization
    if quantization is None:
        node.reject(f"{tensor} needs a scale and a zero point")
    scales, points = quantization.scales, quantization.zero_points
    least, greatest = tensor.dtype.limits
    node.require(np.isfinite(scales).all(), f"{tensor} has a scale that is not finite")
    node.require(least <= points.min() and points.max() <= greatest, f"{tensor} has a zero point outside its type")
    if quantization.block_size:
        node.require(scales.size * quantization.block_size == math.prod(m.shape), f"{tensor} has other blocks")
    elif quantization.per_channel:
        axis = node.axis(quantization.axis, len(m.shape))
        node.require(scales.size == m.shape[axis], f"{tensor} has {scales.size} scales for {m.shape[axis]} channels")

    def spread(values: Array) -> Number:
        if (values == values[0]).all():
            return m.constant(values[:1].reshape(()))
        if quantization.block_size:
            return m.constant(values.repeat(quantization.block_size).reshape(m.shape))
        return m.constant(values.reshape(-1, *[1] * (len(m.shape) - 1 - axis)))

    return spread(scales), spread(points.astype(np.int32))


def _gives_codes(node: Node) -> None:
    node.require_type(node.output, *_CODES, *([] if node.input(0).dtype.is_float else [DType.INT32]))


@formula("QUANTIZE", types=(*FLOATS, *NARROW, DType.UINT16, DType.INT32), check_types=_gives_codes)
def _quantize(node: Node, m: Algebra, x: Number) -> Number:
    source, output = node.input(0), node.output
    if source.dtype.is_integer:
        return stored(m, scaled(m, centred(m, x), scale_ratio(node)))
    scale, zero_point = _parameters(m, output)
    node.require(output.quantization and output.quantization.scales.min() > 0, f"{output} needs positive scales")
    return rounded(m, x / scale, zero_point, output.dtype)


@formula(
    "DEQUANTIZE",
    types=(*_CODES, DType.INT32, *FLOATS, DType.BFLOAT16, *_DECODED_FLOATS),
    check_types=lambda node: node.require_type(node.output, *FLOATS),
)
def _dequantize(node: Node, m: Algebra, x: Number) -> Number:
    if node.input(0).dtype.is_float:
        return x
    scale, zero_point = _parameters(m, node.input(0))
    return m.cast(x - zero_point, DType.FLOAT32) * scale


@formula("FAKE_QUANT", types=FLOATS, defaults={"min": 0.0, "max": 0.0, "num_bits": 0, "narrow_range": False})
def _fake_quant(node: Node, m: Algebra, x: Number) -> Number:
    """Round to a grid over [min, max] that is nudged to contain zero."""
    low, high, bits = np.float32(node.options["min"]), np.float32(node.options["max"]), node.options["num_bits"]
    node.require(1 < bits <= 24 and -math.inf < low < high < math.inf, "it needs 2 to 24 bits, and min below max")
    first, last = np.float32(node.options["narrow_range"]), np.float32((1 << bits) - 1)
    step = (high - low) / (last - first)
    zero = np.float32(round_half_away(np.asarray(np.clip(first - low / step, first, last))))
    low, high = (first - zero) * step, (last - zero) * step
    return m.round_half_away((m.minimum(m.maximum(low, x), high) - low) * np.reciprocal(step)) * step + low


@formula(
    "CAST",
    types=(*_CASTABLE, *_DECODED_FLOATS[:2]),
    check_types=lambda node: node.require_type(node.output, *_CASTABLE),
    note="on the stored codes",
)
def _cast(node: Node, m: Algebra, x: Number) -> Number:
    source, target = node.input(0).dtype, node.output.dtype
    if source is target:
        return x
    if source is DType.COMPLEX64:
        x, source = m.parts(x)[0], DType.FLOAT32
    if target is DType.BOOL:
        return ~m.equal(x, 0)
    if target.is_integer and source.is_float:
        return _saturated(m, x, source, target)
    if target.is_integer:
        return m.cast(m.clamp(x, *target.limits) if target.bits < 8 else x, target)
    real = DType.FLOAT64 if target is DType.FLOAT64 else DType.FLOAT32
    if source is DType.UINT64:  # halving keeps the lowest bit, which still decides a tie
        x = m.select(x < 0, 2 * m.cast(x >> 1 & DType.INT64.limits[1] | x & 1, real), m.cast(x, real))
    x = m.cast(x, real)
    if target is DType.BFLOAT16:
        bits = m.bitcast(x, DType.INT32)
        return m.select(m.equal(x, x), m.bitcast(bits + 0x7FFF + (bits >> 16 & 1) & -0x10000, DType.FLOAT32), x)
    return m.complex(x, filled(m, 0, real)) if target is DType.COMPLEX64 else x


def _saturated(m: Algebra, x: Number, source: DType, target: DType) -> Number:
    """Toward zero and within the type. NaN gives the greatest value."""
    least, greatest = target.limits
    real = source.working_type.numpy.type
    beyond = real(greatest + 1)
    inside = m.minimum(np.nextafter(beyond, real(0)), m.maximum(x, real(least)))
    if target is DType.UINT64:
        upper = m.cast(m.maximum(inside - 2.0**63, 0), target) ^ DType.INT64.limits[0]
        return m.select(x < beyond, m.select(inside < 2.0**63, m.cast(inside, target), upper), -1)
    return m.select(x < beyond, m.cast(inside, target), greatest)


def _bitcast_shape(node: Node) -> Shapes:
    """An element splits into, or is joined from, a last axis."""
    source = node.input(0)
    node.require_type(node.output, *_PLAIN[:-2], DType.COMPLEX64)
    old, new = source.dtype.bits, node.output.dtype.bits
    if old >= new:
        return [source.shape if old == new else (*source.shape, old // new)]
    node.require(source.shape[-1:] == (new // old,), f"the last axis of {source} must have size {new // old}")
    return [source.shape[:-1]]


@define("BITCAST", _bitcast_shape, types=_PLAIN)
def _bitcast(node: Node, x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view(node.output.dtype.numpy).reshape(node.output.shape)
