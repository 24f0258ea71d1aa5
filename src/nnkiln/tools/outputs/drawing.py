"""Draws what a detector or a segmenter found on the picture that it was given."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnkiln.graph import Array, InputError
from nnkiln.graph.text import spelled_out
from nnkiln.tools.inputs import images
from nnkiln.tools.inputs.files import writing
from nnkiln.tools.outputs.readings import Reading

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
_MASK_OPACITY = 0.55
_SMALLEST_MAP = 4


@dataclass(frozen=True)
class _Detections:
    boxes: Array  # top, left, bottom and right, from 0 to 1
    classes: Reading
    scores: Array


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot write {str(path)!r}: its suffix must be one of {', '.join(_FORMATS)}")


def draw(path: Path, source: Image.Image, readings: Sequence[Reading], threshold: float) -> str:
    """Returns a note on what was drawn."""
    picture = Image.fromarray(images.pixels_for(source, images.Layout(None, None, 3, False, (-1, -1, 3)))[0])
    if detections := _find_detections(readings):
        note = _draw_boxes(picture, detections, threshold)
    elif mask := next((reading for reading in readings if _map_of(reading.values) is not None), None):
        note = _draw_mask(picture, mask, threshold)
    else:
        raise InputError(
            "there is nothing to draw: the outputs are neither boxes [1, N, 4] with classes and scores [1, N], nor a "
            "map [1, height, width, classes]"
        )
    with writing(path) as stream:
        picture.save(stream, _FORMATS[path.suffix.lower()])
    return f"{path.name}: {note}"


def _find_detections(readings: Sequence[Reading]) -> _Detections | None:
    """TensorFlow 1 and 2 give the same outputs in different orders, so they are told apart by shape and content."""
    numeric = [reading for reading in readings if reading.values.dtype.kind in "iuf"]
    for boxes in (reading.values for reading in numeric if reading.values.shape[::2] == (1, 4)):
        lists = [reading for reading in numeric if reading.values.shape == boxes.shape[:2]]
        if boxes.ndim == 3 and len(lists) == 2:
            # Labels mark the classes. Failing that they are whole numbers, or else they come first.
            classes, scores = sorted(lists, key=lambda r: (not r.names, bool((r.values != np.trunc(r.values)).any())))
            counts = [r.values.item() for r in numeric if r.values.shape == (1,) and r.values.item() >= 0]
            return _Detections(boxes[0, : int(min([*counts, boxes.shape[1]]))], classes, scores.values[0])
    return None


def _draw_boxes(picture: Image.Image, detections: _Detections, threshold: float) -> str:
    canvas, scores = ImageDraw.Draw(picture), detections.scores
    shown = [at for at, box in enumerate(detections.boxes) if scores[at] >= threshold and np.isfinite(box).all()]
    for at in sorted(shown, key=lambda at: float(scores[at])):  # the surest on top
        number = int(np.nan_to_num(detections.classes.values[0, at]))
        (top, left), (bottom, right) = (
            np.sort(detections.boxes[at].clip(0, 1).reshape(2, 2), axis=0) * picture.size[::-1]
        )
        canvas.rectangle((left, top, right, bottom), outline=_colour(number), width=max(min(picture.size) // 200, 2))
        name = (detections.classes.names and detections.classes.names[at]) or f"class {number}"
        _caption(picture, (left, top), f"{name} {scores[at]:.2f}", _colour(number))
    return f"{len(shown)} box(es) with a score of at least {threshold:g}"


def _map_of(values: Array) -> Array | None:
    """As [height, width, scores or one value]."""
    if values.ndim not in (3, 4) or len(values) != 1 or values.dtype.kind not in "biuf" or not values.size:
        return None
    if values.ndim == 3:  # many things have this shape, but few hold whole numbers
        grid = values[0, ..., None] if values.dtype.kind != "f" else None
    else:
        _, first, second, third = values.shape
        channels_first = first != second and (second == third or first < min(second, third, _SMALLEST_MAP))
        grid = np.moveaxis(values[0], 0, -1) if channels_first else values[0]
    return grid if grid is not None and min(grid.shape[:2]) >= _SMALLEST_MAP else None


def _draw_mask(picture: Image.Image, reading: Reading, threshold: float) -> str:
    grid = _map_of(reading.values)
    assert grid is not None
    if grid.shape[2] > 1:
        classes = grid.argmax(axis=2)
    elif grid.dtype.kind == "f":
        are_logits = grid.min() < -0.01 or grid.max() > 1.01
        classes = ((0.5 + 0.5 * np.tanh(grid / 2) if are_logits else grid)[..., 0] >= threshold).astype(np.int64)
    else:
        classes = grid[..., 0].astype(np.int64)
    found, places, counts = np.unique(classes, return_inverse=True, return_counts=True)
    palette = np.array([(*_colour(number), 255 * _MASK_OPACITY * (number != 0)) for number in found.tolist()], np.uint8)
    overlay = Image.fromarray(palette[places.reshape(classes.shape)]).resize(picture.size, Image.Resampling.NEAREST)
    picture.paste(overlay, mask=overlay)
    labels, top = {entry.index: entry.label for entry in reading.shares}, 0.0
    for number, count in sorted(zip(found.tolist(), counts.tolist(), strict=True), key=lambda entry: -entry[1]):
        if labels.get(number) and number:
            top = _caption(picture, (0, top), f"{labels[number]} {count / classes.size:.0%}", _colour(number))
    return f"a mask over {np.count_nonzero(classes) / classes.size:.0%} of the picture; class 0 is left clear"


def _caption(picture: Image.Image, corner: tuple[float, float], text: str, colour: tuple[int, ...]) -> float:
    """Returns its lower edge."""
    canvas, size = ImageDraw.Draw(picture), max(min(picture.size) // 32, 11)
    font, text = ImageFont.load_default(size), spelled_out(text[:80])
    width, height = canvas.textlength(text, font) + 6, 1.3 * size
    left, top = max(min(corner[0], picture.width - width), 0), max(min(corner[1], picture.height - height), 0)
    canvas.rectangle((left, top, left + width, top + height), fill=colour)
    canvas.text((left + 3, top), text, "black", font)
    return top + height


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of neighbouring classes apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + 0.618034 * number) % 1, 0.75, 1))
