"""Opens a graph up, so that its inner tensors can be read and given. All keep their indices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnkiln.graph import OMITTED, DType, Model, Shape, Subgraph
from nnkiln.transform.liveness import has_effect, live_operators


def is_called(model: Model, index: int) -> bool:
    return any(index in operator.called_subgraphs for graph in model.subgraphs for operator in graph.operators)


def inner_tensors(model: Model, index: int) -> list[int]:
    """Those that a subgraph computes and does not give out. None if an operator calls it, as that fixes its outputs."""
    if is_called(model, index):
        return []
    subgraph = model.subgraphs[index]
    return sorted({number for operator in subgraph.operators for number in operator.outputs} - {*subgraph.outputs})


def activations(subgraph: Subgraph) -> list[int]:
    """The tensors that a run computes, in that order. Not handles, nor weights that an operator only unpacks."""
    tensors, found = subgraph.tensors, []
    fixed = {OMITTED, *(number for number, t in enumerate(tensors) if t.data is not None and not t.is_variable)}
    for index in live_operators(subgraph, range(len(subgraph.operators)), subgraph.outputs):
        operator = subgraph.operators[index]
        if fixed.issuperset(operator.inputs) and not has_effect(operator, subgraph):
            fixed.update(operator.outputs)
        else:
            found += [number for number in operator.outputs if not tensors[number].is_variable]
    return [number for number in found if tensors[number].dtype not in (DType.RESOURCE, DType.VARIANT)]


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
