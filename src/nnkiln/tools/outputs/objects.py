"""Things that a model found in a picture. Coordinates are pixels of that picture, upright and at its own size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from nnkiln.graph import Array, InputError
from nnkiln.tools.inputs.images import Frame

MOST_OBJECTS = 300
_BOX = ("left", "top", "right", "bottom")


@dataclass(frozen=True)
class Limits:
    """None stands for what is usual for the kind of model."""

    threshold: float | None = None  # the least score
    iou: float | None = None  # the most that two objects of one class may overlap

    def __post_init__(self) -> None:
        if any(limit is not None and math.isnan(limit) for limit in (self.threshold, self.iou)):
            raise InputError("--threshold and --iou must be numbers")

    def least(self, usual: float) -> float:
        return usual if self.threshold is None else self.threshold


@dataclass(frozen=True, eq=False)
class Mask:
    """Kept as the model's coarse map, since a photograph may have hundreds."""

    logits: Array  # over the whole input
    frame: Frame
    box: Sequence[float]  # nothing outside it counts

    def cut(self) -> tuple[int, int, Array]:
        """The left and the top of the box, and which of its pixels belong to the object."""
        left, top, right, bottom = (round(edge) for edge in self.box)
        if right <= left or bottom <= top:
            return left, top, np.zeros((0, 0), bool)
        corners = self.frame.in_input(np.array([[left, top], [right, bottom]])).clip(0, 1) * self.logits.shape[::-1]
        coarse = Image.fromarray(np.nan_to_num(self.logits.astype(np.float32)))
        fine = coarse.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(corners.ravel().tolist()))
        return left, top, np.asarray(fine) > 0

    def runs(self) -> list[int]:
        """As in COCO: the lengths of the runs outside and inside by turns, down each column of the picture."""
        (left, top, inside), (width, height) = self.cut(), self.frame.size
        columns, rows = np.nonzero(np.diff(np.pad(inside.T, ((0, 0), (1, 1))), axis=1))
        edges, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
        lengths = np.diff([0, *edges[counts == 1], width * height]).tolist()  # a run may go on in the next column
        return lengths if lengths[-1] else lengths[:-1]


@dataclass(frozen=True, eq=False)
class Found:
    index: int  # of its class
    label: str
    score: float
    box: Sequence[float]  # left, top, right and bottom
    corners: Array | None = None  # of a turned box, which `box` then encloses
    key_points: Array | None = None  # x, y and a score
    mask: Mask | None = None

    def plain(self) -> dict[str, Any]:
        """As JSON holds it."""
        entry = {"index": self.index, "label": self.label, "score": self.score, "box": _rounded(self.box)}
        if self.corners is not None:
            entry["corners"] = _rounded(self.corners)
        if self.key_points is not None:
            entry["key_points"] = [[*_rounded(point[:2]), float(point[2])] for point in self.key_points]
        if self.mask is not None:
            runs = self.mask.runs()
            entry["mask"] = {"area": sum(runs[1::2]), "size": self.mask.frame.size[::-1], "counts": runs}
        return entry

    def cells(self) -> list[object]:
        """Under `Objects.headings`."""
        entry = self.plain()
        points = [number for key in ("corners", "key_points") for point in entry.get(key, ()) for number in point]
        return [
            self.index,
            self.label,
            self.score,
            *entry["box"],
            *points,
            *([entry["mask"]["area"]] if self.mask else ()),
        ]


@dataclass(frozen=True)
class Objects:
    found: Sequence[Found]  # the surest first
    threshold: float
    key_points: int = 0  # that each has
    have_corners: bool = False
    have_masks: bool = False

    def headings(self) -> list[str]:
        corners = [f"corner {at} {axis}" for at in range(4 * self.have_corners) for axis in "xy"]
        points = [f"key point {at} {part}" for at in range(self.key_points) for part in ("x", "y", "score")]
        return ["class", "label", "score", *_BOX, *corners, *points, *["mask area"] * self.have_masks]


def surest(scores: Array, rows: Array, threshold: float) -> Array:
    """The positions of the finite rows that score enough, best first."""
    chosen = np.flatnonzero(scores >= threshold)
    chosen = chosen[np.isfinite(rows[chosen]).all(axis=1) & np.isfinite(scores[chosen])]
    return chosen[np.argsort(-scores[chosen], kind="stable")]


def box_around(points: Array, frame: Frame) -> list[float]:
    """Of points in the picture, and within it."""
    return np.array([points.min(axis=0), points.max(axis=0)]).clip(0, frame.size).ravel().tolist()


def turned_corners(box: Array, angle: float) -> Array:
    """Of a centre, a width and a height."""
    cos, sin = math.cos(angle), math.sin(angle)
    return box[:2] + (np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) * box[2:] / 2) @ np.array(
        [[cos, sin], [-sin, cos]]
    )


def _rounded(pixels: Any) -> Any:
    return np.round(np.asarray(pixels, np.float64), 2).tolist()
