"""Runs an operator's reference, within the memory and the time that its run has."""

from collections.abc import Callable

import numpy as np

from nnkiln.graph import Array, mapping, memory
from nnkiln.graph.deadlines import aside, is_timed
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Definition, definition_of, output_shapes, with_output_shapes

# Over more elements than this, one call of NumPy may keep Ctrl-C waiting; and a loop in Python, a timeout.
_LONG_CALL, _LONG_LOOP = 1 << 21, 1 << 11
# Bytes of temporaries for each element read or written: about the most that tracemalloc shows for such an operator.
_PLAIN, _QUANTIZED, _WEIGHT = 28, 48, 8
# These take so many for each element of their largest tensor, unless quantised. Converters leave them on weights.
_LIGHT_BYTES = 20
_LIGHT = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "NEG", "ABS", "SQUARE", "SQRT"}
_LIGHT |= {"RSQRT", "RELU", "RELU6", "CAST", "SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX"}
_MOVING = ("reshaping", "joining", "padding", "slicing", "rearranging", "filling", "gathering", "lookup", "resources")


def only_moves(definition: Definition) -> bool:
    return definition.reference.__module__.rpartition(".")[2] in _MOVING and definition.name != "RANGE"


def working_bytes(node: Node, definition: Definition) -> int:
    """About what the reference takes at its peak, with its outputs."""
    outputs, hidden = sum(tensor.nbytes for tensor in node.outputs), definition.workspace(node)
    inputs = [tensor for tensor in node.inputs if tensor is not None]
    if only_moves(definition):  # at most a copy, and indices of 64 bits
        return 2 * outputs + hidden + sum(_WEIGHT * tensor.size for tensor in inputs[1:] if tensor.data is None)
    if node.name == "DEQUANTIZE":  # it is folded on every back end, over the largest of weights
        return 3 * outputs
    each = _QUANTIZED if any(tensor.quantization for tensor in (*inputs, *node.outputs)) else _PLAIN
    if each == _PLAIN and node.name in _LIGHT:
        return outputs + _LIGHT_BYTES * max(tensor.size for tensor in (*inputs, *node.outputs))
    weights = sum(tensor.size for tensor in inputs[1:] if tensor.data is not None)
    computed = sum(tensor.size for tensor in (*inputs, *node.outputs)) - weights
    return outputs + hidden + each * computed + _WEIGHT * weights


def evaluate(node: Node) -> list[Array]:
    """Check and compute a node all of whose input values are known. Results may be views of the inputs."""
    shapes = output_shapes(node)
    node, definition = with_output_shapes(node, shapes), definition_of(node.name)

    def compute() -> list[Array]:
        with np.errstate(all="ignore"):
            results = definition.reference(node, *node.values)
            if isinstance(results, np.ndarray | np.generic):
                results = [results]
            return [np.asarray(result, t.dtype.numpy) for result, t in zip(results, node.outputs, strict=True)]

    is_own_work = not (definition.is_python or (node.operator.called_subgraphs and not definition.pure))
    arrays = _within_limits(node, definition, compute, None not in shapes) if is_own_work else compute()
    if mapping.LOST:
        mapping.check_files(node.values)
    for array, shape in zip(arrays, shapes, strict=True):
        assert shape in (None, array.shape), f"{node}: the rule gave {shape} and the reference {array.shape}"
    return arrays


def _within_limits(node: Node, definition: Definition, compute: Callable[[], list[Array]], fixed: bool) -> list[Array]:
    """`fixed` says that the outputs' shapes are known. If they are not, nothing tells how long `compute` takes."""
    memory.require(working_bytes(node, definition), lambda: f"{node} on the reference")
    elements = sum(t.size for t in (*node.inputs, *node.outputs) if t is not None) + definition.workspace(node) // 8
    if (fixed and elements < _LONG_LOOP) if is_timed() else elements < _LONG_CALL:
        return compute()
    return aside(compute, is_abrupt=True, must_end=not definition.pure or any(map(_is_borrowed, node.values)))


def _is_borrowed(array: object) -> bool:
    """Whether its memory may be freed while it lives, as an NNAPI client's may."""
    while isinstance(array, np.ndarray):
        array = array.base
    return not (array is None or isinstance(array, bytes | mapping.MappedFile))
