"""What the conformance cases leave out, against the specification written as plain loops."""

import itertools
import math

import numpy as np
import pytest
from nnapi.models import BOOLS, CONDITION, F16, F32, I32, S8, U8, Net, compiled, doubler, fails, floats

from nnkiln import nnapi
from nnkiln.nnapi import OperandCode, OperandType

may_fall_back = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")


def run(device, name, x, rest, *types, code=F32, **quantization):
    """One operation on the input `x` and the constants `rest`."""
    net = Net()
    outputs = net.op(
        name, [net.input(code, *x.shape, **quantization), *rest], *types or [OperandType(code, **quantization)]
    )
    results = compiled(net.finish(*np.atleast_1d(outputs)), device).run(x)
    return results if len(results) > 1 else results[0]


def pooled(x, function):
    """A window of 3×2 in steps of 2×1, with padding of (2, 0) along the height and (1, 1) along the width."""
    rows = [slice(max(top, 0), top + 3) for top in range(-2, x.shape[1] - 2, 2)]
    columns = [slice(max(left, 0), left + 2) for left in range(-1, x.shape[2])]
    return np.array([[function(x[0, y, z].astype(np.float64), axis=(0, 1)) for z in columns] for y in rows])[None]


POOL = [1, 1, 2, 0, 1, 2, 2, 3, 0]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("AVERAGE_POOL_2D", np.mean),
        ("MAX_POOL_2D", np.max),
        ("L2_POOL_2D", lambda x, axis: np.sqrt((x * x).mean(axis))),
    ],
)
def test_explicit_padding_takes_no_part_in_a_pool(device, name, function):
    x = floats(1, 6, 4, 3) - 1
    np.testing.assert_allclose(run(device, name, x, POOL), pooled(x, function), atol=1e-6)


@pytest.mark.parametrize(("code", "dtype"), [(U8, np.uint8), (S8, np.int8)])
def test_a_padded_quantised_mean_rounds_ties_up_on_every_device(device, code, dtype):
    x = np.random.default_rng(0).integers(0, 256, (1, 9, 8, 5)).astype(dtype)
    y = run(device, "AVERAGE_POOL_2D", x, POOL, code=code, scale=0.1, zero_point=7)
    np.testing.assert_array_equal(y, np.floor(pooled(x, np.mean) + 0.5))


@pytest.mark.parametrize(("padding", "crop"), [([1, 0, 0, 2], np.s_[:, :-2, 1:]), ([0, 0, 0, 0], np.s_[:])])
def test_transposed_convolution_with_explicit_padding(device, padding, crop):
    x, weights, full = floats(2, 3, 2, 2), floats(4, 3, 2, 2, seed=1), np.zeros((2, 7, 5, 4))
    for y, z in itertools.product(range(3), range(2)):
        full[:, 2 * y : 2 * y + 3, 3 * z : 3 * z + 2] += np.einsum("ni,ohwi->nhwo", x[:, y, z], weights)
    actual = run(device, "TRANSPOSE_CONV_2D", x, [weights, np.ones(4), *padding, 3, 2, 0, False])
    np.testing.assert_allclose(actual, full[crop] + 1, atol=1e-5)


def test_scalars_may_be_inputs(device):
    net, x = Net(), floats(1, 4, 4, 1)
    image, stride = net.input(F32, 1, 4, 4, 1), net.input(OperandCode.INT32)
    compilation = compiled(net.finish(net.op("MAX_POOL_2D", [image, 2, stride, stride, 1, 1, 0], F32)), device)
    for step in (1, 2, 3, 2):
        np.testing.assert_array_equal(compilation.run(x, step)[0], x[:, ::step, ::step])
    with fails("OP_FAILED", r"MAX_POOL_2D \(operation 0\): the stride, input \d, must be positive, not 0"):
        compilation.run(x, 0)


def test_options_and_sizes_may_be_computed(device):
    net = Net()
    x = net.op("RESHAPE", [net.input(F32, 12), net.input(I32, 0)], F32)
    axes = net.op("SUB", [net.input(I32, 1), [1], 0], I32)
    model = net.finish(net.op("CHANNEL_SHUFFLE", [net.op("SQUEEZE", [x, axes], F32), 2, -1], F32))
    compilation, numbers = compiled(model, device), np.arange(12, dtype=np.float32)
    assert compilation.run(numbers, [1, 3, 4], [1])[0][0].tolist() == [0, 2, 1, 3]
    assert compilation.run(numbers, [2, 1, 6], [2])[0][1].tolist() == [6, 9, 7, 10, 8, 11]


@pytest.mark.parametrize(
    ("name", "rest", "code", "expected"),
    [
        ("ARGMAX", [0], I32, [0]),
        ("MEAN", [[0], 0], F32, [5]),
        ("SQUEEZE", [[0]], F32, [5]),
        ("STRIDED_SLICE", [[0], [1], [1], 0, 0, 1], F32, [5]),
    ],
)
def test_no_tensor_has_rank_zero(device, name, rest, code, expected):
    assert run(device, name, np.float32([5]), rest, code).tolist() == expected


def test_squeeze_without_axes_drops_each_of_size_one(device):
    net = Net()
    model = net.finish(net.op("SQUEEZE", [net.input(F32), net.constant(None, I32)], F32))
    shapes = [compiled(model, device).run(floats(*shape))[0].shape for shape in [(1, 2, 1, 3), (2, 3), (1, 1)]]
    assert shapes == [(2, 3), (2, 3), (1,)]


def test_integer_division_rounds_down_and_survives_zero(device):
    assert run(device, "DIV", np.int32([7, -7, 7, 1]), [[2, 2, -2, 0], 0], code=I32)[:3].tolist() == [3, -4, -4]


def test_a_cast_to_uint8_saturates(device):
    assert run(device, "CAST", np.float32([-3, 1.9, 300]), [], OperandType(U8, [], 4.0, 9)).tolist() == [0, 1, 255]


def test_a_signed_resize_equals_its_unsigned_twin(device):
    x, rest = np.random.default_rng(0).integers(0, 256, (1, 4, 3, 9), np.uint8), [17, 29, False, True]
    signed = run(device, "RESIZE_BILINEAR", (x ^ 128).view(np.int8), rest, code=S8, scale=1.0, zero_point=-128)
    np.testing.assert_array_equal(
        signed.view(np.uint8) ^ 128, run(device, "RESIZE_BILINEAR", x, rest, code=U8, scale=1.0)
    )


def test_hard_swish_between_scales_that_are_far_apart(device):
    y = run(
        device, "HARD_SWISH", np.uint8([0, 1, 2]), [], OperandType(U8, [], 0.005, 100), code=U8, scale=1.0, zero_point=1
    )
    assert y.tolist() == [100 - 67, 100, 100 + 133]


def test_float16_rounds_after_each_operation(device):
    net = Net()
    large = net.constant([2048], F16)
    model = net.finish(net.op("SUB", [net.op("ADD", [net.input(F16, 2), large, 0], F16), large, 0], F16))
    assert compiled(model, device).run([0.5, 1.5])[0].tolist() == [0, 2]


def test_sparse_projections_differ_by_their_offsets(device):
    def project(kind):
        net = Net()
        return compiled(
            net.finish(net.op("LSH_PROJECTION", [floats(4, 2), net.input(I32, 3, 2), None, kind], I32)), device
        )

    plain, dense, offset = (project(kind).run(np.arange(6, dtype=np.int32).reshape(3, 2))[0] for kind in (1, 2, 3))
    assert plain.tolist() == (dense.reshape(4, 2) @ [2, 1]).tolist()
    assert (offset - plain).tolist() == [0, 4, 8, 12]


def test_the_same_seeds_draw_the_same_samples(device):
    net = Net()
    compilation = compiled(net.finish(net.op("RANDOM_MULTINOMIAL", [net.input(F32, 1, 3), 3000, [1, 2]], I32)), device)
    first, second = (compilation.run(np.log(np.float32([[0.2, 0.3, 0.5]])))[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(np.bincount(first[0]) / 3000, [0.2, 0.3, 0.5], atol=0.03)


def _lstm_weights(seed):
    """Of 3 cells on 2 features, with neither peepholes nor a projection."""
    shapes = [(3, 2)] * 4 + [(3, 3)] * 4 + [None] * 3 + [(3,)] * 4 + [None] * 2
    return [shape and floats(*shape, seed=seed + at) for at, shape in enumerate(shapes)]


def _lstm(steps, weights, hidden, cell):
    outputs = []
    for x in steps:
        i, f, c, o = (x @ weights[gate].T + hidden @ weights[4 + gate].T + weights[11 + gate] for gate in range(4))
        cell = cell / (1 + np.exp(-f)) + np.tanh(c) / (1 + np.exp(-i))
        outputs.append(hidden := np.tanh(cell) / (1 + np.exp(-o)))
    return np.array(outputs), hidden, cell


def test_sequence_cells_give_their_states_in_order(device):
    x, forward, backward, states = floats(4, 2, 2), _lstm_weights(0), _lstm_weights(20), floats(4, 2, 3)
    ahead, behind = _lstm(x, forward, *states[:2]), _lstm(x[::-1], backward, *states[2:])
    one_way = run(
        device, "UNIDIRECTIONAL_SEQUENCE_LSTM", x, [*forward, *states[:2], 4, 0.0, 0.0, True, *[None] * 4], *[F32] * 3
    )
    rest = [*forward, *backward, *states, *[None] * 9, 4, 0.0, 0.0, True, True, *[None] * 8]
    both_ways = run(device, "BIDIRECTIONAL_SEQUENCE_LSTM", x, rest, *[F32] * 5)
    merged = np.concatenate([ahead[0], behind[0][::-1]], axis=2)
    for actual, expected in zip(one_way + both_ways, [*ahead, merged, *ahead[1:], *behind[1:]], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_on_constants(device, condition):
    other, net = Net(), Net()
    same = other.finish(other.op("RESHAPE", [other.input(F32), [2, 1]], F32))
    model = net.finish(
        net.op("IF", [[condition], doubler(), same, [1.0, 2.0]], F32), net.op("ABS", [net.input(F32, 1)], F32)
    )
    assert compiled(model, device).run([0])[0].tolist() == ([2, 4] if condition else [[1], [2]])


def test_nested_loops_and_options_that_are_passed_in(device):
    """Doubles x, with an activation, 2 × 3 times."""

    def loop(times, step):
        parts = []
        for is_body in (False, True):
            net = Net()
            x, count, activation = net.input(F32, 0), net.input(I32, 1), net.input(OperandCode.INT32)
            if is_body:
                parts.append(
                    net.finish(step(net, x, activation), net.op("ADD", [count, [1], 0], OperandType(I32, [1])))
                )
            else:
                parts.append(net.finish(net.op("LESS", [count, [times]], CONDITION)))
        return lambda net, x, activation: net.op("WHILE", [*parts, x, [0], activation], F32)

    net, nested = Net(), loop(2, loop(3, lambda net, x, activation: net.op("ADD", [x, x, activation], F32)))
    compilation = compiled(net.finish(nested(net, net.input(F32, 2), net.input(OperandCode.INT32))), device)
    assert compilation.run([1, -1], 0)[0].tolist() == [64, -64]
    assert compilation.run([1, -1], 1)[0].tolist() == [64, 0]
    assert compilation.fallbacks == []


BOXES = np.float32([[0, 0, 18, 7], [3.2, 1.5, 9.9, 6], [17, 7, 18, 7], [5, 2, 5.5, 2.25], [18, 7, 18, 7]])
IMAGES = [1, 0, 0, 1, 1]


def _aligned(image, box, samples):
    def points(start, end, bins, count):
        step = max(end - start, 1) / bins
        count = count or math.ceil(step)
        return [[start + step * (index + (at + 0.5) / count) for at in range(count)] for index in range(bins)]

    def sample(y, x):
        y, x = min(y, 6), min(x, 8)
        top, left = min(int(y), 5), min(int(x), 7)
        return np.einsum(
            "y,x,yxc", [top + 1 - y, y - top], [left + 1 - x, x - left], image[top : top + 2, left : left + 2]
        )

    rows, columns = points(box[1], box[3], 2, samples[0]), points(box[0] / 2, box[2] / 2, 3, samples[1])
    return [[np.mean([sample(y, x) for y in ys for x in xs], axis=0) for xs in columns] for ys in rows]


@pytest.mark.parametrize("samples", [(0, 0), (3, 1)])
def test_roi_align(device, samples):
    x = floats(2, 7, 9, 3)
    actual = run(device, "ROI_ALIGN", x, [BOXES, IMAGES, 2, 3, 1.0, 2.0, *samples, False])
    np.testing.assert_allclose(
        actual, [_aligned(x[n], box, samples) for n, box in zip(IMAGES, BOXES, strict=True)], atol=1e-5
    )


def test_roi_pooling(device):
    def bins(start, end, count):
        first, step = int(start + 0.5), (int(end + 0.5) - int(start + 0.5) + 1) / count
        return [
            slice(first + math.floor(step * index), first + math.ceil(step * (index + 1))) for index in range(count)
        ]

    x = floats(2, 7, 9, 3)
    actual = run(device, "ROI_POOLING", x, [BOXES, IMAGES, 2, 3, 1.0, 2.0, False])
    for result, n, box in zip(actual, IMAGES, BOXES, strict=True):
        for (y, rows), (z, columns) in itertools.product(
            enumerate(bins(*box[1::2], 2)), enumerate(bins(*box[::2] / 2, 3))
        ):
            part = x[n, rows, columns]
            np.testing.assert_array_equal(result[y, z], part.max(axis=(0, 1)) if part.size else 0)


@pytest.mark.parametrize(("box", "image"), [([0, 0, 5, 1], 0), ([2, 0, 1, 1], 0), ([0, 0, 1, 1], 1)])
def test_a_bad_region_fails_the_run(device, box, image):
    with fails("OP_FAILED", r"ROI_POOLING \(operation 0\): a region is"):
        run(device, "ROI_POOLING", floats(1, 4, 4, 1), [np.float32([box]), [image], 1, 1, 1.0, 1.0, False])


@pytest.mark.parametrize(("by_class", "limit", "each"), [(True, 9, 2), (True, 200, 50), (False, 6, 2), (False, 50, 7)])
def test_devices_choose_the_same_detections_among_ties(by_class, limit, each):
    random = np.random.default_rng(limit)
    scores = (random.integers(0, 5, (2, 30, 4)) / 4).astype(np.float32)
    anchors = np.concatenate([random.integers(0, 4, (30, 2)), random.integers(1, 4, (30, 2))], axis=1).astype(
        np.float32
    )
    rest = [np.zeros((2, 30, 5)), anchors, 1.0, 1.0, 1.0, 1.0, by_class, limit, each, each, 0.25, 0.25, by_class]
    cpu, reference = (run(d, "DETECTION_POSTPROCESSING", scores, rest, F32, F32, I32, I32) for d in nnapi.devices()[:2])
    assert reference[3].min() > 1
    for ours, expected in zip(cpu, reference, strict=True):
        np.testing.assert_array_equal(ours, expected)


@may_fall_back
@pytest.mark.parametrize(("least_side", "count"), [(0.5, 2), (100.0, 0)])
def test_a_two_stage_detector_with_no_declared_shapes(device, least_side, count):
    net = Net()
    features, sizes = net.input(F32, 1, 2, 2, 1), [[8.0, 8.0]]
    proposing = [features, np.zeros((1, 2, 2, 4)), [[0.0, 0, 4, 4]], sizes, 4.0, 4.0, -1, 2, 0.5, least_side, False]
    _, boxes, images = net.op("GENERATE_PROPOSALS", proposing, F32, F32, I32)
    crops = net.op("ROI_ALIGN", [features, boxes, images, 1, 1, 4.0, 4.0, 1, 1, False], F32)
    scores = net.op("FULLY_CONNECTED", [crops, np.zeros((2, 1)), [0.0, 0.75], 0], F32)
    deltas = net.op("FULLY_CONNECTED", [crops, np.zeros((8, 1)), [0.0] * 4 + [0.25, 0, 0, 0], 0], F32)
    moved = net.op("AXIS_ALIGNED_BBOX_TRANSFORM", [boxes, deltas, images, sizes], F32)
    model = net.finish(
        *net.op("BOX_WITH_NMS_LIMIT", [scores, moved, images, 0.1, -1, 0, 0.5, 1.0, 0.1], F32, F32, I32, I32)
    )
    results = compiled(model, device).run(np.float32([0.9, 0.1, 0.2, 0.8]).reshape(1, 2, 2, 1))
    assert results[1].shape == (count, 4)
    assert results[1].tolist() == [[1, 0, 5, 4], [5, 4, 8, 8]][:count]


@pytest.mark.parametrize(
    ("name", "rest", "output", "message"),
    [
        ("ADD", [[1.0, 2.0, 3.0], 0], F32, "broadcast"),
        ("ADD", [[1.0], 9], F32, "9 is no FuseCode"),
        ("ADD", [None, 0], F32, "input 1 cannot be omitted"),
        ("RELU", [], OperandType(F32, [8]), "cannot have the shape"),
        ("GATHER", [0, [1]], F32, "out of range"),
        ("SPLIT", [1, 2], F32, "1 output.* for 2 part"),
        ("CONV_2D", [floats(2, 1, 1, 1), [0.0, 0.0], 1, 1, 1, 0], F32, "does not fit 2 input channel"),
        ("DEPTHWISE_CONV_2D", [floats(1, 1, 1, 4), floats(4), 1, 1, 1, 1, 0], F32, "does not fit"),
        ("MAX_POOL_2D", [3, 1, 1, 1, 1, 0], F32, "3 is no PaddingCode"),
    ],
)
def test_operands_that_contradict_each_other_fail_the_run(device, name, rest, output, message):
    with fails("OP_FAILED", rf"{name} \(operation 0\): .*{message}"):
        run(device, name, floats(1, 2, 2, 2), rest, output)


def test_an_output_must_have_the_scale_that_the_operation_gives(device):
    with fails("OP_FAILED", "must have the scale 0.00390625 and the zero point 0"):
        run(device, "LOGISTIC", np.uint8([1]), [], code=U8, scale=0.5)


@pytest.mark.parametrize("shape", [(1,), (1, 1, 1)])
def test_select_keeps_the_shape_of_a_single_element(device, shape):
    net = Net()
    inputs = [net.input(code, *shape) for code in (BOOLS, F32, F32)]
    model = net.finish(net.op("SELECT", inputs, OperandType(F32, shape)))
    (y,) = compiled(model, device).run(np.zeros(shape, bool), np.ones(shape, "f4"), np.full(shape, 2, "f4"))
    np.testing.assert_array_equal(y, np.full(shape, 2, "f4"), strict=True)


def test_select_does_not_broadcast():
    net = Net()
    model = net.finish(net.op("SELECT", [[True], net.input(F32, 2), [1.0, 2.0]], F32))
    with fails("OP_FAILED", "one shape"):
        compiled(model).run(floats(2))


def test_what_is_not_finite_reaches_only_the_bins_of_roi_align_that_sample_it(device):
    net, x = Net(), floats(2, 8, 8, 4)
    regions = [[0.0, 0.0, 2.0, 2.0], [4.0, 4.0, 7.0, 7.0], [0.0, 0.0, 2.0, 2.0]], [0, 0, 1]
    model = net.finish(net.op("ROI_ALIGN", [net.input(F32, *x.shape), *regions, 1, 1, 1.0, 1.0, 2, 2, False], F32))
    (expected,) = compiled(model, device).run(x)
    x[0, 1, 1], x[0, 0, 0, 3] = (np.inf, -np.inf, np.nan, np.inf), -np.inf
    expected[0, 0, 0] = np.inf, -np.inf, np.nan, np.nan
    np.testing.assert_array_equal(compiled(model, device).run(x)[0], expected)
