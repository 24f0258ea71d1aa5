"""The dictionaries in which LiteRT describes tensors and operators."""

from typing import Any, TypeAlias

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, OMITTED, DType, Shape, SparseLevel, Subgraph, Tensor

Details: TypeAlias = dict[str, Any]


def _numpy_type(dtype: DType) -> type:
    return {DType.STRING: np.bytes_, DType.RESOURCE: np.object_}.get(dtype, dtype.numpy.type)


def _integers(values: Any) -> Any:
    return np.array(values, np.int32)


def tensor_details(tensor: Tensor, index: int, shape: Shape) -> Details:
    quantization = tensor.quantization
    is_simple = quantization is not None and not quantization.per_channel
    return {
        "name": tensor.name,
        "index": index,
        "shape": _integers(shape),
        "shape_signature": _integers(tensor.shape_signature or shape),
        "dtype": _numpy_type(tensor.dtype),
        "quantization": (tensor.scale, tensor.zero_point) if is_simple else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(quantization.scales if quantization else (), np.float32),
            "zero_points": _integers(quantization.zero_points if quantization else ()),
            "quantized_dimension": quantization.axis if quantization else 0,
            "block_size": quantization.block_size if quantization else 0,
        },
        "sparsity_parameters": _sparsity_details(tensor),
    }


def _sparsity_details(tensor: Tensor) -> Details:
    def level_details(level: SparseLevel) -> Details:
        if level.segments is None:
            return {"format": 0, "dense_size": level.dense_size}
        return {"format": 1, "array_segments": _integers(level.segments), "array_indices": _integers(level.indices)}

    if tensor.sparsity is None:
        return {}
    return {
        "traversal_order": _integers(tensor.sparsity.traversal_order),
        "block_map": _integers(tensor.sparsity.block_map),
        "dim_metadata": list(map(level_details, tensor.sparsity.levels)),
    }


def operator_details(subgraph: Subgraph, index: int) -> Details:
    def types(numbers: tuple[int, ...]) -> list[type]:
        return [_numpy_type(subgraph.tensors[number].dtype) for number in numbers if number != OMITTED]

    operator = subgraph.operators[index]
    return {
        "index": index,
        "op_name": operator.name.removeprefix(CUSTOM_PREFIX),
        "inputs": _integers(operator.inputs),
        "outputs": _integers(operator.outputs),
        "operand_types": types(operator.inputs),
        "result_types": types(operator.outputs),
    }
