"""Detection: builtins decode the boxes, and an operator that only NNAPI has chooses among them."""

import numpy as np

from nnkiln.nnapi.translation.regions import boxes_of, coordinates, moved_boxes
from nnkiln.nnapi.translation.scope import Call, Layout, translates
from nnkiln.ops.families.suppression import BOX_WITH_NMS_LIMIT, SELECT_DETECTIONS, SELECT_PROPOSALS
from nnkiln.transform.values import FLOAT, INTEGER, Argument, Value, with_sizes


def _as_lists(results: list[Value]) -> list[Value]:
    """Scores, boxes and indices, of a length that only the run can tell."""
    for position, value in enumerate(results):
        value.builder.tensors[value.index] = with_sizes(value.tensor, (None, 4) if position == 1 else (None,))
    return results


@translates("BOX_WITH_NMS_LIMIT")
def _box_with_nms_limit(call: Call) -> list[Value]:
    inputs = [call[0].real(), coordinates(call, 1), *(call[position] for position in range(2, call.count))]
    return _as_lists(call.builder.emit(BOX_WITH_NMS_LIMIT, inputs, [FLOAT, FLOAT, INTEGER, INTEGER]))


@translates("GENERATE_PROPOSALS")
def _generate_proposals(call: Call) -> list[Value]:
    layout = Layout(call, 10)
    scores, deltas = layout.image(0).real(), layout.image(1).real()
    batch, height, width, anchors = map(layout.size, range(4))
    shapes = [
        [call.size(1, layout.axis(axis)) for axis in range(4)],
        call.size(2, 0),
        [call.size(3, 0), call.size(3, 1)],
    ]
    fits = shapes == [[batch, height, width, anchors * 4], anchors, [batch, 2]]
    call.require(fits, f"the deltas, anchors and image sizes do not fit scores of {[batch, height, width, anchors]}")
    y, x = np.indices((height, width), np.float32) * np.array([call.real(4), call.real(5)], np.float32).reshape(2, 1, 1)
    placed = (boxes_of(call, 2) + np.stack([x, y, x, y], axis=-1).reshape(-1, 1, 4)).reshape(-1, 4)
    sizes = coordinates(call, 3)
    boxes = moved_boxes(placed, deltas.reshape(batch, -1, 4), sizes.reshape(batch, 1, 2))
    inputs = [scores.reshape(batch, -1), boxes, sizes, *(call[position] for position in range(6, 10))]
    return _as_lists(call.builder.emit(SELECT_PROPOSALS, inputs, [FLOAT, FLOAT, INTEGER]))


@translates("DETECTION_POSTPROCESSING")
def _detection_postprocessing(call: Call) -> list[Value]:
    """Here anchors are (y, x, height, width), and boxes (y1, x1, y2, x2)."""
    call.require_rank(1, 3)
    keypoints = call.size(1, 2) - 4
    call.require(keypoints >= 0 and call.size(1, 1) == call.size(2, 0), "there must be four deltas for each anchor")
    scales = [call.positive(position, "the scale") for position in range(3, 7)]
    shift, growth = (call[1].crop((0, 0, 0), (0, 0, keypoints)) / scales).split(2, axis=2)
    middle, size = boxes_of(call, 2).split(2, axis=1)
    centre, half = shift * size + middle, growth.apply("EXP") * size * 0.5
    boxes = (centre - half).join(centre + half, axis=2)
    settings: list[Argument] = [call.flag(7), *call.integers(8, 3), call[11], call[12], call.flag(13)]
    return call.builder.emit(SELECT_DETECTIONS, [call[0], boxes, *settings], [FLOAT, FLOAT, INTEGER, INTEGER])
