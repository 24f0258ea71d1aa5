"""SVDF: a convolution over time, factored into a filter over features and then one over each filter's past results.

The state holds each filter's last `memory` results, the newest last. A unit adds up `rank` filters.
"""

from collections.abc import Sequence

from nnkiln.graph import DType
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.layer import HYBRID_TYPES, Course, Layer

_FEATURE_WEIGHTS, _TIME_WEIGHTS, _BIAS, _STATE = 1, 2, 3, 4


class Svdf(Layer):
    def __init__(self, node: Node) -> None:
        super().__init__(node, Course())
        node.require_rank(self.input, 2)
        self.rank: int = node.options["rank"]
        self.filters, self.memory = self.size_of(_FEATURE_WEIGHTS, 0), self.size_of(_TIME_WEIGHTS, 1)
        divides = self.rank > 0 and self.filters % self.rank == 0
        node.require(divides, f"the rank {self.rank} does not divide its {self.filters} filter(s)")
        self.is_integer = self.input.dtype.is_integer
        time_types: Sequence[DType]
        if self.is_integer:
            feature_type, time_types, bias_type, state_type = DType.INT8, [DType.INT16], DType.INT32, DType.INT16
        else:
            feature_type, bias_type, state_type = self.weight_type(_FEATURE_WEIGHTS), DType.FLOAT32, DType.FLOAT32
            time_types = [DType.FLOAT32] if feature_type.is_float else HYBRID_TYPES
        units = self.filters // self.rank
        self.expect([_FEATURE_WEIGHTS], (self.filters, self.input.shape[1]), feature_type)
        self.expect([_TIME_WEIGHTS], (self.filters, self.memory), *time_types)
        self.expect(filter(self.is_given, [_BIAS]), (units,), bias_type)
        state = self.add_state(_STATE, self.filters * self.memory, state_type)
        self.outputs = [(units, self.input.dtype)]
        if self.is_integer:
            node.require(node.outputs, "it has no output")
            node.require_quantized(self.input, node.output)
            if self.activation != "RELU":  # which is left to the output's range
                node.refuse(f"in int8 the activation must be RELU, not {self.activation}")
            self.feature_factor = self.factor(self.input.scale * node.input(_FEATURE_WEIGHTS).scale / state.scale)
            self.time_factor = self.factor(state.scale * node.input(_TIME_WEIGHTS).scale / node.output.scale)

    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        if not self.is_integer:
            return m.products(inputs[0], [_FEATURE_WEIGHTS])
        (sums,) = m.products(inputs[0], [_FEATURE_WEIGHTS], self.input.zero_point)
        newest = m.saturate(m.scaled(sums, self.feature_factor), DType.INT16)
        return [m.store(newest, self.filters, DType.INT16)]

    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        width = self.filters * self.memory
        column = m.column_numbers(width)
        older = m.take(m.state(_STATE), width, m.clamp(column + 1, 0, width - 1))
        newest = m.take(projected[0], self.filters, column // self.memory)
        state = m.select(column % self.memory < self.memory - 1, older, newest)
        state = m.update(_STATE, m.store(state, width, self.node.input(_STATE).dtype))
        weights = m.vector(_TIME_WEIGHTS) if self.is_integer else self.real_vector(m, _TIME_WEIGHTS)
        sums = m.totals(state * weights, width, self.rank * self.memory)
        if self.is_given(_BIAS):
            sums = sums + m.vector(_BIAS)
        if not self.is_integer:
            return [self.activate(m, sums)]
        return [m.saturate(m.scaled(sums, self.time_factor) + self.node.output.zero_point, DType.INT8)]
