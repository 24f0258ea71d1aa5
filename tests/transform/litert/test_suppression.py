"""The loops that stand for NNAPI's suppression choose the same boxes in the same order, also among equal scores."""

import numpy as np
import pytest
from support import const, f32, i32, single_op
from support.conversions import check_converted

from nnkiln.ops.families.suppression import BOX_WITH_NMS_LIMIT, SELECT_DETECTIONS, SELECT_PROPOSALS

pytestmark = pytest.mark.slow


def scores(rng, *shape):
    """Few values, so that many are equal."""
    return (rng.integers(0, 8, shape) / 8).astype(np.float32)


def boxes(rng, *shape):
    low = rng.integers(0, 4, (*shape, 2))
    return np.concatenate([low, low + rng.integers(1, 6, low.shape)], axis=-1).astype(np.float32)


@pytest.mark.parametrize(("kernel", "limit"), [(0, -1), (0, 3), (1, 4), (2, -1), (0, 0)])
def test_box_with_nms_limit(kernel, limit):
    def inputs(rng):
        rows = rng.choice([0, 1, 14, 14])
        images = np.sort(rng.integers(0, 4, rows)).astype(np.int32)
        return [scores(rng, rows, 3), boxes(rng, rows, 3).reshape(rows, 12), images]

    tensors = [f32(1, 3, shape_signature=(-1, 3)), f32(1, 12, shape_signature=(-1, 12)), i32(1, shape_signature=(-1,))]
    settings = map(const, [0.2, limit, kernel, 0.3, 0.5, 0.15])
    check_converted(single_op(BOX_WITH_NMS_LIMIT, [*tensors, *settings], [f32(), f32(), i32(), i32()]), inputs, runs=8)


@pytest.mark.parametrize(("before", "after", "least_side"), [(-1, -1, 1.0), (9, 3, 0.0), (99, 0, 2.0), (5, 5, 9.0)])
def test_proposals(before, after, least_side):
    settings = map(const, [before, after, 0.3, least_side])
    model = single_op(SELECT_PROPOSALS, [f32(2, 16), f32(2, 16, 4), f32(2, 2), *settings], [f32(), f32(), i32()])
    check_converted(model, lambda rng: [scores(rng, 2, 16), boxes(rng, 2, 16), np.float32([[4, 9], [9, 3]])], runs=4)


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(("limit", "each", "threshold"), [(3, 1, 0.2), (4, 2, 0.7), (50, 5, 0.0), (2, 2, 1.0)])
def test_detections(by_class, limit, each, threshold):
    settings = map(const, [by_class, limit, each, each, threshold, 0.3, each == 2])
    model = single_op(SELECT_DETECTIONS, [f32(2, 12, 4), f32(2, 12, 4), *settings], [f32(), f32(), i32(), i32()])
    check_converted(model, lambda rng: [scores(rng, 2, 12, 4), boxes(rng, 2, 12)], runs=4)
