"""Folds the arithmetic that converters wrap around SHAPE, where some of the sizes come at run time."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.graph.sizes import is_symbolic, larger, narrow, smaller
from nnkiln.ops import Node, definition_of
from nnkiln.ops.formula import broadcast_shape

_TYPES = (DType.INT32, DType.INT64, DType.BOOL)
_MOST_ELEMENTS = 256


def _toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": _toward_zero, "NEG": operator.neg,
    "FLOOR_DIV": operator.floordiv, "FLOOR_MOD": operator.mod, "MAXIMUM": larger, "MINIMUM": smaller, "ABS": abs,
    "EQUAL": operator.eq, "NOT_EQUAL": operator.ne, "LESS": operator.lt, "LESS_EQUAL": operator.le,
    "GREATER": operator.gt, "GREATER_EQUAL": operator.ge, "CAST": lambda x: x,
    "SELECT_V2": lambda holds, a, b: a if holds else b, "SQUARE": lambda x: x * x, "ADD_N": lambda *terms: sum(terms),
}  # fmt: skip
_REDUCTIONS: dict[str, np.ufunc] = {
    "SUM": np.add, "REDUCE_PROD": np.multiply,
    "REDUCE_MAX": np.frompyfunc(larger, 2, 1), "REDUCE_MIN": np.frompyfunc(smaller, 2, 1),
}  # fmt: skip
# Their references move objects as well as numbers. Any further inputs of the first must be constants.
_MOVING_ONE = (
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "UNPACK", "SPLIT_V",
    "REVERSE_V2", "TILE", "PAD", "BROADCAST_TO", "GATHER_ND",
)  # fmt: skip
_MOVING_ALL = ("CONCATENATION", "PACK", "SPLIT", "FILL")


def holding(tensor: Tensor, elements: Any) -> Tensor:
    """`tensor` with these elements: a constant, unless one is a size."""
    array = np.asarray(elements, object)
    if not is_symbolic(*array.flat):
        return tensor.with_value(array.astype(tensor.dtype.numpy))
    return replace(tensor, shape=array.shape, data=None, sparsity=None, sizes=tuple(array.flat))


def fold_sizes(node: Node) -> list[Tensor] | None:
    """The outputs of a checked node all of whose inputs are known; None if it must run."""
    if node.name == "SHAPE":
        return [holding(node.output, node.input(0).shape)]
    if any(t.dtype not in _TYPES or t.scale or is_symbolic(t.size) or t.size > _MOST_ELEMENTS for t in node.outputs):
        return None
    if node.options.get("fused_activation_function", "NONE") != "NONE":
        return None
    try:
        results = _computed(node, [None if t is None else node.value(at) for at, t in enumerate(node.inputs)])
    except ZeroDivisionError:
        return None
    if results is None:
        return None
    arrays = [np.asarray(result, object).reshape(t.shape) for result, t in zip(results, node.outputs, strict=True)]
    fit = all(_fits(element, t.dtype) for array, t in zip(arrays, node.outputs, strict=True) for element in array.flat)
    return list(map(holding, node.outputs, arrays)) if fit else None


def _fits(element: int, dtype: DType) -> bool:
    """If not, it would wrap. A size that large becomes a constant."""
    return narrow(element) or dtype.limits[0] <= int(element) <= dtype.limits[1]


def _computed(node: Node, values: list[Any]) -> list[Any] | None:
    first = values[0]
    name = "SELECT_V2" if node.name == "SELECT" and first.shape in ((), node.output.shape) else node.name
    if name in _ELEMENTWISE and not (name == "CAST" and node.output.dtype is DType.BOOL):
        return [np.frompyfunc(_ELEMENTWISE[name], len(values), 1)(*(value.astype(object) for value in values))]
    if name == "BROADCAST_ARGS":
        shape = broadcast_shape([tuple(value.tolist()) for value in values])
        return None if shape is None else [shape]
    has_parameters = not any(tensor and tensor.sizes for tensor in node.inputs[1:])
    if name in _REDUCTIONS and has_parameters and first.ndim == values[1].size == 1:
        return [_REDUCTIONS[name].reduce(first)]
    if name in _MOVING_ALL or (name in _MOVING_ONE and has_parameters):
        moved: Array | Any = definition_of(name).reference(node, *values)
        return moved if isinstance(moved, list) else [moved]
    return None
