"""Opens a graph up, so that its inner tensors can be read and given. All keep their indices."""

from collections.abc import Mapping
from dataclasses import replace

from nnkiln.graph import Model, Shape, Subgraph


def with_all_outputs(model: Model) -> Model:
    """`model` with every computed tensor of its entry points as an output."""
    called = {index for graph in model.subgraphs for op in graph.operators for index in op.called_subgraphs}

    def exposed(subgraph: Subgraph) -> Subgraph:
        computed = (number for operator in subgraph.operators for number in operator.outputs)
        return replace(subgraph, outputs=tuple(dict.fromkeys((*subgraph.outputs, *computed))))

    subgraphs = (graph if index in called else exposed(graph) for index, graph in enumerate(model.subgraphs))
    return replace(model, subgraphs=tuple(subgraphs))


def with_more_inputs(graph: Subgraph, shapes: Mapping[int, Shape]) -> Subgraph:
    """Each tensor of `shapes` is still computed, but its readers get a new input of that shape in its place."""
    stand_ins = {number: new for new, number in enumerate(shapes, len(graph.tensors))}
    return replace(
        graph,
        tensors=(*graph.tensors, *(graph.tensors[number].with_shape(shape) for number, shape in shapes.items())),
        operators=tuple(replace(op, inputs=tuple(stand_ins.get(n, n) for n in op.inputs)) for op in graph.operators),
        inputs=(*graph.inputs, *stand_ins.values()),
    )
