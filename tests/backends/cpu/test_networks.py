"""Whole blocks of networks: what the compiler fuses, and that the result is still right."""

import re
from itertools import cycle

import numpy as np
import pytest
from support import assert_matches, check, const, f32, given, model_of, random_inputs, single_op, tensor
from support.flow import floats, graph, ints
from support.layers import conv, filtered, fully_connected, image, window
from support.programs import full_kernel_names, kernel_names

import nnkiln
from nnkiln.backends.cpu import backend, codegen
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.cpu.kernels import packing, winograd
from nnkiln.compiler.schedule import heads, rows
from nnkiln.compiler.schedule.chains import Chain
from nnkiln.graph import DType


def inverted_residual(scheme, shape, size=(3, 3), **options):
    def build(b, x):
        y = filtered(b, filtered(b, x, scheme, 20, activation="RELU6"), scheme, size=size, **options)
        y = filtered(b, y, scheme, shape[3])
        return b.apply("ADD", x, y, fused_activation_function="NONE") if b.tensors[y].shape == shape else y

    return model_of(graph([image(scheme, *shape)], build))


@pytest.fixture
def eager_rows(monkeypatch):
    """Small images count as too large for the cache."""
    monkeypatch.setattr(rows, "_CACHED", 0)
    monkeypatch.setattr(rows, "_WIDE_ROW", 1)
    monkeypatch.setattr(rows, "_NARROWEST_ROW", 1)


WINDOWS = [{}, {"stride": (2, 2)}, {"dilation": (2, 2)}, {"size": (5, 5)}, {"padding": "VALID", "stride": (4, 1)}]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "options"), [*zip(cycle(["int8 per channel", "float"]), WINDOWS), ("float", {})])
def test_a_block_fused_by_rows(scheme, options, isa, eager_rows, builds):
    model = inverted_residual(scheme, (2, 23, 9, 5), **options)
    assert kernel_names(model, builds)[-1] == "rows"
    check(model)


@pytest.mark.parametrize(
    ("pooled", "kinds"), [("input", ["map", "rows"]), ("expanded", ["contraction", "map", "rows"])]
)
def test_a_pool_between_two_layers_ends_no_chain_that_it_does_not_read(pooled, kinds, eager_rows, builds):
    def build(b, x):
        expanded = filtered(b, x, "float", 16)
        options = window("VALID", (2, 2), None) | {"filter_height": 2, "filter_width": 2}
        shortcut = b.apply("MAX_POOL_2D", x if pooled == "input" else expanded, **options)
        return shortcut, filtered(b, filtered(b, expanded, "float", size=(3, 3), stride=(2, 2)), "float", 16)

    model = model_of(graph([f32(1, 20, 8, 16)], build))
    assert kernel_names(model, builds) == kinds
    check(model)


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
@pytest.mark.parametrize("before", [0, 3])
def test_a_shortcut_with_padded_channels_reads_past_a_halo(scheme, before, builds):
    def build(b, x):
        x = filtered(b, x, scheme, 16, activation="RELU")
        y = filtered(b, filtered(b, x, scheme, size=(3, 3), activation="RELU"), scheme, 21)
        padded = b.apply("PAD", x, ints(b, [[0, 0]] * 3 + [[before, 5 - before]]))
        return b.apply("ADD", padded, y, fused_activation_function="NONE")

    model = model_of(graph([image(scheme, 2, 6, 7, 8)], build))
    check(model)
    if scheme == "float" and not before:
        assert kernel_names(model, builds) == ["contraction", "depthwise", "contraction"]


def test_threads_take_a_depthwise_layer_with_its_projection(builds):
    model = inverted_residual("float", (1, 24, 24, 8))
    assert kernel_names(model, builds) == ["contraction", "depthwise", "contraction"]
    assert kernel_names(model, builds, threads=2) == ["contraction", "rows"]
    x = random_inputs(model, np.random.default_rng(0))
    np.testing.assert_array_equal(*(nnkiln.compile(model, threads=threads).run(*x)[0] for threads in (1, 2)))


@pytest.mark.parametrize("scheme", ["float", "uint8"])
def test_bands_of_rows_give_the_bytes_of_one_thread(scheme, eager_rows, builds, monkeypatch):
    model = inverted_residual(scheme, (1, 101, 40, 8))
    x = random_inputs(model, np.random.default_rng(0))
    alone = nnkiln.compile(model, threads=1).run(*x)[0]
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)
    for threads, kind in ((2, "rows"), (3, "rows"), (40, "contraction")):
        assert kernel_names(model, builds, threads)[-1] == kind
        np.testing.assert_array_equal(nnkiln.compile(model, threads=threads).run(*x)[0], alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "shape", "channels", "padding"),
    [
        ("float", (2, 11, 15, 70), 75, "SAME"),
        ("float", (1, 8, 8, 64), 64, "VALID"),
        ("int8 per channel", (2, 7, 11, 70), 75, "SAME"),
        ("uint8", (1, 16, 8, 96), 81, "VALID"),
    ],
)
def test_winograd(scheme, shape, channels, padding, isa, builds):
    model = conv(scheme, shape, (channels, 3, 3, shape[3]), window(padding))
    if scheme != "int8 per channel":  # a byte dot product beats it
        assert "winograd" in kernel_names(model, builds)
    check(model)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "height", "width"), [("float", 31, 50), ("uint8", 19, 33)])
def test_winograd_block_by_block(scheme, height, width, isa, builds, monkeypatch):
    monkeypatch.setattr(winograd, "_BLOCK_BYTES", 0)
    model = conv(scheme, (2, height, width, 48), (32, 3, 3, 48))
    assert kernel_names(model, builds) == ["map", "winograd"]
    check(model)


def test_overlapping_winograd_tiles_give_the_same_bytes_at_any_thread_count():
    model = conv("float", (1, 30, 30, 32), (32, 3, 3, 32))
    x = random_inputs(model, np.random.default_rng(0))
    alone, shared = nnkiln.compile(model, threads=1).run(*x)[0], nnkiln.compile(model, threads=4)
    for _ in range(50):
        np.testing.assert_array_equal(shared.run(*x)[0], alone)


@pytest.mark.parametrize(("threads", "height"), [(2, 7), (2, 8), (4, 14), (8, 30)])
def test_winograd_with_one_row_of_tiles_for_each_thread(threads, height, builds, monkeypatch):
    model = conv("float", (1, height, 40, 32), (32, 3, 3, 32))
    x = random_inputs(model, np.random.default_rng(0))
    alone = nnkiln.compile(model, threads=1).run(*x)[0]
    for kernel in codegen.prepare(builds[-1], chosen_isa(), threads).kernels():
        if isinstance(chain := kernel.schedule, Chain):  # a block with no item would never end
            assert chain.piece.extent <= chain.spans[0].rows
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)
    np.testing.assert_array_equal(nnkiln.compile(model, threads=threads).run(*x)[0], alone)


@pytest.mark.parametrize("is_bias", [False, True])
@pytest.mark.parametrize("pixels", [1, 40])
def test_a_row_of_constants_that_an_input_chooses_is_not_taken_for_the_first(pixels, is_bias):
    def build(b, x, number):
        x = b.apply("FULLY_CONNECTED", x, floats(b, np.eye(3)), None) if is_bias else x
        return b.apply("ADD", x, b.apply("GATHER", floats(b, np.arange(30).reshape(10, 3)), number))

    check(model_of(graph([f32(pixels, 3), given([4])], build)))


def test_padding_activation_residual_and_concatenation_fold_into_convolutions(builds):
    def build(b, x):
        padded = b.apply("PAD", x, ints(b, [[0, 0], [1, 1], [1, 1], [0, 0]]))
        left = b.apply("RELU", b.apply("ADD", filtered(b, padded, "float", 4, (3, 3), padding="VALID"), x))
        return b.apply("CONCATENATION", left, b.apply("TANH", filtered(b, x, "float", 6)), axis=3)

    model = model_of(graph([f32(1, 6, 7, 4)], build))
    assert kernel_names(model, builds) == ["map", "contraction", "contraction"]  # the map copies into a halo
    check(model)


def test_a_layer_norm_is_one_kernel(builds):
    def build(b, x):
        centred = b.apply("SUB", x, b.apply("MEAN", x, ints(b, [2]), keep_dims=True))
        variance = b.apply("MEAN", b.apply("MUL", centred, centred), ints(b, [2]), keep_dims=True)
        scaled = b.apply("MUL", centred, b.apply("RSQRT", b.apply("ADD", variance, floats(b, 1e-5))))
        return b.apply("MUL", scaled, floats(b, np.linspace(1, 2, 50)))

    model = model_of(graph([f32(2, 5, 50)], build))
    assert kernel_names(model, builds) == ["map"]
    check(model)


@pytest.mark.parametrize("threads", [1, 2])
def test_what_is_like_attention_runs_head_by_head(threads, builds, monkeypatch):
    def build(b, queries, keys, values, mask):
        scores = b.apply("MUL", b.apply("BATCH_MATMUL", queries, keys, adj_y=True), floats(b, 0.3))
        weights = b.apply("LOG_SOFTMAX", b.apply("ADD", scores, mask))
        return b.apply("BATCH_MATMUL", weights, b.apply("TANH", values))

    monkeypatch.setattr(heads, "_CACHED_BYTES", 0)
    model = model_of(graph([f32(2, 3, 61, 10), f32(2, 3, 53, 10), f32(2, 3, 53, 9), f32(2, 1, 1, 53)], build))
    assert kernel_names(model, builds, threads)[-1] == "heads"
    x = random_inputs(model, np.random.default_rng(0))
    assert_matches(nnkiln.compile(model, threads=threads).run(*x)[0], check(model, x)[0])


@pytest.mark.parametrize(
    ("scheme", "bits"), [("int8", 8), ("int8x4", 4), ("hybrid int4", 4), ("int16x4", 4), ("float16 weights", 16)]
)
def test_a_matrix_vector_product_reads_weights_at_their_stored_width(scheme, bits, isa, builds, monkeypatch):
    monkeypatch.setattr(packing, "_CACHED_WEIGHTS", 0)
    model = fully_connected(scheme, (1, 208), (128, 208))
    weights, bias = (tensor.value for tensor in model.subgraphs[0].tensors[1:3])
    check(model, expected=(lambda x: x @ weights.T + bias) if bits == 16 else None)  # LiteRT takes no float16 weights
    (tiled,) = (k.schedule for k in codegen.prepare(builds[-1], chosen_isa()).kernels() if k.schedule)
    lanes = tiled.order.size
    assert tiled.panels.nbytes * 8 == 208 * lanes * (32 if bits == 16 and not chosen_isa().converts_halves else bits)


def test_a_transpose_and_its_inverse_cost_nothing(builds):
    def build(b, x):
        y = b.apply("RELU", b.apply("TRANSPOSE", filtered(b, x, "float", 9), ints(b, [0, 3, 1, 2])))
        return filtered(b, b.apply("TRANSPOSE", y, ints(b, [0, 2, 3, 1])), "float", 5)

    model = model_of(graph([f32(1, 6, 7, 4)], build))
    assert kernel_names(model, builds) == ["contraction", "contraction"]
    check(model)


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8"])
def test_one_tensor_serves_filters_with_different_halos_and_an_output(scheme, isa):
    def build(b, x):
        shared = filtered(b, x, scheme, 7, activation="RELU")
        narrow, wide = filtered(b, shared, scheme, 7, (3, 1)), filtered(b, shared, scheme, size=(5, 5))
        return b.apply("ADD", narrow, shared), wide, filtered(b, wide, scheme, 3, (2, 2), stride=(2, 2))

    check(model_of(graph([image(scheme, 2, 6, 5, 3)], build)), runs=2)


def test_an_unknown_instruction_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", "mmx")
    with pytest.raises(nnkiln.Error, match=r"NNKILN_ISA is 'mmx'.*portable"):
        nnkiln.compile(conv("float", (1, 2, 2, 1), (1, 1, 1, 1)))


@pytest.mark.parametrize("shape", [(2, 5, 12, 3), (1, 300, 2), (1, 7, 257, 3)])
def test_colour_constants_do_not_keep_rows_short(shape, isa, builds):
    def build(b, x):
        mean, gain = (floats(b, np.arange(shape[-1]) + start) for start in (0.5, 2))
        return b.apply("MUL", b.apply("SUB", x, mean), gain)

    model = model_of(graph([f32(*shape)], build))
    check(model)
    nnkiln.compile(model, threads=1)
    (kernel,) = codegen.prepare(builds[-1], chosen_isa()).kernels()
    assert kernel.output.shape[-1] >= 16 * shape[-1]


@pytest.mark.parametrize("dtype", [DType.INT8, DType.BOOL, DType.INT16, DType.FLOAT32])
@pytest.mark.parametrize(("shape", "axes"), [((2, 5, 7, 19), (0, 3, 1, 2)), ((33, 3, 6), (2, 1, 0))])
def test_a_transpose_turns_tiles(dtype, shape, axes, builds):
    x = tensor(dtype, *shape)
    model = single_op("TRANSPOSE", [x, const(axes)], x)
    assert re.fullmatch(r"map_\w+_(\d+)x\1", *full_kernel_names(model, builds))
    check(model)


def test_arithmetic_joins_a_transpose(isa, builds):
    def build(b, x, y):
        turned = b.apply("TRANSPOSE", x, ints(b, [0, 2, 1]))
        return b.apply("RELU", b.apply("MUL", b.apply("ADD", y, turned), floats(b, np.arange(11).reshape(11, 1))))

    model = model_of(graph([f32(2, 21, 11), f32(2, 11, 21)], build))
    assert full_kernel_names(model, builds) == ["map_float32_4x4"]
    check(model)
