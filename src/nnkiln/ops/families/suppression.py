"""The operators that only NNAPI has: three ways to choose among scored boxes by non-maximum suppression.

Their settings are scalar inputs, so a file needs no custom options to hold them.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType, Shape
from nnkiln.ops.movement import single
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

BOX_WITH_NMS_LIMIT = f"{CUSTOM_PREFIX}NNAPI_BOX_WITH_NMS_LIMIT"
SELECT_PROPOSALS = f"{CUSTOM_PREFIX}NNAPI_SELECT_PROPOSALS"
SELECT_DETECTIONS = f"{CUSTOM_PREFIX}NNAPI_SELECT_DETECTIONS"

_FLOAT, _INTEGER, _FLAG = DType.FLOAT32, DType.INT32, DType.BOOL
HARD, LINEAR, GAUSSIAN = range(3)  # BOX_WITH_NMS_LIMIT's kernels

# Takes the scores of the remaining boxes and their overlaps with the chosen one. Gives new scores, and which stay.
_Penalty = Callable[[Array, Array], tuple[Array, Array]]


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union."""
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.asarray(shared / ((others[:, 2:] - others[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod() - shared))


def _drop_overlapping(threshold: Array, scores: Array, overlaps: Array) -> tuple[Array, Array]:
    return scores, ~(overlaps >= threshold)


def _suppress(scores: Array, boxes: Array, candidates: Array, limit: int, penalty: _Penalty) -> Array:
    """Choose the best candidate, penalise the others in `scores`, and so on. A negative limit is none.

    Of equal scores the first in line wins. As on Android, the first in line takes the place of the chosen, and the
    last that of a dropped one.
    """
    chosen: list[int] = []
    line = candidates.copy()
    while line.size and len(chosen) != limit:
        best = scores[line].argmax()
        chosen.append(line[best])
        line[best] = line[0]
        line = line[1:]
        scores[line], stays = penalty(scores[line], _overlaps(boxes[chosen[-1]], boxes[line]))
        count = np.count_nonzero(stays)
        line[:count][~stays[:count]] = line[count:][stays[count:]][::-1]
        line = line[:count]
    return np.array(chosen, np.intp)


def _best_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _suppress_by_class(
    scores: Array, boxes: Array, threshold: Array, class_limit: int, limit: int, penalty: _Penalty
) -> tuple[Array, Array]:
    """The rows and classes chosen from [row, class], the best first. Class 0 is the background."""
    chosen = [
        _suppress(scores[:, label], boxes[:, label], np.flatnonzero(scores[:, label] > threshold), class_limit, penalty)
        for label in range(1, scores.shape[1])
    ]
    rows, labels = np.concatenate(chosen), np.repeat(np.arange(1, scores.shape[1]), [len(each) for each in chosen])
    best = _best_first(scores[rows, labels])[: None if limit < 0 else limit]
    return rows[best], labels[best]


def _check_types(node: Node, tensors: list[DType], settings: list[DType]) -> None:
    for position, dtype in enumerate(tensors):
        node.require_type(node.input(position), dtype)
    for position, dtype in enumerate(settings, len(tensors)):
        single(node, position, dtype)
    for position, output in enumerate(node.outputs):
        node.require_type(output, _FLOAT if position < 2 else _INTEGER)


def _require_shape(node: Node, position: int, *shape: int) -> None:
    node.require(node.input(position).shape == shape, f"{node.input(position)} must have the shape {list(shape)}")


def _limit_shapes(node: Node) -> Shapes:
    _check_types(node, [_FLOAT, _FLOAT, _INTEGER], [_FLOAT, _INTEGER, _INTEGER, _FLOAT, _FLOAT, _FLOAT])
    node.require_rank(node.input(0), 2)
    rows, classes = node.input(0).shape
    node.require(classes > 1, f"{node.input(0)} has no class but the background")
    _require_shape(node, 1, rows, 4 * classes)
    _require_shape(node, 2, rows)
    return [None] * 4


def _list_bounds(node: Node) -> list[Shape]:
    """Every box may be chosen, but for those of the background."""
    rows, columns = node.input(0).shape
    most = rows * (columns - (node.name == BOX_WITH_NMS_LIMIT))
    return [(most, 4) if position == 1 else (most,) for position in range(len(node.outputs))]


@define(BOX_WITH_NMS_LIMIT, _limit_shapes, types=[_FLOAT], inputs=9, note="from NNAPI", bounds=_list_bounds)
def _box_with_nms_limit(node: Node, scores: Array, boxes: Array, images: Array, *settings: Array) -> list[Array]:
    """Gives scores, boxes, classes and images, by image, then by class, then the best first."""
    threshold, limit, kernel, most_overlap, sigma, least_score = (setting.reshape(()) for setting in settings)
    if kernel not in (HARD, LINEAR, GAUSSIAN):
        node.fail(f"the kernel must be 0 (hard), 1 (linear) or 2 (Gaussian), not {kernel}")

    def penalty(scores: Array, overlaps: Array) -> tuple[Array, Array]:
        if kernel == GAUSSIAN:
            scores = scores * np.exp(-overlaps * overlaps / sigma, dtype=np.float64).astype(np.float32)
        else:
            scores = np.where(overlaps < most_overlap, scores, scores * (1 - overlaps) if kernel == LINEAR else 0)
        return scores, ~(scores < least_score)

    scores, boxes, most = scores.copy(), boxes.reshape(*scores.shape, 4), int(limit)
    chosen = [np.empty((2, 0), np.intp)]
    for start, end in pairwise([0, *np.flatnonzero(np.diff(images)) + 1, len(images)]):
        rows, labels = _suppress_by_class(scores[start:end], boxes[start:end], threshold, most, most, penalty)
        chosen.append(np.stack([rows + start, labels])[:, np.argsort(labels, kind="stable")])
    rows, labels = np.concatenate(chosen, axis=1)
    return [scores[rows, labels], boxes[rows, labels], labels, images[rows]]


def _proposal_shapes(node: Node) -> Shapes:
    _check_types(node, [_FLOAT] * 3, [_INTEGER, _INTEGER, _FLOAT, _FLOAT])
    node.require_rank(node.input(0), 2)
    _require_shape(node, 1, *node.input(0).shape, 4)
    _require_shape(node, 2, node.input(0).shape[0], 2)
    return [None] * 3


@define(
    SELECT_PROPOSALS,
    _proposal_shapes,
    types=[_FLOAT],
    inputs=7,
    note="from NNAPI's GENERATE_PROPOSALS",
    bounds=_list_bounds,
)
def _select_proposals(node: Node, scores: Array, boxes: Array, image_sizes: Array, *settings: Array) -> list[Array]:
    """Gives scores, boxes and images. A limit that is not positive is none."""
    before, after, most_overlap, least_side = (setting.reshape(()) for setting in settings)
    scores, chosen = scores.copy(), [np.empty((2, 0), np.intp)]
    for image, (height, width) in enumerate(image_sizes):
        rows = _best_first(scores[image])[:before] if 0 < before < scores.shape[1] else np.arange(scores.shape[1])
        low, sides = boxes[image, rows, :2], boxes[image, rows, 2:] - boxes[image, rows, :2]
        rows = rows[((sides > least_side) & (low + sides / 2 < (width, height))).all(axis=1)]
        rows = _suppress(scores[image], boxes[image], rows, int(after) or -1, partial(_drop_overlapping, most_overlap))
        chosen.append(np.stack([np.full_like(rows, image), rows]))
    images, rows = np.concatenate(chosen, axis=1)
    return [scores[images, rows], boxes[images, rows], images]


def detection_limits(node: Node) -> tuple[bool, int, int]:
    """Whether each class is suppressed apart; the most boxes; and the most boxes a class, or else classes a box."""
    by_class, limit = bool(node.value(2).item()), int(node.value(3).item())
    return by_class, limit, int(node.value(5 if by_class else 4).item())


def _detection_shapes(node: Node) -> Shapes:
    _check_types(node, [_FLOAT] * 2, [_FLAG, _INTEGER, _INTEGER, _INTEGER, _FLOAT, _FLOAT, _FLAG])
    node.require_rank(node.input(0), 3)
    batch, anchors, classes = node.input(0).shape
    node.require(anchors and classes > 1, f"{node.input(0)} has no anchor, or no class but the background")
    _require_shape(node, 1, batch, anchors, 4)
    by_class, limit, each = detection_limits(node)
    node.require(limit > 0 and each > 0, "the limits on detections must be positive")
    slots = limit if by_class else limit * each
    return [(batch, slots), (batch, slots, 4), (batch, slots), (batch,)]


@define(SELECT_DETECTIONS, _detection_shapes, types=[_FLOAT], inputs=9, note="from NNAPI's DETECTION_POSTPROCESSING")
def _select_detections(node: Node, all_scores: Array, all_boxes: Array, *settings: Array) -> list[Array]:
    """Gives scores, boxes, classes and counts. Slots past the count are zero."""
    by_class, limit, each = detection_limits(node)
    threshold, most_overlap, counts_background = (setting.reshape(()) for setting in settings[4:])
    penalty = partial(_drop_overlapping, most_overlap)
    results = [np.zeros(output.shape, output.dtype.numpy) for output in node.outputs]
    for image, (scores, boxes) in enumerate(zip(all_scores.copy(), all_boxes, strict=True)):
        if by_class:
            for_each_class = np.broadcast_to(boxes[:, None], (*scores.shape, 4))
            rows, labels = _suppress_by_class(scores, for_each_class, threshold, each, limit, penalty)
        else:
            best = np.fmax.reduce(scores[:, 1:], axis=1)
            rows = _suppress(best, boxes, np.flatnonzero(best > threshold), limit, penalty)
            ranked = _best_first(scores[rows, 1:])[:, :each] + 1
            rows, labels = np.repeat(rows, ranked.shape[1]), ranked.reshape(-1)
        found = scores[rows, labels], boxes[rows], labels - (not counts_background)
        for result, values in zip(results, found, strict=False):
            result[image, : len(rows)] = values
        results[3][image] = len(rows)
    return results
