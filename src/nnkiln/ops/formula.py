"""Operators that are a formula over broadcast operands. One function is their check, their reference and their kernel.

    @formula("SQUARE", types=FLOATS)
    def _square(node: Node, m: Algebra, x: Number) -> Number:
        return x * x

The shape rule runs the formula on no elements, so whatever it rejects is rejected when the model loads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Shape, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_one, is_symbolic, sampled
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.node import Node
from nnkiln.ops.registry import MANY, Shapes, bounded, define

FLOATS = (DType.FLOAT32, DType.FLOAT16)
BYTES = (DType.INT8, DType.UINT8)
NARROW = (*BYTES, DType.INT16)  # the types that are quantised if they have a scale
WIDE = (DType.INT32, DType.INT64)

Body: TypeAlias = Callable[..., Number]  # takes the node, an Algebra and each operand


def same_types(node: Node) -> None:
    for tensor in (*operands_of(node), node.output):
        node.require_type(tensor, node.input(0).dtype)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    rank = max(map(len, shapes))
    common = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if is_one(size) or is_one(common[axis]):
                common[axis] *= size
            elif size != common[axis] and size != 1:
                if common[axis] != 1:
                    return None
                common[axis] = size
    return tuple(common)


def _own_shapes(node: Node) -> Sequence[Shape]:
    return [tensor.shape for tensor in operands_of(node)]


@frozen
class Formula:
    body: Body
    operands: int  # how many of the inputs the body takes; the others are parameters, such as axes
    check_types: Callable[[Node], None]
    operand_shapes: Callable[[Node], Sequence[Shape]]  # as they broadcast
    reduced_shape: Callable[[Node], Shape] | None  # the output's, where the body reduces axes

    def domain(self, node: Node) -> Shape:
        """The shape that the operands broadcast to."""
        shape = broadcast_shape(self.operand_shapes(node))
        if shape is None:
            node.reject(f"{' and '.join(map(str, operands_of(node)))} do not broadcast together")
        return shape

    def shapes(self, node: Node) -> Shapes:
        self.check_types(node)
        domain = self.domain(node)
        if not self.reduced_shape:
            bounded(node, node.output, domain)  # NumPy refuses even an empty array whose other sizes overflow
        shape = self.reduced_shape(node) if self.reduced_shape else domain
        if any(is_symbolic(*tensor.shape) for tensor in operands_of(node)):  # lowering runs the body on the sizes
            node, domain = replace(node, inputs=sampled(node.inputs)), sampled(domain)
        self.apply(node, [np.empty((0, *domain), tensor.dtype.numpy) for tensor in operands_of(node)], domain)
        return [shape]

    def reference(self, node: Node, *values: Array) -> Array:
        arrays = [value.reshape(shape) for value, shape in zip(values, self.operand_shapes(node), strict=False)]
        return self.apply(node, arrays, self.domain(node)).reshape(node.output.shape)

    def apply(self, node: Node, arrays: Sequence[Array], domain: Shape = ()) -> Array:
        m = Algebra(node, domain)
        with np.errstate(all="ignore"):
            numbers = [m.cast(array, tensor.dtype) for array, tensor in zip(arrays, operands_of(node), strict=True)]
            return np.asarray(self.body(node, m, *numbers)).astype(node.output.dtype.numpy, copy=False)


FORMULAS: dict[str, Formula] = {}


def formula(
    name: str,
    *,
    types: Sequence[DType],
    operands: int = 1,
    parameters: int = 0,
    check_types: Callable[[Node], None] = same_types,
    operand_shapes: Callable[[Node], Sequence[Shape]] = _own_shapes,
    reduced_shape: Callable[[Node], Shape] | None = None,
    typed_input: int = 0,
    defaults: Mapping[str, Any] | None = None,
    note: str = "",
) -> Callable[[Body], Body]:
    """Define the operator `name` by the decorated function. `operands` may be MANY."""

    def register(body: Body) -> Body:
        entry = FORMULAS[name] = Formula(body, operands, check_types, operand_shapes, reduced_shape)
        inputs = (1, MANY) if operands == MANY else operands + parameters
        define(name, entry.shapes, types=types, inputs=inputs, typed_input=typed_input, defaults=defaults, note=note)(
            entry.reference
        )
        return body

    return register


def operands_of(node: Node) -> list[Tensor]:
    return [node.input(position) for position in range(min(len(node.inputs), FORMULAS[node.name].operands))]


def filled(m: Algebra, value: float, dtype: DType) -> Number:
    """One value, with a type."""
    return m.constant(np.array(value, dtype.working_type.numpy))
