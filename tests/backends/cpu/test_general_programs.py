"""One program for every size: at the edges of tiles and vectors, on each instruction set, with and without threads."""

import numpy as np
import pytest
from support import f32, i32, i64, model_of, single_op, weights
from support.flow import floats, graph, ints
from support.layers import window
from support.open_networks import PICTURES, SENTENCES, attention, check_sizes, mobile, residual, weighted

import nnkiln
from nnkiln.backends.cpu import backend, sharing
from nnkiln.graph import DType


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr(sharing, "CYCLES_WORTH_WAKING", 0)
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["float", "int8 per channel", "uint8"])
def test_a_convolutional_net(scheme, isa, threads, builds):
    net = nnkiln.compile(model := mobile(scheme), threads=threads, strict=True)
    kernels = check_sizes(net, model, PICTURES)
    assert len(builds) == 2 and any(name.startswith("rows_") for name in kernels)


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_attention_starts_with_its_only_program(scheme, isa, threads, builds):
    net = nnkiln.compile(model := attention(scheme), threads=threads, strict=True)
    assert len(builds) == 1
    check_sizes(net, model, SENTENCES)
    assert len(builds) == 1


def test_winograd_takes_every_picture_that_holds_a_tile(isa, threads, builds):
    net = nnkiln.compile(model := residual("float"), threads=threads, strict=True)
    kernels = check_sizes(net, model, [(1, 4, 4), (2, 5, 7), (1, 8, 13), (3, 31, 4), (1, 47, 50)])
    assert len(builds) == 2 and any(name.startswith("winograd") for name in kernels)
    check_sizes(net, model, [(1, 1, 9), (0, 5, 5), (2, 3, 3)])


def test_a_result_does_not_depend_on_what_ran_before():
    model, rng = residual("float"), np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, (*sizes, 32)).astype(np.float32) for sizes in ((1, 2, 3), (4, 64, 9), (1, 40, 40))]
    forward, backward = (nnkiln.compile(model, threads=1) for _ in range(2))
    results = [backward.run(x)[0] for x in reversed(inputs)][::-1]
    assert [forward.run(x)[0].tobytes() for x in inputs] == [result.tobytes() for result in results]


def test_the_batches_that_a_file_allows_share_their_program_with_other_pictures(builds):
    picture = f32(1, 6, 6, 3, shape_signature=(-1, 6, 6, 3))
    model = model_of(graph([picture], lambda b, x: weighted(b, "float", "CONV_2D", x, (4, 3, 3, 3), **window())))
    check_sizes(nnkiln.compile(model), model, [(2, 6, 6), (1, 9, 5), (7, 6, 6)])
    assert len(builds) == 2


def test_a_sum_of_any_length_does_not_drift(builds):
    net = nnkiln.compile(model_of(graph([f32(8)], lambda b, x: b.apply("MEAN", x, ints(b, [0])))))
    for length in (3, 5_000_000):
        assert net.run(np.full(length, 0.1, np.float32))[0] == pytest.approx(0.1, rel=1e-6)
    assert len(builds) == 2


def test_float_arithmetic_on_a_size_stays_general(builds):
    def length_of(b, x):
        return b.apply("CAST", b.apply("SHAPE", x, like=i32(), out_type=DType.INT32), like=f32())

    def halved(b, x):
        half = b.apply("CAST", b.apply("MUL", length_of(b, x), floats(b, 0.5)), like=i32())
        return b.apply("NEG", b.apply("SLICE", x, ints(b, [0]), half))

    scaled = nnkiln.compile(model_of(graph([f32(8)], lambda b, x: b.apply("DIV", x, length_of(b, x)))), strict=True)
    for length in (2, 4, 16):
        assert scaled.run(np.ones(length, np.float32))[0].tolist() == [1 / length] * length
    assert len(builds) == 2
    cut = nnkiln.compile(model_of(graph([f32(8)], halved)), strict=True)
    assert [cut.run(np.ones(length, np.float32))[0].size for length in (5, 11, 5)] == [2, 5, 2]
    assert len(builds) == 2 + 3


def test_arithmetic_on_a_size_wraps_as_on_any_integer():
    def build(b, x):
        length = b.apply("SHAPE", x, like=i64(), out_type=DType.INT64)
        return b.apply("MUL", b.apply("MUL", x, length), b.constant(np.int64(1 << 60)))

    net = nnkiln.compile(model_of(graph([i64(8)], build)), strict=True)
    assert [net.run(np.ones(length, np.int64))[0][0] >> 60 for length in (3, 7, 9, 33, 2)] == [3, 7, -7, 1, 2]


def test_a_filter_far_beyond_the_picture_takes_no_longer_than_one_that_covers_it():
    options = {"filter_height": 1 << 28, "filter_width": 1 << 28, **window(dilation=None)}
    net = nnkiln.compile(single_op("MAX_POOL_2D", [f32(1, 2, 2, 1)], f32(), **options), strict=True)
    assert net.run(np.arange(15, dtype=np.float32).reshape(1, 3, 5, 1), timeout=20)[0].ravel().tolist() == [14] * 15


def test_a_table_by_position_bounds_the_length():
    def build(b, x):
        shape = b.apply("SHAPE", x, like=i32(), out_type=DType.INT32)
        return b.apply("ADD", x, b.apply("SLICE", b.add(weights(f32(20, 6))), ints(b, [0, 0]), shape))

    net = nnkiln.compile(model_of(graph([f32(1, 6, shape_signature=(-1, 6))], build)), strict=True)
    assert [net.run(np.zeros((rows, 6), np.float32))[0].shape[0] for rows in (5, 20)] == [5, 20]
    with pytest.raises(nnkiln.InputError, match="SLICE"):
        net.run(np.zeros((21, 6), np.float32))
