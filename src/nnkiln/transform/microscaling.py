"""Spells out Circle's MX tensors: each becomes float32, and is rounded to its type's grid where it is written.

An operator that reads or writes one computes in float32, so its quantised operands are converted around it. Tensors
keep their indices.
"""

from dataclasses import replace

import numpy as np

from nnkiln.graph import OMITTED, DType, Model, Operator, Subgraph, Tensor
from nnkiln.ops.families.microscaling import MX_ROUND


def with_floats_for_mx(model: Model) -> Model:
    return replace(model, subgraphs=tuple(map(_spelled_out, model.subgraphs)))


def _spelled_out(graph: Subgraph) -> Subgraph:
    mx = {number: tensor for number, tensor in enumerate(graph.tensors) if tensor.block_axis is not None}
    tensors = [_as_float(tensor) if number in mx else tensor for number, tensor in enumerate(graph.tensors)]
    operators: list[Operator] = []

    def is_coded(number: int) -> bool:
        return number != OMITTED and tensors[number].quantization is not None and tensors[number].dtype.is_integer

    def twin(number: int, role: str) -> int:
        tensors.append(replace(_as_float(tensors[number]), name=f"{tensors[number].name}/{role}"))
        return len(tensors) - 1

    def conversion(source: int, target: int) -> Operator:
        if target in mx:
            return Operator(MX_ROUND, (source,), (target,), {"type": mx[target].dtype, "axis": mx[target].block_axis})
        return Operator("QUANTIZE", (source,), (target,))

    def real(number: int) -> int:
        if number not in reals and is_coded(number):
            reals[number], tensor = twin(number, "real"), tensors[number]
            if tensor.dtype is DType.INT64 and tensor.quantization and tensor.value is not None and tensor.rank == 1:
                bias = (tensor.value - tensor.quantization.zero_points) * tensor.quantization.scales
                tensors[-1] = tensors[-1].with_value(bias.astype(np.float32))  # DEQUANTIZE takes no int64
            else:
                operators.append(Operator("DEQUANTIZE", (number,), (reals[number],)))
        return reals.get(number, number)

    reals = {number: twin(number, "rounded") for number in graph.inputs if number in mx}
    operators += (replace(conversion(number, number), outputs=(rounded,)) for number, rounded in reals.items())
    for operator in graph.operators:
        if mx.keys().isdisjoint((*operator.inputs, *operator.outputs)):
            operators.append(operator)
            continue
        inputs = tuple(map(real, operator.inputs))
        if operator.name == "QUANTIZE" and len(inputs) == len(operator.outputs) == 1:
            operators.append(conversion(inputs[0], operator.outputs[0]))
            continue
        exact = {number: twin(number, "unrounded") for number in operator.outputs if number in mx or is_coded(number)}
        operators.append(replace(operator, inputs=inputs, outputs=tuple(exact.get(n, n) for n in operator.outputs)))
        operators += (conversion(source, target) for target, source in exact.items())
    return replace(graph, tensors=tuple(tensors), operators=tuple(operators)) if mx else graph


def _as_float(tensor: Tensor) -> Tensor:
    return Tensor(
        tensor.name, DType.FLOAT32, tensor.shape, None, None, tensor.shape_signature, has_rank=tensor.has_rank
    )
