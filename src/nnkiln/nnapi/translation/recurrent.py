"""Recurrent cells. NNAPI passes their state in and out, which the graph's cells take in place of variable tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

from nnkiln.graph import DType
from nnkiln.nnapi.translation.scope import Call, translates
from nnkiln.transform.values import FLOAT, Value, element

_ACTIVATIONS = {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH", 6: "SIGMOID"}
_GATE_ORDER = (0, 2, 1, 3)  # from NNAPI's input, forget, cell, output to the basic kernel's rows


def _activation(call: Call, position: int) -> str:
    code = call.integer(position)
    return _ACTIVATIONS.get(code) or call.reject(f"{code} is no activation of a recurrent cell")


def _cell(call: Call, positions: Iterable[int], outputs: int, activation: int, **options: Any) -> list[Value]:
    """The builtin of the same name, on the inputs at `positions`."""
    inputs = list(map(call.optional, positions))
    name = _activation(call, activation)
    return call.builder.emit(call.name, inputs, [FLOAT] * outputs, fused_activation_function=name, **options)


def _clips(call: Call, position: int) -> dict[str, Any]:
    return {"cell_clip": call.real(position), "proj_clip": call.real(position + 1)}


def _wanted(call: Call, results: Sequence[Value], states: int) -> Sequence[Value]:
    """The last `states` results are for the operation to take or leave."""
    return results if len(call.operation.outputs) == len(results) else results[:-states]


@translates("RNN")
def _rnn(call: Call) -> list[Value]:
    return _cell(call, range(5), 2, activation=5)[::-1]


@translates("UNIDIRECTIONAL_SEQUENCE_RNN")
def _sequence_rnn(call: Call) -> Sequence[Value]:
    call.require(call.integer(6) in (0, 1), "input 6, which says whether time comes first, must be 0 or 1")
    return _wanted(call, _cell(call, range(5), 2, activation=5, time_major=call.flag(6)), states=1)


@translates("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(call: Call) -> Sequence[Value]:
    merges = call.flag(14)
    results = _cell(call, range(12), 4 - merges, activation=12, time_major=call.flag(13), merge_outputs=merges)
    return _wanted(call, results, states=2)


@translates("LSTM")
def _lstm(call: Call) -> list[Value]:
    output, hidden, cell = _cell(call, [*range(20), *range(23, 27)], 3, activation=20, **_clips(call, 21))
    gates = 4 if call.optional(1) else 3
    scratch = (cell.shape() * [1, gates]).apply("FILL", 0.0, like=FLOAT)
    return [scratch, hidden, cell, output]


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence_lstm(call: Call) -> Sequence[Value]:
    positions = [*range(20), *range(24, 28)]
    return _wanted(call, _cell(call, positions, 3, 20, time_major=call.flag(23), **_clips(call, 21)), states=2)


@translates("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(call: Call) -> Sequence[Value]:
    merges, positions = call.flag(51), [*range(48), *range(53, 61)]
    results = _cell(call, positions, 6 - merges, 48, merge_outputs=merges, time_major=call.flag(52), **_clips(call, 49))
    return _wanted(call, results, states=4)


@translates("QUANTIZED_LSTM")
def _quantized_lstm(call: Call) -> list[Value]:
    gates = [element(DType.INT16, call.real(position)) for position in range(26, 30)]
    hidden = element(DType.INT8, call.positive(31, "the hidden state's scale"), call.integer(30))
    inputs, like = list(map(call.optional, range(24))), [call.output(2), call[18].tensor, call[19].tensor]
    options = _clips(call, 24) | {"fused_activation_function": "TANH"}
    output, *states = call.builder.emit("LSTM", inputs, like, [*gates, hidden], **options)
    return [*states, output]


@translates("QUANTIZED_16BIT_LSTM")
def _basic_lstm(call: Call) -> list[Value]:
    def stacked(first: int) -> Value:
        top, *others = (call[first + gate] for gate in _GATE_ORDER)
        return top.join(*others, axis=0)

    x, cell, hidden = call[0], call[13], call[14]
    # Android lays the recurrent weights before the input's, yet multiplies them by the input and then the state.
    inputs = [x, hidden, stacked(5).join(stacked(1), axis=1), stacked(9), cell]
    like = [hidden.tensor, cell.tensor, x.tensor, element(DType.INT16, 2**-12)]
    output, cell, *_ = call.builder.emit("LSTM", inputs, like, kernel_type="BASIC", fused_activation_function="TANH")
    return [cell, output]


@translates("SVDF")
def _svdf(call: Call) -> list[Value]:
    """Spelled out, since NNAPI shifts the memory after a step where the builtin does so before."""
    call.require_rank(2, 2)
    filters, memory, rank = call.size(2, 0), call.size(2, 1), call.positive(5, "the rank")
    call.require(filters % rank == 0, f"{filters} filters do not divide by the rank {rank}")
    newest = call[0].apply("FULLY_CONNECTED", call[1], None).reshape(-1, filters, 1)
    history = call[4].reshape(-1, filters, memory).crop((0, 0, 0), (0, 0, 1)).join(newest, axis=2)
    y = (history * call[2]).reshape(-1, filters // rank, rank * memory).reduce("SUM", 2)
    if bias := call.optional(3):
        y += bias
    state = history.apply("PAD", [[0, 0], [0, 0], [0, 1]]).crop((0, 0, 1), (0, 0, 0)).reshape(-1, filters * memory)
    name = _activation(call, 6)
    return [state, y if name == "NONE" else y.apply("LOGISTIC" if name == "SIGMOID" else name)]
