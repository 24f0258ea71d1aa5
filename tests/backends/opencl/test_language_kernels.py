"""Attention, stored matrices and joined launches as a GPU gets them. test_drivers.py runs some under Oclgrind too."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import attention as attending
from support import f32, opencl, stored
from support.attention import arrays_for, attention, window
from support.decoders import Decoder
from support.sizes import general_network

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, codegen
from nnkiln.backends.opencl.image import launches_in
from nnkiln.formats import serialize
from nnkiln.graph import DType, Model
from nnkiln.ops.builder import GraphBuilder

pytestmark = pytest.mark.slow

SMALLEST = {"group_items": 64, "local_bytes": 16384, "compute_units": 1}
LARGE = {"local_bytes": 49152, "compute_units": 64}


def assert_within_limits(image, device):
    for function in image.source.split("__kernel")[1:]:
        arrays = re.findall(r"__local (\w+) \w+\[(\d+)\]", function)
        sizes = [int(count) * {"char": 1, "uchar": 1, "long": 8, "double": 8}.get(kind, 4) for kind, count in arrays]
        assert sum(size + -size % 32 for size in sizes) <= device.local_bytes
    assert all(launch.items <= device.group_items for launch in launches_in(image.commands))


@pytest.fixture
def on_gpu(monkeypatch):
    """Compiles for a GPU with some limits. `images` has what was loaded."""
    images, load = [], OpenClBackend.load
    monkeypatch.setattr(OpenClBackend, "load", lambda self, image: images.append(image) or load(self, image))

    def on_gpu(model, limits, **options):
        opencl.pretend(monkeypatch, partial(opencl.as_gpu, **limits))
        network, device = nnkiln.compile(model, "opencl", strict=True, **options), OpenClBackend().device
        assert_within_limits(images[-1], device)
        return network

    on_gpu.images, on_gpu.names = images, lambda: [kernel.name for kernel in images[-1].kernels]
    return on_gpu


@pytest.mark.parametrize(
    ("sizes", "layout", "limits", "name"),
    [
        ((2, 3, 200, 8, 12), (0, 1), LARGE, "attention_1x1_by_3x64_split3"),
        ((1, 1, 133, 6, 5), (1, 0), SMALLEST, "attention_1x1_by_1x32_split2"),
        ((1, 37, 141, 10, 18), (1, 1), {"compute_units": 1}, "attention_4x4_by_8x16"),
        ((1, 10, 130, 4, 4), (0, 0), SMALLEST, "attention_1x2_by_4x16"),
    ],
)
def test_checked_attention(sizes, layout, limits, name, on_gpu):
    model, (rows, places) = attention(*sizes, layout=layout), sizes[1:3]
    network = on_gpu(model, limits)
    assert name in on_gpu.names()
    for shown in (window(rows, places, 90, 20), np.random.default_rng(0).random((rows, places)) < 0.02):
        attending.assert_as_reference(model, network, arrays_for(model, shown))


@pytest.mark.parametrize("between", [attending.scaled, attending.capped_afterwards])
def test_short_attention_is_one_launch(between, on_gpu):
    model = attention(2, 21, 64, between=between, beta=0.5, mask_rows=1)
    attending.assert_as_reference(model, on_gpu(model, {}), arrays_for(model, window(1, 64, 20, 10)))
    assert len(on_gpu.names()) == 1


@pytest.mark.parametrize("rows", [2, 24])
def test_attention_skips_hidden_places_unless_its_scores_are_extreme(rows, on_gpu):
    model = attention(1, rows, 512)
    network, (q, k, v, mask) = on_gpu(model, LARGE), arrays_for(model, window(rows, 512, 300, 100))
    (expected,) = nnkiln.compile(model, backend="reference").run(q, k, v, mask)
    keys, values = k.copy(), v.copy()
    for hidden in (slice(192), slice(384, None)):
        keys[:, hidden] = values[:, :, hidden] = np.nan
    np.testing.assert_allclose(network.run(q, keys, values, mask)[0], expected, 0, 1e-5)
    q, k = np.rint(q * 4), np.rint(k * 4) * np.arange(512, dtype=np.float32)[:, None]  # whole, so the scores are exact
    mask[...] = 0
    mask[:, :, 100:] = -1e4  # which the scores outweigh
    attending.assert_as_reference(model, network, [q, k, v, mask])
    mask[:, :, :200] = -np.inf
    mask[0, 1, 230] = np.nan
    attending.assert_as_reference(model, network, [q, k, v, mask])


@pytest.mark.parametrize(("width", "is_fused"), [(256, True), (260, False)])
def test_the_widest_head_that_local_memory_holds(width, is_fused, on_gpu):
    for rows in (2, 9):
        model = attention(1, rows, 20, width, width)
        arrays = [array / 4 for array in arrays_for(model, True)]
        attending.assert_as_reference(model, on_gpu(model, SMALLEST), arrays)
        assert any(name.startswith("attention") for name in on_gpu.names()) == is_fused


def layers_of(forms, rows):
    """Side by side in one model, as each program takes the driver a while."""
    graph = GraphBuilder()
    inputs = [graph.input(f32(rows, stored.FORMS[form][0].shape[1])) for form in forms]
    pairs = zip(inputs, map(stored.FORMS.get, forms), strict=True)
    return Model((graph.finish(*(graph.apply("FULLY_CONNECTED", x, graph.add(w), **own) for x, (w, own) in pairs)),))


def assert_layers(forms, rows, limits, on_gpu):
    model, rng = layers_of(forms, rows), np.random.default_rng(0)
    network = on_gpu(model, limits)
    assert sum(name.startswith("stored") for name in on_gpu.names()) == len(forms)
    arrays = [rng.normal(0.3, 1, info.shape).astype(np.float32) for info in network.inputs]
    wanted = nnkiln.compile(model, "reference").run(*arrays)
    for form, actual, expected in zip(forms, network.run(*arrays), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max(), err_msg=form)


@pytest.mark.parametrize(("rows", "limits"), [(1, LARGE), (19, SMALLEST)])
def test_every_form_of_weights(rows, limits, on_gpu):
    assert_layers(list(stored.FORMS), rows, limits, on_gpu)


@pytest.mark.parametrize(
    ("rows", "limits"), [(1, SMALLEST | {"local_bytes": 2048}), (6, SMALLEST | {"local_bytes": 2048})]
)
def test_checked_products(rows, limits, on_gpu):
    assert_layers(["int2", "int4 in blocks", "int8 in blocks", "Q4_1"], rows, limits, on_gpu)


def assert_as_on_the_cpu(shape, key, ids, network):
    rng, arrays = np.random.default_rng(0), shape.inputs(key, ids, 20)
    arrays |= {name: rng.normal(size=array.shape).astype("f4") for name, array in arrays.items() if "kv" in name}
    expected = nnkiln.compile(shape.model(), signature=key).run(**arrays)
    for actual, wanted in zip(network.run(**arrays), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 0, 0.05)  # a last bit may move a quantised row by a step


TINY = Decoder(
    layers=2, heads=2, kv_heads=1, head=16, vocabulary=48, cache=160, prefills=(3,), weights=DType.INT4, block=32
)


WIDE = replace(TINY, width=1024, head=256, inner=4096, cache=2048, layers=2, qwen=True)


@pytest.mark.parametrize(("key", "ids"), [("decode", [5]), ("prefill_3", [5, 6, 7])])
def test_checked_decoder(key, ids, on_gpu):
    assert_as_on_the_cpu(TINY, key, ids, on_gpu(TINY.model(), SMALLEST | {"compute_units": 4}, signature=key))


def only_generated(model, monkeypatch, **options):
    class Done(BaseException):
        pass

    def generate(backend, program):
        raise Done(codegen.generate_program(codegen.prepare(program, backend.device, False), backend.device, False))

    monkeypatch.setattr(OpenClBackend, "compile", generate)
    with pytest.raises(Done) as done:
        nnkiln.compile(model, "opencl", **options)
    return done.value.args[0]


@pytest.mark.parametrize(("key", "launches"), [("decode", 6), ("prefill_3", 10)])
def test_a_layer_takes_few_launches_and_no_source_of_its_own(key, launches, on_gpu, monkeypatch):
    shape = replace(TINY, layers=5)
    assert_as_on_the_cpu(shape, key, [5] if key == "decode" else [5, 6, 7], on_gpu(shape.model(), {}, signature=key))
    fewer, more = on_gpu.images[-1], only_generated(replace(shape, layers=6).model(), monkeypatch, signature=key)
    assert len(more.kernels) - len(fewer.kernels) == launches
    assert more.source.count("__kernel") == fewer.source.count("__kernel")


@pytest.mark.parametrize("key", ["decode", "prefill_3"])
@pytest.mark.parametrize("limits", [SMALLEST, {}, LARGE])
def test_a_wide_model_keeps_to_the_device_s_limits(key, limits, monkeypatch):
    opencl.pretend(monkeypatch, partial(opencl.as_gpu, **limits))
    assert_within_limits(only_generated(WIDE.model(), monkeypatch, signature=key), OpenClBackend().device)


def test_attention_and_products_of_any_size_are_built_once(built, monkeypatch):
    opencl.pretend(monkeypatch, opencl.as_gpu)
    network = general_network(serialize(attention(2, 5, 9, 4, 4)), backend="opencl")
    for rows, places in [(7, 11), (2, 3), (33, 221)]:
        model = attention(2, rows, places, 4, 4)
        attending.assert_as_reference(model, network, arrays_for(model, window(rows, places, places - rows, 50)))
    model = stored.layer(stored.FORMS["Q4_1"][0], 2)
    network = general_network(serialize(model, "circle"), backend="opencl")
    for rows in (3, 2, 70):
        stored.assert_as_reference(model, network, stored.RNG.normal(size=(rows, 96)).astype(np.float32))
    assert len(built) == 2 and "_attention(" in built[0] and "_stored(" in built[1]


@pytest.mark.parametrize(("seed", "rows"), [(0, 1), (1, 3), (2, 32)])
def test_checked_joining_of_random_operators(seed, rows, on_gpu):
    """With 32 rows, either axis may be taken for the rows. Some operators mix them."""
    rng, graph = np.random.default_rng(seed), GraphBuilder()

    def apply(name, *inputs, **options):
        numbers = (graph.constant(np.int32(each)) if isinstance(each, list) else each for each in inputs)
        return graph.apply(name, *numbers, **options)

    def product(a, _):
        return apply("FULLY_CONNECTED", a, graph.add(stored.matrix(DType.GGML_Q4_0, 32, 32)))

    operators = [
        *[product] * 3,
        lambda a, b: apply("MUL", a, b),
        lambda a, _: apply("SOFTMAX", a, beta=1.0),
        lambda a, b: apply("SUB", a, apply("MEAN", b, [rng.integers(2)], keep_dims=True)),
        lambda a, _: apply("REVERSE_V2", apply("TANH", a), [rng.integers(2)]),
        lambda *both: apply("CONCATENATION", *(apply("SLICE", each, [0, 8], [rows, 16]) for each in both), axis=1),
        lambda a, b: apply("DYNAMIC_UPDATE_SLICE", a, apply("SLICE", b, [0, 3], [rows, 5]), [0, 9]),
    ]
    values = [graph.input(f32(rows, 32))]
    for number in [*rng.permutation(len(operators)), *rng.integers(len(operators), size=5)]:
        values.append(operators[number](values[-1], values[-min(len(values), rng.geometric(0.4))]))
    model = Model((graph.finish(values[-1], values[6]),))
    stored.assert_as_reference(model, on_gpu(model, {}), rng.normal(size=(rows, 32)).astype(np.float32))
    assert "stages" in on_gpu.names()
