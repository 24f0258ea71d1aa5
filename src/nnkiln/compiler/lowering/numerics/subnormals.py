"""Which operators may take a subnormal float for zero. Multiplying by one is slow on many CPUs."""

import numpy as np

from nnkiln.compiler.ir.kernels import Subnormals
from nnkiln.graph import CUSTOM_PREFIX
from nnkiln.ops import Node

_PRODUCTS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "Convolution2DTransposeBias"),
    *("FULLY_CONNECTED", "BATCH_MATMUL", "BatchMatMulV2", "ATTENTION", "RFFT2D"),
    *("SOFTMAX", "MEAN", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"),
}
# Infinity times a subnormal number must not become NaN in these.
_ELEMENTWISE_PRODUCTS = {"MUL", "DIV", "SQUARE", "SQUARED_DIFFERENCE", "GELU", "HARD_SWISH", "PRELU", "LEAKY_RELU"}
_RECURRENT = ("LSTM", "RNN", "GRU", "SVDF")
# For these, a subnormal number and zero may give results that lie far apart.
_DISCERNING = {
    *("LOG", "EXP", "SQRT", "RSQRT", "POW", "DIV", "ATAN2", "FLOOR_DIV", "FLOOR_MOD", "FLOOR", "CEIL", "SIGN", "CAST"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "WHERE", "UNIQUE", "BUCKETIZE"),
    *("ARG_MAX", "ARG_MIN", "TOPK_V2", "COMPLEX_ABS", "REDUCE_PROD", "FAKE_QUANT", "LOCAL_RESPONSE_NORMALIZATION"),
}
_TINY = 2.0**-100


def subnormals_of(node: Node) -> Subnormals:
    name, ends = node.name.removeprefix(CUSTOM_PREFIX), (*node.inputs[:1], *node.outputs)
    if any(tensor and 0 < tensor.scale < _TINY for tensor in ends):
        return Subnormals.KEPT
    divides_by_constant = (
        name == "DIV" and (divisor := node.constant(1)) is not None and (np.abs(divisor) > _TINY).all()
    )
    is_stablehlo = name.startswith("STABLEHLO") and not node.operator.called_subgraphs
    if (name in _DISCERNING and not divides_by_constant) or is_stablehlo:
        return Subnormals.KEPT
    if not (node.outputs and node.output.dtype.is_float):
        return Subnormals.EITHER
    if name in _PRODUCTS or name.endswith(_RECURRENT):
        return Subnormals.ZERO
    return Subnormals.NOT_MADE if name in _ELEMENTWISE_PRODUCTS else Subnormals.EITHER
