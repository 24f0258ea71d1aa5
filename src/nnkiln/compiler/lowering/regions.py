"""Lowers a run of nodes to a program. Layers that repeat are lowered once, as a template."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial

from nnkiln.compiler.ir import Buffer, Origin, Program, Role, View
from nnkiln.compiler.ir.kernels import Layer
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.lowering.context import Lowering, buffer_for, origins_of
from nnkiln.compiler.lowering.repeats import (
    MatrixOf,
    Repeats,
    find_repeats,
    is_open,
    lowered_alike,
    with_inner_nodes,
    with_open_inputs,
)
from nnkiln.compiler.lowering.state_in_place import update_states_in_place
from nnkiln.compiler.lowering.stored_products import stored_matrix
from nnkiln.graph import Tensor
from nnkiln.ops import Node
from nnkiln.ops.families.fully_connected import fully_connected_arithmetic
from nnkiln.ops.weighted import Hybrid
from nnkiln.transform.specialize import is_known


def lower_region(
    nodes: Sequence[Node],
    inputs: Mapping[int, Tensor],
    outputs: Sequence[int],
    subgraph: int = 0,
    bits_by_bytes: int | None = None,
) -> tuple[Program, dict[Hashable, Tensor]]:
    """The program that computes the tensors `outputs` from `inputs`, and its states by key, in order."""
    lowering = Lowering(bits_by_bytes=bits_by_bytes)
    given, done = _as_inputs(inputs), 0
    views, matrix_of = dict(given), cache(partial(_matrix_of, lowering))
    if bits_by_bytes is not None and (repeats := find_repeats(nodes, outputs, matrix_of)):
        template = _Template(lowering, nodes, repeats, subgraph, matrix_of)
        for start in repeats.starts:
            views, done = lowering.lower(nodes[done:start], views, subgraph), start + repeats.length
            template.emit(nodes[start:done], views)
    views = lowering.lower(nodes[done:], views, subgraph)
    return _program(lowering, given, [views[number] for number in outputs]), lowering.initial_states


def kind_of(node: Node, bits_by_bytes: int | None) -> Hashable:
    """Equal for nodes that lower to the same kernels, on whatever weights."""
    return lowered_alike(node, partial(_matrix_of, Lowering(bits_by_bytes=bits_by_bytes)), is_outermost=True)


def _as_inputs(tensors: Mapping[int, Tensor]) -> dict[int, View]:
    return {number: View.dense(buffer_for(tensor, Role.INPUT), tensor.shape) for number, tensor in tensors.items()}


def _program(lowering: Lowering, given: Mapping[int, View], sources: Sequence[View]) -> Program:
    results = []
    for source in sources:
        results.append(Buffer(source.dtype, source.size, Role.OUTPUT, source.buffer.name))
        lowering.copy(View.dense(results[-1], source.shape), source)  # fusion removes this copy where it can
    states = tuple(view.buffer for view in lowering.states.values())
    inputs = tuple(view.buffer for view in given.values())
    return update_states_in_place(Program(tuple(lowering.steps), inputs, tuple(results), states))


def _matrix_of(lowering: Lowering, node: Node) -> StoredMatrix | None:
    if node.name != "FULLY_CONNECTED" or node.input(0).dtype.is_integer:
        return None
    arithmetic = fully_connected_arithmetic(node)
    return stored_matrix(lowering, node.input(1), is_hybrid=isinstance(arithmetic, Hybrid))


def _origins(nodes: Sequence[Node]) -> list[Origin]:
    return [origin for node in with_inner_nodes(nodes) for origin in origins_of(node, node.subgraph)]


class _Template:
    def __init__(
        self, outer: Lowering, nodes: Sequence[Node], repeats: Repeats, subgraph: int, matrix_of: MatrixOf
    ) -> None:
        self._outer, self._outputs, self._subgraph, self._matrix_of = outer, repeats.outputs, subgraph, matrix_of
        self._nodes = nodes = nodes[repeats.starts[0] :][: repeats.length]
        made = {number for node in nodes for number in node.operator.outputs}
        self._inputs: dict[int, tuple[int, int]] = {}  # by tensor: a node that reads it, and as which input
        for at, node in enumerate(nodes):
            for position, (number, tensor) in enumerate(zip(node.operator.inputs, node.inputs, strict=True)):
                if tensor and number not in made and (not is_known(tensor) or is_open(node, position)):
                    self._inputs.setdefault(number, (at, position))
        given = _as_inputs({number: nodes[at].input(position) for number, (at, position) in self._inputs.items()})
        inner = Lowering(bits_by_bytes=outer.bits_by_bytes)
        inner.matrices = outer.matrices
        opened = [with_open_inputs(node, self._inputs) for node in nodes]
        views = inner.lower(opened, given, subgraph)
        self._origins = _origins(opened)
        self._program = _program(inner, given, [views[nodes[at].operator.outputs[k]] for at, k in self._outputs])

    def emit(self, nodes: Sequence[Node], views: dict[int, View]) -> None:
        """Adds the layer's outputs to `views`."""
        outer, program = self._outer, self._program
        origins = _origins(nodes)
        outer.origins = (origins[0],)
        arguments = []
        for at, position in self._inputs.values():
            tensor, number = nodes[at].input(position), nodes[at].operator.inputs[position]
            view = views[number] if number in views else outer.known(tensor)
            if not view.is_whole:
                view = views[number] = outer.copy(outer.temporary(view.dtype, view.shape), view)
            arguments.append(view)
        for k, (at, position) in enumerate(self._outputs):
            tensor = nodes[at].outputs[position]
            view = views[nodes[at].operator.outputs[position]] = View.dense(
                buffer_for(tensor, Role.TEMPORARY), tensor.shape
            )
            arguments.append(view)
            if k in program.updates:
                outer.copy(view, View.dense(arguments[program.updates[k]].buffer, view.shape))
        pairs = zip(map(self._matrix_of, self._nodes), map(self._matrix_of, nodes), strict=True)
        layer = Layer(
            template=program,
            bound=dict(zip(program.arguments, (view.buffer for view in arguments), strict=True)),
            matrices={first: own for first, own in pairs if first and own},
            own_origins=dict(zip(self._origins, origins, strict=True)),
        )
        outer.steps.append(layer)
