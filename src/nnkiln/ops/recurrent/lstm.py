"""The LSTM cell: its many optional tensors, and its arithmetic in float.

    gate = activate(normalise(W x + Wₐ xₐ + R h + p ⊙ c) + b)        for the input, forget, cell and output gates
    c = clip(forget ⊙ c + input ⊙ cell)
    h = clip(P (output ⊙ activate(c)) + bₚ)

Without an input gate (CIFG), 1 − forget takes its place. The output gate's peephole sees the new c.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.layer import Course, Layer

_VARIANCE_FLOOR = 1e-8


class Gate(IntEnum):
    INPUT = 0
    FORGET = 1
    CELL = 2
    OUTPUT = 3


@frozen
class LstmLayout:
    """Where each run of a cell's tensors starts among the operator's inputs."""

    weights: int = 1  # input and recurrent weights, peepholes, biases and the projection
    states: int = 18
    norms: int = 20
    auxiliary: int = 0


class Lstm(Layer):
    """The tensors and the data flow that every kind of arithmetic shares. Tables hold positions, by gate."""

    def __init__(self, node: Node, course: Course, layout: LstmLayout) -> None:
        super().__init__(node, course)
        first = layout.weights
        has_input_gate = self.all_or_none([first, first + 4, first + 11], "input gate's tensors")
        self.gates = list(Gate)[0 if has_input_gate else 1 :]
        self.input_weights = [self._by_gate(start) for start in (first, layout.auxiliary)[: len(course.sequences)]]
        self.recurrent_weights, self.biases = self._by_gate(first + 4), self._by_gate(first + 11)
        peepholes = zip((Gate.INPUT, Gate.FORGET, Gate.OUTPUT), range(first + 8, first + 11), strict=True)
        self.peepholes = self._if_given({gate: at for gate, at in peepholes if gate in self.gates}, "peepholes")
        self.norms = self._if_given(self._by_gate(layout.norms), "layer normalisation weights")
        self.projection, self.projection_bias = first + 15, first + 16
        self.hidden_state, self.cell_state = layout.states, layout.states + 1
        self.cells = self.size_of(self.input_weights[0][Gate.OUTPUT], 0)
        self.units = self.size_of(self.projection, 0) if self.is_given(self.projection) else self.cells
        self.cell_clip, self.projection_clip = node.options["cell_clip"], node.options["proj_clip"]
        node.require(self.cell_clip >= 0 and self.projection_clip >= 0, "a clipping limit is negative")
        has_lone_bias = self.is_given(self.projection_bias) and not self.is_given(self.projection)
        node.require(not has_lone_bias, "it has a projection bias but no projection")

    def check(self, matrices: DType, peepholes: DType, norms: DType, biases: DType, cell: DType) -> None:
        """Check every tensor but the recurrent weights, given the types of this kind of arithmetic."""
        for weights, sequence in zip(self.input_weights, self.course.sequences, strict=True):
            self.expect(weights.values(), (self.cells, self.node.input(sequence).shape[-1]), matrices)
        for table, dtype in ((self.peepholes, peepholes), (self.norms, norms), (self.biases, biases)):
            self.expect(table.values(), (self.cells,), dtype)
        self.expect(filter(self.is_given, [self.projection]), (self.units, self.cells), matrices)
        self.expect(filter(self.is_given, [self.projection_bias]), (self.units,), biases)
        self.add_state(self.hidden_state, self.units, self.input.dtype)
        self.add_state(self.cell_state, self.cells, cell)
        self.outputs = [(self.units, self.input.dtype)]

    def by_gate(self, m: CellAlgebra, x: Rows, weights: Mapping[Gate, int], zero_point: int = 0) -> dict[Gate, Rows]:
        return dict(zip(weights, m.products(x, list(weights.values()), zero_point), strict=True))

    def add_projection_bias(self, m: CellAlgebra, x: Rows) -> Rows:
        return x + m.vector(self.projection_bias) if self.is_given(self.projection_bias) else x

    def _by_gate(self, start: int) -> dict[Gate, int]:
        return {gate: start + gate for gate in self.gates}

    def _if_given(self, table: dict[Gate, int], role: str) -> dict[Gate, int]:
        return table if self.all_or_none(table.values(), role) else {}


class FloatLstm(Lstm):
    """With float or 8-bit weights. Recurrent weights of rank 1 are the diagonal of a float matrix."""

    def __init__(self, node: Node, course: Course, layout: LstmLayout) -> None:
        super().__init__(node, course, layout)
        weights = self.weight_type(self.input_weights[0][Gate.OUTPUT])
        self.check(weights, weights, DType.FLOAT32, DType.FLOAT32, DType.FLOAT32)
        self.diagonals = {gate: at for gate, at in self.recurrent_weights.items() if node.input(at).rank == 1}
        self.matrices = {gate: at for gate, at in self.recurrent_weights.items() if gate not in self.diagonals}
        self.expect(self.matrices.values(), (self.cells, self.units), weights)
        self.expect(self.diagonals.values(), (self.cells,), DType.FLOAT32)
        node.require(not self.diagonals or self.units == self.cells, "diagonal weights need an output for each cell")

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        terms = {gate: [] if self.norms else [m.vector(at)] for gate, at in self.biases.items()}
        for x, weights in zip(inputs, self.input_weights, strict=True):
            for gate, product in self.by_gate(m, x, weights).items():
                terms[gate].append(product)
        return [sum(rest, first) for first, *rest in terms.values()]

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        hidden, cell = m.state(self.hidden_state), m.state(self.cell_state)
        recurrent = self.by_gate(m, hidden, self.matrices) if self.matrices else {}
        recurrent |= {gate: m.vector(at) * hidden for gate, at in self.diagonals.items()}
        sums = {gate: part + recurrent[gate] for gate, part in zip(self.gates, projected, strict=True)}

        def gate(name: Gate, cell: Rows) -> Rows:
            x = sums[name]
            if name in self.peepholes:
                x = x + self.real_vector(m, self.peepholes[name]) * cell
            if self.norms:
                x = self._normalise(m, x) * m.vector(self.norms[name]) + m.vector(self.biases[name])
            return self.activate(m, x) if name is Gate.CELL else m.logistic(x)

        forget = gate(Gate.FORGET, cell)
        admit = gate(Gate.INPUT, cell) if Gate.INPUT in sums else 1.0 - forget
        cell = m.clip(forget * cell + admit * gate(Gate.CELL, cell), self.cell_clip)
        cell = m.update(self.cell_state, cell)
        hidden = gate(Gate.OUTPUT, cell) * self.activate(m, cell)
        if self.is_given(self.projection):
            (hidden,) = m.products(hidden, [self.projection])
            hidden = m.clip(self.add_projection_bias(m, hidden), self.projection_clip)
        return [m.update(self.hidden_state, hidden)]

    def _normalise(self, m: CellAlgebra, x: Rows) -> Rows:
        x = m.store(x, self.cells, DType.FLOAT32)
        centred = x - m.totals(x, self.cells, self.cells) / self.cells
        variance = m.totals(centred * centred, self.cells, self.cells) / self.cells
        return centred * (1.0 / m.sqrt(variance + _VARIANCE_FLOOR))
