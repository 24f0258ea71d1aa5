"""Opens a graph up, so that its inner tensors can be read and given. All keep their indices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnkiln.graph import Model, Shape, Subgraph


def inner_tensors(model: Model, index: int) -> list[int]:
    """Those that a subgraph computes and does not give out. None if an operator calls it, as that fixes its outputs."""
    if any(index in operator.called_subgraphs for graph in model.subgraphs for operator in graph.operators):
        return []
    subgraph = model.subgraphs[index]
    return sorted({number for operator in subgraph.operators for number in operator.outputs} - {*subgraph.outputs})


def with_more_outputs(model: Model, index: int, numbers: Sequence[int]) -> Model:
    subgraphs = list(model.subgraphs)
    subgraphs[index] = replace(subgraphs[index], outputs=(*subgraphs[index].outputs, *numbers))
    return replace(model, subgraphs=tuple(subgraphs)) if numbers else model


def with_more_inputs(graph: Subgraph, shapes: Mapping[int, Shape]) -> Subgraph:
    """Each tensor of `shapes` is still computed, but its readers get a new input of that shape in its place."""
    stand_ins = {number: new for new, number in enumerate(shapes, len(graph.tensors))}
    return replace(
        graph,
        tensors=(*graph.tensors, *(graph.tensors[number].with_shape(shape) for number, shape in shapes.items())),
        operators=tuple(replace(op, inputs=tuple(stand_ins.get(n, n) for n in op.inputs)) for op in graph.operators),
        inputs=(*graph.inputs, *stand_ins.values()),
    )
