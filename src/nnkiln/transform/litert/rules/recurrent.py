"""Recurrent operators whose state is passed in. LiteRT's keep theirs in variable tensors, and it has no GRU.

A float cell is spelled out by running its own formulas on values, within a WHILE over time. An integer cell's exact
arithmetic is only in the builtin, so its state is copied into variables before it and out of them afterwards.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from nnkiln.graph import DType, Tensor
from nnkiln.ops.families.quantized_lstm import QUANTIZED_LSTM, Clips
from nnkiln.ops.node import Node
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows
from nnkiln.ops.recurrent.basic_lstm import BasicLstm
from nnkiln.ops.recurrent.layer import Layer, Recurrence
from nnkiln.ops.recurrent.operators import RECURRENCES, recurrence_of
from nnkiln.ops.recurrent.rnn import Gru
from nnkiln.transform.litert.table import FILES, Replacement, Site, assign, rewrites
from nnkiln.transform.loops import Scope, loop
from nnkiln.transform.values import FLOAT, Value, is_static

_STATE_POSITIONS = {"LSTM": 18, "UNIDIRECTIONAL_SEQUENCE_LSTM": 18, "BIDIRECTIONAL_SEQUENCE_LSTM": 35, "GRU": Gru.STATE}
_Key = int | str  # a position among the operator's inputs, or a name


class _ValueAlgebra(CellAlgebra):
    """What the float cells use of the algebra, with each operation an operator."""

    def __init__(self, node: Node, inputs: Mapping[_Key, Value]) -> None:
        super().__init__(node, ())
        self._inputs = inputs

    def rows(self, position: int, width: int) -> Rows:
        return self._inputs[position].reshape(-1, width)

    def state(self, position: int) -> Rows:
        return self.states.get(position, self._inputs[position])

    def take(self, x: Rows, width: int, columns: Rows) -> Rows:
        return x.take(columns[0], axis=1)

    def totals(self, x: Rows, width: int, run: int) -> Rows:
        return x.reshape(-1, width // run, run).reduce("SUM", 2)

    def products(self, x: Rows, weights: Sequence[int], zero_point: int = 0, wide: bool = False) -> list[Rows]:
        return [x.apply("FULLY_CONNECTED", self._inputs[at], None) for at in weights]

    def minimum(self, a: Rows, b: Rows) -> Rows:
        return a.minimum(b)

    def maximum(self, a: Rows, b: Rows) -> Rows:
        return a.maximum(b)

    def sqrt(self, x: Rows) -> Rows:
        return x.apply("SQRT")

    def tanh(self, x: Rows) -> Rows:
        return x.apply("TANH")

    def logistic(self, x: Rows) -> Rows:
        return x.apply("LOGISTIC")


@rewrites(*RECURRENCES.keys() - {"SVDF"}, targets=FILES)
def _recurrence(site: Site) -> Replacement:
    state = site.optional(_STATE_POSITIONS.get(site.name, 4))
    if state is None or state.tensor.is_variable:
        return None
    recurrence = recurrence_of(site.node)
    is_stored_by_circle = not recurrence.returned_states(site.node) and len(site.inputs) <= 48
    if site.goal.name == "circle" and is_stored_by_circle and recurrence.layers[0].activation != "SIGMOID":
        return None
    if isinstance(recurrence.layers[0], BasicLstm):
        return None
    site.check()
    sequences = {at for layer in recurrence.layers for at in layer.course.sequences}
    weights = [x for at, x in enumerate(site.inputs) if x and at not in (*sequences, *recurrence.states)]
    if not all(is_static(x.tensor) for x in weights):
        site.node.refuse("the shapes of its weights are left open")
    if site.name == "LSTM" and site[0].is_quantized and any(x.tensor.data is None for x in weights):
        return _as_custom(site)
    if any(x.dtype is not DType.FLOAT32 for x in site.given) or recurrence.layers[0].activation == "SIGN_BIT":
        return _with_variables(site, recurrence)
    outputs, states = [], dict[int, Value]()
    for layer in recurrence.layers:
        output, last = (_run_sequence if layer.input.rank == 3 else _run_step)(site, layer)
        outputs.append(output)
        states |= last
    if recurrence.merged:
        outputs = [outputs[0].join(*outputs[1:], axis=2)]
    if recurrence.last_only:
        outputs = [states[Gru.STATE].apply("EXPAND_DIMS", recurrence.layers[0].time_axis)]
    return [*outputs, *(states[at].apply("RESHAPE", site[at].shape()) for at in recurrence.returned_states(site.node))]


@rewrites("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _without_intermediates(site: Site) -> Replacement:
    """LiteRT's int8 cell needs five. Without a projection only the last counts, and is the hidden state's type."""
    if site[0].dtype is not DType.INT8 or site.operator.intermediates:
        return None
    site.check()
    hidden = site[_STATE_POSITIONS[site.name]].tensor
    intermediates = [Tensor(f"{hidden.name}_intermediate_{n}", hidden.dtype, (), hidden.quantization) for n in range(5)]
    return site.builder.emit(site.name, site.inputs, site.outputs, intermediates, **site.operator.options)


def _operands(site: Site, layer: Layer) -> dict[_Key, Value]:
    """By position, with each state as rows."""
    given: dict[_Key, Value] = {at: x for at, x in enumerate(site.inputs) if x}
    return given | {at: site[at].reshape(-1, width) for at, width in layer.states.items()}


def _run_step(site: Site, layer: Layer) -> tuple[Value, dict[int, Value]]:
    m = _ValueAlgebra(site.node, _operands(site, layer))
    (output,) = layer.step(m, layer.project(m, site[0]))
    return output, m.states


def _run_sequence(site: Site, layer: Layer) -> tuple[Value, dict[int, Value]]:
    def by_time(x: Value) -> Value:
        return x.transpose(1, 0, 2) if layer.time_axis else x

    sequences, start = [by_time(site[at]) for at in layer.course.sequences], _operands(site, layer)
    shape = sequences[0].shape()
    grid, steps = shape * [1, 1, 0], shape.take([0])
    projected = layer.project(_ValueAlgebra(site.node, start), *(x.reshape(-1, x.tensor.shape[2]) for x in sequences))
    names = [f"projected {number}" for number in range(len(projected))]
    for name, rows in zip(names, projected, strict=True):
        start[name] = rows.apply("RESHAPE", grid + rows.shape().take([1]) * [0, 0, 1])
    output = (grid + np.array([0, 0, layer.outputs[0][0]])).apply("FILL", 0.0, like=FLOAT)
    start |= {"done": site.builder.constant_value([0]), "steps": steps, "output": output}

    def step(values: Scope[_Key]) -> Scope[_Key]:
        m, done = _ValueAlgebra(site.node, values), values["done"]
        time = values["steps"] - done - 1 if layer.course.backward else done
        (rows,) = layer.step(m, [values[name].take(time.reshape()) for name in names])
        output = values["output"].apply("DYNAMIC_UPDATE_SLICE", rows.apply("EXPAND_DIMS", 0), time * [1, 0, 0])
        return {"done": done + 1, "output": output, **m.states}  # type: ignore[dict-item]

    end: Scope[_Key] = start
    if layer.steps:
        end = loop(site, start, lambda values: values["done"].compare("LESS", values["steps"]), step)
    return by_time(end["output"]), {at: end[at] for at in layer.states}


def _as_custom(site: Site) -> list[Value]:
    clips = {key: float(site.options[key]) for key in vars(Clips())}
    outputs = tuple(map(site.builder.add, site.outputs))
    options = bytes(flexbuffers.Dumps(clips))
    site.builder.record(
        replace(site.operator, name=QUANTIZED_LSTM, outputs=outputs, options={}, custom_options=options)
    )
    return [Value(site.builder, number) for number in outputs]


def _with_variables(site: Site, recurrence: Recurrence) -> list[Value]:
    builder, inputs = site.builder, list(site.inputs)
    for at in recurrence.states:
        first = site[at].tensor
        if not is_static(first):
            site.node.refuse("the shape of its state is left open, and a variable's cannot be")
        variable = Tensor(f"{first.name}_variable", first.dtype, first.shape, first.quantization, is_variable=True)
        inputs[at] = assign(Value(builder, builder.add(variable)), site[at])
    outputs = site.again(inputs, site.outputs[: len(recurrence.columns)])
    # A delegate may reorder whatever shares no tensor, so reading a variable is made to depend on the cell's output.
    zero = outputs[0].reshape(-1).take([0]).cast(DType.INT32).clamp(0, 0)
    for at in recurrence.returned_states(site.node):
        last = inputs[at]
        assert last is not None
        outputs.append(last.take(zero + np.arange(last.tensor.shape[0])))
    return outputs
