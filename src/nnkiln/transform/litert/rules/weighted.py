"""Convolutions and FULLY_CONNECTED with weights that LiteRT's kernels do not take, as Circle's quantiser writes them.

LiteRT has scales per channel only for symmetric signed weights, and zero points only for uint8 with one scale.
"""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Quantization, Tensor
from nnkiln.ops.weighted import Weights
from nnkiln.transform.litert.table import Replacement, Site, rewrites
from nnkiln.transform.values import FLOAT, Value, element

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def _positions(site: Site) -> tuple[int, int]:
    """Of the data and of the bias. The weights are always the second input."""
    return (2, 3) if site.name == "TRANSPOSE_CONV" else (0, 2)


def _weights(site: Site) -> Weights:
    return Weights(site[1].tensor, 3 if site.name == "DEPTHWISE_CONV_2D" else 0)


def _with(site: Site, x: Value, weights: Value, bias: Value | None, like: Tensor) -> Value:
    inputs = [site[0], weights, x] if site.name == "TRANSPOSE_CONV" else [x, weights]
    # An operator with no options at all has, to LiteRT, an invalid type of bias.
    return site.again([*inputs, bias], [like], fused_activation_function=site.options["fused_activation_function"])[0]


def _litert_takes(site: Site, x: DType, weights: Weights) -> bool:
    dtype, quantization, is_dense = weights.tensor.dtype, weights.quantization, site.name == "FULLY_CONNECTED"
    is_symmetric = not quantization.zero_points.any()
    if dtype.is_float:
        return x is not DType.FLOAT32 or dtype is not DType.FLOAT16
    if x.is_float:
        return dtype not in (DType.UINT4, DType.INT16) and (is_symmetric or not quantization.per_channel)
    if x is DType.UINT8:
        return dtype is x and not quantization.per_channel
    signed = (DType.INT8, DType.INT4, *((DType.INT2, DType.INT16) if is_dense else ()))
    return dtype in signed and (is_symmetric or (is_dense and not quantization.per_channel))


def _as_int8(tensor: Tensor) -> Tensor:
    return element(DType.INT8, tensor.scale, tensor.zero_point - 128) if tensor.dtype is DType.UINT8 else tensor


@rewrites(*_WEIGHTED)
def _foreign_weights(site: Site) -> Replacement:
    data_at, bias_at = _positions(site)
    x, weights, bias, output = site[data_at], _weights(site), site.optional(bias_at), site.output
    if _litert_takes(site, x.dtype, weights):
        return None
    site.check()
    builder, stored, quantization = site.builder, weights.tensor.value, weights.quantization
    sum_scales = np.float32(x.tensor.scale) * quantization.scales
    if weights.tensor.dtype.is_float:
        return _with(site, x, site[1].cast(DType.FLOAT32), bias and bias.cast(DType.FLOAT32), output)
    if stored is None:
        site.node.refuse(f"{weights.tensor} must be a constant")
    if not x.dtype.is_float:
        centred = weights.centred(stored, np.int32)
        fits = np.abs(centred).max(initial=0) <= 127  # then the sums, and so the results, are the same
        if fits and (bias is None or bias.tensor.data is not None):
            symmetric = replace(element(DType.INT8), quantization=Quantization.of(quantization.scales, 0, weights.axis))
            if bias:
                bias = Value(builder, builder.add(replace(bias.tensor, quantization=Quantization.of(sum_scales))))
            x = x.quantized(_as_int8(x.tensor))
            return _with(site, x, builder.constant_value(centred, symmetric), bias, _as_int8(output)).quantized(output)
        bias = bias and bias.cast(DType.FLOAT32) * sum_scales
    real = builder.constant_value(weights.dequantized(stored), FLOAT)
    y = _with(site, x.real().cast(DType.FLOAT32), real, bias and bias.cast(DType.FLOAT32), FLOAT)
    return y.quantized(output).cast(output.dtype)


@rewrites("CONV_2D")
def _missing_bias(site: Site) -> Replacement:
    x, weights = site[0], _weights(site)
    if site.optional(2):
        return None
    site.check()
    like = x.tensor
    if x.is_quantized:
        is_wide = x.dtype is DType.INT16 and site.options.get("quantized_bias_type") is not DType.INT32
        scales = Quantization.of(np.float32(x.tensor.scale) * weights.quantization.scales)
        like = replace(element(DType.INT64 if is_wide else DType.INT32), quantization=scales)
    return _with(site, x, site[1], site.builder.constant_value(np.zeros(weights.channels), like), site.output)
