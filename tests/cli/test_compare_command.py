import math
from dataclasses import replace

import numpy as np
import pytest
from support import corpus, f32, i8, i32, model_of, string
from support.dense import WIDTH, dense_stack
from support.flow import accumulator, floats, graph

import nnkiln
from nnkiln.compiler.passes import fusion
from nnkiln.ops import definition_of
from nnkiln.ops.registry import redefine
from nnkiln.tools.compare.differences import difference


def saved(model, name="other.tflite"):
    nnkiln.save(model, name)
    return name


def errors(result, kind):
    return [layer[kind]["relative"] for layer in result["layers"]]


@pytest.mark.parametrize("against", ["cpu", "reference", "litert-reference"])
@pytest.mark.parametrize("quantized", [False, True])
def test_one_changed_weight_is_traced_to_its_layer(command, quantized, against):
    other = saved(dense_stack(10, quantized, changed=5))
    result = command("compare", dense_stack(10, quantized), other, "--against", against, "--json").json
    rounding = 0 if quantized or against == "cpu" else 1e-5
    assert (result["first_different"]["index"], result["first_different"]["op"]) == (5, "FULLY_CONNECTED")
    assert [error > rounding for error in errors(result, "own")] == [layer == 5 for layer in range(10)]
    assert [error > rounding for error in errors(result, "accumulated")] == [layer >= 5 for layer in range(10)]


def test_it_fails_only_past_the_tolerance(command):
    arguments = "compare", dense_stack(10), saved(dense_stack(10, changed=5)), "--backend", "reference"
    assert "first layer that differs: FULLY_CONNECTED (operator 5)" in command(*arguments).out
    worst = max(errors(command(*arguments, "--json").json, "accumulated"))
    command(*arguments, "--tolerance", worst)
    command(*arguments, "--tolerance", 0.99 * worst, status=1)
    assert "FULLY_CONNECTED (operator 5) is the first" in command(*arguments, "--tolerance", 0, status=1).err
    command(*arguments, "--tolerance", "nan", status=2)


@pytest.mark.parametrize("against", ["reference", "opencl", "litert-reference"])
def test_a_quantised_model_is_the_same_everywhere(command, against):
    text = command("compare", dense_stack(2, quantized=True), "--against", against, "--tolerance", 0).out
    assert text.endswith(": identical\nno layer differs\n")


def test_rounding_is_no_difference(command):
    result = command("compare", dense_stack(3), "--against", "litert", "--json").json
    assert result["first_different"] is None and max(errors(result, "accumulated")) < 1e-5


def test_a_faulty_operator_is_named(command):
    right = definition_of("TANH")
    model = model_of(graph([f32(8)], lambda b, x: b.apply("ABS", b.apply("TANH", b.apply("NEG", x)))))
    redefine(replace(right, reference=lambda node, x: np.tanh(x) * np.float32(1.01)))
    try:
        result = command("compare", model, "--backend", "reference", "--against", "litert-reference", "--json").json
    finally:
        redefine(right)
    assert result["first_different"]["op"] == "TANH"
    assert errors(result, "own") == pytest.approx([0, 0.01 / 1.01, 0], abs=1e-5)


def test_a_fault_that_only_fusion_has_shows_in_the_outputs(command, monkeypatch):
    inline = fusion._inline

    def faulty(writer, reader, *rest):
        fused = inline(writer, reader, *rest)
        return replace(fused, value=fused.value + 1.0) if fused and writer.origins and reader.origins else fused

    monkeypatch.setattr(fusion, "_inline", faulty)
    model = model_of(graph([f32(8)], lambda b, x: b.apply("ABS", b.apply("NEG", x))))
    outcome = command("compare", model, "--tolerance", 0.01, status=1)
    assert "no layer differs, but the outputs do" in outcome.out and "the output 'abs_2'" in outcome.err


@pytest.mark.parametrize("float_ends", [False, True])
@pytest.mark.parametrize("float_first", [False, True])
def test_a_float_model_against_its_quantised_twin(command, float_ends, float_first):
    models = [dense_stack(6, quantized=True, float_ends=float_ends), dense_stack(6)]
    first, second = reversed(models) if float_first else models
    np.save("x.npy", np.linspace(-1, 1, WIDTH, dtype=np.float32)[None])
    result = command("compare", first, saved(second), "x.npy", "--backend", "reference", "--json").json
    twins = [(layer, layer + float_ends)[:: 1 if float_first else -1] for layer in range(6)]
    assert [(layer["index"], layer["twin_index"]) for layer in result["layers"]] == twins
    # Rounding moves a result by half a step, and the weights' by at most 64 × sum(|x|) / 254 < 2.5 steps.
    assert max(layer["own"]["steps"] for layer in result["layers"]) < 3
    assert 0 < errors(result, "own")[-1] < errors(result, "accumulated")[-1]


def test_branches_in_another_order_find_their_twins(command):
    def branches(order):
        def build(b, x):
            sides = {factor: b.apply("MUL", x, floats(b, factor)) for factor in order}
            return b.apply("SUB", sides[2], sides[3])

        return model_of(graph([f32(8)], build))

    result = command("compare", branches([2, 3]), saved(branches([3, 2])), "--backend", "reference", "--json").json
    assert ([layer["twin_index"] for layer in result["layers"]], result["first_different"]) == ([1, 0, 2], None)


def test_state_and_signatures(command):
    for key in ("add", "scaled"):
        result = command("compare", accumulator(), "--signature", key, "--against", "litert-reference", "--json").json
        assert [layer["op"] for layer in result["layers"]] == ["READ_VARIABLE", "ADD" if key == "add" else "MUL"]
        assert errors(result, "accumulated") == [0, 0]


def test_shapes_that_follow_from_data(command):
    model = model_of(graph([i32(5)], lambda b, x: b.apply("NEG", b.apply_many("UNIQUE", [x], [i32(), i32()])[0])))
    np.save("x.npy", np.array([4, 4, 2, 4, 9], np.int32))
    result = command("compare", model, "x.npy", "--tolerance", 0, "--json").json
    assert [layer["shape"] for layer in result["layers"]] == [[3], [5], [3]]
    assert not any("fell back" in note for note in result["notes"])


def test_every_tensor_is_saved_and_names_stay_text(command):
    model = dense_stack(4, names={0: "../up", 1: "<script>", 2: "\x1b[2J[red]"})
    text = command("compare", model, "--backend", "reference", "--save", "all.npz").out
    assert "<script>" in text and "\\x1b[2J[red]" in text and "\x1b" not in text
    tensors = np.load("all.npz")
    assert len(tensors) == 2 * len(model.subgraphs[0].tensors)
    np.testing.assert_allclose(
        tensors["first/<script>"], (tensors["first/#2"] @ tensors["second/constant_3"].T).clip(-1, 1), atol=1e-6
    )


def test_models_that_do_not_fit_are_refused(command):
    narrow = saved(model_of(graph([f32(3)], lambda b, x: b.apply("NEG", x))))
    assert "one takes 'x' (float32[1, 16]), and the other" in command("compare", dense_stack(1), narrow, status=1).err
    two = saved(model_of(graph([f32(16), f32(16)], lambda b, x, y: b.apply("ADD", x, y))))
    assert "input(s), and the other" in command("compare", dense_stack(1), two, status=1).err
    assert "must be .npz" in command("compare", dense_stack(1), "--save", "t.npy", status=2).err


@pytest.mark.parametrize(
    ("first", "second", "tensor", "relative", "steps"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], f32(), 0.5, None),
        ([np.nan, 1], [1, 1], f32(), math.inf, None),
        ([1, 2], [1, 2, 3], f32(), math.inf, None),
        ([0, 0], [0, 0], f32(), 0, None),
        ([], [], f32(), 0, None),
        ([-128, 0], [127, 0], i8(scale=0.5), 255 / 128, 255),
        ([b"a"], [b"b"], string(), math.inf, None),
    ],
)
def test_differences(first, second, tensor, relative, steps):
    found = difference(np.array(first, tensor.dtype.numpy), tensor, np.array(second, tensor.dtype.numpy), tensor)
    assert (found.relative, found.steps) == (relative, steps)


@pytest.mark.slow
@corpus.needs_corpus
def test_a_converters_twins_are_matched(command):
    twins, picture = map(corpus.path, ("tiny_ic_f32", "tiny_ic_int8")), corpus.shared("models/inputs/hopper.jpg")
    result = command("compare", *twins, picture, "--backend", "reference", "--json").json
    assert len(result["layers"]) == 16 and max(errors(result, "own")) < 0.03
