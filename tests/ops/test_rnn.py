"""The plain recurrent cell, SVDF and Circle's GRU."""

from dataclasses import replace

import numpy as np
import pytest
from support import (
    BACKENDS,
    assert_matches,
    check,
    check_refused,
    f32,
    i8,
    i16,
    i32,
    model_of,
    random_inputs,
    run_litert,
    single_op,
    variable,
    weights,
)
from support.recurrent import Cell, changed

import nnkiln

ARITHMETIC = [("float", False), ("int8", False), ("int8", True), ("uint8", False)]


@pytest.mark.parametrize(("kind", "asymmetric"), ARITHMETIC)
@pytest.mark.parametrize("activation", ["RELU", "TANH"])
def test_rnn(kind, asymmetric, activation):
    cell = Cell(kind)
    options = {"fused_activation_function": activation, "asymmetric_quantize_inputs": asymmetric}
    check(single_op("RNN", [cell.sequence(3), *cell.rnn_tensors(3)], f32(), **options), runs=3)


@pytest.mark.parametrize("cell", [Cell(cells=21), Cell(constant=False), Cell("int8"), Cell(cells=1, batch=1)])
@pytest.mark.parametrize("time_major", [True, False])
def test_sequence_rnn(cell, time_major):
    cell = replace(cell, seeds=Cell().seeds)
    inputs = [cell.sequence(4, 3, time_major), *cell.rnn_tensors(4)]
    options = {"fused_activation_function": "RELU_N1_TO_1", "time_major": time_major}
    check(single_op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, f32(), **options), runs=2)


@pytest.mark.parametrize(
    ("kind", "auxiliary", "time_major", "merged"),
    [
        ("float", None, True, True),
        ("float", None, False, False),
        ("float", "weighted", False, True),
        ("float", "backward", True, False),
        ("int8", "weighted", False, False),
        ("int8", None, False, True),
    ],
)
def test_bidirectional_rnn(kind, auxiliary, time_major, merged):
    check(bidirectional_rnn(kind, auxiliary, time_major, merged), runs=2)


def test_hybrid_time_major_bidirectional_rnn():
    """LiteRT runs this sequence over and over, once for each of its steps, so its batch-major result stands in."""
    batch_first = bidirectional_rnn("int8", None, False, True)

    def expected(x):
        return run_litert(batch_first, [x.swapaxes(0, 1).copy()])[0].swapaxes(0, 1)

    check(bidirectional_rnn("int8", None, True, True), expected=expected)


def bidirectional_rnn(kind, auxiliary, time_major, merged):
    forward = Cell(kind)
    backward, extra = replace(forward, cells=3), 2 if (kind, auxiliary) == ("float", "weighted") else 4
    inputs = [
        forward.sequence(4, 3, time_major),
        *forward.rnn_tensors(4),
        *backward.rnn_tensors(4),
        forward.sequence(extra, 3, time_major) if auxiliary else None,
        *(cell.matrix(cell.cells, extra) if auxiliary == "weighted" else None for cell in (forward, backward)),
    ]
    options = {"fused_activation_function": "TANH", "time_major": time_major, "merge_outputs": merged}
    return single_op("BIDIRECTIONAL_SEQUENCE_RNN", inputs, [f32()] * (1 if merged else 2), **options)


def test_explicit_state():
    inputs = [f32(2, 3), f32(4, 3), f32(4, 4), f32(4), f32(2, 4)]
    model = single_op("RNN", inputs, [f32(), f32()], fused_activation_function="RELU")
    check(model, expected=lambda x, w, r, b, h: [np.maximum(x @ w.T + h @ r.T + b, 0)] * 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sigmoid_activation(backend):
    """Only NNAPI has it, so no file can hold this model."""
    inputs = [f32(2, 3), f32(4, 3), f32(4, 4), f32(4), f32(2, 4)]
    model = single_op("RNN", inputs, f32(), fused_activation_function="SIGMOID")
    x, w, r, b, h = random_inputs(model, np.random.default_rng(0))
    (output,) = nnkiln.compile(model, backend=backend).run(x, w, r, b, h)
    assert_matches(output, 1 / (1 + np.exp(-(x @ w.T + h @ r.T + b))))


def svdf_inputs(cell, filters=6, memory=4, rank=2, bias=True):
    state = f32(cell.batch, filters * memory)
    time = cell.matrix(filters, memory)
    if cell.kind == "integer":
        state, time = i16(*state.shape, scale=2e-4), weights(i16(filters, memory, scale=2e-6, span=(-9000, 9000)))
        biases = weights(i32(filters // rank, scale=4e-10, span=(-(10**8), 10**8)))
    else:
        biases = cell.bias(filters // rank)
    return [cell.sequence(7), cell.matrix(filters, 7), time, biases if bias else None, variable(state)]


def svdf(cell, inputs, rank=2, activation="RELU", **options):
    return single_op("SVDF", inputs, cell.output(), rank=rank, fused_activation_function=activation, **options)


@pytest.mark.parametrize(("kind", "asymmetric"), [*ARITHMETIC, ("integer", False)])
@pytest.mark.parametrize(("filters", "memory", "rank", "bias"), [(6, 4, 2, True), (19, 3, 1, False), (3, 1, 3, True)])
def test_svdf(kind, asymmetric, filters, memory, rank, bias):
    cell = Cell(kind)
    check(
        svdf(cell, svdf_inputs(cell, filters, memory, rank, bias), rank, asymmetric_quantize_inputs=asymmetric), runs=6
    )


def test_svdf_saturates_at_a_collapsed_scale():
    cell = Cell("integer")
    model = svdf(cell, svdf_inputs(cell))
    main = model.subgraphs[0]
    (output,), inputs = main.outputs, random_inputs(model, np.random.default_rng(0))
    usual = check(model, inputs)[0].astype(int) - main.tensors[output].zero_point
    tensors = changed(list(main.tensors), output, i8(*usual.shape, scale=3e-35, zero_point=9))
    assert usual.all()
    check(model_of(replace(main, tensors=tuple(tensors))), inputs, expected=np.where(usual > 0, 127, -128))


def test_svdf_with_run_time_weights():
    cell = Cell(constant=False, batch=1)
    check(svdf(cell, svdf_inputs(cell), activation="NONE"), runs=5)


def test_wrong_rnns_and_svdfs_are_refused():
    cell = Cell()
    inputs = [cell.sequence(3), *cell.rnn_tensors(3)]
    check_refused(single_op("RNN", changed(inputs, 2, f32(5, 4)), f32()), r"shape \[5, 5\]")
    check_refused(single_op("RNN", changed(inputs, 0, f32(2, 2, 3)), f32()), "rank 2")
    check_refused(single_op("RNN", inputs, i8(scale=1)), "must be float32")
    check_refused(single_op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, f32()), "rank 3")
    for rank in (0, -2, 4):
        check_refused(svdf(cell, svdf_inputs(cell), rank), "does not divide")
    check_refused(svdf(cell, changed(svdf_inputs(cell), 4, variable(f32(2, 23)))), "must hold 2 row")
    check_refused(svdf(Cell("integer"), svdf_inputs(Cell("integer")), activation="NONE"), "must be RELU")


def gru_states(x, recurrent, recurrent_bias, matrix, bias, h):
    """Keras's GRU with `reset_after`, over a time-major `x`."""
    states = []
    for step in x:
        z, r, n = np.split(step @ matrix.T + bias, 3, axis=1)
        hz, hr, hn = np.split(h @ recurrent.T + recurrent_bias, 3, axis=1)
        z, r = 1 / (1 + np.exp(-z - hz)), 1 / (1 + np.exp(-r - hr))
        h = z * h + (1 - z) * np.tanh(n + r * hn)
        states.append(h)
    return np.array(states)


@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize(
    ("shape", "batch", "option", "time_axis"),
    [((4, 1, 3), 1, False, 0), ((4, 2, 3), 2, True, 0), ((2, 4, 3), 2, False, 1), ((1, 4, 3), 1, False, 1)],
)
def test_gru(sequences, shape, batch, option, time_axis):
    def expected(x, *others):
        states = gru_states(x.swapaxes(0, time_axis), *others)
        return (states if sequences else states[-1:]).swapaxes(0, time_axis)

    inputs = [f32(*shape), f32(15, 5, span=(-1, 1)), f32(15), f32(15, 3), f32(15), f32(batch, 5)]
    model = single_op("GRU", inputs, f32(), return_sequences=sequences, time_major=option)
    check(model, expected=expected, format="circle", runs=2)


@pytest.mark.parametrize("features", [3, 5])
def test_gru_as_one_fuses_it_has_the_input_s_matrix_first(features):
    def expected(x, matrix, bias, recurrent, recurrent_bias, h):
        return gru_states(x, recurrent, recurrent_bias, matrix, bias, h)[-1:]

    inputs = [f32(4, 1, features), f32(15, features), f32(15), f32(15, 5, span=(-1, 1)), f32(15), f32(1, 5)]
    check(single_op("GRU", inputs, f32()), expected=expected, format="circle")


def test_gru_without_biases():
    recurrent, matrix, state = weights(f32(6, 2)), weights(f32(6, 3), 1), weights(f32(1, 2), 2)
    inputs = [f32(3, 1, 3), recurrent, None, matrix, None, state]
    check(
        single_op("GRU", inputs, f32()),
        expected=lambda x: gru_states(x, recurrent.value, 0, matrix.value, 0, state.value)[-1:],
        format="circle",
    )
    check_refused(single_op("GRU", inputs, f32(), fused_activation_function="RELU"), "TANH", format="circle")
    check_refused(single_op("GRU", changed(inputs, 3, f32(6, 4)), f32()), r"shape \[6, 3\]", format="circle")
    check_refused(single_op("GRU", changed(inputs, 5, variable(f32(1, 2))), f32()), "variable", format="circle")
