"""The int8 LSTM cell of onert-micro, for Circle files, which lose an operator's intermediates.

Its gates' sums are those of 8x8_16. But it interpolates the logistic function and tanh in the table of the int16
operators, and rescales each product of two gates as MUL does. TensorFlow Lite Micro computes the same.
"""

import numpy as np

from nnkiln.graph import DType
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.logistic16 import logistic_from_table, tanh_from_table
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.integer_lstm import GATE_SCALE, IntegerLstm
from nnkiln.ops.recurrent.layer import Course
from nnkiln.ops.recurrent.lstm import Gate

_ACTIVATED_SCALE = float(np.float32(3.051757e-05))  # 2^-15 to seven digits, which the runtimes' roundings reflect


class MicroLstm(IntegerLstm):
    INTERMEDIATES = 0

    def __init__(self, node: Node, course: Course) -> None:
        super().__init__(node, course, (-15, -9))
        if Gate.INPUT not in self.gates or self.peepholes or self.norms or self.is_given(self.projection):
            node.refuse("without intermediates, an int8 cell has four gates and no peepholes, norms or projection")
        self.input_factors, self.recurrent_factors = self.gate_factors(dict.fromkeys(self.gates, float(GATE_SCALE)))
        self.kept_factor = self.factor(_ACTIVATED_SCALE)
        self.added_factor, self.hidden_factor = (
            self.factor(_ACTIVATED_SCALE**2 / node.input(state).scale) for state in (self.cell_state, self.hidden_state)
        )

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        sums = self.by_gate(m, inputs[0], self.input_weights[0], self.input.zero_point)
        biased = {gate: x + m.vector(self.biases[gate]) for gate, x in sums.items()}
        return [m.saturate(m.scaled(x, self.input_factors[gate]), DType.INT16) for gate, x in biased.items()]

    def gate(self, m: CellAlgebra, name: Gate, projected: Rows, recurrent: Rows, cell: Rows) -> Rows:
        x = projected + m.saturate(m.scaled(recurrent, self.recurrent_factors[name]), DType.INT16)
        return (tanh_from_table if name is Gate.CELL else logistic_from_table)(m, m.saturate(x, DType.INT16) * 3)

    def next_cell(self, m: CellAlgebra, kept: Rows, added: Rows) -> Rows:
        kept, added = m.scaled(kept, self.kept_factor), m.scaled(added, self.added_factor)
        return m.saturate(kept, DType.INT16) + m.saturate(added, DType.INT16)

    def hidden(self, m: CellAlgebra, output_gate: Rows, cell: Rows) -> Rows:
        shift = self.cell_exponent + 12
        x = cell * (3 << shift) if shift >= 0 else cell * 3 + (1 << -shift - 1) >> -shift
        gated = m.scaled(output_gate * tanh_from_table(m, x), self.hidden_factor)
        return m.saturate(gated + self.hidden_zero_point, DType.INT8)
