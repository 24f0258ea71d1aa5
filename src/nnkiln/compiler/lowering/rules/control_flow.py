"""Branches, loops and resource variables, where specialisation has fixed all their shapes."""

from collections.abc import Mapping, Sequence
from functools import partial

from nnkiln.compiler import ir
from nnkiln.compiler.ir import View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.movement import first_element
from nnkiln.compiler.lowering.registry import can_lower, lowers
from nnkiln.graph import DType, Tensor
from nnkiln.ops import Node, ValueNeeded
from nnkiln.ops.families.control_flow import BRANCHES, COMPOSITE, LIST_SET_ITEM, LOOPS
from nnkiln.transform.specialize import Body, Call, is_known


def _bodies_lower(node: Node) -> bool:
    try:
        return isinstance(node, Call) and all(can_lower(inner) for body in node.bodies for inner in body.nodes)
    except ValueNeeded:
        return False


def _arguments(node: Node, lowering: Lowering, first: int = 0) -> list[View]:
    return [lowering.input(position) for position in range(first, len(node.inputs))]


def _call(
    lowering: Lowering, body: Body, arguments: Sequence[View], targets: Mapping[int, View] | None = None
) -> list[View]:
    """Emit `body` and return its results. `targets` says where some of its tensors are to be written."""
    views = lowering.lower(
        body.nodes, {**dict(zip(body.inputs, arguments, strict=True)), **(targets or {})}, body.index
    )
    return [lowering.known(body.tensors[n]) if is_known(body.tensors[n]) else views[n] for n in body.outputs]


@lowers(COMPOSITE, *BRANCHES, when=_bodies_lower)
def _branch(node: Node, lowering: Lowering) -> None:
    assert isinstance(node, Call)
    bodies, arguments = node.bodies, _arguments(node, lowering, first=int(node.name in BRANCHES))
    if len(bodies) == 1:
        for position, view in enumerate(_call(lowering, bodies[0], arguments)):
            lowering.bind(view, position)
        return
    outputs = [lowering.output(position) for position in range(len(node.outputs))]
    selector = first_element(lowering.input(0))

    def take(position: int) -> None:
        for output, result in zip(outputs, _call(lowering, bodies[position], arguments), strict=True):
            lowering.copy(output, result)

    def choose(position: int) -> None:
        if position == len(bodies) - 1:
            take(position)
        else:
            chosen = selector if node.name == "IF" else (selector >= position) & (selector <= position)
            lowering.branch(chosen, partial(take, position), partial(choose, position + 1))

    choose(0)


@lowers(*LOOPS, when=_bodies_lower)
def _loop(node: Node, lowering: Lowering) -> None:
    assert isinstance(node, Call)
    test, body = node.bodies
    carried = _arguments(node, lowering)
    changing = [at for at, view in enumerate(carried) if not body.passes_on(at) or view.buffer.role is ir.Role.STATE]
    for at in changing:
        carried[at] = lowering.copy(lowering.temporary(carried[at].dtype, carried[at].shape), carried[at])

    def emit_body() -> None:
        in_place = {body.outputs[at]: carried[at] for at in changing if _sets_item_in_place(body, at)}
        results = _call(lowering, body, carried, in_place)
        moves = {at: results[at] for at in changing if results[at] != carried[at]}
        overwritten = {carried[at].buffer for at in moves}
        for at, result in moves.items():  # all are read before any is written: they may trade places
            if result.buffer in overwritten:
                moves[at] = lowering.copy(lowering.temporary(result.dtype, result.shape), result)
        for at, result in moves.items():
            lowering.copy(carried[at], result)

    lowering.loop(lambda: first_element(_call(lowering, test, carried)[0]), emit_body)
    for position, view in enumerate(carried):
        lowering.bind(view, position)


def _sets_item_in_place(body: Body, position: int) -> bool:
    """Whether all that the body does with a carried list is to replace an item, so that no copy is needed."""
    old, new = body.inputs[position], body.outputs[position]
    readers = [node.operator for node in body.nodes for number in node.operator.inputs if number == old]
    if len(readers) != 1 or old in body.outputs:
        return False
    (reader,) = readers
    sets_item = reader.name in (LIST_SET_ITEM, "DYNAMIC_UPDATE_SLICE")
    return sets_item and reader.inputs[0] == old and reader.outputs == (new,)


@lowers(LIST_SET_ITEM, when=lambda node: node.input(1).shape[0] == 1 and node.output.dtype is not DType.COMPLEX64)
def _set_item(node: Node, lowering: Lowering) -> None:
    items, item, index = _arguments(node, lowering)
    at = ir.checked_index(first_element(index), items.shape[0], "a list index is out of range")
    lowering.store_at(lowering.copy(lowering.output(), items), [at] + [0] * (len(items.shape) - 1), item)


def _variable(node: Node, lowering: Lowering, tensor: Tensor) -> View:
    return lowering.state(node.value(0).item(), Tensor("variable", tensor.dtype, tensor.shape))


@lowers("READ_VARIABLE")
def _read_variable(node: Node, lowering: Lowering) -> None:
    lowering.bind(_variable(node, lowering, node.output))


@lowers("ASSIGN_VARIABLE")
def _assign_variable(node: Node, lowering: Lowering) -> None:
    lowering.copy(_variable(node, lowering, node.input(1)), lowering.input(1))
