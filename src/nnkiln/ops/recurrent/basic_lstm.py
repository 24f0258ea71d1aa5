"""LSTM's BASIC kernel: one step, with one matrix over the input and the hidden state side by side.

The matrix has the rows of the input, cell, forget and output gates, in that order. The outputs are the two new states,
the joined input and the gates' sums. Quantised, the data is uint8 over [-1, 1), the sums are Q3 and the cell state Q4.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.graph import DType
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent import q15
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.layer import Course, Layer

_HIDDEN, _WEIGHTS, _BIAS, _CELL = 1, 2, 3, 4
_ZERO_POINT = 128


class BasicLstm(Layer):
    def __init__(self, node: Node) -> None:
        super().__init__(node, Course())
        node.require(len(node.inputs) == 5 and len(node.outputs) == 4, "the BASIC kernel has 5 inputs and 4 outputs")
        node.require_type(self.input, DType.FLOAT32, DType.UINT8)
        data = self.input.dtype
        sums, bias = (data, data) if data.is_float else (DType.INT16, DType.INT32)
        self.features, self.cells = self.input.shape[1], max(self.size_of(_WEIGHTS, 0) // 4, 1)
        self.expect([_WEIGHTS], (4 * self.cells, self.features + self.cells), data)
        self.expect([_BIAS], (4 * self.cells,), bias)
        self.add_state(_HIDDEN, self.cells, data)
        self.add_state(_CELL, self.cells, sums)
        self.outputs = [(self.cells, data), (self.cells, sums), (self.features + self.cells, data)]
        self.outputs.append((4 * self.cells, sums))
        if data.is_integer:
            self.power_of_two(node.outputs[1], -11, -11)
            # LiteRT has no reference kernel for this product, and its optimised one rounds the shift half up too.
            factor = 4096 * node.input(_BIAS).scale
            self.sum_shift = min(max(-math.frexp(factor)[1], 0), 30)
            self.sum_factor = self.factor(np.float32(factor * 2**self.sum_shift))

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        return list(inputs)

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        width, features, cells = self.features + self.cells, self.features, self.cells
        column = m.column_numbers(width)
        left = m.take(projected[0], features, m.clamp(column, 0, features - 1))
        right = m.take(m.state(_HIDDEN), cells, m.clamp(column - features, 0, cells - 1))
        joined = m.store(m.select(column < features, left, right), width, self.input.dtype)
        is_float = self.input.dtype.is_float
        sums = m.products(joined, [_WEIGHTS], 0 if is_float else _ZERO_POINT)[0] + m.vector(_BIAS)
        if not is_float:
            sums = m.saturate(
                m.rescale(sums, self.sum_factor) + (1 << self.sum_shift >> 1) >> self.sum_shift, DType.INT16
            )
        gates = [m.take(sums, 4 * cells, m.column_numbers(cells) + gate * cells) for gate in range(4)]
        hidden, cell = (_float_update if is_float else _fixed_point_update)(m, *gates)
        return [m.update(_HIDDEN, hidden), cell, joined, sums]


def _float_update(m: CellAlgebra, admit: Rows, news: Rows, forget: Rows, output: Rows) -> tuple[Rows, Rows]:
    kept = m.logistic(forget) * m.state(_CELL)
    cell = m.update(_CELL, m.logistic(admit) * m.tanh(news) + kept)
    return m.logistic(output) * m.tanh(cell), cell


def _fixed_point_update(m: CellAlgebra, admit: Rows, news: Rows, forget: Rows, output: Rows) -> tuple[Rows, Rows]:
    kept = q15.multiply(q15.logistic(m, forget), m.state(_CELL))
    added = q15.shift_right(q15.multiply(q15.logistic(m, admit), q15.tanh(m, news, 3)), 4)
    cell = m.update(_CELL, m.saturate(kept + added, DType.INT16))
    squashed = q15.tanh(m, m.saturate(cell * 2, DType.INT16), 3)
    hidden = q15.shift_right(q15.multiply(q15.logistic(m, output), squashed), 8)
    return m.saturate(hidden, DType.INT8) + _ZERO_POINT, cell
