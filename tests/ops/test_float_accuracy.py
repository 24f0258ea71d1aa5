"""Floats on the inputs that noise hides, against float64: flat pictures, long axes, tones and outliers."""

import numpy as np
import pytest
from support import check, const, f32, given, model_of, single_op, tensor
from support.firmware import check_exported
from support.flow import floats, graph, ints
from support.layers import conv, depthwise, pool, transpose_conv, window

from nnkiln.graph import DType

# The contract for a whole model is 1e-4, which is 839 units in the last place.
CONTRACT = {"atol": 0, "ulps": 839}
LONG_SUM = {"atol": 0, "ulps": 100}


def flat(*shape, value=0.7):
    return given(np.full(shape, value, np.float32))


def in_float64(function):
    return lambda *arrays: function(*(x.astype(np.float64) for x in arrays))


def test_the_variance_of_a_large_picture():
    def variance(b, x):
        axes = ints(b, [1, 2])
        return b.apply("MEAN", b.apply("SQUARED_DIFFERENCE", x, b.apply("MEAN", x, axes, keep_dims=True)), axes)

    picture = np.random.default_rng(0).integers(0, 256, (1, 1500, 2000, 3)).astype(np.float32)
    check(
        model_of(graph([f32(*picture.shape)], variance)),
        [picture],
        expected=in_float64(lambda x: x.var((1, 2))),
        **LONG_SUM,
    )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1_000_003,), [0]),
        ((100_003, 17), [0]),
        ((3, 300_007), [1]),
        ((521, 2, 1031), [0, 2]),
        ((7, 9, 11, 13, 17, 2), [0, 1, 2, 3, 4]),
    ],
)
def test_a_long_sum(shape, axes):
    x = given(0.7 + np.random.default_rng(0).integers(0, 2, shape).astype(np.float32))
    check(single_op("SUM", [x, const(axes)], f32()), expected=in_float64(lambda x: x.sum(tuple(axes))), **LONG_SUM)


@pytest.mark.parametrize("length", [513, 514, 768, 769, 1021, 2048, 33_000])
def test_a_sum_in_blocks_takes_each_term_once(length):
    x = given(np.random.default_rng(0).integers(-99, 99, (length, 20)).astype(np.float32))
    check(single_op("SUM", [x, const([0])], f32()), atol=0, ulps=0)


def test_the_mean_of_a_flat_picture_barely_drifts():
    """A gate that scales the whole picture by it passes the error on to every pixel."""
    colours = np.random.default_rng(0).uniform(1, 2, (1, 64)).astype(np.float32)
    picture = given(np.tile(colours, (1, 64, 64, 1)))
    check(single_op("MEAN", [picture, const([1, 2])], f32()), expected=[colours], atol=0, ulps=10)


def test_normalisations_of_a_long_row():
    x = np.full((1, 500_000), 0.3, np.float32)
    x[0, 0] = 1
    shares = np.exp(x.astype(np.float64)) / np.exp(x.astype(np.float64)).sum()
    check(single_op("SOFTMAX", [given(x)], f32(), beta=1.0), expected=shares, **LONG_SUM)
    check(single_op("LOG_SOFTMAX", [given(x)], f32()), expected=np.log(shares), **LONG_SUM)
    check(
        single_op("L2_NORMALIZATION", [given(x)], f32()),
        expected=in_float64(lambda x: x / np.linalg.norm(x)),
        **LONG_SUM,
    )


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "L2_POOL_2D"])
def test_pooling_a_whole_flat_picture(name):
    check(pool(name, flat(1, 200, 300, 3), (200, 300), "VALID"), expected=np.full((1, 1, 1, 3), 0.7), **LONG_SUM)


def test_running_totals():
    count, term = 200_000, float(np.float32(0.7))
    check(single_op("CUMSUM", [flat(count), const(0)], f32()), expected=in_float64(np.cumsum))
    zeros = const(np.zeros(count, np.int32))
    check(single_op("SEGMENT_SUM", [flat(count), zeros], f32()), expected=[[count * term]])
    check(
        single_op("SCATTER_ND", [const(zeros.value[:, None]), flat(count), const([2])], f32()),
        expected=[[count * term, 0]],
    )


@pytest.mark.parametrize("options", [{}, {"exclusive": True, "reverse": True}])
def test_a_long_running_total_keeps_an_infinity(options):
    x = np.ones(1000, np.float32)
    x[500] = np.inf
    check(single_op("CUMSUM", [given(x), const(0)], f32(), **options))


@pytest.mark.parametrize(("rows", "depth"), [(1, 70_001), (9, 20_011), (1, 400_000)])
def test_a_deep_product(rows, depth):
    model = single_op("FULLY_CONNECTED", [flat(rows, depth), const(np.full((20, depth), 0.3, np.float32)), None], f32())
    check(model, expected=np.full((rows, 20), 0.21 * depth), **CONTRACT)
    model = single_op("BATCH_MATMUL", [flat(1, rows, depth), flat(1, depth, 5, value=0.3)], f32())
    check(model, expected=np.full((1, rows, 5), 0.21 * depth), **CONTRACT)


@pytest.mark.parametrize(
    "model",
    [
        conv("float", (1, 6, 6, 600), (20, 3, 3, 600), window(activation="RELU6")),
        conv("float", (1, 3, 3, 1200), (4, 3, 3, 600)),
        conv("float", (1, 1, 5200, 2), (3, 1, 5100, 2), window("VALID")),
        depthwise("float", (1, 80, 80, 3), (1, 80, 79, 3), window("VALID")),
    ],
)
def test_deep_filters_are_cut_without_loss(model):
    check(model, seed=9, atol=3e-5)  # LiteRT's own running total drifts


def spectrum_model(frames, length):
    def build(b, x):
        spectrum = b.apply("RFFT2D", x, ints(b, [1, length]), like=tensor(DType.COMPLEX64))
        return b.apply("POW", b.apply("COMPLEX_ABS", spectrum, like=f32()), floats(b, 0.4))

    tones = np.sin(np.arange(length) * np.linspace(0.3, 1.3, frames)[:, None, None]) * np.hanning(length)
    return model_of(graph([given(tones.astype(np.float32))], build))


@pytest.mark.parametrize(("frames", "length"), [(1, 512), (70, 2048)])
def test_the_quiet_frequencies_of_a_tone(frames, length):
    check(
        spectrum_model(frames, length), expected=in_float64(lambda x: np.abs(np.fft.rfft(x)) ** float(np.float32(0.4)))
    )


def test_softplus_of_a_large_number_is_finite():
    model = model_of(graph([f32(5)], lambda b, x: b.apply("LOG", b.apply("ADD", b.apply("EXP", x), floats(b, 1)))))
    assert np.isfinite(check(model, [[-100, 0, 88, 100, 1e30]])).all()


def test_a_row_that_is_masked_whole_is_no_nan():
    model = model_of(
        graph([f32(1, 4)], lambda b, x: b.apply("SOFTMAX", b.apply("ADD", x, floats(b, -np.inf)), beta=1.0))
    )
    assert check(model)[0].tolist() == [[0.25] * 4]


FILTERS = {
    "3x3": conv("float", (1, 14, 14, 64), (64, 3, 3, 64), window(activation="RELU6")),
    "strided": conv("float", (1, 14, 14, 3), (8, 3, 3, 3), window(stride=(2, 2), activation="RELU6")),
    "depthwise": depthwise("float", (1, 14, 14, 5), (1, 3, 3, 5), window(activation="RELU6")),
    "transposed": transpose_conv("float", (1, 14, 14, 4), (2, 3, 3, 4), (28, 28), window("SAME", (2, 2), None)),
    "long stride": transpose_conv("float", (1, 14, 14, 4), (9, 5, 6, 4), (56, 56), window("SAME", (4, 4), None)),
}


@pytest.mark.parametrize("value", [np.nan, -9999, 1e6])
@pytest.mark.parametrize("name", FILTERS)
def test_an_outlier_stays_in_its_windows(name, value):
    model = FILTERS[name]
    source = model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]]
    x = np.random.default_rng(0).uniform(-2, 2, source.shape).astype(np.float32)
    x[0, 5, 6, 1] = value
    check(model, [x])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "c"])
def test_exports_are_as_accurate(target):
    check_exported(spectrum_model(1, 256), target)
    check_exported(single_op("MEAN", [flat(1, 30_011, 2), const([1])], f32()), target, tolerance=LONG_SUM)
    check_exported(conv("float", (1, 2, 2, 600), (4, 3, 3, 600)), target)
