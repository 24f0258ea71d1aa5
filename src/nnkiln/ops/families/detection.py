"""Non-max suppression: of boxes that overlap much, keep the one with the best score. Boxes are (y, x, y, x)."""

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.heap import Heap, first_in_order
from nnkiln.ops.movement import integer, single
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

POST_PROCESS = f"{CUSTOM_PREFIX}TFLite_Detection_PostProcess"


def _overlaps(box: Array, others: Array) -> Array:
    """The intersection over the union of `box` with each of `others`, which are [4, boxes]. Flat boxes have none."""
    extents = np.maximum(np.minimum(box[2:, None], others[2:]) - np.maximum(box[:2, None], others[:2]), 0)
    shared = extents[0] * extents[1]
    area, areas = (box[2] - box[0]) * (box[3] - box[1]), (others[2] - others[0]) * (others[3] - others[1])
    return np.where((areas <= 0) | (area <= 0), 0, shared / (area + areas - shared))


def _suppression_shapes(node: Node) -> Shapes:
    boxes, scores = node.input(0), node.input(1)
    node.require_type(scores, DType.FLOAT32)
    node.require(scores.rank == 1 and boxes.shape == (scores.size, 4), f"{boxes} must be a box for each of {scores}")
    for position in range(3, len(node.inputs)):
        single(node, position, DType.FLOAT32)
    types = [DType.INT32, DType.FLOAT32, DType.INT32] if len(node.inputs) == 6 else [DType.INT32, DType.INT32]
    for output, dtype in zip(node.outputs, types, strict=False):
        node.require_type(output, dtype)
    most = integer(node, 2)
    node.require(most >= 0, f"it cannot select {most} boxes")
    return [*[(most,)] * (len(types) - 1), ()]


@define("NON_MAX_SUPPRESSION_V4", _suppression_shapes, types=[DType.FLOAT32], inputs=5)
@define("NON_MAX_SUPPRESSION_V5", _suppression_shapes, types=[DType.FLOAT32], inputs=6)
def _suppression(node: Node, boxes: Array, scores: Array, *settings: Array) -> list[Array]:
    """With a positive sigma, a lesser overlap lowers a score, and the box queues again (Bodla and others, 2017).

    As in LiteRT, a selected box queues again too. Only its overlap with itself removes it, so a flat one repeats.
    """
    most, too_much, too_low = node.output.size, settings[1].flat[0], settings[2].flat[0]
    sigma = settings[3].flat[0] if len(settings) == 4 else 0
    if sigma < 0:
        node.fail(f"the sigma {sigma} is negative")
    corners = np.concatenate([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])], axis=1).T
    current, compared = list(scores), [0] * len(scores)
    queue = Heap(lambda a, b: current[a] < current[b])
    for candidate in np.flatnonzero(scores > too_low).tolist():
        queue.push(candidate)
    chosen, chosen_scores, count = np.zeros(most, np.int32), np.zeros(most, np.float32), 0
    wanted = min(most, len(queue.items))
    while count < wanted and queue.items:
        box = queue.pop()
        before, overlaps = current[box], _overlaps(corners[:, box], corners[:, chosen[compared[box] : count][::-1]])
        if (overlaps >= too_much).any():
            continue
        for overlap in overlaps if sigma > 0 else ():
            if current[box] > too_low:
                current[box] *= np.float32(np.exp(np.float64(np.float32(-0.5) / sigma * overlap * overlap)))
        compared[box] = count
        if current[box] == before:
            chosen[count], chosen_scores[count], count = box, before, count + 1
        if current[box] > too_low:
            queue.push(box)
    return [chosen, *([chosen_scores] if len(node.outputs) == 3 else []), np.asarray(count)]


@frozen
class PostProcess:
    """The options of TFLite_Detection_PostProcess, under their names in the file."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    num_classes: int = 0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    @property
    def least_score(self) -> np.float32:
        """Finite, so that minus infinity can mark a box that is out."""
        return np.float32(max(self.nms_score_threshold, DType.FLOAT32.finite_limits[0]))

    @property
    def box_scales(self) -> Array:
        return np.array([self.y_scale, self.x_scale, self.h_scale, self.w_scale], np.float32).astype(np.float64)

    @property
    def labels(self) -> int:
        """How many classes are reported for one detection."""
        return 1 if self.use_regular_nms else min(self.max_classes_per_detection, self.num_classes)

    @property
    def pitch(self) -> int:
        """How many rows of the outputs lie between two detections."""
        return 1 if self.use_regular_nms else self.max_classes_per_detection


def _post_process_shapes(node: Node) -> Shapes:
    options, (encodings, scores, anchors) = flex_options(node, PostProcess), map(node.input, range(3))
    for tensor in (encodings, scores, anchors):
        node.require_type(tensor, DType.FLOAT32, DType.UINT8, DType.INT8)
        if tensor.dtype.is_integer:
            node.require_quantized(tensor)
    for output in node.outputs:
        node.require_type(output, DType.FLOAT32)
    node.require(anchors.shape[1:] == (4,), f"{anchors} must have the shape [boxes, 4]")
    leading, classes = (1, anchors.shape[0]), options.num_classes
    fits = encodings.shape[:-1] == leading and encodings.shape[2] >= 4
    node.require(fits, f"{encodings} must have the shape [1, {leading[1]}, 4 or more]")
    fits = classes > 0 and scores.shape in ((*leading, classes), (*leading, classes + 1))
    node.require(fits, f"{scores} must score {leading[1]} boxes for {classes} classes, and perhaps the background")
    node.require(0 < options.nms_iou_threshold <= 1, "nms_iou_threshold must be above 0 and at most 1")
    node.require(options.max_detections >= 0, "max_detections must not be negative")
    node.require(options.max_classes_per_detection > 0, "max_classes_per_detection must be positive")
    node.require(
        options.detections_per_class > 0 or not options.use_regular_nms, "detections_per_class must be positive"
    )
    if anchors.value is not None:
        node.require(not (anchors.value[:, 2:] < anchors.zero_point).any(), f"{anchors} holds a negative size")
    rows = options.max_detections * options.max_classes_per_detection
    return [(1, rows, 4), (1, rows), (1, rows), (1,)]


def real_values(stored: Array, tensor: Tensor) -> Array:
    if tensor.dtype.is_float:
        return stored
    return (stored.astype(np.float32) - tensor.zero_point) * np.float32(tensor.scale)


def _decoded(node: Node, encodings: Array, anchors: Array, scales: Array) -> Array:
    """[4, boxes]. An encoding moves an anchor's centre by a share of its size, and scales that size by a logarithm."""
    moves = np.ascontiguousarray(real_values(encodings, node.input(0)).T) / scales[:, None]
    centres, sizes = np.split(np.ascontiguousarray(real_values(anchors, node.input(2)).T), 2)
    centres, halves = (
        (moves[:2] * sizes + centres).astype(np.float32),
        (0.5 * np.exp(moves[2:]) * sizes).astype(np.float32),
    )
    return np.concatenate([centres - halves, centres + halves])


def _select(options: PostProcess, boxes: Array, scores: Array) -> list[tuple[int, int]]:
    """The group and the box of each detection, best first. `scores` is [groups, boxes]; groups do not interact."""
    live = np.where(scores >= options.least_score, scores, -np.inf)
    taken, selected = [0] * len(live), list[tuple[int, int]]()
    while len(selected) < options.max_detections and live.size:
        group, box = divmod(int(live.argmax()), live.shape[1])
        if live[group, box] == -np.inf:
            break
        selected.append((group, box))
        taken[group] += 1
        live[group, _overlaps(boxes[:, box], boxes) > np.float32(options.nms_iou_threshold)] = -np.inf
        is_full = options.use_regular_nms and taken[group] == options.detections_per_class
        live[group, slice(None) if is_full else box] = -np.inf
    return selected


def _best_classes(scores: list[float], count: int) -> list[int]:
    return first_in_order(count, len(scores), lambda a, b: scores[a] > scores[b])


@define(
    POST_PROCESS,
    _post_process_shapes,
    types=[DType.FLOAT32, DType.UINT8, DType.INT8],
    inputs=3,
    note="Fast and regular suppression. Rows without a detection are zero.",
)
def _post_process(node: Node, encodings: Array, scores: Array, anchors: Array) -> list[Array]:
    """The regular kind suppresses within each class. The fast kind does so once, by each box's best score."""
    options, scores_tensor = flex_options(node, PostProcess), node.input(1)
    scores = scores[0, :, -options.num_classes :]
    best = real_values(np.fmax.reduce(scores, axis=1), scores_tensor)
    candidates = np.flatnonzero(best >= options.least_score)
    boxes = _decoded(node, encodings[0, candidates, :4], anchors[candidates], options.box_scales)
    by_group = (
        real_values(scores[candidates].T.copy(), scores_tensor) if options.use_regular_nms else best[None, candidates]
    )
    selected = _select(options, boxes, by_group)
    found_boxes, found_classes, found_scores = (np.zeros(output.shape, np.float32) for output in node.outputs[:3])
    for number, (group, box) in enumerate(selected):
        row = real_values(scores[candidates[box]], scores_tensor)
        classes = [group] if options.use_regular_nms else _best_classes(row.tolist(), options.labels)
        rows = slice(number * options.pitch, number * options.pitch + options.labels)
        found_boxes[0, rows], found_classes[0, rows], found_scores[0, rows] = boxes[:, box], classes, row[classes]
    return [found_boxes, found_classes, found_scores, np.array([len(selected)])]
