"""What a cell computes with: the algebra of formulas, over matrices of one row per sample, with products and states.

As there, this class is the meaning in NumPy and the compiler has a subclass. An expression is only evaluated where it
is used, so before a cell updates a state it must `store` what it needs of it, but for the element being replaced.
A `position` is that of one of the operator's inputs, and a `width` is a number of columns.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.ops.algebra import Algebra
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.hybrid import quantize_rows
from nnkiln.ops.numerics.products import matmul
from nnkiln.ops.numerics.rescale import Rescale

Rows: TypeAlias = Any  # a single row or column broadcasts


class CellAlgebra(Algebra):
    def __init__(self, node: Node, shape: Shape) -> None:
        """`shape` has one size, that of the batch."""
        super().__init__(node, shape)
        self.states: dict[int, Any] = {}
        self._matrices: dict[int, Array] = {}

    def rows(self, position: int, width: int) -> Rows:
        return self.cast(self.node.value(position), self.node.input(position).dtype).reshape(-1, width)

    def vector(self, position: int) -> Rows:
        """An input's elements as one row."""
        return self.rows(position, self.node.input(position).size)

    def state(self, position: int) -> Rows:
        return self.states[position]

    def update(self, position: int, x: Rows) -> Rows:
        """Replace a state, and return it."""
        self.states[position] = x
        return x

    def store(self, x: Rows, width: int, dtype: DType) -> Rows:
        """`x`, which `dtype` can hold, computed now and only once."""
        return x

    def row_numbers(self) -> Rows:
        return np.arange(self.shape[0], dtype=np.int32)[:, None]

    def column_numbers(self, width: int) -> Rows:
        return np.arange(width, dtype=np.int32)[None]

    def take(self, x: Rows, width: int, columns: Rows) -> Rows:
        """The given columns of `x`."""
        return np.take_along_axis(x, columns, axis=1)

    def totals(self, x: Rows, width: int, run: int) -> Rows:
        """The sum of each `run` of neighbouring columns, in any order."""
        return x.reshape(len(x), width // run, run).sum(axis=2, dtype=x.dtype)

    def total_in_order(self, x: Rows, width: int) -> Rows:
        """Each row's sum, added up from the left so that it rounds the same everywhere."""
        return np.cumsum(x, axis=1)[:, -1:]

    def products(self, x: Rows, weights: Sequence[int], zero_point: int = 0, wide: bool = False) -> list[Rows]:
        """(x − zero_point) × Wᵀ for the matrix W at each position, summed in int64 if `wide`.

        Floats are quantised row by row to meet 8-bit weights, and the product is scaled back. An integer `x` must be
        an input, a state or stored.
        """
        if x.dtype.kind != "f":
            sums = (matmul(x - zero_point, self._matrix(at)).astype(np.int64) for at in weights)
            return [total if wide else total.astype(np.int32) for total in sums]
        if self.node.input(weights[0]).dtype.is_float:
            return [matmul(x, self.node.value(at).T) for at in weights]
        steps, scales = quantize_rows(x, self.node.options["asymmetric_quantize_inputs"])
        return [
            matmul(steps, self._matrix(at)).astype(np.float32) * (scales * self.node.input(at).scale) for at in weights
        ]

    def weight_format(self, position: int) -> tuple[DType, int]:
        """The type and the zero point that a matrix is read with. Beside floats, uint8 is an old label for int8."""
        tensor = self.node.input(position)
        if tensor.dtype is not DType.UINT8:
            return tensor.dtype, 0
        return (DType.INT8, 0) if self.node.input(0).dtype.is_float else (DType.UINT8, tensor.zero_point)

    def scaled(self, x: Rows, factor: Rescale) -> Rows:
        """`rescale`, which saturates early enough that adding to the result cannot wrap."""
        return self.clamp(self.rescale(x, factor), -(1 << 29), 1 << 29)

    def saturate(self, x: Rows, dtype: DType) -> Rows:
        return self.clamp(x, *dtype.limits)

    def clip(self, x: Rows, limit: float) -> Rows:
        """`x` within ±limit; a limit of zero means none."""
        return self.clamp(x, -limit, limit) if limit > 0 else x

    def _matrix(self, position: int) -> Array:
        """Integer weights, transposed, in float64: that sums them exactly, and far faster than NumPy's integers."""
        if position not in self._matrices:
            dtype, zero_point = self.weight_format(position)
            self._matrices[position] = self.node.value(position).astype(dtype.numpy).T.astype(np.float64) - zero_point
        return self._matrices[position]


# A cell's activation is any of these, where other operators' is always a clamp. SIGMOID is NNAPI's alone.
ACTIVATIONS: dict[str, Callable[[Algebra, Rows], Rows]] = {
    "NONE": lambda m, x: x,
    "RELU": lambda m, x: m.maximum(x, 0.0),
    "RELU_N1_TO_1": lambda m, x: m.clamp(x, -1.0, 1.0),
    "RELU6": lambda m, x: m.clamp(x, 0.0, 6.0),
    "TANH": lambda m, x: m.tanh(x),
    "SIGN_BIT": lambda m, x: m.cast(m.bitcast(x, DType.INT32) < 0, DType.FLOAT32),
    "SIGMOID": lambda m, x: m.logistic(x),
}
