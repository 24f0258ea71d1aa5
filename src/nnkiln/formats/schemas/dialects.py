"""TFLite's schema, and Circle's as what it adds to that and changes in it."""

from functools import cache
from typing import Literal, TypeAlias

from nnkiln.formats.flatbuffer.schema import Schema
from nnkiln.formats.schemas import builtins
from nnkiln.graph.frozen import frozen

Format: TypeAlias = Literal["tflite", "circle"]

IDENTIFIERS: dict[Format, bytes] = {"tflite": b"TFL3", "circle": b"CIR0"}
TFLITE_VERSION = 3
PLACEHOLDER_CODE = 127  # in an operator's old one-byte code: the real one is in the newer field

_TFLITE = """
table Model: version:uint32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:string buffers:[Buffer]
    metadata_buffer:[int32] metadata:[Metadata] signature_defs:[SignatureDef]
    external_buffer_groups:[ExternalBufferGroup] external_buffers:[ExternalBuffer]
table Buffer: data:<uint8> offset:uint64 size:uint64
table ExternalBufferGroup: name:string
table ExternalBuffer: id:uint32 group:uint32 offset:uint64 length:uint64 packing:string
table Metadata: name:string buffer:uint32
table SignatureDef: inputs:[TensorMap] outputs:[TensorMap] signature_key:string _ subgraph_index:uint32
table TensorMap: name:string tensor_index:uint32
table SubGraph: tensors:[Tensor] inputs:[int32] outputs:[int32] operators:[Operator] name:string
    debug_metadata_index:int32=-1

# The codes are plain numbers here, so that a model with an operator newer than this table still loads.
table OperatorCode: deprecated_builtin_code:int8 custom_code:string version:int32=1 builtin_code:int32
table Operator: opcode_index:uint32 inputs:[int32] outputs:[int32] builtin_options:BuiltinOptions custom_options:bytes
    custom_options_format:int8 mutating_variable_inputs:[bool] intermediates:[int32]
    large_custom_options_offset:uint64 large_custom_options_size:uint64 builtin_options_2:BuiltinOptions2
    debug_metadata_index:int32=-1

enum TensorType int8: FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64
    RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2
table Tensor: shape:[int32] type:TensorType buffer:uint32 name:string quantization:QuantizationParameters
    is_variable:bool sparsity:SparsityParameters shape_signature:[int32] has_rank:bool variant_tensors:[VariantSubType]
    external_buffer:uint32
table VariantSubType: shape:[int32] type:TensorType has_rank:bool

table QuantizationParameters: min:<float32> max:<float32> scale:<float32> zero_point:<int64>
    details:QuantizationDetails quantized_dimension:int32
union QuantizationDetails: NONE CustomQuantization BlockwiseQuantization MultiAxisQuantization
table CustomQuantization: custom:bytes
table BlockwiseQuantization: scales:int32 zero_points:int32 block_size:int32 block_shape:[int32]
table MultiAxisQuantization: scales:int32 zero_points:int32 block_size:int32 quantized_dimensions:[int32]

table SparsityParameters: traversal_order:[int32] block_map:[int32] dim_metadata:[DimensionMetadata]
enum DimensionType int8: DENSE SPARSE_CSR
table DimensionMetadata: format:DimensionType dense_size:int32 array_segments:SparseIndexVector
    array_indices:SparseIndexVector
union SparseIndexVector: NONE Int32Vector Uint16Vector Uint8Vector
table Int32Vector: values:<int32>
table Uint16Vector: values:<uint16>
table Uint8Vector: values:<uint8>
"""

# Circle renames BatchMatMulOptions' adj_x and adj_y. The graph has one name for each option, so that is left out.
_CIRCLE = """
table Model: version:uint32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:string buffers:[Buffer]
    metadata_buffer:[int32] metadata:[Metadata] signature_defs:[SignatureDef]
table SubGraph: tensors:[Tensor] inputs:[int32] outputs:[int32] operators:[Operator] name:string _
    debug_metadata_index:int32=-1

enum TensorType int8: MXINT8=-7 MXFP4 GGML_Q8_1 GGML_Q8_0 GGML_Q4_1 GGML_Q4_0 UINT4 FLOAT32=0 FLOAT16 INT32 UINT8 INT64
    STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64 RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16
enum CompressionType int8: NONE HUFFMAN
table Tensor: shape:[int32] type:TensorType buffer:uint32 name:string quantization:QuantizationParameters
    is_variable:bool sparsity:SparsityParameters shape_signature:[int32] has_rank:bool variant_tensors:[VariantSubType]
    compression_type:CompressionType
union QuantizationDetails: NONE CustomQuantization MXQuantization BlockwiseQuantization
table MXQuantization: axis:int32
table BlockwiseQuantization: scales:int32 zero_points:int32 block_size:int32

enum BuiltinOperator int32: ... ATTENTION=-9 RUN_MODEL ROPE RMS_NORM GRU BCQ_GATHER BCQ_FULLY_CONNECTED INSTANCE_NORM
union BuiltinOptions: ... AttentionOptions=247 RunModelOptions RoPEOptions RmsNormOptions GRUOptions BCQGatherOptions
    BCQFullyConnectedOptions InstanceNormOptions
enum FullyConnectedOptionsWeightsFormat int8: ... SHUFFLED16x1FLOAT32=127
enum RoPEMode int32: GPT_NEOX GPT_J
table BCQFullyConnectedOptions: weights_hidden_size:int32 fused_activation_function:ActivationFunctionType
table BCQGatherOptions: input_hidden_size:int32 axis:int32
table FullyConnectedOptions: fused_activation_function:ActivationFunctionType
    weights_format:FullyConnectedOptionsWeightsFormat keep_num_dims:bool asymmetric_quantize_inputs:bool
    quantized_bias_type:TensorType
table GRUOptions: fused_activation_function:ActivationFunctionType return_sequences:bool time_major:bool
table InstanceNormOptions: epsilon:float32 fused_activation_function:ActivationFunctionType
table RmsNormOptions: epsilon:float32
table RoPEOptions: mode:RoPEMode
table RunModelOptions: location:string signature:string
"""

# Any other table serves the operator of its own name, as AddNOptions serves ADD_N.
_SERVED = {
    "Conv3DOptions": "CONV_3D CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
OPTION_FIELDS = {"builtin_options": "BuiltinOptions", "builtin_options_2": "BuiltinOptions2"}


@frozen
class Dialect:
    title: str
    version: int
    schema: Schema
    options: dict[str, tuple[str, str]]  # by operator: the field of the Operator table that holds them, and their table


@cache
def dialect(name: Format) -> Dialect:
    declarations = builtins.DECLARATIONS + _TFLITE + (_CIRCLE if name == "circle" else "")
    schema = Schema(IDENTIFIERS[name], "Model", declarations)
    by_plain_name = {operator.replace("_", ""): operator for operator in schema.enums["BuiltinOperator"].codes}
    options = {
        operator: (field, table)
        for field, union in OPTION_FIELDS.items()
        for table in schema.unions[union].codes
        if table != "NONE"
        for operator in (_SERVED.get(table) or by_plain_name[table.removesuffix("Options").upper()]).split()
    }
    if name == "circle":
        return Dialect("Circle", 0, schema, options)
    return Dialect("TFLite", TFLITE_VERSION, schema, options)
