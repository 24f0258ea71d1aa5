"""The many tensors of recurrent operators, from a few choices."""

import itertools
from dataclasses import dataclass, field, replace

from nnkiln.graph import DType
from support.models import f32, i8, i16, i32, single_op, tensor, variable, weights


@dataclass
class Cell:
    """Makes each tensor with its own random elements and, if it is quantised, its own scale."""

    kind: str = "float"  # or "int8" or "uint8" for hybrid weights, or "integer"
    cifg: bool = False
    peepholes: bool = False
    units: int | None = None  # of a projection
    projection_bias: bool = True
    norms: bool = False
    diagonal: str = ""  # the initials of the gates whose recurrent weights are diagonal
    cells: int = 5
    batch: int = 2
    constant: bool = True
    cell_scale: float = 2**-11
    seeds: itertools.count = field(default_factory=itertools.count, repr=False)

    def filled(self, like):
        seed = next(self.seeds)
        if like.quantization:
            like = replace(like, quantization=like.quantization.of(like.scale * (1 + seed % 7 / 9)))
        if like.dtype is DType.UINT8:  # signed bytes under another label, and never -128
            signed = weights(replace(like, dtype=DType.INT8), seed)
            return replace(signed, dtype=DType.UINT8)
        return weights(like, seed) if self.constant else like

    def matrix(self, *shape):
        if self.kind == "float":
            return self.filled(f32(*shape, span=(-0.7, 0.7)))
        dtype = DType.UINT8 if self.kind == "uint8" else DType.INT8
        return self.filled(tensor(dtype, *shape, scale=0.005, span=(-127, 127)))

    def vector(self, size, integer=None):
        return self.filled(integer if self.kind == "integer" else f32(size, span=(-1, 1)))

    def bias(self, size):
        return self.vector(size, i32(size, scale=1e-4, span=(-9000, 9000)))

    def by_gate(self, make, gates="ifco", present=True):
        return [make(gate) if present and not (self.cifg and gate == "i") else None for gate in gates]

    def input_weights(self, features, present=True):
        return self.by_gate(lambda _: self.matrix(self.cells, features), present=present)

    def lstm_weights(self, features):
        cells, units = self.cells, self.units or self.cells

        def peephole(_):
            return self.vector(cells, i16(cells, scale=2e-5)) if self.kind == "integer" else self.matrix(cells)

        return [
            *self.input_weights(features),
            *self.by_gate(lambda gate: self.vector(cells) if gate in self.diagonal else self.matrix(cells, units)),
            *self.by_gate(peephole, "ifo", self.peepholes),
            *self.by_gate(lambda _: self.bias(cells)),
            self.matrix(units, cells) if self.units else None,
            self.bias(units) if self.units and self.projection_bias else None,
        ]

    def lstm_states(self):
        hidden = self.output().with_shape((self.batch, self.units or self.cells))
        cell = i16(scale=self.cell_scale) if self.kind == "integer" else f32()
        return [variable(hidden), variable(cell.with_shape((self.batch, self.cells)))]

    def norm_weights(self):
        return self.by_gate(lambda _: self.vector(self.cells, i16(self.cells, scale=3e-5)), present=self.norms)

    def rnn_tensors(self, features):
        cells = self.cells
        return [self.matrix(cells, features), self.matrix(cells, cells), self.bias(cells), self.lstm_states()[0]]

    def sequence(self, features, steps=None, time_major=True):
        leading = (self.batch,) if steps is None else (steps, self.batch) if time_major else (self.batch, steps)
        like = i8(scale=0.017, zero_point=-9) if self.kind == "integer" else f32()
        return like.with_shape((*leading, features))

    def output(self):
        return i8(scale=0.0061, zero_point=7) if self.kind == "integer" else f32()


def lstm_inputs(cell, steps=None, time_major=True, features=3):
    sequence = cell.sequence(features, steps, time_major)
    return [sequence, *cell.lstm_weights(features), *cell.lstm_states(), *cell.norm_weights()]


def lstm(cell, steps=None, *, inputs=None, outputs=None, intermediates=None, activation="TANH", **options):
    """LSTM, or UNIDIRECTIONAL_SEQUENCE_LSTM if `time_major` is among the options."""
    if intermediates is None and cell.kind == "integer":
        intermediates = [*(i16(0, scale=s) for s in (3e-4, 4e-4, 2e-4, 5e-4)), i8(0, scale=0.004, zero_point=-21)]
    return single_op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM" if "time_major" in options else "LSTM",
        inputs or lstm_inputs(cell, steps, options.get("time_major", True)),
        outputs or cell.output(),
        intermediates=intermediates or (),
        fused_activation_function=activation,
        **options,
    )


def changed(tensors, position, replacement):
    return [*tensors[:position], replacement, *tensors[position + 1 :]]
