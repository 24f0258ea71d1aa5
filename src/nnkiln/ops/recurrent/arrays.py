"""The cells' algebra on NumPy arrays, and the loop over time: the reference for every recurrent operator."""

from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.hybrid import quantize_rows
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import Rows
from nnkiln.ops.recurrent.layer import Layer
from nnkiln.ops.recurrent.operators import recurrence_of
from nnkiln.ops.rescale import Rescale, doubling_high_multiply, round_half_away, rounding_right_shift


def inverse_sqrt(x):
    def one(v):
        if v <= 1:
            return 2**31 - 1, 0
        m = doubling_high_multiply
        s = 11
        while v >= 1 << 29:
            v //= 4
            s += 1
        p = (31 - v.bit_length()) // 2 - 1
        s -= p
        v <<= 2 * p
        h = ((v >> 1) + 1) >> 1
        x = np.int64(1 << 28)
        for _ in range(5):
            x3 = m(m(x, x), x) << 6
            x = (m(x, 3 << 27) - m(x3, h)) << 3
        x = m(x, 1518500250)
        return (x << -s, 0) if s < 0 else (x, s)

    return np.vectorize(lambda v: one(int(v)))(x)


def _widened(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.int32)


class ArrayAlgebra:
    """See `Algebra`."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.node = layer, layer.node
        self.states = {at: self.rows_of(at, width) for at, width in layer.states.items()}
        self._matrices: dict[int, Array] = {}

    def rows_of(self, position: int, width: int) -> Array:
        return _widened(self.node.value(position)).reshape(-1, width)

    def vector(self, position: int) -> Rows:
        return self.rows_of(position, self.node.input(position).size)

    def state(self, position: int) -> Rows:
        return self.states[position]

    def update(self, position: int, x: Rows) -> Rows:
        self.states[position] = x
        return x

    def keep(self, x: Rows, width: int, dtype: DType) -> Rows:
        return x

    def row_numbers(self) -> Rows:
        return np.arange(self.layer.batch, dtype=np.int32)[:, None]

    def column_numbers(self, width: int) -> Rows:
        return np.arange(width, dtype=np.int32)[None]

    def take(self, x: Rows, width: int, columns: Rows) -> Rows:
        return np.take_along_axis(x, columns, axis=1)

    def totals(self, x: Rows, width: int, run: int) -> Rows:
        return x.reshape(len(x), width // run, run).sum(axis=2, dtype=x.dtype)

    def total_in_order(self, x: Rows, width: int) -> Rows:
        return np.cumsum(x, axis=1)[:, -1:]

    def products(self, x: Rows, weights: Sequence[int], zero_point: int = 0, wide: bool = False) -> list[Rows]:
        if x.dtype.kind != "f":
            sums = (((x - zero_point) @ self._matrix(at)).astype(np.int64) for at in weights)
            return [total if wide else total.astype(np.int32) for total in sums]
        if self.node.input(weights[0]).dtype.is_float:
            return [x @ self.node.value(at).T for at in weights]
        steps, scales = quantize_rows(x, self.node.options["asymmetric_quantize_inputs"])
        return [(steps @ self._matrix(at)).astype(np.float32) * (scales * self.node.input(at).scale) for at in weights]

    def _matrix(self, position: int) -> Array:
        """Integer weights, transposed, in float64: that sums them exactly, and far faster than NumPy's integers."""
        if position not in self._matrices:
            dtype, zero_point = self.layer.stored_weights(position)
            self._matrices[position] = self.node.value(position).astype(dtype.numpy).T - np.float64(zero_point)
        return self._matrices[position]

    def convert(self, x: Rows, dtype: DType) -> Rows:
        return x.astype(dtype.numpy)

    def select(self, condition: Rows, if_true: Rows, if_false: Rows) -> Rows:
        return np.where(condition, if_true, if_false)

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return np.minimum(np.maximum(x, low), high)

    def rescale(self, x: Rows, factor: Rescale) -> Rows:
        return factor.apply(x)

    def divide_by_root(self, x: Rows, square: Rows) -> Rows:
        multiplier, shift = inverse_sqrt(square)
        return rounding_right_shift(doubling_high_multiply(x, multiplier), shift).astype(np.int32)

    def look_up(self, table: Array, index: Rows) -> Rows:
        return _widened(table[index])

    def round(self, x: Rows) -> Rows:
        return round_half_away(x)

    def sqrt(self, x: Rows) -> Rows:
        return np.sqrt(x)

    def tanh(self, x: Rows) -> Rows:
        return np.tanh(x, dtype=np.float64).astype(np.float32)

    def logistic(self, x: Rows) -> Rows:
        return (1 / (1 + np.exp(-x, dtype=np.float64))).astype(np.float32)

    def sign_bit(self, x: Rows) -> Rows:
        return np.signbit(x).astype(np.float32)


def run_recurrence(node: Node, *_: Array | None) -> list[Array]:
    recurrence = recurrence_of(node)
    outputs: list[Array] = []
    states: dict[int, Array] = {}
    for layer in recurrence.layers:
        algebra = ArrayAlgebra(layer)
        outputs += _run_layer(layer, algebra)
        states |= {at: state.reshape(node.input(at).shape) for at, state in algebra.states.items()}
    if recurrence.merged:
        outputs = [np.concatenate(outputs, axis=2)]
    if recurrence.last_only:
        outputs = [output.take([-1], recurrence.layers[0].time_axis) for output in outputs]
    for at, state in states.items():
        if node.input(at).is_variable:
            node.value(at)[...] = state
    outputs += [states[at] for at in recurrence.returned_states(node)]
    return [output.reshape(tensor.shape).copy() for output, tensor in zip(outputs, node.outputs, strict=True)]


def _run_layer(layer: Layer, algebra: ArrayAlgebra) -> list[Array]:
    inputs = (algebra.rows_of(at, layer.node.input(at).shape[-1]) for at in layer.course.sequences)
    projected = [x.reshape(*layer.grid, x.shape[1]) for x in layer.project(algebra, *inputs)]
    outputs = [np.empty((*layer.grid, width), dtype.numpy) for width, dtype in layer.outputs]
    for time in range(layer.steps)[:: -1 if layer.course.backward else 1]:
        now = (slice(None), time) if layer.time_axis else (time,)
        for output, rows in zip(outputs, layer.step(algebra, [x[now] for x in projected]), strict=True):
            output[now] = rows
    return outputs
