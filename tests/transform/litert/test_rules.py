"""Each rule gives a file that LiteRT runs, and that computes what nnkiln's own operator does."""

from dataclasses import replace

import numpy as np
import pytest
from support import (
    const,
    f16,
    f32,
    given,
    i8,
    i16,
    i32,
    i64,
    model_of,
    random_inputs,
    run_litert,
    single_op,
    tensor,
    u8,
    u16,
    variable,
    weights,
)
from support.conversions import check_converted, operator_names
from support.flow import graph
from support.recurrent import Cell, lstm, lstm_inputs

import nnkiln
from nnkiln.formats import converting, serialize
from nnkiln.graph import DType
from nnkiln.transform.litert.gaps import LACKING


@pytest.mark.parametrize(
    "model",
    [
        single_op("INSTANCE_NORM", [f32(2, 3, 5, 7), f32(7), f32(1)], f32(), epsilon=1e-3),
        single_op(
            "INSTANCE_NORM", [f32(2, 3, 9), f32(3), f32(3)], f32(), epsilon=0.1, fused_activation_function="RELU6"
        ),
        single_op("RMS_NORM", [f32(2, 3, 9), weights(f32(9))], f32(), epsilon=1e-3),
        single_op("RMS_NORM", [f32(4), f32(1), f32(4)], f32(), epsilon=1e-3),
        single_op("ROPE", [f32(2, 3, 4, 6), f32(1, 4, 6), f32(1, 4, 6)], f32(), mode="GPT_NEOX"),
        single_op("ROPE", [f32(3, 8), weights(f32(8)), f32(8)], f32(), mode="GPT_J"),
    ],
)
def test_circles_operators(model):
    check_converted(model)


@pytest.mark.parametrize("name", ["INSTANCE_NORM", "RMS_NORM"])
@pytest.mark.parametrize(("make", "step", "zero_point"), [(u8, 0.02, 131), (i16, 1e-4, 0)])
def test_quantised_normalisation(name, make, step, zero_point):
    x, output = make(2, 3, 4, 3, scale=step, zero_point=zero_point), make(scale=1.3 * step, zero_point=zero_point)
    gamma, beta = weights(u8(3, scale=[0.01, 0.02, 0.005], zero_point=[0, 128, 200])), weights(i16(3, scale=3e-5))
    check_converted(single_op(name, [x, gamma, beta], output, epsilon=1e-3), steps=1)  # float32, not float64


def test_an_open_batch_stays_open():
    x = f32(1, 4, 4, 3, shape_signature=(-1, 4, 4, 3))
    model = single_op("INSTANCE_NORM", [x, weights(f32(3)), weights(f32(3), 1)], f32(), epsilon=1e-3)
    check_converted(model, lambda rng: [rng.random((5, 4, 4, 3), np.float32)])


@pytest.mark.parametrize("cache", [f32(1, 6, 3, 4), variable(f32(1, 6, 3, 4))])
@pytest.mark.parametrize("context", [4, 6])
def test_attention(cache, context):
    matrices = [weights(f32(12, 12, span=(-0.5, 0.5)), seed) for seed in range(4)]
    inputs = [f32(1, 1, 12), *matrices, f32(1, 4), f32(1, 4), f32(1, context), cache, cache, i64(1, span=(0, 3))]
    check_converted(single_op("ATTENTION", inputs, f32()), runs=4)


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize(("shape", "time_major"), [((5, 2, 3), True), ((2, 5, 3), False)])
def test_gru(shape, time_major, return_sequences):
    inputs = [f32(*shape), weights(f32(12, 4)), weights(f32(12), 1), weights(f32(12, 3), 2), None, weights(f32(2, 4))]
    check_converted(single_op("GRU", inputs, f32(), time_major=time_major, return_sequences=return_sequences))


@pytest.mark.parametrize("features", [3, 4])
def test_gru_with_the_input_s_matrix_first(features):
    matrices = weights(f32(12, features)), weights(f32(12), 1), weights(f32(12, 4), 2), weights(f32(12), 3)
    check_converted(single_op("GRU", [f32(5, 1, features), *matrices, weights(f32(1, 4))], f32()))


@pytest.mark.parametrize("steps", [0, 1])
def test_the_smallest_gru(steps):
    inputs = [f32(steps, 1, 1), weights(f32(3, 1)), None, weights(f32(3, 1), 1), None, weights(f32(1, 1))]
    check_converted(single_op("GRU", inputs, f32(), return_sequences=True))


def test_the_custom_broadcast_becomes_the_builtin():
    model = single_op("CUSTOM:BroadcastTo", [f32(3, 1), const([2, 3, 4])], f32())
    assert operator_names(check_converted(model)) == ["BROADCAST_TO"]


def passing_state(cell, steps=None, **options):
    """An LSTM as NNAPI has it."""
    inputs = lstm_inputs(cell, steps, options.get("time_major", True))
    states = inputs[18:20] = [replace(state, is_variable=False) for state in inputs[18:20]]
    return lstm(cell, inputs=inputs, outputs=[cell.output(), *states], **options)


@pytest.mark.parametrize(
    "model",
    [
        passing_state(Cell(cifg=True, peepholes=True, constant=False), cell_clip=0.5),
        passing_state(Cell(norms=True, units=3), activation="RELU6", proj_clip=0.4),
        passing_state(Cell(peepholes=True, units=3), 4, time_major=False),
        passing_state(Cell(constant=False), 1, time_major=True),
        passing_state(Cell("integer", norms=True, units=3, peepholes=True, batch=1)),
        passing_state(Cell("integer", cifg=True)),
    ],
)
def test_a_cell_whose_state_is_passed_in_and_out(model):
    check_converted(model, runs=2)


def test_an_integer_cell_starts_from_its_constant_state_in_each_run():
    cell = Cell("integer")
    inputs = lstm_inputs(cell)
    inputs[18:20] = [weights(replace(state, is_variable=False)) for state in inputs[18:20]]
    check_converted(lstm(cell, inputs=inputs), runs=3)


def test_the_length_of_a_sequence_stays_open():
    cell = Cell()
    inputs = [replace(cell.sequence(3, 1), shape_signature=(-1, 2, 3)), *cell.rnn_tensors(3)[:3], f32(2, 5)]
    model = single_op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, f32(), time_major=True, fused_activation_function="TANH")
    check_converted(
        model, lambda rng: [rng.random(s, np.float32) for s in ((rng.integers(2, 9), 2, 3), (2, 5))], runs=3
    )


def test_an_integer_cell_of_an_open_batch_is_named_and_left_as_it_is():
    model = passing_state(Cell("integer", batch=1))
    main = model.subgraphs[0]
    tensors = [
        replace(t, shape_signature=(-1, t.shape[1])) if n in main.inputs else t for n, t in enumerate(main.tensors)
    ]
    model = model_of(replace(main, tensors=tuple(tensors)))
    converted = converting.convert(model)
    assert converted.model is model
    assert "state is left open" in converted.problem


def test_an_integer_cell_with_weights_as_inputs_becomes_a_custom_operator(tmp_path):
    model = passing_state(Cell("integer", units=3, constant=False), cell_clip=0.3, proj_clip=0.2)
    with pytest.warns(nnkiln.ConversionWarning, match="custom operator 'NNAPI_QUANTIZED_LSTM'"):
        nnkiln.save(model, tmp_path / "m.tflite")
    inputs = random_inputs(model, np.random.default_rng(0))
    results = (nnkiln.compile(each, backend="reference").run(*inputs) for each in (model, tmp_path / "m.tflite"))
    np.testing.assert_equal(*results)


WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
LAYERS = {
    "CONV_2D": ((1, 4, 4, 2), (3, 2, 2, 2), 0, WINDOW),
    "DEPTHWISE_CONV_2D": ((1, 4, 4, 3), (1, 2, 2, 3), 3, WINDOW | {"depth_multiplier": 1}),
    "FULLY_CONNECTED": ((2, 9), (3, 9), 0, {}),
    "TRANSPOSE_CONV": ((1, 4, 4, 2), (3, 2, 2, 2), 0, WINDOW),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("x", "weight_type", "bias_type", "steps"),
    [
        (u8(scale=0.02, zero_point=120), DType.UINT4, DType.INT32, 0),  # the weights fit int8, so nothing changes
        (i16(scale=1e-4), DType.UINT4, DType.INT64, 0),
        (u8(scale=0.02, zero_point=120), DType.UINT8, DType.INT32, 1),  # they do not, so it computes in float
        (f32(), DType.UINT8, DType.FLOAT32, 0),
    ],
)
def test_weights_with_a_zero_point_for_each_channel(name, x, weight_type, bias_type, steps):
    shape, filter_shape, axis, options = LAYERS[name]
    top = weight_type.limits[1]
    scales = np.array([0.2, 0.3, 0.25]) / top
    w = weights(tensor(weight_type, *filter_shape, scale=scales, zero_point=[0, top // 2, top], axis=axis))
    inputs = [const([1, 4, 4, 3]), w, x.with_shape(shape)] if name == "TRANSPOSE_CONV" else [x.with_shape(shape), w]
    model = single_op(name, [*inputs, weights(tensor(bias_type, 3))], x, **options)
    assert converting.convert(model).rewritten == {name: 1}
    check_converted(model, steps=steps, xnnpack_steps=1)


INT8_PIECES = [i8(2, 3, scale=0.1, zero_point=3), i8(1, 3, scale=0.25, zero_point=-9)]


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (single_op("CONV_2D", [f32(1, 3, 3, 2), weights(f32(2, 1, 1, 2)), None], f32(), **WINDOW), 0),
        (single_op("CONV_2D", [i8(1, 3, 3, 2, scale=1), weights(i8(2, 1, 1, 2, scale=1))], i8(scale=300), **WINDOW), 0),
        (single_op("FULLY_CONNECTED", [f32(2, 4), f16(3, 4), None], f32()), 0),
        (single_op("FULLY_CONNECTED", [f32(2, 32), weights(tensor(DType.GGML_Q4_0, 3, 32)), None], f32()), 0),
        (single_op("GATHER", [weights(tensor(DType.GGML_Q8_0, 3, 32)), i32(2, span=(0, 2))], f32()), 0),
        (single_op("CONCATENATION", [f32(2, 3), f32(1, 3)], f32(), fused_activation_function="RELU"), 0),
        (single_op("CONCATENATION", INT8_PIECES, INT8_PIECES[0], axis=0), 1),  # QUANTIZE rounds in fixed point
        (single_op("RESHAPE", [f32(2, 3), const(np.int64([3, -1]))], f32()), 0),
        (single_op("PRELU", [f32(3), f32(2, 3)], f32()), 0),
        (single_op("PRELU", [i8(2, 1, scale=0.1, zero_point=3), weights(i8(3, scale=0.01))], i8(scale=0.1)), 0),
        (single_op("DEQUANTIZE", [u16(5, scale=0.125, zero_point=7)], f32()), 0),
        (single_op("BROADCAST_TO", [f32(1, 3), const([2, 3])], f32()), 0),
    ],
)
def test_other_forms_that_litert_lacks(model, steps):
    assert converting.convert(model).model is not model
    check_converted(model, steps=steps, xnnpack_steps=1)


def example(name, x):
    """A model of the operator on data like `x`, for those that need no more than this."""
    image, axis = x.with_shape((1, 2, 2, 4)), const([3])
    if name in ("ABS", "COS", "ELU", "EXP", "RELU_0_TO_1", "RELU_N1_TO_1", "SIGN", "SIN", "ZEROS_LIKE", "LOG_SOFTMAX"):
        return single_op(name, [image], x)
    if name == "LOCAL_RESPONSE_NORMALIZATION":
        return single_op(name, [image], x, radius=4, bias=1.0, alpha=0.1, beta=0.5)
    if name in ("ADD_N", "SQUARED_DIFFERENCE", "PRELU", "CONCATENATION", "PACK"):
        return single_op(name, [image, image], x, **({"values_count": 2} if name == "PACK" else {}))
    if name.endswith(("EQUAL", "LESS", "GREATER")):
        return single_op(name, [image, image], tensor(DType.BOOL))
    if name in ("REDUCE_MAX", "REDUCE_MIN", "REVERSE_V2", "GATHER"):
        return single_op(name, [image, const([0]) if name == "GATHER" else axis], x)
    if name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"):
        return single_op(name, [image], x, block_size=2)
    if name in ("ARG_MAX", "ARG_MIN"):
        return single_op(name, [image, axis], i32(), output_type=DType.INT32)
    return single_op(name, [given(np.int32(3)), image], [x, x], num_splits=2) if name == "SPLIT" else None


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", sorted({dtype for _, dtype in LACKING}, key=str), ids=str)
def test_types_that_litert_lacks_go_through_float32_or_are_named(dtype):
    x = tensor(dtype, scale=2.0 ** (3 - dtype.bits) if dtype.is_integer and dtype.bits <= 16 else None)
    models = [example(name, x) for name, lacking in sorted(LACKING, key=str) if lacking is dtype]
    for model in filter(None, models):
        with pytest.raises((RuntimeError, ValueError)):
            run_litert(model, random_inputs(model, np.random.default_rng(0)), "AUTO")
        if dtype.bits > 16:
            assert converting.convert(model).lacking == (f"{operator_names(model)[0]} on {dtype}",)
        else:
            check_converted(model, steps=1 if dtype.bits == 8 else 4, atol=1e-3)  # nnkiln's 16-bit tables interpolate


@pytest.mark.parametrize("dtype", [DType.INT2, DType.FLOAT8_E4M3FN])
def test_types_that_circle_lacks_widen(dtype):
    table = const([[1, -2], [0, -1]], tensor(dtype, scale=0.5 if dtype.is_integer else None))
    model = model_of(
        graph([f32(2, 2)], lambda b, x: b.apply("ADD", x, b.apply("DEQUANTIZE", b.add(table), like=f32())))
    )
    contents, x = serialize(converting.convert(model, "circle").model, "circle"), np.ones((2, 2), np.float32)
    np.testing.assert_equal(*(nnkiln.compile(each, backend="reference").run(x) for each in (model, contents)))


def test_an_operator_on_stored_codes_is_named_and_not_taken_through_floats():
    model = single_op("NEG", [u8(3, scale=0.5)], u8(scale=0.5))
    assert converting.convert(model).lacking == ("NEG on uint8",)


@pytest.mark.parametrize(
    ("name", "make", "most"),
    [
        ("SPLIT", lambda s: ([const(0), f32(*s)], [f32(), f32()], {"num_splits": 2}), 6),
        ("REDUCE_MAX", lambda s: ([f32(*s), const([1])], f32(), {"keep_dims": True}), 6),
        ("SOFTMAX", lambda s: ([f32(*s)], f32(), {"beta": 1.0}), 6),
        ("PAD", lambda s: ([i32(*s), const([[0, 1]] * len(s))], i32(), {}), 5),
        ("TRANSPOSE", lambda s: ([f32(*s), const(list(range(len(s)))[::-1])], f32(), {}), 8),
        ("SELECT_V2", lambda s: ([tensor(DType.BOOL, *s), f32(*s), f32(2, 1)], f32(), {}), 8),
    ],
)
def test_more_axes_than_litert_takes_are_named(name, make, most):
    forms = (make([2] * rank) for rank in (most, most + 1))
    fitting, excessive = (single_op(name, inputs, outputs, **options) for inputs, outputs, options in forms)
    check_converted(fitting)
    assert converting.convert(excessive).lacking == (f"{name} on more than {most} axes",)
    with pytest.raises(RuntimeError):
        run_litert(excessive, random_inputs(excessive, np.random.default_rng(0)), "AUTO")


def test_a_rewrite_drops_metadata_that_names_tensors_by_index():
    metadata = {"OfflineMemoryAllocation": bytes(12), "author": b"me"}
    rewritten, kept = (single_op("PRELU", [f32(*shape), f32(2, 3)], f32()) for shape in ((3,), (2, 3)))
    assert converting.convert(replace(rewritten, metadata=metadata)).model.metadata == {"author": b"me"}
    assert converting.convert(replace(kept, metadata=metadata)).model.metadata == metadata
