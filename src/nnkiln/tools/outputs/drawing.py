"""Draws what a model found on the picture that it was given."""

import colorsys
import io
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnkiln.graph import Array, InputError
from nnkiln.graph.text import spelled_out
from nnkiln.tools.inputs import images
from nnkiln.tools.outputs import tensorflow
from nnkiln.tools.outputs.objects import MOST_OBJECTS, Found, Limits
from nnkiln.tools.outputs.readings import Reading

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
_LONGEST_SIDES = {"JPEG": 65_500, "WEBP": 16_383}
_MASK_OPACITY = 0.55
_SMALLEST_MAP = 4
_SEEN = 0.3  # the least score of a key point that is drawn
_JOINTS = 17  # of a person in COCO's order, and the chains of them: head, trunk, arms and legs
_LIMBS = (3, 1, 0, 2, 4), (5, 6, 12, 11, 5), (5, 7, 9), (6, 8, 10), (11, 13, 15), (12, 14, 16)


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot write {str(path)!r}: its suffix must be one of {', '.join(_FORMATS)}")


def format_for(path: Path) -> str | None:
    return _FORMATS.get(path.suffix.lower())


def draw(frame: images.Frame | None, readings: Sequence[Reading], limits: Limits) -> tuple[Image.Image, str]:
    """The picture with what was found, and a note on that."""
    if frame is None or frame.source is None:
        raise InputError("there is nothing to draw on, as no input is an image file")
    picture = Image.fromarray(images.pixels_for(frame.source, images.Layout(None, None, 3, False, (-1, -1, 3)))[0])
    objects = next((reading.objects for reading in readings if reading.objects), None)
    is_undecoded = any(reading.port.yolo and reading.port.yolo.task != "semantic" for reading in readings)
    if not objects and not is_undecoded:  # to ask for a drawing is to say that there are boxes or a map
        values, names = [reading.values for reading in readings], [reading.names for reading in readings]
        found = tensorflow.detections(values, names, frame, limits, MOST_OBJECTS)
        objects = found and found[1]
        if not objects and (mask := next((r for r in readings if _map_of(r.values) is not None), None)):
            return picture, _draw_mask(picture, mask, limits.least(0.5))
    if not objects:
        raise InputError(
            "there is nothing to draw: the outputs are not YOLO's or MoveNet's, nor boxes [1, N, 4] with classes and "
            "scores [1, N], nor a map [1, height, width, classes]"
        )
    _draw_objects(picture, objects.found[::-1])  # the surest on top
    return picture, f"{len(objects.found)} box(es) with a score of at least {objects.threshold:g}"


def encoded(picture: Image.Image, path: Path) -> bytes:
    stream, kind = io.BytesIO(), format_for(path)
    if kind in _LONGEST_SIDES and max(picture.size) > _LONGEST_SIDES[kind]:
        raise InputError(
            f"the picture is {picture.width}x{picture.height}, and a side of a {kind} has at most "
            f"{_LONGEST_SIDES[kind]:,} pixels"
        )
    picture.save(stream, kind, quality=90)
    return stream.getvalue()


def _draw_objects(picture: Image.Image, objects: Sequence[Found]) -> None:
    canvas, width = ImageDraw.Draw(picture), max(min(picture.size) // 200, 2)
    for found in objects:
        if found.mask:
            left, top, inside = found.mask.cut()
            if inside.size:
                opacity = Image.fromarray(inside * np.uint8(255 * _MASK_OPACITY))
                picture.paste(_colour(found.index), (left, top, left + opacity.width, top + opacity.height), opacity)
    for found in objects:
        colour = _colour(found.index)
        if found.corners is None:
            canvas.rectangle(tuple(found.box), outline=colour, width=width)
        else:
            canvas.line(_near(picture, found.corners)[[0, 1, 2, 3, 0]].ravel().tolist(), colour, width)
        if found.key_points is not None:
            _draw_pose(canvas, _near(picture, found.key_points[:, :2]), found.key_points[:, 2] >= _SEEN, width)
    for found in objects:
        text = f"{found.label or f'class {found.index}'} {found.score:.2f}"
        _caption(picture, (found.box[0], found.box[1]), text, _colour(found.index))


def _near(picture: Image.Image, points: Array) -> Array:
    """Pillow walks along a whole line, however far out it goes."""
    return points.clip(-2 * max(picture.size), 3 * max(picture.size))


def _draw_pose(canvas: ImageDraw.ImageDraw, points: Array, are_seen: Array, width: int) -> None:
    for number, limb in enumerate(_LIMBS if len(points) == _JOINTS else (), 1):
        for joints in map(list, pairwise(limb)):
            if are_seen[joints].all():
                canvas.line(points[joints].ravel().tolist(), _colour(number), width + 1)
    for x, y in points[are_seen].tolist():
        canvas.ellipse((x - 2 * width, y - 2 * width, x + 2 * width, y + 2 * width), "white", "black")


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
        if labels.get(number) and number and count > classes.size / 200:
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
