"""LiteRT's two fully quantised LSTM cells, both with int8 data and weights and an int16 cell state.

They are named after the width of a gate's sum: 8x8_16, which converters write, and 8x8_8. Gates are Q3 before their
function and Q0 after it (see `q15`), and the activation is always tanh. Scales combine in float32. Where LiteRT strays
from the formulas, so do we, and a comment says so.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.node import Node
from nnkiln.ops.numerics import fixed_point
from nnkiln.ops.numerics.rescale import Rescale, Rounding
from nnkiln.ops.recurrent import q15
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.layer import Course
from nnkiln.ops.recurrent.lstm import Gate, Lstm, LstmLayout

GATE_SCALE = np.float32(2**-12)


class IntegerLstm(Lstm):
    def __init__(self, node: Node, course: Course, cell_exponents: tuple[int, int]) -> None:
        super().__init__(node, course, LstmLayout())
        node.require_type(self.input, DType.INT8)
        node.require_type(node.output, DType.INT8)
        node.require_quantized(self.input, node.output)
        self.check(DType.INT8, DType.INT16, DType.INT16, DType.INT32, DType.INT16)
        self.expect(self.recurrent_weights.values(), (self.cells, self.units), DType.INT8)
        self.hidden_zero_point = node.input(self.hidden_state).zero_point
        self.cell_exponent = self.power_of_two(node.input(self.cell_state), *cell_exponents)
        self.cell_limit = int(np.minimum(np.float32(self.cell_clip) / self.scale(self.cell_state), 32767))
        self.projection_limit = int(np.minimum(np.float32(self.projection_clip) / np.float32(node.output.scale), 127))

    @abstractmethod
    def gate(self, m: CellAlgebra, name: Gate, projected: Rows, recurrent: Rows, cell: Rows) -> Rows:
        """From the gate's share of `project`, and its product with the hidden state."""

    @abstractmethod
    def hidden(self, m: CellAlgebra, output_gate: Rows, cell: Rows) -> Rows: ...

    def next_cell(self, m: CellAlgebra, kept: Rows, added: Rows) -> Rows:
        """From the products forget ⊙ c and input ⊙ cell."""
        return q15.shift_right(kept, 15) + q15.shift_right(added, 30 + self.cell_exponent)

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        hidden, cell = m.state(self.hidden_state), m.state(self.cell_state)
        recurrent = self.by_gate(m, hidden, self.recurrent_weights, self.hidden_zero_point)

        def gate(name: Gate, cell: Rows) -> Rows:
            x = self.gate(m, name, projected[self.gates.index(name)], recurrent[name], cell)
            return m.store(x, self.cells, DType.INT16)  # each gate's function is a long kernel already

        forget = gate(Gate.FORGET, cell)
        admit = gate(Gate.INPUT, cell) if Gate.INPUT in self.gates else q15.ONE - forget
        cell = m.saturate(self.next_cell(m, forget * cell, admit * gate(Gate.CELL, cell)), DType.INT16)
        cell = m.update(self.cell_state, m.clip(cell, self.cell_limit))
        return [m.update(self.hidden_state, self.hidden(m, gate(Gate.OUTPUT, cell), cell))]

    def scale(self, position: int) -> np.float32:
        return np.float32(self.node.input(position).scale)

    def intermediate(self, number: int) -> Tensor:
        """One of the tensors that exist only to state how a value inside the cell is quantised."""
        tensor = self.node.intermediates[number]
        self.node.require(0 < tensor.scale < np.inf, f"the intermediate {tensor} needs a positive scale")
        self.node.require(abs(tensor.zero_point) <= 255, f"the zero point of the intermediate {tensor} is too large")
        return tensor

    def product_factor(self, weights: int, source: int, scale: float | np.float32) -> Rescale:
        return self.factor(self.scale(weights) * self.scale(source) / np.float32(scale))

    def gate_factors(self, scales: Mapping[Gate, float]) -> list[dict[Gate, Rescale]]:
        """From each gate's product with the input, and with the hidden state, to the scale of its sum."""
        return [
            {gate: self.product_factor(at, source, scales[gate]) for gate, at in weights.items()}
            for weights, source in ((self.input_weights[0], 0), (self.recurrent_weights, self.hidden_state))
        ]

    def finish_projection(self, m: CellAlgebra, sums: Rows, factor: Rescale) -> Rows:
        hidden = m.scaled(sums, factor) + self.hidden_zero_point
        return m.clip(m.saturate(hidden, DType.INT8), self.projection_limit)


class Lstm8x8x16(IntegerLstm):
    """The intermediates are the four gates' sums, which count only under layer normalisation, and output ⊙ tanh(c)."""

    INTERMEDIATES = 5

    def __init__(self, node: Node, course: Course) -> None:
        super().__init__(node, course, (-15, -9))
        if self.peepholes and self.units > self.cells:
            node.refuse("with peepholes, the projection may not have more outputs than there are cells")
        scales = {gate: self.intermediate(gate).scale if self.norms else float(GATE_SCALE) for gate in self.gates}
        self.input_factors, self.recurrent_factors = self.gate_factors(scales)
        self.peephole_factors = {
            gate: self.factor(np.float32(2.0**self.cell_exponent * node.input(at).scale / scales[gate]))
            for gate, at in self.peepholes.items()
        }
        self.norm_factors = {gate: self.factor(self.scale(at) / GATE_SCALE) for gate, at in self.norms.items()}
        self.gated = self.intermediate(4)
        self.gated_factor = self.factor(np.float32(2.0**-30 / self.gated.scale))
        if self.is_given(self.projection):
            product_scale = self.scale(self.projection) * np.float32(self.gated.scale)
            self.projection_factor = self.factor(product_scale / self.scale(self.hidden_state))

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        sums = self.by_gate(m, inputs[0], self.input_weights[0], self.input.zero_point)
        if not self.norms:
            sums = {gate: x + m.vector(self.biases[gate]) for gate, x in sums.items()}
        return [m.saturate(m.scaled(x, self.input_factors[g]), DType.INT16) for g, x in sums.items()]

    def gate(self, m: CellAlgebra, name: Gate, projected: Rows, recurrent: Rows, cell: Rows) -> Rows:
        x = m.saturate(projected + m.scaled(recurrent, self.recurrent_factors[name]), DType.INT16)
        if name in self.peepholes:
            seen = m.scaled(self._peephole(m, name) * cell, self.peephole_factors[name])
            x = m.saturate(x + seen, DType.INT16)
        if self.norms:
            x = self._normalise(m, name, m.store(x, self.cells, DType.INT16))
        return q15.tanh(m, x, 3) if name is Gate.CELL else q15.logistic(m, x)

    def hidden(self, m: CellAlgebra, output_gate: Rows, cell: Rows) -> Rows:
        gated = m.scaled(output_gate * q15.tanh(m, cell, 15 + self.cell_exponent), self.gated_factor)
        if not self.is_given(self.projection):
            return m.saturate(gated + self.gated.zero_point, DType.INT8)
        # Before a projection LiteRT negates the zero point, which moves the range that saturates.
        gated = m.saturate(gated - self.gated.zero_point, DType.INT8) + self.gated.zero_point
        (sums,) = m.products(m.store(gated, self.cells, DType.INT16), [self.projection])
        return self.finish_projection(m, self.add_projection_bias(m, sums), self.projection_factor)

    def _peephole(self, m: CellAlgebra, name: Gate) -> Rows:
        """LiteRT takes the cell state for rows of `units`, and so misses its end if a projection narrows it."""
        weights = m.vector(self.peepholes[name])
        if self.units == self.cells:
            return weights
        flat, rows_at_once = m.column_numbers(self.cells), 1
        if self.time_axis == 0:
            flat, rows_at_once = flat + m.row_numbers() * self.cells, self.batch
        return m.select(flat < rows_at_once * self.units, m.take(weights, self.cells, flat % self.units), 0)

    def _normalise(self, m: CellAlgebra, name: Gate, x: Rows) -> Rows:
        """The mean and the normalised values carry ten more bits."""
        count, wide = self.cells, m.cast(x, DType.INT64)
        mean = m.divide_toward_zero(m.totals(wide, count, count) * 1024, count)
        mean_square = m.totals(wide * wide, count, count) * ((1 << 20) // count)
        variance = m.cast(mean_square - mean * mean >> 20, DType.INT32)
        stand_in = max(1, int(np.float32(10000) * self.scale(self.norms[name])))
        variance = m.select(variance < 1, stand_in, variance)
        normal = fixed_point.rescale(m, x * 1024 - m.cast(mean, DType.INT32), *fixed_point.inverse_sqrt(m, variance))
        weighted = normal * m.vector(self.norms[name]) + m.vector(self.biases[name])
        rounded = (weighted >> 10) + ((weighted & 1023) + 512 + (weighted >> 31) >> 10)  # away from 0, with no overflow
        return m.saturate(m.scaled(rounded, self.norm_factors[name]), DType.INT16)


class Lstm8x8x8(IntegerLstm):
    """Each gate has three intermediates: its sum, and its input and recurrent parts, which are int8.

    It is always CIFG with layer normalisation and a projection, and LiteRT ignores its peepholes.
    """

    INTERMEDIATES = 12

    def __init__(self, node: Node, course: Course) -> None:
        super().__init__(node, course, (-15, -15))
        if Gate.INPUT in self.gates or not self.norms or not self.is_given(self.projection_bias):
            node.refuse("an 8x8_8 cell needs layer normalisation, a projection with a bias, and no input gate")
        self.cell_limit = self.cell_limit if self.cell_clip < 1 else 0
        self.input_parts = {gate: self._part(gate, 1, at, 0) for gate, at in self.input_weights[0].items()}
        self.recurrent_parts = {g: self._part(g, 2, at, self.hidden_state) for g, at in self.recurrent_weights.items()}
        factor = node.input(self.projection).scale * 2.0**-15 / node.input(self.hidden_state).scale
        self.projection_factor = self.factor(np.float32(factor), Rounding.Q15)

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        sums = self.by_gate(m, inputs[0], self.input_weights[0], self.input.zero_point)
        return [self.input_parts[gate](m, x) for gate, x in sums.items()]

    def gate(self, m: CellAlgebra, name: Gate, projected: Rows, recurrent: Rows, cell: Rows) -> Rows:
        # For the output gate LiteRT mistakes a shift for the recurrent part's multiplier, which rounds it to zero.
        x = projected if name is Gate.OUTPUT else projected + self.recurrent_parts[name](m, recurrent)
        x = m.cast(m.store(m.saturate(x, DType.INT16), self.cells, DType.INT16), DType.FLOAT32)
        mean = m.total_in_order(x, self.cells) / self.cells
        variance = m.total_in_order(x * x, self.cells) / self.cells - mean * mean
        normal = (x - mean) * (1.0 / m.sqrt(m.select(abs(variance) > 0, variance, 1e-8)))
        weights, bias = (m.cast(m.vector(t[name]), DType.FLOAT32) for t in (self.norms, self.biases))
        scale = self.scale(self.norms[name])
        steps = m.round_half_away((normal * weights * scale + bias * (scale / 1024)) * 4096.0)
        # Rounding may leave the variance negative. x86 turns the NaN, and what int32 cannot hold, into the least value.
        steps = m.select(abs(steps) < 2.0**31, m.clamp(steps, -32768.0, 32767.0), -32768.0)
        index = m.saturate(m.cast(steps, DType.INT32), DType.INT16) + 32768
        return m.lookup(_table(np.tanh if name is Gate.CELL else _logistic, -12), index)

    def hidden(self, m: CellAlgebra, output_gate: Rows, cell: Rows) -> Rows:
        gated = q15.shift_right(output_gate * m.lookup(_table(np.tanh, -15), cell + 32768), 15)
        (sums,) = m.products(m.store(gated, self.cells, DType.INT16), [self.projection], wide=True)
        bias = m.cast(m.vector(self.projection_bias), DType.INT64)
        return self.finish_projection(m, sums + bias, self.projection_factor)

    def _part(self, gate: Gate, number: int, weights: int, source: int) -> Callable[[CellAlgebra, Rows], Rows]:
        """Takes a product to the scale of the gate's sum, by way of int8."""
        total, part = self.intermediate(3 * gate), self.intermediate(3 * gate + number)
        self.node.require(-128 <= part.zero_point <= 127, f"the zero point of {part} is not an int8")
        to_part = self.product_factor(weights, source, part.scale)
        to_total = self.factor(np.float32(part.scale) / np.float32(total.scale))

        def requantise(m: CellAlgebra, sums: Rows) -> Rows:
            stored = m.saturate(m.scaled(sums, to_part) + part.zero_point, DType.INT8)
            return m.scaled(stored - part.zero_point, to_total)

        return requantise


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x).astype(np.float32))


@cache
def _table(function: Callable[[Array], Array], exponent: int) -> Array:
    """A function of each int16 × 2^exponent, cut to Q0. Evaluating it in float64 gives one table on every CPU.

    LiteRT calls the C library instead, whose `tanhf` may leave a few dozen entries one step away.
    """
    results = function(np.arange(-32768, 32768) * 2.0**exponent).astype(np.float32)
    return np.asarray(np.minimum(np.trunc(results * 32768), q15.ONE), np.int16)
