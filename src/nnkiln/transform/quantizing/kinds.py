"""What TFLite's specification, and LiteRT's kernels, allow each operator in integers."""

from typing import Literal, TypeAlias

import numpy as np

from nnkiln.graph import OMITTED, DType, Operator, Quantization
from nnkiln.transform.litert.gaps import LACKING
from nnkiln.transform.quantizing.editing import Links

Scheme: TypeAlias = Literal["int8", "int16x8", "dynamic", "int4", "float16"]
Precision: TypeAlias = Scheme | Literal["int8 weights", "float32"]  # of one operator

ACTIVATION_TYPES: dict[Precision, DType] = {"int8": DType.INT8, "int16x8": DType.INT16}
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"

AVERAGING = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
# Their inputs and outputs share one scale.
MOVING = AVERAGING | {
    *("BATCH_TO_SPACE_ND", "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "EXPAND_DIMS", "GATHER", "GATHER_ND"),
    *("MAXIMUM", "MAX_POOL_2D", "MINIMUM", "MIRROR_PAD", "PACK", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RESHAPE"),
    *("RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V"),
    *("SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE", "UNPACK"),
}
COMPUTING = {
    *("ABS", "ADD", "BATCH_MATMUL", "EXP", "GELU", "HARD_SWISH", "L2_NORMALIZATION", "LEAKY_RELU", "LOGISTIC"),
    *("LOG_SOFTMAX", "MEAN", "MUL", "PRELU", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "SOFTMAX", "SUB", "SUM"),
    *("TANH", "ARG_MAX", "ARG_MIN", "SHAPE"),
}
# They span so many orders of magnitude that 256 even steps leave nothing of most values.
STEEP = {"SQUARED_DIFFERENCE", "SQUARE", "RSQRT", "SQRT", "LOG", "DIV", "POW"}
_ONLY_8_BITS = {"L2_NORMALIZATION", "LOG_SOFTMAX", LSTM}
_FIXED_8 = {
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (16 / 256, 127),
}


def has_kernel(name: str, dtype: DType) -> bool:
    return (name, dtype) not in LACKING and not (dtype is DType.INT16 and name in _ONLY_8_BITS)


def fixed_output(name: str, dtype: DType) -> Quantization | None:
    if name not in _FIXED_8:
        return None
    return Quantization.of(*_FIXED_8[name]) if dtype is DType.INT8 else Quantization.of(1 / 32768)


def is_plain_lstm(op: Operator, links: Links) -> bool:
    """With four gates, tanh and a state of its own; without peepholes, a projection or layer norms."""
    given = [at for at, number in enumerate(op.inputs) if number != OMITTED]
    if op.name != LSTM or given != [*range(9), *range(12, 16), 18, 19] or len(links.floats(op.inputs)) < len(given):
        return False
    constants = [links.graph.tensors[op.inputs[at]].value for at in given[1:-2]]
    has_own_state = op.inputs[18] != op.inputs[19] and all(links.sole_reader(n) is op for n in op.inputs[18:20])
    is_usual = op.options.get("fused_activation_function") == "TANH" and not op.options.get(
        "diagonal_recurrent_tensors"
    )
    return is_usual and has_own_state and all(x is not None and np.isfinite(x).all() for x in constants)
