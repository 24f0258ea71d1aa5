"""Opens the length of a transformer that was converted for one, as PyTorch's converter cannot do that itself."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Model, Operator, Tensor
from nnkiln.ops.builder import GraphBuilder


def with_open_length(model: Model) -> Model:
    """Shapes take the length from the first input, and tables by position are sliced. No weight may have that size."""
    (graph,) = model.subgraphs
    length, g = graph.tensors[graph.inputs[0]].shape[1], GraphBuilder(graph.name)
    g.tensors, g.inputs = list(graph.tensors), list(graph.inputs)

    def add(name: str, inputs: list[int], like: Tensor, **options: object) -> int:
        g.operators.append(Operator(name, tuple(inputs), (g.add(replace(like, data=None)),), options))
        return len(g.tensors) - 1

    def integers(*shape: int) -> Tensor:
        return Tensor("size", DType.INT32, shape)

    shape = add("SHAPE", [graph.inputs[0]], integers(2), out_type=DType.INT32)
    tokens = add("GATHER", [shape, g.constant(np.int32(1))], integers())

    def sizes(stated: list[int]) -> int:
        parts = [tokens if size == length else g.constant(np.int32(size)) for size in stated]
        return add("PACK", parts, integers(len(parts)), values_count=len(parts))

    def operand(operator: Operator, position: int) -> int:
        number = operator.inputs[position]
        if number < 0 or (tensor := graph.tensors[number]).value is None:
            return number
        if (operator.name, position) == ("RESHAPE", 1):
            return sizes(tensor.value.tolist())
        starts = np.zeros(tensor.rank, np.int32)
        return (
            add("SLICE", [number, g.constant(starts), sizes(tensor.shape)], tensor)
            if length in tensor.shape
            else number
        )

    for operator in graph.operators:
        inputs = tuple(operand(operator, position) for position in range(len(operator.inputs)))
        g.operators.append(replace(operator, inputs=inputs))
    for number, tensor in enumerate(g.tensors):
        if tensor.data is None and length in tensor.shape:
            stated, placeholder = (tuple(n if size == length else size for size in tensor.shape) for n in (-1, 1))
            g.tensors[number] = replace(tensor, shape=placeholder, shape_signature=stated)
    return replace(model, subgraphs=(g.finish(*graph.outputs),))
