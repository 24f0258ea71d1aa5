"""TFLite's builtin operators and their options, in the notation of `flatbuffer.schema`."""

DECLARATIONS = """
enum BuiltinOperator int32: ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP=10 L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION
    LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1=20 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX
    SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM=30 CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN=40 SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX=50 DELEGATE
    BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2=60 GREATER GREATER_EQUAL LESS_EQUAL
    SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS=70 EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT=80 REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN
    FLOOR_DIV=90 REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE
    MIRROR_PAD=100 ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK=110 ELU REVERSE_SEQUENCE
    MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4=120 NON_MAX_SUPPRESSION_V5
    SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE
    BROADCAST_TO=130 RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE
    REDUCE_ALL=140 CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU=150 DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR=160 RIGHT_SHIFT
    STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE
    STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM=170 STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG=180 STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER=190
    STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD
    STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE=200 STABLEHLO_GATHER
    STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
    STABLEHLO_CBRT STABLEHLO_CASE

union BuiltinOptions: NONE Conv2DOptions DepthwiseConv2DOptions ConcatEmbeddingsOptions LSHProjectionOptions
    Pool2DOptions SVDFOptions RNNOptions FullyConnectedOptions SoftmaxOptions ConcatenationOptions=10 AddOptions
    L2NormOptions LocalResponseNormalizationOptions LSTMOptions ResizeBilinearOptions CallOptions ReshapeOptions
    SkipGramOptions SpaceToDepthOptions EmbeddingLookupSparseOptions=20 MulOptions PadOptions GatherOptions
    BatchToSpaceNDOptions SpaceToBatchNDOptions TransposeOptions ReducerOptions SubOptions DivOptions SqueezeOptions=30
    SequenceRNNOptions StridedSliceOptions ExpOptions TopKV2Options SplitOptions LogSoftmaxOptions CastOptions
    DequantizeOptions MaximumMinimumOptions ArgMaxOptions=40 LessOptions NegOptions PadV2Options GreaterOptions
    GreaterEqualOptions LessEqualOptions SelectOptions SliceOptions TransposeConvOptions SparseToDenseOptions=50
    TileOptions ExpandDimsOptions EqualOptions NotEqualOptions ShapeOptions PowOptions ArgMinOptions FakeQuantOptions
    PackOptions LogicalOrOptions=60 OneHotOptions LogicalAndOptions LogicalNotOptions UnpackOptions FloorDivOptions
    SquareOptions ZerosLikeOptions FillOptions BidirectionalSequenceLSTMOptions BidirectionalSequenceRNNOptions=70
    UnidirectionalSequenceLSTMOptions FloorModOptions RangeOptions ResizeNearestNeighborOptions LeakyReluOptions
    SquaredDifferenceOptions MirrorPadOptions AbsOptions SplitVOptions UniqueOptions=80 ReverseV2Options AddNOptions
    GatherNdOptions CosOptions WhereOptions RankOptions ReverseSequenceOptions MatrixDiagOptions QuantizeOptions
    MatrixSetDiagOptions=90 HardSwishOptions IfOptions WhileOptions DepthToSpaceOptions NonMaxSuppressionV4Options
    NonMaxSuppressionV5Options ScatterNdOptions SelectV2Options DensifyOptions SegmentSumOptions=100 BatchMatMulOptions
    CumsumOptions CallOnceOptions BroadcastToOptions Rfft2dOptions Conv3DOptions HashtableOptions HashtableFindOptions
    HashtableImportOptions HashtableSizeOptions=110 VarHandleOptions ReadVariableOptions AssignVariableOptions
    RandomOptions BucketizeOptions GeluOptions DynamicUpdateSliceOptions UnsortedSegmentProdOptions
    UnsortedSegmentMaxOptions UnsortedSegmentMinOptions=120 UnsortedSegmentSumOptions ATan2Options SignOptions
    BitcastOptions BitwiseXorOptions RightShiftOptions

union BuiltinOptions2: NONE StablehloConcatenateOptions StablehloBroadcastInDimOptions StablehloSliceOptions
    StablehloConvolutionOptions StablehloCustomCallOptions StablehloReduceOptions StablehloScatterOptions
    StablehloCompareOptions StablehloDynamicSliceOptions StablehloPadOptions=10 StablehloIotaOptions
    StablehloDotGeneralOptions StablehloReduceWindowOptions StablehloSortOptions StablehloWhileOptions
    StablehloGatherOptions StablehloTransposeOptions DilateOptions StablehloRngBitGeneratorOptions
    ReduceWindowOptions=20 StableHLOCompositeOptions StablehloShiftLeftOptions StablehloCaseOptions

enum ActivationFunctionType int8: NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT
enum CombinerType int8: SUM MEAN SQRTN
enum CustomOptionsFormat int8: FLEXBUFFERS
enum FullyConnectedOptionsWeightsFormat int8: DEFAULT SHUFFLED4x16INT8
enum LSHProjectionType int8: UNKNOWN SPARSE DENSE
enum LSTMKernelType int8: FULL BASIC
enum MirrorPadMode int8: REFLECT SYMMETRIC
enum Padding int8: SAME VALID
enum ReduceWindowFunction int32: UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY
enum RngAlgorithm int8: DEFAULT PHILOX THREEFRY
enum StablehloComparisonDirection uint32: STABLEHLO_COMPARISON_DIRECTION_EQ STABLEHLO_COMPARISON_DIRECTION_NE
    STABLEHLO_COMPARISON_DIRECTION_GE STABLEHLO_COMPARISON_DIRECTION_GT STABLEHLO_COMPARISON_DIRECTION_LE
    STABLEHLO_COMPARISON_DIRECTION_LT
enum StablehloComparisonType uint32: STABLEHLO_COMPARISON_TYPE_NOTYPE STABLEHLO_COMPARISON_TYPE_FLOAT
    STABLEHLO_COMPARISON_TYPE_FLOAT_TOTAL_ORDER STABLEHLO_COMPARISON_TYPE_SIGNED STABLEHLO_COMPARISON_TYPE_UNSIGNED
enum StablehloPrecisionConfig uint32: DEFAULT HIGH HIGHEST

table AddOptions: fused_activation_function:ActivationFunctionType pot_scale_int16:bool=1
table ArgMaxOptions: output_type:TensorType
table ArgMinOptions: output_type:TensorType
table BatchMatMulOptions: adj_x:bool adj_y:bool asymmetric_quantize_inputs:bool
table BidirectionalSequenceLSTMOptions: fused_activation_function:ActivationFunctionType cell_clip:float32
    proj_clip:float32 merge_outputs:bool time_major:bool=1 asymmetric_quantize_inputs:bool
table BidirectionalSequenceRNNOptions: time_major:bool fused_activation_function:ActivationFunctionType
    merge_outputs:bool asymmetric_quantize_inputs:bool
table BucketizeOptions: boundaries:[float32]
table CallOnceOptions: init_subgraph_index:int32
table CallOptions: subgraph:uint32
table CastOptions: in_data_type:TensorType out_data_type:TensorType
table ConcatEmbeddingsOptions: num_channels:int32 num_columns_per_channel:[int32] embedding_dim_per_channel:[int32]
table ConcatenationOptions: axis:int32 fused_activation_function:ActivationFunctionType
table Conv2DOptions: padding:Padding stride_w:int32 stride_h:int32 fused_activation_function:ActivationFunctionType
    dilation_w_factor:int32=1 dilation_h_factor:int32=1 quantized_bias_type:TensorType
table Conv3DOptions: padding:Padding stride_d:int32 stride_w:int32 stride_h:int32
    fused_activation_function:ActivationFunctionType dilation_d_factor:int32=1 dilation_w_factor:int32=1
    dilation_h_factor:int32=1
table CumsumOptions: exclusive:bool reverse:bool
table DepthToSpaceOptions: block_size:int32
table DepthwiseConv2DOptions: padding:Padding stride_w:int32 stride_h:int32 depth_multiplier:int32
    fused_activation_function:ActivationFunctionType dilation_w_factor:int32=1 dilation_h_factor:int32=1
table DivOptions: fused_activation_function:ActivationFunctionType
table EmbeddingLookupSparseOptions: combiner:CombinerType
table FakeQuantOptions: min:float32 max:float32 num_bits:int32 narrow_range:bool
table FullyConnectedOptions: fused_activation_function:ActivationFunctionType
    weights_format:FullyConnectedOptionsWeightsFormat keep_num_dims:bool asymmetric_quantize_inputs:bool
    quantized_bias_type:TensorType quant_spec:bytes
table GatherOptions: axis:int32 batch_dims:int32
table GeluOptions: approximate:bool
table HashtableOptions: table_id:int32 key_dtype:TensorType value_dtype:TensorType
table IfOptions: then_subgraph_index:int32 else_subgraph_index:int32
table L2NormOptions: fused_activation_function:ActivationFunctionType
table LSHProjectionOptions: type:LSHProjectionType
table LSTMOptions: fused_activation_function:ActivationFunctionType cell_clip:float32 proj_clip:float32
    kernel_type:LSTMKernelType asymmetric_quantize_inputs:bool
table LeakyReluOptions: alpha:float32
table LocalResponseNormalizationOptions: radius:int32 bias:float32 alpha:float32 beta:float32
table MirrorPadOptions: mode:MirrorPadMode
table MulOptions: fused_activation_function:ActivationFunctionType
table OneHotOptions: axis:int32
table PackOptions: values_count:int32 axis:int32
table Pool2DOptions: padding:Padding stride_w:int32 stride_h:int32 filter_width:int32 filter_height:int32
    fused_activation_function:ActivationFunctionType
table RNNOptions: fused_activation_function:ActivationFunctionType asymmetric_quantize_inputs:bool
table RandomOptions: seed:int64 seed2:int64
table ReducerOptions: keep_dims:bool
table ReshapeOptions: new_shape:[int32]
table ResizeBilinearOptions: _ _ align_corners:bool half_pixel_centers:bool
table ResizeNearestNeighborOptions: align_corners:bool half_pixel_centers:bool
table ReverseSequenceOptions: seq_dim:int32 batch_dim:int32
table SVDFOptions: rank:int32 fused_activation_function:ActivationFunctionType asymmetric_quantize_inputs:bool
table SequenceRNNOptions: time_major:bool fused_activation_function:ActivationFunctionType
    asymmetric_quantize_inputs:bool
table ShapeOptions: out_type:TensorType
table SkipGramOptions: ngram_size:int32 max_skip_size:int32 include_all_ngrams:bool
table SoftmaxOptions: beta:float32
table SpaceToDepthOptions: block_size:int32
table SparseToDenseOptions: validate_indices:bool
table SplitOptions: num_splits:int32
table SplitVOptions: num_splits:int32
table SqueezeOptions: squeeze_dims:[int32]
table StridedSliceOptions: begin_mask:int32 end_mask:int32 ellipsis_mask:int32 new_axis_mask:int32
    shrink_axis_mask:int32 offset:bool
table SubOptions: fused_activation_function:ActivationFunctionType pot_scale_int16:bool=1
table TransposeConvOptions: padding:Padding stride_w:int32 stride_h:int32
    fused_activation_function:ActivationFunctionType quantized_bias_type:TensorType
table UnidirectionalSequenceLSTMOptions: fused_activation_function:ActivationFunctionType cell_clip:float32
    proj_clip:float32 time_major:bool asymmetric_quantize_inputs:bool diagonal_recurrent_tensors:bool
table UniqueOptions: idx_out_type:TensorType=2
table UnpackOptions: num:int32 axis:int32
table VarHandleOptions: container:string shared_name:string
table WhileOptions: cond_subgraph_index:int32 body_subgraph_index:int32

table ReduceWindowOptions: reduce_function:ReduceWindowFunction
table StableHLOCompositeOptions: name:string decomposition_subgraph_index:int32 composite_attributes:bytes
    composite_attributes_format:CustomOptionsFormat version:int32
table StablehloBroadcastInDimOptions: broadcast_dimensions:[int64]
table StablehloCaseOptions: branch_subgraph_indices:[int32]
table StablehloCompareOptions: comparison_direction:StablehloComparisonDirection compare_type:StablehloComparisonType
table StablehloConcatenateOptions: dimension:int64
table StablehloConvolutionOptions: window_strides:[int64] padding:[int64] lhs_dilation:[int64] rhs_dilation:[int64]
    window_reversal:[bool] input_batch_dimension:int64 input_feature_dimension:int64 input_spatial_dimensions:[int64]
    kernel_input_feature_dimension:int64 kernel_output_feature_dimension:int64 kernel_spatial_dimensions:[int64]
    output_batch_dimension:int64 output_feature_dimension:int64 output_spatial_dimensions:[int64]
    feature_group_count:int64 batch_group_count:int64 precision_config:[StablehloPrecisionConfig]
table StablehloCustomCallOptions: call_target_name:string has_side_effect:bool backend_config:string api_version:int32
    called_computations:[int32] custom_attributes:bytes
table StablehloDotGeneralOptions: lhs_batching_dimensions:[int64] rhs_batching_dimensions:[int64]
    lhs_contracting_dimensions:[int64] rhs_contracting_dimensions:[int64] precision_config:[StablehloPrecisionConfig]
table StablehloDynamicSliceOptions: slice_sizes:[int64]
table StablehloGatherOptions: offset_dims:[int64] collapsed_slice_dims:[int64] start_index_map:[int64]
    index_vector_dim:int64 slice_sizes:[int64] indices_are_sorted:bool
table StablehloIotaOptions: iota_dimension:int64
table StablehloPadOptions: edge_padding_low:[int64] edge_padding_high:[int64] interior_padding:[int64]
table StablehloReduceOptions: dimensions:[int64] body_subgraph_index:int32
table StablehloReduceWindowOptions: window_dimensions:[int64] window_strides:[int64] base_dilations:[int64]
    window_dilations:[int64] padding:[int64] body_subgraph_index:int32
table StablehloRngBitGeneratorOptions: algorithm:RngAlgorithm
table StablehloScatterOptions: indices_are_sorted:bool update_window_dims:[int64] inserted_window_dims:[int64]
    scatter_dims_to_operand_dims:[int64] index_vector_dim:int64 unique_indices:bool
    update_computation_subgraph_index:int32
table StablehloSliceOptions: start_indices:[int64] limit_indices:[int64] strides:[int64]
table StablehloSortOptions: dimension:int64 is_stable:bool comparator_subgraph_index:int32
table StablehloTransposeOptions: permutation:[int64]
table StablehloWhileOptions: cond_subgraph_index:int32 body_subgraph_index:int32
"""
