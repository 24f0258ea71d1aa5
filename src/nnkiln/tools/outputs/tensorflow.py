"""What TensorFlow's own detectors and MoveNet give. Their coordinates are a row and then a column, from 0 to 1."""

from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array
from nnkiln.tools.inputs.images import Frame
from nnkiln.tools.outputs.objects import Found, Limits, Objects, box_around, surest

_BOX_THRESHOLD, _POSE_THRESHOLD = 0.5, 0.25
_JOINTS = 17
_ONE_POSE, _SIX_POSES = (1, 1, _JOINTS, 3), (1, 6, 3 * _JOINTS + 5)
_MARGIN = 0.25  # by which a joint may lie outside the input


def detections(
    outputs: Sequence[Array], names: Sequence[Sequence[str]], frame: Frame, limits: Limits, most: int
) -> tuple[int, Objects] | None:
    """The position of the boxes, and the objects. `names` has, for an output of class numbers, each one's label.

    TensorFlow 1 and 2 give the same outputs in different orders, so they are told apart by shape and content.
    """
    numeric = [at for at, values in enumerate(outputs) if values.dtype.kind in "iuf"]
    for position in (at for at in numeric if outputs[at].ndim == 3 and outputs[at].shape[::2] == (1, 4)):
        boxes = outputs[position][0]
        if len(lists := [at for at in numeric if outputs[at].shape == (1, len(boxes))]) != 2:
            continue
        # Labels mark the classes. Failing that they are whole numbers, or else they come first.
        lists.sort(key=lambda at: (not names[at], bool((outputs[at] != np.trunc(outputs[at])).any())))
        classes, scores = (outputs[at][0].astype(np.float64) for at in lists)
        counts = [outputs[at].item() for at in numeric if outputs[at].shape == (1,) and outputs[at].item() >= 0]
        count, threshold, found = int(min([*counts, len(boxes)])), limits.least(_BOX_THRESHOLD), []
        for at in surest(scores[:count], np.column_stack([boxes, classes]), threshold)[:most]:
            box = box_around(frame.in_picture(boxes[at].reshape(2, 2)[:, ::-1]), frame)
            found.append(
                Found(int(classes[at]), names[lists[0]][at] if names[lists[0]] else "", float(scores[at]), box)
            )
        return position, Objects(found, threshold)
    return None


def poses(outputs: Sequence[Array], frame: Frame, limits: Limits, most: int) -> tuple[int, Objects] | None:
    """MoveNet has no description, so its one output must have its shape, and hold only shares and scores."""
    if len(outputs) != 1 or outputs[0].shape not in (_ONE_POSE, _SIX_POSES) or outputs[0].dtype.kind != "f":
        return None
    rows = outputs[0].reshape(outputs[0].shape[1], -1).astype(np.float64)
    joints = rows[:, : 3 * _JOINTS].reshape(-1, _JOINTS, 3)
    if not ((np.abs(rows - 0.5) <= 0.5 + _MARGIN).all() and (np.abs(joints[..., 2] - 0.5) <= 0.5).all()):
        return None
    scores, threshold, found = (
        rows[:, -1] if len(rows) > 1 else joints[..., 2].mean(axis=1),
        limits.least(_POSE_THRESHOLD),
        [],
    )
    for at in surest(scores, rows, threshold)[:most]:
        points, sureness = frame.in_picture(joints[at, :, 1::-1]), joints[at, :, 2]
        seen = points[sureness >= min(threshold, sureness.max())]
        outline = frame.in_picture(rows[at, -5:-1].reshape(2, 2)[:, ::-1]) if len(rows) > 1 else seen
        key_points = np.column_stack([points, sureness])
        found.append(Found(0, "person", float(scores[at]), box_around(outline, frame), key_points=key_points))
    return 0, Objects(found, threshold, _JOINTS)
