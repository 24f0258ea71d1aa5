"""The cells whose one state is also their output: the plain RNN, and Circle's GRU."""

from collections.abc import Sequence

from nnkiln.graph import DType
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.layer import Course, Layer


class Rnn(Layer):
    """h = activate(b + W x + Wₐ xₐ + R h). The inputs from `first` on are W, R, b and h; Wₐ is at `auxiliary`."""

    def __init__(self, node: Node, course: Course, first: int = 1, auxiliary: int = 0) -> None:
        super().__init__(node, course)
        self.input_weights = (first, auxiliary)[: len(course.sequences)]
        self.recurrent_weights, self.bias, self.hidden_state = first + 1, first + 2, first + 3
        units, dtype = self.size_of(first, 0), self.weight_type(first)
        for weights, sequence in zip(self.input_weights, course.sequences, strict=True):
            self.expect([weights], (units, node.input(sequence).shape[-1]), dtype)
        self.expect([self.recurrent_weights], (units, units), dtype)
        self.expect([self.bias], (units,), DType.FLOAT32)
        self.add_state(self.hidden_state, units, DType.FLOAT32)
        self.outputs = [(units, DType.FLOAT32)]

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        products = (m.products(x, [weights])[0] for x, weights in zip(inputs, self.input_weights, strict=True))
        return [sum(products, m.vector(self.bias))]

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        (recurrent,) = m.products(m.state(self.hidden_state), [self.recurrent_weights])
        return [m.update(self.hidden_state, self.activate(m, projected[0] + recurrent))]


class Gru(Layer):
    """Keras's GRU, which resets after the product. Each matrix has the rows of z, r and n, in that order:

    z, r = logistic(W x + b + R h + bᵣ)        n = tanh(W x + b + r ⊙ (R h + bᵣ))        h = z ⊙ h + (1 − z) ⊙ n

    Inputs 1 and 3 are the matrices, each followed by its optional bias. ONE's fusion pass writes W first, and
    onert-micro reads it so. ONE's test recipe has R first, which only the shapes can tell.
    """

    STATE = 5

    def __init__(self, node: Node, course: Course) -> None:
        super().__init__(node, course)
        if self.activation not in ("NONE", "TANH"):  # Circle's tools write NONE, and always use tanh
            node.refuse(f"the activation must be TANH, not {self.activation}")
        self.units = node.input(self.STATE).shape[-1]
        is_swapped = self.size_of(1, 1) == self.units != self.size_of(3, 1)
        self.input_weights, self.recurrent_weights = (3, 1) if is_swapped else (1, 3)
        for weights, depth in ((self.recurrent_weights, self.units), (self.input_weights, self.input.shape[-1])):
            self.expect([weights], (3 * self.units, depth), DType.FLOAT32)
            self.expect(filter(self.is_given, [weights + 1]), (3 * self.units,), DType.FLOAT32)
        if self.add_state(self.STATE, self.units, DType.FLOAT32).is_variable:
            node.refuse("its first state must be a constant or an input, not a variable tensor")
        self.outputs = [(self.units, DType.FLOAT32)]

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        return self._by_gate(m, inputs[0], self.input_weights)

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        hidden = m.state(self.STATE)
        recurrent = self._by_gate(m, hidden, self.recurrent_weights)
        retain, reset = (m.logistic(projected[gate] + recurrent[gate]) for gate in range(2))
        news = m.tanh(projected[2] + reset * recurrent[2])
        return [m.update(self.STATE, retain * hidden + (1.0 - retain) * news)]

    def _by_gate(self, m: CellAlgebra, x: Rows, weights: int) -> list[Rows]:
        (sums,) = m.products(x, [weights])
        if self.is_given(weights + 1):
            sums = sums + m.vector(weights + 1)
        column = m.column_numbers(self.units)
        return [m.take(sums, 3 * self.units, column + gate * self.units) for gate in range(3)]
