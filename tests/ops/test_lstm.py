"""The LSTM operators. Each check runs more than once, so that the states count too."""

from dataclasses import replace

import numpy as np
import pytest
from support import (
    BACKENDS,
    assert_matches,
    check,
    check_refused,
    const,
    corpus,
    f32,
    given,
    i8,
    i16,
    i32,
    model_of,
    random_inputs,
    run_litert,
    single_op,
    u8,
    variable,
    weights,
)
from support.recurrent import Cell, changed, lstm, lstm_inputs

import nnkiln
from nnkiln.ops.builder import GraphBuilder

FEATURES = {
    "plain": {},
    "cifg": {"cifg": True, "batch": 1},
    "peepholes": {"peepholes": True},
    "projection": {"units": 3},
    "unbiased_projection": {"units": 7, "projection_bias": False},
    "norms": {"norms": True},
    "all": {"peepholes": True, "units": 4, "norms": True},
    "all_cifg": {"cifg": True, "peepholes": True, "units": 5, "norms": True},
    "one_cell": {"cells": 1, "peepholes": True},
    "run_time_weights": {"peepholes": True, "units": 4, "norms": True, "constant": False},
}


@pytest.mark.parametrize("kind", ["float", "integer"])
@pytest.mark.parametrize("features", FEATURES)
def test_one_step(kind, features):
    # LiteRT folds zero points into run-time weights before they have values, so only floats can be compared here.
    constant = kind == "integer" or FEATURES[features].get("constant", True)
    check(lstm(Cell(kind, **FEATURES[features] | {"constant": constant})), runs=4)


@pytest.mark.parametrize("kind", ["float", "integer"])
@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize("features", ["plain", "all"])
def test_sequence_with_clipping(kind, time_major, features):
    cell = Cell(kind, **FEATURES[features], cells=19, batch=3)
    check(lstm(cell, 6, time_major=time_major, cell_clip=0.8, proj_clip=0.6), runs=2)


def test_a_sequence_feeds_another_operator():
    """The arena must keep the steps that are done while the loop goes on."""
    main = lstm(Cell(batch=1, cells=16), 4, time_major=True).subgraphs[0]
    builder = GraphBuilder()
    builder.tensors, builder.operators, builder.inputs = list(main.tensors), list(main.operators), list(main.inputs)
    check(model_of(builder.finish(builder.apply("NEG", main.outputs[0]))))


def test_twenty_inputs():
    check(lstm(Cell(), inputs=lstm_inputs(Cell())[:20]), runs=2)


@pytest.mark.parametrize("activation", ["RELU", "RELU_N1_TO_1", "RELU6", "SIGN_BIT"])
def test_activations(activation):
    check(lstm(Cell(), activation=activation), runs=3)


def test_no_activation():
    """LiteRT then reads a buffer that it never wrote. From a zero state, the output is the product of three gates."""
    inputs = lstm_inputs(Cell())

    def expected(x):
        admit, _, news, output = (x @ inputs[1 + gate].value.T + inputs[12 + gate].value for gate in range(4))
        return news / (1 + np.exp(-admit)) / (1 + np.exp(-output))

    check(lstm(Cell(), inputs=inputs, activation="NONE"), expected=expected)


@pytest.mark.parametrize(
    ("kind", "gates", "norms"), [("float", "ifco", False), ("float", "ifco", True), ("int8", "ifco", False)]
)
def test_diagonal_recurrent_weights(kind, gates, norms):
    check(lstm(Cell(kind, diagonal=gates, norms=norms), 3, time_major=True, diagonal_recurrent_tensors=True), runs=2)


@pytest.mark.parametrize(
    ("kind", "features", "asymmetric"),
    [("int8", "plain", False), ("int8", "cifg", True), ("int8", "all", True), ("uint8", "all_cifg", False)],
)
def test_hybrid(kind, features, asymmetric):
    check(lstm(Cell(kind, **FEATURES[features]), 2, time_major=False, asymmetric_quantize_inputs=asymmetric), runs=2)


def test_hybrid_with_run_time_weights():
    check(lstm(Cell("int8", **FEATURES["run_time_weights"])), runs=2)


def test_integer_run_time_weights_act_as_constant_ones():
    inputs = lstm_inputs(Cell("integer", **FEATURES["all"]), steps=3)
    fed = [t and replace(t, data=None, sample=t.value) for t in inputs]
    constant = lstm(Cell("integer"), inputs=inputs, time_major=True)
    check(lstm(Cell("integer"), inputs=fed, time_major=True), expected=lambda x, *_: run_litert(constant, [x]))


@pytest.mark.parametrize("exponent", [-15, -14, -13, -12, -10, -9])
def test_integer_cell_scales(exponent):
    check(lstm(Cell("integer", cell_scale=2.0**exponent, cells=16, batch=8), 30, time_major=True), runs=2)


@pytest.mark.slow
@pytest.mark.parametrize("swept", [0, 2], ids=["logistic", "tanh"])
def test_fixed_point_functions_on_every_input(swept):
    """One gate's sum is 256 × the row + the column, the others are as large as can be, and the cell state shows."""
    cell = Cell("integer", cells=256, batch=256, cell_scale=2**-15)
    inputs = lstm_inputs(cell)
    inputs[0] = given(np.arange(-128, 128).repeat(4).reshape(256, 4), like=i8(scale=2**-6))
    for gate in range(4):
        inputs[1 + gate] = const(np.full((256, 4), 64 * (gate == swept)), like=i8(scale=2**-6))
        inputs[12 + gate] = const(np.arange(256) if gate == swept else np.full(256, 32767), like=i32(scale=2**-12))
    main = lstm(cell, inputs=inputs).subgraphs[0]
    (states,) = check(model_of(replace(main, outputs=(main.operators[0].inputs[19],))))
    assert np.unique(states).size > 5000


def test_integer_normalisation_of_equal_sums():
    inputs = lstm_inputs(Cell("integer", norms=True, cells=4))
    check(lstm(Cell("integer"), inputs=inputs), [np.full((2, 3), inputs[0].zero_point)], runs=2)


def narrow_lstm(cell, **options):
    parts = [
        i8(0, scale=(0.0003, 0.02, 0.015)[k % 3] * (1 + k / 10), zero_point=k * 3 - 11 if k % 3 else 0)
        for k in range(12)
    ]
    return lstm(cell, intermediates=parts, **options)


@pytest.mark.parametrize(("cells", "clips"), [(4, (0.0, 0.0)), (33, (0.6, 0.5)), (8, (3.0, 0.0))])
def test_8x8_8(cells, clips):
    cell = Cell("integer", cifg=True, norms=True, units=3, cell_scale=2**-15, cells=cells)
    check(narrow_lstm(cell, cell_clip=clips[0], proj_clip=clips[1]), runs=20)


def basic_lstm(quantised, batch=3, features=5, cells=7, state=variable, cell_scale=2**-11, weight_scale=0.021):
    data, cell, sums = (f32(),) * 3
    matrix, bias = f32(span=(-0.5, 0.5)), f32()
    if quantised:
        data, cell, sums = u8(scale=1 / 128, zero_point=128), i16(scale=cell_scale), i16(scale=2**-12)
        matrix, bias = u8(scale=weight_scale, zero_point=117), i32(scale=weight_scale / 128, span=(-9000, 9000))
    inputs = [
        data.with_shape((batch, features)),
        state(data.with_shape((batch, cells))),
        weights(matrix.with_shape((4 * cells, features + cells))),
        weights(bias.with_shape((4 * cells,))),
        state(cell.with_shape((batch, cells))),
    ]
    return single_op("LSTM", inputs, [data, cell, data, sums], kernel_type="BASIC", fused_activation_function="TANH")


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (16, 9, 64)])
def test_basic_kernel(quantised, shape):
    check(basic_lstm(quantised, *shape, state=lambda tensor: tensor), runs=2)


@pytest.mark.parametrize("weight_scale", [2**-7, 0.003, 0.0004])
def test_basic_kernel_rounds_ties_of_its_sums_as_litert_does(weight_scale):
    check(basic_lstm(True, 8, 32, 32, state=lambda tensor: tensor, weight_scale=weight_scale))


def test_basic_kernel_keeps_variable_states():
    check(basic_lstm(False), runs=3)


def bidirectional_inputs(forward, backward, auxiliary, time_major, steps=3):
    """`auxiliary` is None, "weighted" for an input to both directions, or "backward" for that direction's own."""
    features, extra = 3, 3 if auxiliary == "backward" else 4
    return [
        forward.sequence(features, steps, time_major),
        *forward.lstm_weights(features),
        *backward.lstm_weights(features),
        *forward.lstm_states(),
        *backward.lstm_states(),
        forward.sequence(extra, steps, time_major) if auxiliary else None,
        *forward.input_weights(extra, auxiliary == "weighted"),
        *backward.input_weights(extra, auxiliary == "weighted"),
    ]


def bidirectional(inputs, outputs=None, merge_outputs=False, **options):
    outputs = outputs or [f32()] * (1 if merge_outputs else 2)
    return single_op(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        inputs,
        outputs,
        fused_activation_function="TANH",
        merge_outputs=merge_outputs,
        **options,
    )


@pytest.mark.parametrize(
    ("kind", "auxiliary", "time_major", "merged"),
    [
        ("float", None, True, False),
        ("float", None, True, True),
        ("float", "weighted", False, False),
        ("float", "weighted", True, True),
        ("float", "backward", False, False),
        ("int8", "weighted", True, True),
        ("int8", None, False, False),
    ],
)
def test_bidirectional(kind, auxiliary, time_major, merged):
    forward = Cell(kind, peepholes=True, units=3)
    inputs = bidirectional_inputs(forward, replace(forward, peepholes=False), auxiliary, time_major)
    check(bidirectional(inputs, time_major=time_major, merge_outputs=merged, cell_clip=0.9), runs=2)


def test_merged_batch_major_outputs():
    """LiteRT reads past its states here, so its time-major result stands in."""
    time_first, batch_first = (
        bidirectional(
            bidirectional_inputs(cell := Cell(cifg=True), cell, None, major), time_major=major, merge_outputs=True
        )
        for major in (True, False)
    )
    check(batch_first, expected=lambda x: run_litert(time_first, [x.swapaxes(0, 1).copy()])[0].swapaxes(0, 1))


def test_bidirectional_normalisation():
    forward = Cell(norms=True)
    inputs = bidirectional_inputs(forward, forward, None, True) + forward.norm_weights() + forward.norm_weights()
    ahead = lstm(forward, inputs=inputs[:18] + inputs[35:37] + inputs[48:52], time_major=True)
    behind = lstm(forward, inputs=inputs[:1] + inputs[18:35] + inputs[37:39] + inputs[52:], time_major=True)

    def expected(x):
        return [run_litert(ahead, [x])[0], run_litert(behind, [x[::-1].copy()])[0][::-1]]

    check(bidirectional(inputs, time_major=True), expected=expected)


@pytest.mark.parametrize("kind", ["float", "integer"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_explicit_states_carry_on_as_variable_ones_do(kind, backend):
    cell = Cell(kind, peepholes=True, units=3)
    inputs = lstm_inputs(cell, steps=2)
    states = [replace(state, is_variable=False) for state in inputs[18:20]]
    explicit = lstm(cell, inputs=inputs[:18] + states, outputs=[cell.output(), *states], time_major=True)
    stateful = lstm(cell, inputs=inputs, time_major=True)
    (x,) = random_inputs(stateful, np.random.default_rng(0))
    expected = check(stateful, [x], runs=3)[0]
    network = nnkiln.compile(explicit, backend=backend, strict=backend != "reference")
    values = [np.full(state.shape, state.zero_point, state.dtype.numpy) for state in states]
    for _ in range(3):
        output, *values = network.run(x, *values)
    assert_matches(output, expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_input(steps, batch):
    check(lstm(Cell(batch=batch, norms=True), steps, time_major=True), expected=np.empty((steps, batch, 5)))


@pytest.mark.parametrize(
    ("kind", "position", "replacement", "message"),
    [
        ("float", 1, None, "only some of its input gate's"),
        ("float", 2, None, "input 2 is missing"),
        ("float", 3, weights(f32(5, 4)), r"must have the shape \[5, 3\]"),
        ("float", 4, weights(f32(5)), "must have rank 2"),
        ("float", 6, weights(i8(5, 5, scale=1)), "must be float32"),
        ("float", 10, weights(f32(5)), "only some of its peepholes"),
        ("float", 17, weights(f32(5)), "bias but no projection"),
        ("float", 18, variable(f32(3, 5)), "must hold 2 row"),
        ("float", 21, weights(f32(5)), "only some of its layer normalisation"),
        ("int8", 2, weights(i8(5, 3, scale=[1, 2, 3, 4, 5])), "one positive scale"),
        ("integer", 0, i16(2, 3, scale=1), "must be float32 or int8 or uint8"),
        ("integer", 13, const([0.0] * 5), "must be int32"),
        ("integer", 19, variable(i16(2, 5, scale=0.001)), "a power of two"),
        ("integer", 19, variable(i16(2, 5, scale=2**-8)), "a power of two"),
    ],
)
def test_wrong_tensors_are_refused(kind, position, replacement, message):
    check_refused(lstm(Cell(kind), inputs=changed(lstm_inputs(Cell(kind)), position, replacement)), message)


def test_wrong_options_are_refused():
    check_refused(lstm(Cell(), cell_clip=-1.0), "negative")
    check_refused(lstm(Cell(), inputs=lstm_inputs(Cell())[:22]), "20 or 24")
    check_refused(lstm(Cell(), outputs=[f32(), f32()]), "output")
    check_refused(lstm(Cell("integer"), intermediates=[]), "5 or 12 intermediates")
    check_refused(lstm(Cell("integer"), intermediates=[i8(0)] * 5), "positive scale")
    check_refused(lstm(Cell("integer", peepholes=True, units=6)), "more outputs than")
    check_refused(narrow_lstm(Cell("integer", cell_scale=2**-15)), "no input gate")
    check_refused(basic_lstm(True, cell_scale=2**-12), r"2\^-11")


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.cases(["mnist_lstm_f32", "mnist_lstm_int8"]))
def test_real_models(name):
    check(nnkiln.load(corpus.path(name)), runs=2)
