"""Operations on regions of images, spelled out in builtins. A box is (x1, y1, x2, y2).

The number of regions may be known only at run time, and may be zero, so it appears in no shape but as -1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.nnapi.operands import Lifetime
from nnkiln.nnapi.translation.scope import Call, Layout, require_quantization, translates
from nnkiln.transform.values import INTEGER, Value, element

_LONGEST_KEYPOINT_SHIFT = 1.5  # pixels
_EIGHTHS = element(DType.UINT16, 0.125)


def coordinates(call: Call, position: int) -> Value:
    """Places or sizes in an image, in float32. Android gives a temporary this scale whatever it declares."""
    operand = call.operation.inputs[position]
    if call[position].is_quantized and operand.lifetime is not Lifetime.TEMPORARY:
        require_quantization(operand, _EIGHTHS)
    return call[position].real()


def boxes_of(call: Call, position: int) -> Value:
    """An input of one box a row, in float32."""
    call.require_rank(position, 2)
    call.require(call.size(position, 1) == 4, f"{call.operation.inputs[position]} must have rows of four")
    return coordinates(call, position)


def are_ordered(boxes: Value) -> Value:
    low, high = boxes.split(2, axis=1)
    return low.compare("LESS_EQUAL", high).reduce("REDUCE_ALL", 1)


def _require_one_each(call: Call, position: int, boxes: int) -> None:
    """An input has a row for each box. Arithmetic would broadcast a single one."""
    ours, theirs = ((call[at].sizes or (None,))[0] for at in (position, boxes))
    call.require(None in (ours, theirs) or ours == theirs, f"input {position} has {ours} row(s) for {theirs} box(es)")


@dataclass(frozen=True)
class _Span:
    """Where the regions lie along one axis of the image: each of `start` and `end` is [region, 1, 1, 1]."""

    start: Value
    end: Value
    extent: int
    bins: int

    @property
    def bin_numbers(self) -> Array:
        return np.arange(self.bins).reshape(-1, 1, 1)


def _regions(call: Call, layout: Layout, table: Array) -> tuple[Value, _Span, _Span]:
    """The row of `table` for each region's image, and the regions' spans along the height and the width."""
    height, width = layout.size(1), layout.size(2)
    scales = [np.reciprocal(np.float32(call.positive(position, "the stride"))) for position in (6, 5)]
    boxes = boxes_of(call, 1) * (scales * 2)
    call.require_rank(2, 1)
    _require_one_each(call, 2, boxes=1)
    inside = boxes.compare("GREATER_EQUAL", 0) & boxes.compare("LESS_EQUAL", [width, height] * 2)
    valid = inside.reduce("REDUCE_ALL", 1) & are_ordered(boxes)
    problem = "a region is upside down, reaches outside its image, or has a batch index out of range"
    rows = call.builder.guarded(call[2], valid, call.builder.constant_value(table), problem)
    x1, y1, x2, y2 = boxes.reshape(-1, 1, 1, 4).split(4, axis=3)
    bins = [call.positive(position, "the output's size") for position in (3, 4)]
    return rows, _Span(y1, y2, height, bins[0]), _Span(x1, x2, width, bins[1])


def _interpolation(call: Call, span: _Span, samples: int) -> Value:
    """[region, bin, pixel]: what each pixel adds to the mean of a bin's evenly spaced, interpolated samples."""
    call.require(samples >= 0, f"the number of samples, {samples}, is negative")
    step = (span.end - span.start).maximum(1) / span.bins
    count = call.builder.constant_value(float(samples)) if samples else step.apply("CEIL")
    sample = np.arange(samples or math.ceil(span.extent / span.bins)).reshape(-1, 1)
    position = (step * span.bin_numbers + span.start + step / count * (sample + 0.5)).minimum(span.extent - 1)
    nearness = (1 - abs(position - np.arange(span.extent))).maximum(0)
    return (nearness * ((count - sample).clamp(0, 1) / count)).reduce("SUM", 2)


def _without_spreading(average: Callable[[Value], Value], x: Value) -> Value:
    """`average(x)`, in which an infinity or NaN counts only where it has a weight. Times zero it would be NaN."""
    is_below, is_above = x.compare("LESS", math.inf), x.compare("GREATER", -math.inf)  # NaN is neither
    stays_below, stays_above = (
        average((~flags).cast(DType.FLOAT32)).compare("LESS_EQUAL", 0) for flags in (is_below, is_above)
    )
    unless_rising = average(x.where(is_below & is_above, 0)).where(stays_above, -math.inf)
    return unless_rising.where(stays_below, x.builder.constant_value(math.inf).where(stays_above, math.nan))


@translates("ROI_ALIGN")
def _roi_align(call: Call) -> Value:
    """Bilinear sampling is linear and separable: one matrix product along the height, and one along the width."""
    layout = Layout(call, 9)
    x, (batch, height, width, channels) = layout.image().real(), map(layout.size, range(4))
    images, rows, columns = _regions(call, layout, np.eye(batch))
    down = _interpolation(call, rows, call.integer(7)).reshape(-1, rows.bins, 1, height) * images.reshape(
        -1, 1, batch, 1
    )
    across = _interpolation(call, columns, call.integer(8)).reshape(-1, 1, columns.bins, width)

    def sampled(maps: Value) -> Value:
        strips = down.reshape(-1, batch * height).apply("BATCH_MATMUL", maps.reshape(batch * height, width * channels))
        return across.apply("BATCH_MATMUL", strips.reshape(-1, rows.bins, width, channels))

    return layout.restored(sampled(x) if call[0].is_quantized else _without_spreading(sampled, x))


def _bin_pixels(span: _Span) -> tuple[Value, Value]:
    """[region, bin, 1, tap]: each bin's pixels, the last repeated to the longest bin's length; and if it has any."""
    first, last = ((edge + 0.5).apply("FLOOR") for edge in (span.start, span.end))
    step = (last - first + 1).maximum(1) / span.bins
    start = (step * span.bin_numbers + first).apply("FLOOR")
    end = (step * (span.bin_numbers + 1) + first).apply("CEIL").minimum(span.extent)
    taps = np.arange(min(math.ceil((span.extent + 1) / span.bins) + 1, span.extent))
    pixels = (start + taps).minimum(end - 1).clamp(0, span.extent - 1)
    return pixels.cast(DType.INT32), start.compare("LESS", end)


@translates("ROI_POOLING")
def _roi_pooling(call: Call) -> Value:
    layout = Layout(call, 7)
    x, (batch, height, width, channels) = layout.image(), map(layout.size, range(4))
    first_rows, rows, columns = _regions(call, layout, np.arange(batch) * height)
    (y, has_rows), (across, has_columns) = _bin_pixels(rows), _bin_pixels(columns)
    starts = ((y + first_rows.reshape(-1, 1, 1, 1)) * width).apply("EXPAND_DIMS", 4)
    pixels = starts + across.apply("EXPAND_DIMS", 1)  # [region, row, column, tap down, tap across]
    maxima = x.reshape(batch * height * width, channels).take(pixels).reduce("REDUCE_MAX", 3, 4)
    is_filled = has_rows & has_columns.reshape(-1, 1, columns.bins, 1)
    return layout.restored(maxima.where(is_filled, x.tensor.zero_point))


def moved_boxes(boxes: Value, deltas: Value, image_sizes: Value) -> Value:
    """Shift and scale boxes by (dx, dy, dw, dh), and clip them to (height, width). All three broadcast."""
    (low, high), (shift, growth) = boxes.split(2, axis=-1), deltas.split(2, axis=-1)
    size = high - low
    centre, half = (low + high) * 0.5 + shift * size, growth.apply("EXP") * size * 0.5
    return (centre - half).join(centre + half, axis=-1).clamp(0, image_sizes.take([1, 0, 1, 0], axis=-1))


@translates("AXIS_ALIGNED_BBOX_TRANSFORM")
def _transform_boxes(call: Call) -> Value:
    for position, rank in ((1, 2), (2, 1), (3, 2)):
        call.require_rank(position, rank)
    _require_one_each(call, 1, boxes=0)
    _require_one_each(call, 2, boxes=0)
    boxes, (classes, rest) = boxes_of(call, 0), divmod(call.size(1, 1), 4)
    call.require(not rest and call.size(3, 1) == 2, "there must be four deltas for each class, and two sizes an image")
    problem = "a box is upside down, or has a batch index out of range"
    sizes = call.builder.guarded(call[2], are_ordered(boxes), coordinates(call, 3), problem)
    moved = moved_boxes(boxes.reshape(-1, 1, 4), call[1].real().reshape(-1, classes, 4), sizes.reshape(-1, 1, 2))
    return moved.reshape(-1, classes * 4)


@translates("HEATMAP_MAX_KEYPOINT")
def _keypoints(call: Call) -> list[Value]:
    """The peak of each heat map, refined to the extremum of the quadratic through the 3×3 pixels around it."""
    layout = Layout(call, 2)
    side, keypoints = layout.size(1), layout.size(3)
    call.require(side == layout.size(2) >= 2, "the heat maps must be square, and at least 2×2")
    _require_one_each(call, 0, boxes=1)
    maps = layout.image().real().transpose(0, 3, 1, 2).reshape(-1, side, side)
    peak = maps.reshape(-1, side * side).apply("ARG_MAX", 1, like=INTEGER, output_type=DType.INT32).reshape(-1, 1)
    row = peak.apply("FLOOR_DIV", side)
    column, pitch = peak - row * side, side + 2
    framed = maps.apply("MIRROR_PAD", [[0, 0], [1, 1], [1, 1]], mode="REFLECT").reshape(-1, pitch * pitch)
    around = row * pitch + column + [y * pitch + x for y in range(3) for x in range(3)]
    nw, north, ne, west, centre, east, sw, south, se = framed.apply("GATHER", around, axis=1, batch_dims=1).split(9, 1)

    gx, gy = (east - west) * 0.5, (south - north) * 0.5
    hxx, hyy, hxy = west - centre * 2 + east, north - centre * 2 + south, (se - sw - ne + nw) * 0.25
    determinant = hxx * hyy - hxy * hxy
    tolerance = 1e-3 if call.operation.inputs[0].type.dtype == np.float16 else 1e-5
    is_curved = abs(determinant).compare("GREATER_EQUAL", hxx * hyy * tolerance + tolerance)
    shift = ((hxy * gy - hyy * gx).join(hxy * gx - hxx * gy, axis=1) / determinant.where(is_curved, 1)).where(
        is_curved, 0
    )
    shift /= (abs(shift).reduce("REDUCE_MAX", 1, keep=True) / _LONGEST_KEYPOINT_SHIFT).maximum(1)
    dx, dy = shift.split(2, axis=1)
    score = centre + gx * dx + gy * dy + ((hxx * dx + hxy * dy) * dx + (hxy * dx + hyy * dy) * dy) * 0.5

    relative = (column.join(row, axis=1).cast(DType.FLOAT32) + shift + 0.5) / side
    low, high = boxes_of(call, 1).reshape(-1, 1, 4).split(2, axis=2)
    return [score.reshape(-1, keypoints), relative.reshape(-1, keypoints, 2) * (high - low) + low]
