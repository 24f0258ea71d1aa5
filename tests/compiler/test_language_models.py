"""What the compiler makes of a decoder: layers compiled once, prompts of any length, one copy of the weights."""

from dataclasses import replace

import numpy as np
import pytest
from support.decoders import Decoder
from support.guard import guarded

import nnkiln
from nnkiln.backends.cpu import codegen
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.compiler.ir.kernels import Layer
from nnkiln.compiler.lowering import regions
from nnkiln.compiler.schedule.attention import Attention
from nnkiln.graph import DType, Model
from nnkiln.runtime import engine_of

DEEP = Decoder(layers=5, width=64, head=16, prefills=(7,), weights=DType.INT4, block=32)
VARIANTS = {
    "plain": DEEP,
    "biases and more norms": replace(DEEP, qwen=True, layout="older", block=0, mask="bool"),
    "windows": replace(DEEP, layers=7, window=3, layout="transposed", weights=DType.INT2),
    "an input for each layer": replace(DEEP, per_layer=True, mask=None),
}


def arrays_for(shape, key, ids, start):
    rng, arrays = np.random.default_rng(0), shape.inputs(key, ids, start)
    if shape.per_layer:
        arrays["per_layer_embeddings"] = np.zeros((1, arrays["tokens"].size, shape.layers, shape.width), "f4")
    filled = (name for name in arrays if name.startswith(("kv", "per")))
    return arrays | {name: rng.normal(size=arrays[name].shape).astype("f4") for name in filled}


def first_rows(arrays, count):
    parts = {"tokens": np.s_[:, :count], "input_pos": np.s_[:count], "mask": np.s_[:, :, :count]}
    return {name: array[parts.get(name, ...)].copy() for name, array in arrays.items()}


@pytest.mark.parametrize("variant", ["plain", "biases and more norms", "windows"])
@pytest.mark.parametrize("key", ["decode", "prefill_7"])
def test_a_repeated_layer_is_compiled_once_with_the_same_results(variant, key, builds, monkeypatch):
    shape = VARIANTS[variant]
    model, arrays = shape.model(), arrays_for(shape, key, range(9, 10 if key == "decode" else 16), 20)
    network = nnkiln.compile(model, signature=key, strict=True)
    layers = [step for step in builds[-1].steps if isinstance(step, Layer)]
    assert len(layers) >= shape.layers - 2 and len({layer.template for layer in layers}) == 1
    assert len(builds[-1].updates) == 2 * shape.layers
    monkeypatch.setattr(regions, "find_repeats", lambda *_: None)
    expected = nnkiln.compile(model, signature=key).run(**arrays)
    given = {name: guarded(array) for name, array in arrays.items()}
    out = [given.get(info.name, np.empty(info.shape, "f4")) for info in network.outputs]
    for actual, wanted in zip(network.run(**given, out=out), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_layers_that_differ_in_a_number_are_not_taken_for_each_other(builds):
    model = DEEP.model()
    graph = model.subgraphs[1]
    at = [n for n, operator in enumerate(graph.operators) if operator.name == "SOFTMAX"][2]
    operators = (*graph.operators[:at], replace(graph.operators[at], options={"beta": 0.0}), *graph.operators[at + 1 :])
    changed = Model((model.subgraphs[0], replace(graph, operators=operators), *model.subgraphs[2:]), model.signatures)
    arrays = arrays_for(DEEP, "decode", [3], 30)
    compiled, reference, original = (
        nnkiln.compile(each, backend, signature="decode").run(**arrays)[-1]
        for each, backend in ((changed, "cpu"), (changed, "reference"), (model, "reference"))
    )
    assert np.abs(compiled - reference).max() < 0.1 * np.abs(original - reference).max()


def test_a_profile_names_each_layer_s_own_operators():
    network = nnkiln.compile(model := DEEP.model(), signature="decode")
    (region,) = engine_of(network).prepare().steps
    named = {index for kernel in region.executable.image.kernels for graph, index, _ in kernel.operators if graph == 1}
    assert named >= {
        n for n, op in enumerate(model.subgraphs[1].operators) if op.name in ("FULLY_CONNECTED", "SOFTMAX")
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_attention_is_fused_and_skips(variant, builds):
    shape = replace(VARIANTS[variant], layers=2, weights=DType.FLOAT32)
    for key, count in (("decode", 2), ("prefill_7", 1)):  # a prefill's last layer only fills its caches
        nnkiln.compile(shape.model(), signature=key)
        schedules = [
            getattr(kernel, "schedule", None) for kernel in codegen.prepare(builds[-1], chosen_isa()).kernels()
        ]
        assert [not each.shown[0].is_number for each in schedules if isinstance(each, Attention)] == [True] * count


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("shape", [replace(DEEP, layers=2, weights=DType.FLOAT32, mask="bool", window=3), DEEP])
def test_a_prefill_takes_fewer_tokens(shape, backend, builds):
    network = nnkiln.compile(shape.model(), backend, signature="prefill_7")
    arrays = arrays_for(shape, "prefill_7", range(1, 8), 10)
    whole = network.run(**arrays)
    tolerance = 1e-4 if shape.weights is DType.FLOAT32 else 0.05  # a last bit may move a quantised row by a step
    builds.clear()
    for count in (5, 2, 6):
        for info, actual, wanted in zip(network.outputs, network.run(**first_rows(arrays, count)), whole, strict=True):
            axis = 2 if "_k_" in info.name else 3
            (written, rest), old = np.split(actual, [10 + count], axis), np.split(arrays[info.name], [10 + count], axis)
            np.testing.assert_allclose(written, np.split(wanted, [10 + count], axis)[0], 0, tolerance)
            np.testing.assert_array_equal(rest, old[1])
    assert len(builds) == (backend == "cpu")


def test_signatures_and_lengths_share_one_copy_of_the_weights():
    shape = replace(DEEP, width=128, inner=256, layers=1)
    prefill = nnkiln.compile(shape.model(), signature="prefill_7")
    arrays = list(first_rows(shape.inputs("prefill_7", range(7)), 3).values())
    engine = engine_of(prefill)
    stages = (
        engine.prepare(),
        engine.prepare([array.shape for array in arrays]),
        engine_of(prefill.signature("decode")).prepare(),
    )
    exact, general, decode = (
        {
            array.ctypes.data
            for array in stage.steps[0].executable.image.constants
            if array.dtype == np.uint32 and array.nbytes >= 4096
        }
        for stage in stages
    )
    assert exact == general and exact < decode
