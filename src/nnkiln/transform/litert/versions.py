"""Operator versions. Each marks the release that added a type or an option, so an older runtime can refuse clearly.

An operator's version is the highest that any of its traits calls for.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from nnkiln.graph import OMITTED, DType, Model, Operator, Tensor
from nnkiln.transform.litert.gaps import data_of

# The traits are: the type of the data; a type that the weights have, or the output; `hybrid` for quantised weights
# under float data; a least rank; an option that is set; and the special ones in `_traits`. `+` joins two.
_VERSIONS = """
ABS: int8=2 uint8=2 int16=3 int16+unscaled=4 int32=5
ADD: int8=2 int16=3 int64=4 int16+unscaled=5 float16=6
ARG_MAX ARG_MIN: int8=2 bool=3
AVERAGE_POOL_2D MAX_POOL_2D LOGISTIC TANH SOFTMAX MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU6 RSQRT: int8=2 int16=3
BATCH_MATMUL: int8=2 int16=3 hybrid+asymmetric_quantize_inputs=4
BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND: int8=2 not_4d=3 int16=4
BROADCAST_TO: always=2 int8=3 int16=3
CAST: uint32=2 to_uint32=2 int8=3 to_int8=3 uint16=4 to_uint16=4 float16=5 to_float16=5 float64=5 to_float64=5
CAST: int4=6 bfloat16=7 to_bfloat16=7 int2=8 to_int2=8 uint4=8 to_uint4=8
CONCATENATION: int8=2 int16=3 uint32=4 int4=5
CONV_2D: hybrid=2 int8=3 int16=4 hybrid+per_channel=5 grouped=6 weights_int4=7 int16+quantized_bias_type=8
DEPTHWISE_CONV_2D: dilated=2 int8=3 hybrid=4 int16=5 hybrid+per_channel=6 weights_int4=7
DEPTH_TO_SPACE SPACE_TO_DEPTH SPLIT_V SUM LOG_SOFTMAX GREATER LESS_EQUAL SQUARED_DIFFERENCE L2_NORMALIZATION: int8=2
DEQUANTIZE: int8=2 int16=3 float16=3 per_channel=5 int4=6 int2=7 uint4=8
DIV: rank_5+broadcast=2
DYNAMIC_UPDATE_SLICE: indices_int64=2 float16=3 int16=4 int4=5 bfloat16=6
EMBEDDING_LOOKUP: int4=4 per_channel=4 int2=5
EQUAL: int8=2 string=3 int16=5
EXP LOG REDUCE_PROD SQRT: int8=2 int16=2
FAKE_QUANT: narrow_range=2
FILL: bool=2 string=2 int8=3 int16=3 float16=4
FLOOR_DIV: float32=2 int8=3 int16=3
FLOOR_MOD: int8=2 int16=2
FULLY_CONNECTED: weights_format=2 hybrid=3 int8=4 keep_num_dims=5 no_bias=6 int16=7 sparse=8 weights_int4=10
FULLY_CONNECTED: hybrid+asymmetric_quantize_inputs=9 int16+quantized_bias_type=11 hybrid+per_channel=12
FULLY_CONNECTED: int16+weights_int4=13 weights_int2=14
GATHER: int8=2 bool=3 int16=4 batch_dims=5 indices_int16=6 int4=7
GATHER_ND: string=2 int16=3 indices_int16=4 bool=5
GELU: int8=2 uint8=2
GREATER_EQUAL LESS: int8=2 int16=3
LEAKY_RELU: int16=2
LSTM: kernel_type=2 hybrid=3 hybrid+asymmetric_quantize_inputs=4
MAXIMUM MINIMUM: int8=2 rank_5+broadcast=3 int16=4
MUL: int8=2 amplifies=3 int16=4 int64=5 complex64=6 int16+unscaled=7 uint32=7 float16=8
NOT_EQUAL: int8=2 string=3 int16=4
PACK: int8=2 int16=3 uint32=4
PAD PADV2: int8=2 int16=3 rank_5=4 bool=5
QUANTIZE: to_int16=2 per_channel=3 int4=4 to_int4=4 uint4=5 to_uint4=5
RANGE: int64=2
RELU: int8=2 uint8=2 int16=3
RESIZE_BILINEAR: int8=2 half_pixel_centers=3 int16=4
RESIZE_NEAREST_NEIGHBOR: int8=2 half_pixel_centers=3 align_corners=3 int16=4
REVERSE_V2: bool=2 int8=3
RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN: hybrid=2 hybrid+asymmetric_quantize_inputs=3
SELECT: int8=2 rank_5=3 uint32=4
SELECT_V2: uint32=2
SIGN: int32=2
SLICE: int8=2 string=3 int16=4 rank_5=5 uint32=6 int4=7
SPARSE_TO_DENSE: int64=2 int8=3 uint8=3
SPLIT: int8=2 int32=3 int16=4
SQUEEZE: string=2
STRIDED_SLICE: int8=2 bool=3 rank_5=4 string=5 ellipsis_mask=6 new_axis_mask=6 uint32=7 offset=8
SUB: int8=2 rank_5+broadcast=3 int64=4 int16=5
SVDF: hybrid=2 int8=3 hybrid+asymmetric_quantize_inputs=4
TILE: string=2 int8=3
TOPK_V2: int8=2 int16=3
TRANSPOSE: int8=2 bool=3 rank_5=4 int16=5 rank_6=6 int4=7 rank_7=8 bfloat16=8
TRANSPOSE_CONV: int8=2 bias=3 fused_activation_function=4 int16+quantized_bias_type=5
UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM: hybrid=2 hybrid+asymmetric_quantize_inputs=3
UNIDIRECTIONAL_SEQUENCE_LSTM: diagonal_recurrent_tensors=4
UNPACK: int8=2 uint8=2 bool=3 int16=4 float16=5 bfloat16=5
WHERE: float32=2 int8=2 uint8=2 int32=2 int64=2 uint32=2
"""
_UNSET = (0, "NONE", "DEFAULT", "FULL", DType.FLOAT32)


def has_unknown_version(model: Model) -> bool:
    """Whether LiteRT would refuse a version as too low. It withdrew the first of BROADCAST_TO."""
    return any(op.version < 1 + (op.name == "BROADCAST_TO") for s in model.subgraphs for op in s.operators)


def version_of(operator: Operator, tensors: Sequence[Tensor]) -> int:
    if operator.name not in _table():
        return 1
    traits = set(_traits(operator, tensors))
    return max((version for needed, version in _table()[operator.name] if needed <= traits), default=1)


@cache
def _table() -> dict[str, list[tuple[set[str], int]]]:
    table: dict[str, list[tuple[set[str], int]]] = {}
    for line in _VERSIONS.strip().splitlines():
        names, entries = line.split(":")
        pairs = [entry.split("=") for entry in entries.split()]
        for name in names.split():
            table.setdefault(name, []).extend((set(traits.split("+")), int(version)) for traits, version in pairs)
    return table


def _traits(operator: Operator, tensors: Sequence[Tensor]) -> Iterator[str]:
    inputs = {at: tensors[number] for at, number in enumerate(operator.inputs) if number != OMITTED}
    data = data_of(operator, tensors)
    yield "always"
    yield from (key for key, value in operator.options.items() if value not in _UNSET)
    if data is None or not operator.outputs:
        return
    output, last = tensors[operator.outputs[0]], inputs[max(inputs)]
    weights = inputs.get(2 if "LSTM" in operator.name else 1, data)
    yield from (data.dtype.label, f"to_{output.dtype}", f"weights_{weights.dtype}", f"indices_{last.dtype}")
    yield from (f"rank_{rank}" for rank in range(max(tensor.rank for tensor in inputs.values()) + 1))
    special_traits = {
        "amplifies": bool(output.scale) and data.scale * weights.scale >= output.scale,
        "bias": 3 in inputs,
        "broadcast": data.shape != weights.shape,
        "dilated": any(operator.options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw"),
        "grouped": data.rank == 4
        and data.shape[-1:] != weights.shape[-1:]
        and -1 not in (data.shape_signature or ())[3:],
        "hybrid": data.dtype.is_float and weights.dtype.is_integer,
        "no_bias": 2 not in inputs,
        "not_4d": data.rank != 4,
        "per_channel": any(t.quantization and t.quantization.per_channel for t in (data, weights, output)),
        "sparse": weights.sparsity is not None,
        "unscaled": data.quantization is None,
    }
    yield from (trait for trait, holds in special_traits.items() if holds)
