"""Lets a language model's prefill take another number of tokens than the one that its exporter wrote into constants.

A prefill is a subgraph that writes several neighbouring places of a cache. Where a tensor's length has changed, the
constants that restate it follow. Any other use of the length, such as a table with a row for each token, still fails.
"""

import math
from dataclasses import replace

from nnkiln.graph import Model, Shape, Subgraph, Tensor
from nnkiln.graph.sizes import same
from nnkiln.ops.families.control_flow import COMPOSITE
from nnkiln.ops.node import Constants, Node
from nnkiln.transform.size_arithmetic import holding


def prompt_length(subgraph: Subgraph, model: Model) -> int:
    """As stated; 0 if it is no prefill."""
    bodies = [model.subgraphs[n] for op in subgraph.operators if op.name == COMPOSITE for n in op.called_subgraphs]
    lengths = set()
    for graph in (subgraph, *bodies):
        updates = (op.inputs for op in graph.operators if op.name == "DYNAMIC_UPDATE_SLICE" and len(op.inputs) > 1)
        for cache, update, *_ in updates:
            pairs = zip(graph.tensors[cache].shape, graph.tensors[update].shape, strict=False)
            lengths |= {part for whole, part in pairs if part != whole and cache in graph.inputs}
    return lengths.pop() if len(lengths) == 1 and min(lengths) > 1 else 0


def following_its_input(node: Node, stated: Shape, length: int) -> Node:
    """`stated` is the shape that the file gives the node's first input."""
    position = {"RESHAPE": 1, "BROADCAST_TO": 1, "SLICE": 2}.get(node.name, 0)
    constant = node.optional(position) if position and node.inputs[0] else None
    if constant is None or constant.value is None or constant.rank != 1 or not constant.dtype.is_integer:
        return node
    actual, sizes = node.input(0).shape, constant.value.tolist()
    changed = [axis for axis, pair in enumerate(zip(actual, stated, strict=False)) if not same(*pair)]
    if len(actual) != len(stated) or len(changed) != 1 or stated[changed[0]] % length or min(sizes, default=0) < 1:
        return node
    axis = changed[0]
    if node.name == "RESHAPE":
        places = [at for at, size in enumerate(sizes) if size % length == 0 and _overlap(sizes, at, stated, axis)]
    else:
        places = [at for at, size in enumerate(sizes) if (len(sizes) - at, size) == (len(stated) - axis, stated[axis])]
    if len(places) != 1:
        return node
    sizes[places[0]] = -1 if node.name == "RESHAPE" else actual[axis]
    inputs: list[Tensor | None] = list(node.inputs)
    inputs[position] = holding(constant, sizes)
    return replace(node, inputs=tuple(inputs), values=Constants(inputs))


def _overlap(first: Shape, first_axis: int, second: Shape, second_axis: int) -> bool:
    """Whether a step along the one axis can be a step along the other, in row-major order."""
    steps = [math.prod(shape[axis + 1 :]) for shape, axis in ((first, first_axis), (second, second_axis))]
    return max(steps) < min(steps[0] * first[first_axis], steps[1] * second[second_axis])
