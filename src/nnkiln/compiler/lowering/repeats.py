"""Finds the layers of a model that differ only in their stored matrices and in vectors such as a norm's weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.graph import DType, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops import Node, definition_of
from nnkiln.ops.families.control_flow import COMPOSITE
from nnkiln.ops.node import Constants
from nnkiln.transform.economy.editing import operators_of
from nnkiln.transform.specialize import Call

MatrixOf: TypeAlias = Callable[[Node], StoredMatrix | None]

_FEWEST_LAYERS = 3
_SHORTEST_VECTOR = 16
_LARGEST_COMPARED = 4096  # by value; a larger constant equals only itself
_MOST_PERIODS = 8  # that are tried
# The inputs that their rules read only element by element, whether or not they are constants.
_PLAIN_INPUTS = {"ADD": (0, 1), "SUB": (0, 1), "MUL": (0, 1), "FULLY_CONNECTED": (2,)}


@frozen
class Repeats:
    starts: list[int]
    length: int
    outputs: list[tuple[int, int]]  # the node and the output, for each tensor that is read after any of the layers


def is_open(node: Node, position: int) -> bool:
    """Whether an input is a constant that may differ from layer to layer. A composite's body has the last word."""
    tensor = node.inputs[position]
    is_vector = tensor is not None and tensor.data is not None and tensor.dtype is DType.FLOAT32 and not tensor.sparsity
    is_plain = node.name == COMPOSITE or position in _PLAIN_INPUTS.get(node.name, ())
    return bool(is_vector and is_plain and tensor and tensor.size >= _SHORTEST_VECTOR and _stays_open(node, position))


def _stays_open(node: Node, position: int) -> bool:
    if not isinstance(node, Call):
        return True
    (body,) = node.bodies
    number, stated = body.inputs[position], node.subgraphs[body.index].operators
    uses = [(inner, at) for inner in body.nodes for at, read in enumerate(inner.operator.inputs) if read == number]
    is_unfolded = len(uses) == sum(operator.inputs.count(number) for operator in stated)
    return is_unfolded and number not in body.outputs and all(is_open(*use) for use in uses)


def with_open_inputs(node: Node, hidden: Collection[int]) -> Node:
    """`node`, with the tensors `hidden` as if they came at run time."""
    numbered = zip(node.operator.inputs, node.inputs, strict=True)
    inputs = tuple(replace(t, data=None) if t and number in hidden else t for number, t in numbered)
    node = replace(node, inputs=inputs, values=Constants(inputs))
    if not isinstance(node, Call):
        return node
    (body,) = node.bodies
    inner = {own for own, number in zip(body.inputs, node.operator.inputs, strict=True) if number in hidden}
    return replace(node, bodies=(replace(body, nodes=[with_open_inputs(each, inner) for each in body.nodes]),))


def with_inner_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies if isinstance(node, Call) else ():
            yield from with_inner_nodes(body.nodes)


def find_repeats(nodes: Sequence[Node], outputs: Collection[int], matrix_of: MatrixOf) -> Repeats | None:
    if sum(matrix_of(node) is not None for node in nodes) < _FEWEST_LAYERS:
        return None
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(lowered_alike(node, matrix_of, is_outermost=True), len(numbers)) for node in nodes]
    if not (run := _longest_run(kinds)):
        return None
    last_reads = {number: at for at, node in enumerate(nodes) for number in node.operator.inputs}
    first, length = run
    first = min(
        range(first, first + length), key=lambda at: _crossing(nodes[at : at + length], at + length, last_reads)
    )
    model, wiring, starts, at = kinds[first : first + length], _wiring(nodes[first : first + length], matrix_of), [], 0
    while at + length <= len(nodes):
        is_alike = kinds[at : at + length] == model and _wiring(nodes[at : at + length], matrix_of) == wiring
        starts += [at] * is_alike
        at += length if is_alike else 1
    if len(starts) < _FEWEST_LAYERS or not any(map(matrix_of, nodes[first : first + length])):
        return None
    last_reads |= dict.fromkeys(outputs, len(nodes))
    kept = {
        (at, position): None
        for start in starts
        for at, node in enumerate(nodes[start : start + length])
        for position, number in enumerate(node.operator.outputs)
        if last_reads.get(number, 0) >= start + length
    }
    return Repeats(starts, length, list(kept))


def _longest_run(kinds: Sequence[int]) -> tuple[int, int] | None:
    """Its start and its period, where repeating saves most."""
    places: defaultdict[int, list[int]] = defaultdict(list)
    for at, kind in enumerate(kinds):
        places[kind].append(at)
    distances = Counter(b - a for own in places.values() for a, b in pairwise(own))
    best, row = (0, 0, 0), np.array(kinds)
    for period, _ in distances.most_common(_MOST_PERIODS):
        edges = np.flatnonzero(np.diff(np.concatenate([[False], row[period:] == row[:-period], [False]])))
        for begin, end in edges.reshape(-1, 2).tolist():
            if end - begin >= (_FEWEST_LAYERS - 1) * period:
                best = max(best, (end - begin, begin, period))
    return best[1:] if best[0] else None


def _crossing(layer: Sequence[Node], end: int, last_reads: dict[int, int]) -> tuple[int, bool]:
    """What a cut after `layer` costs: the tensors that cross it, and a fusion, unless it follows a residual sum."""
    return sum(last_reads.get(n, 0) >= end for node in layer for n in node.operator.outputs), layer[-1].name != "ADD"


def _wiring(layer: Sequence[Node], matrix_of: MatrixOf) -> list[int]:
    """Its tensors, numbered as they first appear. Other constants are the same by value."""
    numbers: dict[int, int] = {}
    wiring = []
    for node in layer:
        for at, (number, tensor) in enumerate(zip(node.operator.inputs, node.inputs, strict=True)):
            if tensor and (tensor.data is None or is_open(node, at) or (at == 1 and matrix_of(node))):
                wiring.append(numbers.setdefault(number, len(numbers)))
        wiring += (numbers.setdefault(number, len(numbers)) for number in node.operator.outputs)
    return wiring


def lowered_alike(node: Node, matrix_of: MatrixOf, *, is_outermost: bool, opened: Collection[int] = ()) -> Hashable:
    """Equal for nodes that lower alike. `opened` has the tensors of a body that its caller leaves open."""
    is_straight = node.name == COMPOSITE if isinstance(node, Call) else definition_of(node.name).pure
    if not is_straight or any(tensor and tensor.is_variable for tensor in node.inputs):
        return node
    if not is_outermost and matrix_of(node):
        return node
    numbers = node.operator.inputs
    opens = [is_open(node, at) if is_outermost else number in opened for at, number in enumerate(numbers)]
    matrix = matrix_of(node)
    inputs = tuple(
        (matrix.kind, matrix.form) if matrix and at == 1 else tensor and _form(tensor, is_open=opens[at])
        for at, tensor in enumerate(node.inputs)
    )
    ends = inputs, tuple(map(_form, node.outputs))
    if not isinstance(node, Call):
        options = tuple((key, v.tobytes() if isinstance(v, np.ndarray) else repr(v)) for key, v in node.options.items())
        return node.name, options, ends, len(operators_of(node))
    (body,) = node.bodies
    inner = {own for own, is_own in zip(body.inputs, opens, strict=True) if is_own}
    steps = tuple(
        (lowered_alike(each, matrix_of, is_outermost=False, opened=inner), each.operator.inputs, each.operator.outputs)
        for each in body.nodes
    )
    return ends, steps, body.inputs, body.outputs, tuple(_form(body.tensors[number]) for number in body.outputs)


def _form(tensor: Tensor, *, is_open: bool = False) -> Hashable:
    contents: Hashable = tensor.data is not None
    if tensor.data is not None and not is_open:
        contents = tensor if tensor.sparsity or tensor.size > _LARGEST_COMPARED else tensor.data.tobytes()
    return tensor.dtype, tensor.shape, tensor.quantization, tensor.sizes, contents
