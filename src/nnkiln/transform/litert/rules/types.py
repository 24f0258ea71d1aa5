"""Builtins on types, or in forms, that the format or LiteRT's kernel lacks."""

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from nnkiln.graph import DType, Tensor
from nnkiln.transform.litert.gaps import lacking_type
from nnkiln.transform.litert.table import ANY, FILES, Replacement, Site, rewrites
from nnkiln.transform.values import FLOAT, Value, is_static

_ON_STORED_CODES = ("FLOOR_DIV", "FLOOR_MOD", "NEG", "SCATTER_ND")  # they ignore scales and wrap, unlike floats


def _is_stored(site: Site, x: Value | None) -> bool:
    return x is None or x.tensor.data is None or x.dtype.name in site.goal.types


@rewrites(ANY, targets=FILES)
def _constants_of_foreign_types(site: Site) -> Replacement:
    """GGML blocks, which TFLite lacks, and float8 and int2, which Circle lacks, widen without loss."""
    if all(_is_stored(site, x) for x in site.inputs):
        return None

    def widened(x: Value) -> Value:
        assert x.tensor.value is not None
        wide = replace(x.tensor, dtype=DType.FLOAT32 if x.dtype.is_float else DType.INT4)
        return Value(x.builder, x.builder.add(wide.with_value(x.tensor.value)))

    return site.again([x if x is None or _is_stored(site, x) else widened(x) for x in site.inputs])


@rewrites(ANY)
def _through_float32(site: Site) -> Replacement:
    """float32 holds every value of 16 bits or fewer. A quantised result may land one step from nnkiln's own."""
    dtype = lacking_type(site.operator, site.builder.tensors)
    if dtype is None or dtype.bits > 16 or (dtype.is_integer and site.name in _ON_STORED_CODES):
        return None
    site.check()
    inputs = [x.real().cast(DType.FLOAT32) if x and x.dtype is dtype else x for x in site.inputs]
    is_comparison = site.name.endswith(("EQUAL", "LESS", "GREATER"))
    results = site.again(inputs, [FLOAT if y.dtype is dtype and not is_comparison else y for y in site.outputs])
    return [result.quantized(y).cast(y.dtype) for result, y in zip(results, site.outputs, strict=True)]


@rewrites("DEQUANTIZE")
def _dequantize(site: Site) -> Replacement:
    x, quantization = site[0], site[0].tensor.quantization
    if x.dtype is DType.FLOAT32:
        return x.cast(site.output.dtype)
    if x.dtype not in (DType.UINT16, DType.INT32) or quantization is None or quantization.per_channel:
        return None
    return ((x.cast(DType.FLOAT32) - quantization.zero_point) * quantization.scale).cast(site.output.dtype)


@rewrites("CONCATENATION")
def _concatenation(site: Site) -> Replacement:
    """LiteRT ignores the fused activation, and rescales only uint8."""
    output, activation = site.output, site.options["fused_activation_function"]

    def is_foreign(x: Tensor) -> bool:
        return x.dtype is DType.INT8 and bool(x.scale and output.scale) and x.quantization != output.quantization

    if activation == "NONE" and not any(is_foreign(x.tensor) for x in site.given):
        return None
    site.check()
    inputs = [x.quantized(output) if is_foreign(x.tensor) else x for x in site.given]
    (joined,) = site.again(inputs, fused_activation_function="NONE")
    return joined if activation == "NONE" else joined.apply(activation)


@rewrites("PRELU")
def _slopes_by_channel(site: Site) -> Replacement:
    """LiteRT's slopes have one scale."""
    quantization, stored = site[1].tensor.quantization, site[1].tensor.value
    if quantization is None or not quantization.per_channel or stored is None:
        return None
    site.check()
    slopes = (stored - quantization.zero_points) * quantization.scales
    return site.again([site[0].real(), slopes], [FLOAT])[0].quantized(site.output)


@rewrites("PRELU")
def _prelu(site: Site) -> Replacement:
    """LiteRT broadcasts only the slopes."""
    x, slopes = site[0], site[1]
    if not (is_static(x.tensor) and is_static(slopes.tensor)):
        return None
    pairs = list(zip_longest(x.tensor.shape[::-1], slopes.tensor.shape[::-1], fillvalue=1))[::-1]
    shape = tuple(other if size == 1 else size for size, other in pairs)
    if shape == x.tensor.shape:
        return None
    site.check()
    return site.again([x.apply("BROADCAST_TO", np.array(shape, np.int32)), slopes])


@rewrites("RESHAPE")
def _reshape(site: Site) -> Replacement:
    """LiteRT takes its option instead of a shape that is not int32."""
    shape = site.optional(1)
    if shape is None or shape.dtype is not DType.INT64 or site.operator.options.get("new_shape"):
        return None
    return site.again([site[0], shape.cast(DType.INT32)])
