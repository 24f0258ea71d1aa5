import numpy as np
import pytest
from support import (
    check,
    check_fails,
    check_refused,
    const,
    f32,
    given,
    i8,
    i32,
    random_inputs,
    run_litert,
    single_op,
    u8,
    weights,
)

POST_PROCESS = "CUSTOM:TFLite_Detection_PostProcess"
OPTIONS = {
    "max_detections": 6, "max_classes_per_detection": 1, "nms_score_threshold": 0.02, "nms_iou_threshold": 0.4,
    "num_classes": 9, "y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0,
}  # fmt: skip


def suppression(boxes, scores, most, overlap, least, sigma=None):
    inputs = [boxes, scores, const(most), given(overlap), given(least)]
    if sigma is None:
        return single_op("NON_MAX_SUPPRESSION_V4", inputs, [i32(), i32()])
    return single_op("NON_MAX_SUPPRESSION_V5", [*inputs, given(sigma)], [i32(), f32(), i32()])


@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
@pytest.mark.parametrize(
    ("count", "most", "overlap", "least"), [(60, 20, 0.3, -1.0), (9, 12, 0.6, 0.1), (5, 3, 0.0, 9.0)]
)
def test_suppression(count, most, overlap, least, sigma):
    check(suppression(f32(count, 4), f32(count), most, overlap, least, sigma), runs=5)


@pytest.mark.parametrize("sigma", [None, 0.4])
def test_suppression_settles_ties_as_litert_does(sigma):
    scores = given(np.random.default_rng(0).integers(1, 4, 70), f32())
    check(suppression(f32(70, 4), scores, 30, 0.3, 0.0, sigma), runs=5)


def test_suppression_of_a_flat_box():
    check(suppression(given([[0, 0, 1, 1], [0, 0, 0, 1], [2, 2, 3, 3]], f32()), given([3.0, 2.0, 1.0]), 4, 0.5, 0.0))


@pytest.mark.parametrize(("count", "most"), [(0, 3), (3, 0)])
def test_suppression_of_nothing(count, most):
    check(suppression(f32(count, 4), f32(count), most, 0.5, 0.0, 0.0))


def test_a_negative_sigma_fails_the_run():
    check_fails(suppression(f32(3, 4), f32(3), 2, 0.5, 0.0, -1.0), match="negative")


def float_inputs(boxes=40, classes=10, coordinates=4):
    return [f32(1, boxes, coordinates), f32(1, boxes, classes), weights(f32(boxes, 4, span=(0.1, 0.9)))]


def byte_inputs(kind=u8, shift=0, score_scale=1 / 256, score_zero=0):
    """So few distinct scores that most of them tie."""
    scores = kind(1, 40, 10, scale=score_scale, zero_point=score_zero - shift, span=(-shift, 9 - shift))
    anchors = weights(kind(40, 4, scale=0.004, zero_point=-shift, span=(20 - shift, 250 - shift)))
    return [kind(1, 40, 4, scale=0.03, zero_point=120 - shift), scores, anchors]


def post_process(inputs, **changes):
    return single_op(POST_PROCESS, inputs, [f32()] * 4, custom_options=OPTIONS | changes)


def check_detections(model, written_rows):
    """LiteRT leaves the rows without a detection unwritten, and we zero them."""

    def expected(*inputs):
        *tables, count = run_litert(model, inputs)
        unwritten = np.setdiff1d(np.arange(tables[0].shape[1]), written_rows(int(count[0])))
        for table in tables:
            table[:, unwritten] = 0
        return [*tables, count]

    return check(model, expected=expected, runs=4, atol=0 if model.subgraphs[0].tensors[0].quantization else 1e-5)


@pytest.mark.parametrize("inputs", [float_inputs(), float_inputs(7, 9, 6), byte_inputs()])
@pytest.mark.parametrize(
    ("labels", "most", "least"), [(1, 6, 0.02), (1, 50, 0.03), (3, 6, 0.02), (12, 2, 0), (1, 3, 9)]
)
def test_fast_post_process(inputs, labels, most, least):
    model = post_process(inputs, max_classes_per_detection=labels, max_detections=most, nms_score_threshold=least)
    check_detections(model, lambda count: np.add.outer(np.arange(count) * labels, np.arange(min(labels, 9))))


@pytest.mark.parametrize("inputs", [float_inputs(), byte_inputs(), byte_inputs(score_scale=0.013, score_zero=3)])
@pytest.mark.parametrize(("per_class", "most", "labels"), [(100, 12, 1), (2, 30, 1), (3, 5, 2)])
def test_regular_post_process(inputs, per_class, most, labels):
    options = {"detections_per_class": per_class, "max_detections": most, "max_classes_per_detection": labels}
    check_detections(post_process(inputs, use_regular_nms=True, **options), np.arange)


def test_signed_bytes_give_what_unsigned_ones_do():
    unsigned, signed = post_process(byte_inputs()), post_process(byte_inputs(i8, 128))
    inputs = random_inputs(unsigned, np.random.default_rng(0))
    check(signed, [x.astype(int) - 128 for x in inputs], expected=check(unsigned, inputs))


@pytest.mark.parametrize(
    ("inputs", "changes", "problem"),
    [
        (float_inputs(), {"num_classes": 5}, "5 classes"),
        (float_inputs(), {"nms_iou_threshold": 0}, "nms_iou_threshold"),
        (float_inputs(), {"max_detections": -1}, "negative"),
        (float_inputs(), {"detections_per_class": 2**32}, "32 bits"),
        (float_inputs(), {"max_detections": "ten"}, "map of numbers"),
        (float_inputs(), {"max_detections": float("inf")}, "map of numbers"),
        (float_inputs(), {"use_regular_nms": True, "detections_per_class": 0}, "positive"),
        (float_inputs(coordinates=3), {}, "4 or more"),
        ([*float_inputs()[:2], weights(f32(40, 4))], {}, "negative size"),
    ],
)
def test_refused(inputs, changes, problem):
    check_refused(post_process(inputs, **changes), problem)


def test_damaged_options_are_refused():
    intact = post_process(float_inputs()).subgraphs[0].operators[0].custom_options
    for damaged in (b"", b"\1", intact[:-1], intact[len(intact) // 2 :], b"\xff" * 40):
        check_refused(single_op(POST_PROCESS, float_inputs(), [f32()] * 4, custom_options=damaged))
