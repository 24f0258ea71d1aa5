"""A large dense layer reads the integers behind a DEQUANTIZE itself, so that their floats need never exist."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Operator, Subgraph, Tensor

_WEIGHT_ONLY = {"is_weight_only": True}  # no file has this option
_FEWEST_WEIGHTS = 1 << 16


def with_weights_as_stored(subgraph: Subgraph) -> Subgraph:
    """Operators keep their indices."""
    tensors = subgraph.tensors
    sources = {
        op.outputs[0]: op.inputs[0]
        for op in subgraph.operators
        if op.name == "DEQUANTIZE" and len(op.inputs) == len(op.outputs) == 1 and _suits(tensors[op.inputs[0]])
    }

    def rewired(op: Operator) -> Operator:
        if op.name != "FULLY_CONNECTED" or len(op.inputs) < 2 or op.inputs[1] not in sources:
            return op
        if any(tensors[number].dtype is not DType.FLOAT32 for number in op.inputs[:2]):
            return op
        inputs = op.inputs[0], sources[op.inputs[1]], *op.inputs[2:]
        return replace(op, inputs=inputs, options={**op.options, **_WEIGHT_ONLY})

    return replace(subgraph, operators=tuple(map(rewired, subgraph.operators))) if sources else subgraph


def _suits(tensor: Tensor) -> bool:
    quantization = tensor.quantization
    if tensor.data is None or tensor.is_variable or tensor.rank != 2 or tensor.size < _FEWEST_WEIGHTS:
        return False
    if tensor.dtype not in (DType.INT8, DType.INT4, DType.INT2) or quantization is None:
        return False
    is_by_row = bool(quantization.block_size) or not (quantization.per_channel and quantization.axis)
    low, high = tensor.dtype.limits
    points = quantization.zero_points[: None if any(quantization.zero_points.strides) else 1]
    return is_by_row and low <= points.min() <= points.max() <= high and bool(np.isfinite(quantization.scales).all())
