"""Each scheme gives a model that follows TFLite's specification, that LiteRT runs, and that keeps what the file had."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support import boolean, f32, i32, model_of, run_litert, variable
from support.floats import SAME, dense, error_of, layer, normal, quietly, samples_for, signed, small_cnn, types_of
from support.flow import accumulator, counted_loop, floats, ints
from support.oracle import invoke, litert_interpreter

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph import DType

CNN = small_cnn(metadata={"author": b"us"}, files={"labels.txt": b"a\nb"}, description="small")
SAMPLES, UNSEEN = samples_for(CNN), samples_for(CNN, 10, seed=1)


def assert_litert_agrees(model, inputs, exactly):
    contents = serialize(model)
    ours = nnkiln.compile(contents, "reference").run(*inputs)
    for y, x in zip(ours, run_litert(contents, inputs), strict=True):
        np.testing.assert_allclose(y, x, rtol=0, atol=0 if exactly else 0.02 * np.abs(x).max())
    for resolver in ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):  # they round in other ways
        for y, x in zip(ours, run_litert(contents, inputs, resolver), strict=True):
            assert np.linalg.norm(np.ravel(x) - np.ravel(y).astype(float)) < 0.05 * np.linalg.norm(np.ravel(y))


@pytest.mark.parametrize(
    ("scheme", "weights", "outputs", "greatest"),
    [
        ("int8", "int8", "int8", 0.03),
        ("int16x8", "int8", "int16", 0.005),
        ("dynamic", "int8", "float32", 0.02),
        ("int4", "int4", "float32", 0.15),
        ("float16", "float32", "float32", 0.001),
    ],
)
def test_a_scheme(scheme, weights, outputs, greatest):
    is_static = outputs != "float32"
    result = nnkiln.quantize(CNN, iter(SAMPLES) if is_static else None, scheme, threads=1)
    assert (types_of(result, "FULLY_CONNECTED", 1)[-1], types_of(result, "FULLY_CONNECTED")[-1]) == (weights, outputs)
    assert 0 < error_of(result, CNN, UNSEEN) < greatest
    assert_litert_agrees(result, UNSEEN[0], exactly=is_static)
    saved = nnkiln.load(serialize(result))
    assert (saved.description, saved.metadata["author"], saved.files["labels.txt"]) == ("small", b"us", b"a\nb")
    (output,) = nnkiln.compile(saved, "reference", signature="serve").outputs
    assert (output.name, output.dtype) == ("y0", np.float32)
    assert len({tensor.name for tensor in saved.subgraphs[0].tensors}) == len(saved.subgraphs[0].tensors)
    assert scheme != "float16" or set(types_of(result, "DEQUANTIZE", 0)) == {"float16"}


def test_int8_follows_the_specification():
    (main,) = quietly(CNN, SAMPLES).subgraphs
    assert [op.name for op in main.operators if "QUANTIZE" in op.name] == ["QUANTIZE", "DEQUANTIZE"]
    for op in (op for op in main.operators if op.name.endswith(("CONV_2D", "CONNECTED"))):
        x, weights, bias = (main.tensors[number] for number in op.inputs)
        form = weights.quantization
        assert (form.axis, form.scales.size) == (3 * (op.name[0] == "D"), bias.size)
        assert weights.value.min() >= -127
        assert not (form.zero_points.any() or bias.quantization.zero_points.any())
        assert bias.dtype is DType.INT32
        np.testing.assert_array_equal(bias.quantization.scales, np.float32(x.scale) * form.scales)


@pytest.mark.parametrize(("scheme", "io"), [("int8", "int8"), ("int8", "uint8"), ("int16x8", "int16")])
def test_integer_inputs_and_outputs(scheme, io):
    result = quietly(CNN, SAMPLES, scheme, io=io)
    assert not any(tensor.dtype.is_float for tensor in result.subgraphs[0].tensors)
    net = nnkiln.compile(result, "reference", signature="serve")
    (given,), (taken,), limits = net.inputs, net.outputs, np.iinfo(io)
    x = np.clip(
        np.rint(UNSEEN[0][0] / given.quantization.scale) + given.quantization.zero_point, limits.min, limits.max
    )
    y = (net.run(x0=x.astype(io))[0].astype(float) - taken.quantization.zero_point) * taken.quantization.scale
    (expected,) = nnkiln.compile(CNN, "reference").run(*UNSEEN[0])
    np.testing.assert_allclose(y, expected, atol=0.05 * np.abs(expected).max())
    assert_litert_agrees(result, [x.astype(io)], exactly=True)


def many_operators(b, x):
    half = {"padding": "VALID", "stride_h": 2, "stride_w": 2, "filter_height": 2, "filter_width": 2}
    pads, up = ints(b, [[0, 0], [1, 1], [1, 1], [0, 0]]), floats(b, normal(3, 2, 2, 4))
    parts = b.apply_many("SPLIT", [ints(b, 3), x], [f32(), f32()], num_splits=2)
    rows = b.apply("RESHAPE", x, ints(b, [1, 9, 16]))
    return [
        *(b.apply(name, x) for name in ("ABS", "GELU", "LOGISTIC", "TANH", "RELU6")),
        b.apply("SOFTMAX", x, beta=1.0),
        b.apply("LEAKY_RELU", x, alpha=0.2),
        b.apply("PRELU", x, floats(b, normal(4))),
        b.apply("SUB", b.apply("MUL", x, floats(b, normal(4))), floats(b, 3)),
        b.apply("MAXIMUM", x, floats(b, 0.5)),
        *(b.apply(name, x, ints(b, [1, 2])) for name in ("SUM", "MEAN", "REDUCE_MAX")),
        b.apply("MAX_POOL_2D", b.apply("PADV2", x, pads, floats(b, -np.inf)), **half),
        b.apply("AVERAGE_POOL_2D", b.apply("MIRROR_PAD", x, pads, mode="REFLECT"), **half),
        b.apply("CONCATENATION", b.apply("LOGISTIC", parts[0]), parts[1], axis=3),
        b.apply("RESIZE_NEAREST_NEIGHBOR", b.apply("TRANSPOSE", x, ints(b, [0, 2, 1, 3])), ints(b, [9, 9])),
        b.apply("BATCH_MATMUL", rows, rows, adj_y=True),
        b.apply("BATCH_MATMUL", rows, floats(b, normal(16, 40))),
        b.apply("TRANSPOSE_CONV", ints(b, [1, 12, 12, 3]), up, x, like=f32(), **SAME | {"stride_h": 2, "stride_w": 2}),
        layer(b, "CONV_2D", x, normal(32, 3, 3, 2), **SAME, dilation_h_factor=2, dilation_w_factor=1),
        b.apply("CONV_2D", x, floats(b, normal(8, 3, 3, 4)), floats(b, np.zeros(8)), **SAME),
    ]


@pytest.mark.parametrize("scheme", ["int8", "int16x8", "dynamic"])
def test_many_operators(scheme):
    model = signed([f32(1, 6, 6, 4)], many_operators)
    samples = samples_for(model, 30)
    result = quietly(model, samples, scheme, uniform=True)
    assert error_of(result, model, samples[:5]) < 0.05
    assert_litert_agrees(result, samples[0], exactly=scheme != "dynamic")
    left = {op.name for op in result.subgraphs[0].operators if "float32" in types_of(result, op.name)}
    assert scheme == "dynamic" or left == {"DEQUANTIZE"}


def test_what_cannot_be_quantised_stays_float_and_is_listed(tmp_path):
    model = signed([f32(1, 32)], lambda b, x: dense(b, b.apply("SIN", dense(b, x, 32)), 8))
    with pytest.warns(nnkiln.QuantizationWarning, match="stay float: 1 SIN"):
        result = nnkiln.quantize(model, samples_for(model), report=tmp_path / "report.json", threads=1)
    assert (types_of(result, "SIN"), types_of(result, "FULLY_CONNECTED")) == (["float32"], ["int8"] * 2)
    layers = json.loads((tmp_path / "report.json").read_text())["layers"]
    assert [(x["operator"], x["precision"]) for x in layers if x["reason"]] == [("SIN", "float32")]


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_attention_keeps_a_mask_that_the_samples_never_used(scheme):
    def build(b, ids, shown):
        x = b.apply("EMBEDDING_LOOKUP", ids, floats(b, normal(8, 32)), like=f32())
        scores = b.apply("MUL", b.apply("BATCH_MATMUL", dense(b, x, 32), x, adj_y=True), floats(b, 0.1))
        mask = b.apply("SELECT_V2", shown, floats(b, 0), floats(b, np.finfo(np.float32).min), like=f32())
        return b.apply("BATCH_MATMUL", b.apply("SOFTMAX", b.apply("ADD", scores, mask), beta=1.0), x)

    model, random = signed([i32(6), boolean(6)], build), np.random.default_rng(0)
    samples = [
        {"x0": np.resize(random.integers(0, 8, 1 + at % 6, np.int32), 6), "x1": np.ones(6, bool)} for at in range(99)
    ]
    result, masked = quietly(model, samples, scheme), (np.arange(6, dtype=np.int32), np.arange(6) < 2)
    assert types_of(result, "EMBEDDING_LOOKUP", 1) == [scheme]
    assert error_of(result, model, [masked]) < (0.04 if scheme == "int8" else 0.15)
    assert_litert_agrees(result, masked, exactly=False)


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_an_lstm_keeps_its_state(scheme):
    def build(b, x):
        matrices = [floats(b, normal(16, 16, seed=seed) / 4) for seed in range(8)]
        biases = [floats(b, normal(16, seed=seed) / 4) for seed in range(4)]
        states = [b.add(variable(f32(1, 16))) for _ in range(2)]
        inputs = [*matrices, None, None, None, *biases, None, None, *states, None, None, None, None]
        return b.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *inputs, fused_activation_function="TANH", time_major=False)

    model = signed([f32(1, 2, 16)], build)
    samples = samples_for(model)
    result = quietly(model, samples, scheme)
    assert types_of(result, "UNIDIRECTIONAL_SEQUENCE_LSTM") == ["int8" if scheme == "int8" else "float32"]
    assert error_of(result, model, samples[:8]) < 0.05
    net, interpreter = nnkiln.compile(result, "reference"), litert_interpreter(serialize(result))
    first, second = ((net.run(*samples[0])[0], invoke(interpreter, samples[0])[0]) for _ in range(2))
    np.testing.assert_allclose(*second, rtol=0, atol=0 if scheme == "int8" else 1e-5)
    assert np.abs(first[0] - second[0]).max() > 0.05


def test_signatures_have_samples_of_their_own_and_share_their_variables():
    random = np.random.default_rng(0)
    steps = [(sign * random.uniform(1, 2, 2)).astype(np.float32) for sign in [1, -1] * 25]
    result = quietly(accumulator(), {"add": steps})
    assert (types_of(result, "ADD"), types_of(result, "MUL")) == (["int8"], ["float32"])
    add = nnkiln.compile(result, "reference", signature="add")
    add.run(x=np.float32([1, 1]))
    np.testing.assert_allclose(add.signature("scaled").run(by=np.float32([1, 2]))[0], [2, 6], atol=0.1)
    assert types_of(quietly(accumulator(), {"add": steps, "scaled": steps}), "MUL") == ["int8"]


def test_a_loops_body_gets_int8_weights():
    model = counted_loop([f32(1, 32)], lambda b, _, x: [dense(b, x, 32)], count=2)
    result = quietly(model, samples_for(model))
    assert (types_of(result, "FULLY_CONNECTED", 1), types_of(result, "FULLY_CONNECTED")) == (["int8"], ["float32"])
    assert error_of(result, model, samples_for(model, 3)) < 0.03


def test_sizes_that_the_file_leaves_open_stay_so():
    def build(b, x):
        rows = dense(b, x, 16)
        return b.apply("BATCH_MATMUL", b.apply("SOFTMAX", b.apply("BATCH_MATMUL", rows, rows, adj_y=True), beta=0.1), x)

    (main,) = signed([f32(4, 16)], build).subgraphs
    opened = (
        t if t.data is not None else replace(t, shape_signature=(-1, 16 if t.shape[1] == 16 else -1))
        for t in main.tensors
    )
    model = model_of(replace(main, tensors=tuple(opened)))
    result = quietly(model, [normal(3 + at % 5, 16, seed=at) for at in range(50)])
    assert str(nnkiln.compile(result, "reference").inputs[0]) == "float32[any, 16]"
    assert error_of(result, model, [(normal(9, 16),)]) < 0.05


def test_a_float16_model_is_a_start_and_a_quantised_one_is_not():
    result = quietly(quietly(CNN, None, "float16"), SAMPLES)
    assert types_of(result, "DEQUANTIZE", 0) == ["int8"]
    with pytest.raises(nnkiln.ModelError, match="quantised already"):
        nnkiln.quantize(result, SAMPLES)


def test_shared_weights_are_stored_once():
    def unrolled(b, x):
        weights, bias = floats(b, normal(128, 128) / 8), floats(b, normal(128))
        for _ in range(4):
            x = b.apply("FULLY_CONNECTED", x, weights, bias, fused_activation_function="RELU")
        return x

    model = signed([f32(1, 128)], unrolled)
    assert len(serialize(quietly(model, samples_for(model)))) < 3 * 128 * 128  # each layer has its own scales


def test_four_bits_in_layers_of_odd_sizes():
    def build(b, x):
        x = layer(b, "CONV_2D", x, normal(33, 3, 3, 3) / 5, **SAME)
        return dense(b, layer(b, "DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 33) / 3, depth_multiplier=1, **SAME), 9)

    model = signed([f32(1, 5, 5, 3)], build)
    result, unseen = quietly(model, None, "int4", uniform=True), samples_for(model, 3)
    assert types_of(result, "DEQUANTIZE", 0) + types_of(result, "FULLY_CONNECTED", 1) == ["int4"] * 3
    assert error_of(result, model, unseen) < 0.25
    assert_litert_agrees(result, unseen[0], exactly=False)
