"""Where data decides a shape, a walk pauses: compiled code works out a few numbers, and the walk goes on with those.

An operator such as WHERE fills outputs of the greatest size that they can have, and counts the rows that it used. One
whose shape follows from a computed vector, such as a SLICE up to a count, waits until that vector is there. Either
way the numbers can be the symbols of a general program.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln import ops
from nnkiln.graph import DType, ModelError, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops import Node
from nnkiln.ops.registry import bounded
from nnkiln.ops.state import Layout
from nnkiln.transform.size_arithmetic import holding
from nnkiln.transform.specialize import Unresolved, Walk, is_known, is_short_vector

_COUNT = Tensor("count", DType.INT32, ())
_MOVING = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "PACK", "CONCATENATION", "CAST")


@frozen
class Pause:
    awaited: tuple[int, ...]  # the tensors that hold the numbers
    counted: tuple[int, ...] = ()  # the tensors that have as many rows as the one number says
    again: tuple[int, ...] = ()  # the positions of the operators that fold once the numbers are known

    def resumed(self, walk: Walk, numbers: Sequence[Sequence[int]], layout: Layout) -> Walk:
        """`numbers` has the elements of each awaited tensor."""
        walk = walk.resumed([(n, (*numbers[0], *walk.tensors[n].shape[1:])) for n in self.counted], layout)
        for number, elements in zip(self.awaited, numbers, strict=True):
            tensor = walk.tensors[number]
            walk.tensors[number] = holding(tensor, np.array(elements, object).reshape(tensor.shape))
        end = walk.position
        for walk.position in self.again:
            walk.step()
        walk.position = end
        return walk


def paused(walk: Walk, nodes: list[Node], unresolved: Unresolved) -> tuple[Walk, list[Node], Pause] | None:
    """The end of a stage that leaves nothing of an unresolved operator to the reference, if there is one."""
    awaited = unresolved.needed if unresolved.selector is None else unresolved.selector
    if awaited is None:
        return _counting(walk, nodes, unresolved.node)
    if unresolved.selector is None and not is_short_vector(walk.tensors[awaited]):
        return None
    sources, again = _sources(walk, nodes, awaited)
    if any(walk.tensors[number].is_variable for number in sources):
        return None
    return replace(walk, position=walk.position - 1), nodes, Pause(sources, again=again)


def _counting(walk: Walk, nodes: list[Node], node: Node) -> tuple[Walk, list[Node], Pause] | None:
    """The operator gets a last output for the count."""
    rule = ops.definition_of(node.name).bounds
    if rule is None or any(tensor.is_variable for tensor in node.outputs):
        return None
    is_counted = [shape is None for shape in ops.output_shapes(node)]
    try:
        node = ops.with_output_shapes(
            node, [bounded(node, *pair) for pair in zip(node.outputs, rule(node), strict=True)]
        )
    except ModelError:  # the bound is too large, which the result need not be
        return None
    outputs, count = node.operator.outputs, len(walk.tensors)
    walk = walk.resumed(zip(outputs, (tensor.shape for tensor in node.outputs), strict=True), walk.layout)
    walk.tensors.append(_COUNT)
    node = replace(node, operator=replace(node.operator, outputs=(*outputs, count)), outputs=(*node.outputs, _COUNT))
    counted = tuple(number for number, has_count in zip(outputs, is_counted, strict=True) if has_count)
    return walk, [*nodes, node], Pause((count,), counted)


def _sources(walk: Walk, nodes: Sequence[Node], awaited: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tensors that this stage only packs into `awaited`, and the positions of the operators that do so.

    To wait for those keeps the constants among the numbers, and spares another pause for the same count.
    """
    sources, again = {awaited}, []
    for node in reversed(nodes):
        inputs = {number for number in node.operator.inputs if number >= 0 and not is_known(walk.tensors[number])}
        is_moving = node.name in _MOVING and all(is_short_vector(walk.tensors[number]) for number in inputs)
        if is_moving and inputs and node.operator.outputs[0] in sources and is_short_vector(node.output):
            sources = sources - {node.operator.outputs[0]} | inputs
            again.append(walk.graph.live.index(node.index))
    return tuple(sorted(sources)), tuple(reversed(again))
