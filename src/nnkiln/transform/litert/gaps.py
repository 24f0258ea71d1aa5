"""The types and ranks that nnkiln's operators take and those of LiteRT 2.4.1, on its default path, do not."""

from collections.abc import Sequence

from nnkiln.graph import OMITTED, DType, Operator, Tensor
from nnkiln.graph.limits import MAX_RANK
from nnkiln.ops.formula import BYTES, FORMULAS

_DATA_POSITIONS = {
    **dict.fromkeys(["EMBEDDING_LOOKUP", "FILL", "SCATTER_ND", "SELECT", "SELECT_V2", "SPLIT"], 1),
    **dict.fromkeys(["CONV_3D_TRANSPOSE", "ONE_HOT", "SPARSE_TO_DENSE", "TRANSPOSE_CONV"], 2),
}
_LACKING = """
ABS SQUARED_DIFFERENCE: uint8 int64
ADD_N SEGMENT_SUM SIGN UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD: float16 int64
UNSORTED_SEGMENT_SUM: float16 int64
ARG_MAX ARG_MIN: float16 int16 int64
BATCH_MATMUL EXP FLOOR_DIV FLOOR_MOD LOG NEG REDUCE_PROD RSQRT SQRT: uint8
CAST: uint64
CONCATENATION: uint16 uint64 float64 complex64
CONV_3D CUMSUM FAKE_QUANT FLOOR_DIV FLOOR_MOD L2_NORMALIZATION L2_POOL_2D LOG_SOFTMAX MAX_POOL_2D POW PRELU: float16
CONV_3D_TRANSPOSE LOCAL_RESPONSE_NORMALIZATION TOPK_V2 TRANSPOSE_CONV UNIQUE: float16
COS SIN: int8 uint8 int16
DEPTH_TO_SPACE: int16 uint16 bool uint32 float64
DEPTH_TO_SPACE GATHER GATHER_ND ONE_HOT PACK PAD PADV2 REVERSE_SEQUENCE REVERSE_V2: uint64 complex64
SPACE_TO_DEPTH SPARSE_TO_DENSE SPLIT SPLIT_V UNPACK ZEROS_LIKE: uint64 complex64
DIV FLOOR_DIV: int64
ELU: uint8 int16
EQUAL GATHER GATHER_ND NOT_EQUAL PAD PADV2 REVERSE_V2: uint16 uint32 float64
GREATER GREATER_EQUAL LESS LESS_EQUAL SPLIT: uint16 bool uint32 float64
HARD_SWISH RELU_N1_TO_1 SCATTER_ND: int16
ONE_HOT: float16 int16 uint16 uint32 float64
PACK: float16 uint16 bool float64
REDUCE_MAX REDUCE_MIN SUM: bool
REDUCE_PROD: float16 bool
RELU_0_TO_1 WHERE: float16 int16
RESIZE_BILINEAR: float16 uint16
REVERSE_SEQUENCE: float16 int8 uint16 bool uint32 float64
SPACE_TO_DEPTH SPARSE_TO_DENSE: float16 int16 uint16 bool uint32 float64
SPLIT_V: float16 uint16 bool uint32 float64
SQUARE: int32 int64
UNPACK: uint16 uint32 int64 float64
ZEROS_LIKE: float16 int8 uint8 int16 uint16 bool uint32 float64
"""
LACKING = frozenset(
    (name, DType[label.upper()])
    for names, labels in (line.split(":") for line in _LACKING.strip().splitlines())
    for name in names.split()
    for label in labels.split()
)

_MOST_AXES = {
    **dict.fromkeys(["BATCH_TO_SPACE_ND", "LOCAL_RESPONSE_NORMALIZATION", "SPACE_TO_BATCH_ND"], 4),
    **dict.fromkeys(["BATCH_MATMUL", "PAD", "PADV2"], 5),
    **dict.fromkeys(["DYNAMIC_UPDATE_SLICE", "REVERSE_V2", "SQUEEZE", "TRANSPOSE"], 8),
}
_MOST_BROADCAST_AXES = 8
# XNNPACK takes these on floats and on quantised bytes, and only then finds that they have too many axes.
_DELEGATED = "BATCH_MATMUL CONCATENATION FULLY_CONNECTED MEAN PAD REDUCE_MAX REDUCE_MIN SOFTMAX SPLIT SUM"
_MOST_DELEGATED_AXES = 6


def data_of(operator: Operator, tensors: Sequence[Tensor]) -> Tensor | None:
    """The input whose type selects the kernel."""
    position = _DATA_POSITIONS.get(operator.name, 0)
    number = operator.inputs[position] if position < len(operator.inputs) else OMITTED
    return None if number == OMITTED else tensors[number]


def lacking_type(operator: Operator, tensors: Sequence[Tensor]) -> DType | None:
    data = data_of(operator, tensors)
    return data.dtype if data and (operator.name, data.dtype) in LACKING else None


def exceeded_rank(operator: Operator, tensors: Sequence[Tensor]) -> int | None:
    """The most axes that LiteRT's kernel takes, if the operator has more."""
    data, name = data_of(operator, tensors), operator.name
    if data is None:
        return None
    inputs = [tensors[number] for number in operator.inputs if number != OMITTED]
    is_delegated_type = data.dtype.is_float or (data.dtype in BYTES and data.quantization and name != "SOFTMAX")
    if name in _DELEGATED.split() and is_delegated_type:
        most = _MOST_DELEGATED_AXES
    elif name in FORMULAS and FORMULAS[name].operands > 1 and any(x.shape != data.shape for x in inputs):
        most = _MOST_BROADCAST_AXES
    else:
        most = _MOST_AXES.get(name, MAX_RANK)
    return most if max(x.rank for x in inputs) > most else None
