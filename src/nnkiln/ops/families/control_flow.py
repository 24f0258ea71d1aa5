"""Operators that run other subgraphs. Their output shapes are whatever those give, so the rules here only check types.

`transform.specialize` works the shapes out where they are fixed.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array, DType, Operator, Tensor
from nnkiln.ops.node import Node
from nnkiln.ops.registry import MANY, Shapes, define

LOOPS = ("WHILE", "STABLEHLO_WHILE")
BRANCHES = ("IF", "STABLEHLO_CASE")
COMPOSITE = "STABLEHLO_COMPOSITE"
CALLERS = (*LOOPS, *BRANCHES, COMPOSITE, "CALL_ONCE")
LIST_SET_ITEM = "nnkiln:LIST_SET_ITEM"  # no file can name it: only a rewrite makes it

_LOOP_OPTIONS = {"cond_subgraph_index": 0, "body_subgraph_index": 0}
_OPTIONS = {
    **dict.fromkeys(LOOPS, tuple(_LOOP_OPTIONS)),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    COMPOSITE: ("decomposition_subgraph_index",),
    "CALL_ONCE": ("init_subgraph_index",),
}


def callees(operator: Operator) -> tuple[int, ...]:
    """The subgraphs that an operator runs: a loop's test and body, or the branches in order."""
    if operator.name == "STABLEHLO_CASE":
        return tuple(operator.options.get("branch_subgraph_indices", ()))
    return tuple(operator.options[key] for key in _OPTIONS.get(operator.name, ()) if key in operator.options)


def chosen_branch(node: Node, selector: Array) -> int:
    """The position among the callees of the branch to take."""
    if node.name == "IF":
        return 0 if selector.item() else 1
    last = len(callees(node.operator)) - 1
    return int(selector.item()) if 0 <= selector.item() <= last else last


def _arguments(node: Node, first: int = 0) -> list[Tensor]:
    return [node.input(position) for position in range(first, len(node.inputs))]


def _types(tensors: Sequence[Tensor]) -> list[DType]:
    return [tensor.dtype for tensor in tensors]


def _check_calls(node: Node, arguments: Sequence[Tensor], results: Sequence[Sequence[DType]]) -> Shapes:
    """`results` has the types that each callee must give."""
    called = callees(node.operator)
    node.require(called and len(called) == len(results), "its options name no subgraph")
    for index, wanted_results in zip(called, results, strict=True) if node.subgraphs else ():
        callee = node.subgraphs[index]
        for verb, numbers, wanted in (
            ("take", callee.inputs, _types(arguments)),
            ("give", callee.outputs, wanted_results),
        ):
            found = _types([callee.tensors[number] for number in numbers])
            expected, actual = (", ".join(map(str, types)) for types in (wanted, found))
            node.require(expected == actual, f"subgraph {index} must {verb} ({expected}), not ({actual})")
    return [None] * len(node.outputs)


def _branch_shapes(node: Node) -> Shapes:
    node.require(node.input(0).size == 1, f"{node.input(0)} must have one element")
    return _check_calls(node, _arguments(node, 1), [_types(node.outputs)] * len(callees(node.operator)))


@define(
    "IF",
    _branch_shapes,
    types=[DType.BOOL],
    inputs=(1, MANY),
    defaults=dict.fromkeys(_OPTIONS["IF"], 0),
    pure=False,
    note="the branches may give different shapes",
)
@define(
    "STABLEHLO_CASE",
    _branch_shapes,
    types=[DType.INT32],
    inputs=(1, MANY),
    defaults={"branch_subgraph_indices": ()},
    pure=False,
    note="compiled where all branches give the same fixed shapes",
)
def _branch(node: Node, selector: Array, *arguments: Array) -> list[Array]:
    return node.call(callees(node.operator)[chosen_branch(node, selector)], arguments)


def _loop_shapes(node: Node) -> Shapes:
    arguments = _arguments(node)
    node.require(_types(arguments) == _types(node.outputs), "its outputs must match its inputs in number and type")
    return _check_calls(node, arguments, [[DType.BOOL], _types(arguments)])


_LOOP_NOTE = "its tensors may change their sizes from round to round"


@define("WHILE", _loop_shapes, types=[], inputs=(0, MANY), defaults=_LOOP_OPTIONS, pure=False, note=_LOOP_NOTE)
@define("STABLEHLO_WHILE", _loop_shapes, types=[], inputs=(0, MANY), defaults=_LOOP_OPTIONS, pure=False)
def _loop(node: Node, *arguments: Array) -> list[Array]:
    test, body = callees(node.operator)
    carried = list(arguments)
    while True:
        (condition,) = node.call(test, carried)
        if condition.size != 1:
            node.fail(f"its condition must have one element, not the shape {list(condition.shape)}")
        if not condition.item():
            return carried
        carried = node.call(body, carried)


def _composite_shapes(node: Node) -> Shapes:
    return _check_calls(node, _arguments(node), [_types(node.outputs)])


@define(
    COMPOSITE,
    _composite_shapes,
    types=[],
    inputs=(0, MANY),
    defaults={"decomposition_subgraph_index": 0},
    pure=False,
    note="runs its decomposition",
)
def _composite(node: Node, *arguments: Array) -> list[Array]:
    return node.call(callees(node.operator)[0], arguments)


def _call_once_shapes(node: Node) -> Shapes:
    node.require(not node.outputs, "it must have no output")
    return _check_calls(node, [], [[]])


@define(
    "CALL_ONCE",
    _call_once_shapes,
    types=[],
    inputs=0,
    defaults={"init_subgraph_index": 0},
    pure=False,
    note="runs when the network is compiled or reset",
)
def _call_once(node: Node) -> list[Array]:
    (initializer,) = callees(node.operator)
    if initializer not in node.state.layout.called_once:
        node.call(initializer, [])
        node.state.mark_called(initializer)
    return []


def _set_item_shapes(node: Node) -> Shapes:
    items, item, index = _arguments(node)
    node.require(index.size == 1, f"{index} must have one element")
    node.require(items.rank == item.rank > 0 and items.shape[1:] == item.shape[1:], f"{item} is no item of {items}")
    node.require(items.shape[0], f"{items} has no item to replace")
    return [(items.shape[0] - 1 + item.shape[0], *items.shape[1:])]


@define(LIST_SET_ITEM, _set_item_shapes, types=[], inputs=3)
def _set_item(node: Node, items: Array, item: Array, index: Array) -> Array:
    at = index.item()
    if not 0 <= at < len(items):
        node.fail(f"a list index is out of range: {at} of {len(items)}")
    return np.concatenate([items[:at], item, items[at + 1 :]])
