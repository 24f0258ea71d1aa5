"""Decodes and suppresses what Ultralytics' models give. Their description and the outputs' shapes must agree.

| form | shape | a candidate |
| YOLOv8 and later | [1, numbers, candidates] | centre, size, a score for each class, then the extras |
| YOLOv5 | [1, candidates, numbers] | centre, size, its own score, a score for each class, then the extras |
| already suppressed | [1, candidates, numbers] | two corners, score, class, then the extras |

The extras are a mask's coefficients, key points, or an angle. A turned box always has a centre and a size.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from nnkiln.graph import Array
from nnkiln.tools.inputs.images import Frame
from nnkiln.tools.inputs.ultralytics import Yolo
from nnkiln.tools.outputs.objects import Found, Limits, Mask, Objects, box_around, surest, turned_corners

_THRESHOLD, _IOU, _IOU_OF_V5 = 0.25, 0.7, 0.45  # Ultralytics' own
_MOST_CANDIDATES = 30_000
_LARGEST_SHARE = 4  # exports give shares of the input's size or pixels, and some candidate lies far more pixels in
_TINY = 1e-12


def decode(
    yolo: Yolo, outputs: Sequence[Array], frame: Frame, labels: Mapping[int, str], limits: Limits, most: int
) -> tuple[int, Objects] | None:
    """The position of the output that has the candidates, and the objects. None if they are not understood."""
    tables, maps = ([at for at, values in enumerate(outputs) if values.ndim == rank] for rank in (3, 4))
    has_masks = yolo.task == "segment" or (not yolo.task and bool(maps))
    if (len(tables), len(maps), len(outputs)) != (1, has_masks, 1 + has_masks) or not yolo.classes:
        return None
    if any(len(values) != 1 or values.dtype.kind != "f" or not values.size for values in outputs):
        return None
    prototypes = outputs[maps[0]][0] if has_masks else np.empty((0, 0, 0))
    prototypes = np.moveaxis(prototypes, 0, -1) if frame.channels_first else prototypes
    points, numbers = yolo.key_points if yolo.task == "pose" and yolo.key_points else (0, 0)
    is_turned, table = yolo.task == "obb", outputs[tables[0]][0]
    rows = table if yolo.is_suppressed or not yolo.task else table.T
    first_extra = 6 if yolo.is_suppressed else 4 + (not yolo.task) + yolo.classes
    if rows.shape[1] != first_extra + prototypes.shape[2] + points * numbers + is_turned:
        return None
    if yolo.task == "pose" and numbers not in (2, 3):
        return None

    with np.errstate(all="ignore"):
        scores, classes = _scores(yolo, rows)
        threshold = limits.least(_THRESHOLD)
        chosen = surest(scores, rows, threshold)[:_MOST_CANDIDATES]
        if yolo.is_suppressed:
            chosen = chosen[scores[chosen] > 0]  # the others only fill the output
        size = np.array(frame.input_size)
        boxes = rows[chosen, :4].astype(np.float64) * np.tile(_unit(rows[:, :4], size), 2)
        extras = rows[chosen, first_extra:].astype(np.float64)
        if not (is_turned or yolo.is_suppressed):
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        kept = list(range(min(len(chosen), most)))
        if not yolo.is_suppressed:
            overlaps = partial(_turned_overlaps, boxes, extras[:, 0]) if is_turned else partial(_overlaps, boxes)
            iou = (_IOU if yolo.task else _IOU_OF_V5) if limits.iou is None else limits.iou
            kept = _suppress(classes[chosen], overlaps, iou, most)
        point_unit = _unit(rows[:, first_extra::numbers], size) if points else size

        found = []
        for at in kept:
            outline = turned_corners(boxes[at], extras[at, 0]) if is_turned else boxes[at].reshape(2, 2)
            outline, key_points = frame.in_picture(outline / size), None
            if points:
                stated = extras[at].reshape(points, numbers)
                sureness = stated[:, 2] if numbers == 3 else np.ones(points)
                key_points = np.column_stack([frame.in_picture(stated[:, :2] * point_unit / size), sureness])
            box, index = box_around(outline, frame), int(classes[chosen[at]])
            mask = Mask(prototypes @ extras[at].astype(prototypes.dtype), frame, box) if has_masks else None
            score, corners = float(scores[chosen[at]]), outline if is_turned else None
            found.append(Found(index, labels.get(index, ""), score, box, corners, key_points, mask))
    return tables[0], Objects(found, threshold, points, is_turned, has_masks)


def _scores(yolo: Yolo, rows: Array) -> tuple[Array, Array]:
    """Each candidate's best, and the class that has it."""
    if yolo.is_suppressed:
        return rows[:, 4], np.rint(rows[:, 5])
    by_class = rows[:, 4 : 4 + yolo.classes] if yolo.task else rows[:, 5 : 5 + yolo.classes] * rows[:, 4:5]
    return by_class.max(axis=1), by_class.argmax(axis=1)


def _unit(coordinates: Array, size: Array) -> Array:
    """In the input's pixels, across and down."""
    largest = np.abs(coordinates[np.isfinite(coordinates)]).max(initial=0)
    return size if largest <= _LARGEST_SHARE else np.ones(2)


def _suppress(classes: Array, overlaps: Callable[[int, Array], Array], iou: float, most: int) -> list[int]:
    """Each candidate that is kept removes the later ones of its class that it overlaps."""
    left, kept = np.arange(len(classes)), list[int]()
    while len(left) and len(kept) < most:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        left = left[(classes[left] != classes[best]) | ~(overlaps(best, left) > iou)]
    return kept


def _overlaps(boxes: Array, one: int, others: Array) -> Array:
    """Intersection over union."""
    box, rest = boxes[one], boxes[others]
    shared = (np.minimum(box[2:], rest[:, 2:]) - np.maximum(box[:2], rest[:, :2])).clip(0).prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (rest[:, 2:] - rest[:, :2]).prod(axis=1) - shared + _TINY)


def _turned_overlaps(boxes: Array, angles: Array, one: int, others: Array) -> Array:
    """ProbIoU, with which these models are trained: 1 less the Hellinger distance between the boxes as Gaussians."""

    def covariance(at: Array | int) -> Array:
        along, across, cos, sin = boxes[at, 2] ** 2 / 12, boxes[at, 3] ** 2 / 12, np.cos(angles[at]), np.sin(angles[at])
        return np.array(
            [along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin]
        )

    def determinant(xx: Array, yy: Array, xy: Array) -> Array:
        return (xx * yy - xy**2).clip(_TINY)

    first, second = covariance(one)[:, None], covariance(others)
    (xx, yy, xy), (dx, dy) = (first + second) / 2, (boxes[others, :2] - boxes[one, :2]).T
    spread = determinant(xx, yy, xy)
    distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / spread / 8
    distance += np.log(spread / np.sqrt(determinant(*first) * determinant(*second))) / 2
    return 1 - np.sqrt(1 - np.exp(-distance.clip(0)))
