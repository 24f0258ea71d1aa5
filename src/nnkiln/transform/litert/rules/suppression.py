"""NNAPI's three kinds of non-maximum suppression, as a WHILE that chooses one box in every group at each step.

LiteRT's own suppression differs in its penalties, its thresholds and its order among equal scores. This follows
`ops.families.suppression` in all three. A group is one class of one image, and its candidates stand in a line.
"""

import math
from collections.abc import Callable

import numpy as np

from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.families.suppression import (
    BOX_WITH_NMS_LIMIT,
    GAUSSIAN,
    LINEAR,
    SELECT_DETECTIONS,
    SELECT_PROPOSALS,
    detection_limits,
)
from nnkiln.transform.litert.table import FILES, Replacement, Site, rewrites
from nnkiln.transform.loops import Scope, loop
from nnkiln.transform.values import INTEGER, Argument, Value, element

_NO_LIMIT = 2**31 - 1

# Takes the loop's values and each box's overlap with the chosen one. Gives new scores, and which boxes stay.
_Penalty = Callable[[Scope[str], Value], tuple[Value, Value]]


@frozen
class _Choice:
    """Each is [group, place]. The chosen come first, in the order of choosing."""

    rows: Value  # of the table of boxes
    scores: Value
    is_chosen: Value


def _size(x: Value, axis: int) -> Value:
    return x.shape().take(axis)


def _count_to(count: Value) -> Value:
    return count.builder.constant_value(0).apply("RANGE", count, 1)


def _counted(flags: Value) -> Value:
    return flags.cast(DType.INT32).reduce("SUM", 1, keep=True)


def _ranking(keys: Value, count: Argument = None) -> Value:
    """The places of each row's greatest keys. Of equal ones, the first comes first."""
    count = _size(keys, 1) if count is None else count
    return keys.builder.emit("TOPK_V2", [keys, count], [keys.tensor, INTEGER])[1]


def _picked(x: Value, places: Value) -> Value:
    return x.apply("GATHER", places, axis=1, batch_dims=1)


def _limit(count: Value, least: int) -> Value:
    """A count below `least` means no limit."""
    return count.where(count.compare("GREATER_EQUAL", least), _NO_LIMIT)


def _overlaps(box: Value, others: Value) -> Value:
    (low, high), (other_low, other_high) = box.split(2, axis=2), others.split(2, axis=2)

    def area(sides: Value) -> Value:
        return sides.reduce("REDUCE_PROD", 2)

    shared = area((high.minimum(other_high) - low.maximum(other_low)).maximum(0))
    return shared / (area(other_high - other_low) + area(high - low) - shared)


def _drop_overlapping(values: Scope[str], overlaps: Value) -> tuple[Value, Value]:
    return values["scores"], ~overlaps.compare("GREATER_EQUAL", values["most overlap"])


def _suppress(site: Site, is_candidate: Value, penalty: _Penalty, **start: Value) -> _Choice:
    """`start` has the "scores" and the "rows" of "boxes" by [group, place], a "limit", and what `penalty` reads."""
    order = _ranking(is_candidate.cast(DType.INT32))
    start = {name.replace("_", " "): value for name, value in start.items()} | {
        "rows": _picked(start["rows"], order),
        "scores": _picked(start["scores"], order),
        "end": _counted(is_candidate),
        "places": _count_to(_size(is_candidate, 1)),
        "done": site.builder.constant_value([0]),
    }

    def goes_on(values: Scope[str]) -> Value:
        return values["done"].compare("LESS", values["end"].reduce("REDUCE_MAX", 0, 1).minimum(values["limit"]))

    def step(values: Scope[str]) -> Scope[str]:
        places, done, end = values["places"], values["done"], values["end"]
        is_waiting = places.compare("GREATER_EQUAL", done) & places.compare("LESS", end)
        best = _ranking(values["scores"].where(is_waiting, -math.inf), 1).maximum(done)
        swap = best.where(places.compare("EQUAL", done), done.where(places.compare("EQUAL", best), places))
        rows, scores = _picked(values["rows"], swap), _picked(values["scores"], swap)
        boxes = values["boxes"].take(rows)
        penalised, stays = penalty({**values, "scores": scores}, _overlaps(boxes.take(done, axis=1), boxes))
        is_left = is_waiting & places.compare("GREATER", done)
        scores, is_dropped = penalised.where(is_left, scores), is_left & ~stays
        # The first gap is filled by the last box that stays, and so on.
        gaps_before = is_dropped.cast(DType.INT32).apply("CUMSUM", 1, exclusive=True, reverse=False)
        closed = _picked(_ranking(places.where(is_left & stays, -1)), gaps_before).where(is_dropped, places)
        moved = {"rows": _picked(rows, closed), "scores": _picked(scores, closed)}
        return moved | {"end": end - _counted(is_dropped), "done": done + 1}

    last = loop(site, start, goes_on, step)
    return _Choice(last["rows"], last["scores"], start["places"].compare("LESS", last["end"].minimum(last["done"])))


def _best_of_each_image(choice: _Choice, images: Value, limit: Value | int) -> tuple[Value, _Choice]:
    """Join each image's groups, the best first. Also gives the group, within its image, that each came from."""
    shape = images.reshape(1).join(images.builder.constant_value([-1]), axis=0)
    rows, scores, is_chosen = (x.apply("RESHAPE", shape) for x in (choice.rows, choice.scores, choice.is_chosen))
    order = _ranking(scores.where(is_chosen, -math.inf))
    is_kept = _count_to(_size(order, 1)).compare("LESS", _counted(is_chosen).minimum(limit))
    groups = order.apply("FLOOR_DIV", _size(choice.rows, 1))
    return groups, _Choice(_picked(rows, order), _picked(scores, order), is_kept)


def _listed(is_kept: Value, *tables: Value) -> list[Value]:
    """The kept elements of each table, row by row."""
    kept = is_kept.reshape(-1).apply("WHERE", like=element(DType.INT64)).reshape(-1)
    return [table.reshape(-1).take(kept) for table in tables]


def _soft_penalty(values: Scope[str], overlaps: Value) -> tuple[Value, Value]:
    scores, kernel = values["scores"], values["kernel"]
    lowered = (scores * (1 - overlaps)).where(kernel.compare("EQUAL", LINEAR), 0)
    stepped = scores.where(overlaps.compare("LESS", values["most overlap"]), lowered)
    smooth = scores * ((0 - overlaps) * overlaps / values["sigma"]).apply("EXP")
    scores = smooth.where(kernel.compare("EQUAL", GAUSSIAN), stepped)
    return scores, ~scores.compare("LESS", values["least score"])


@rewrites(BOX_WITH_NMS_LIMIT, targets=FILES)
def _box_with_nms_limit(site: Site) -> list[Value]:
    site.check()
    builder = site.builder
    threshold, limit, kernel, most_overlap, sigma, least_score = (x.reshape() for x in site.given[3:])
    # One more row, which is never a candidate, keeps every tensor from being empty.
    scores = site[0].apply("PADV2", [[0, 1], [0, 0]], [-math.inf])
    boxes, images = site[1].apply("PAD", [[0, 1], [0, 0]]).reshape(-1, 4), site[2].apply("PAD", [[0, 1]])
    count, classes = _size(scores, 0), _size(scores, 1)
    before = images.take((_count_to(count) - 1).maximum(0))
    runs = images.compare("NOT_EQUAL", before).cast(DType.INT32).apply("CUMSUM", 0, exclusive=False, reverse=False)
    run_count = runs.reduce("REDUCE_MAX", 0) + 1
    groups = _count_to(run_count * (classes - 1)).reshape(-1, 1)
    rows = _count_to(count) * classes + (groups.apply("FLOOR_MOD", classes - 1) + 1)
    by_group, limit = scores.reshape(-1).take(rows), _limit(limit, least=0)
    is_candidate = by_group.compare("GREATER", threshold) & runs.compare(
        "EQUAL", groups.apply("FLOOR_DIV", classes - 1)
    )
    settings = {"kernel": kernel, "most_overlap": most_overlap, "sigma": sigma, "least_score": least_score}
    choice = _suppress(
        site, is_candidate, _soft_penalty, scores=by_group, rows=rows, boxes=boxes, limit=limit, **settings
    )
    labels, best = _best_of_each_image(choice, run_count, limit)
    by_class = _ranking((builder.constant_value(0) - labels).where(best.is_chosen, -_NO_LIMIT))
    rows, scores = _listed(best.is_chosen, _picked(best.rows, by_class), _picked(best.scores, by_class))
    return [scores, boxes.take(rows), rows.apply("FLOOR_MOD", classes), images.take(rows.apply("FLOOR_DIV", classes))]


@rewrites(SELECT_PROPOSALS, targets=FILES)
def _select_proposals(site: Site) -> list[Value]:
    site.check()
    scores, boxes, image_sizes = site[0], site[1].reshape(-1, 4), site[2]
    before, after, most_overlap, least_side = (x.reshape() for x in site.given[3:])
    count, before = _size(scores, 1), _limit(before, least=1)
    order = _ranking(scores).where(before.compare("LESS", count), _count_to(count))
    order = order.take(_count_to(count.minimum(before)), axis=1)
    rows = order + _count_to(_size(scores, 0)).reshape(-1, 1) * count
    low, high = boxes.take(rows).split(2, axis=2)
    sides, bounds = high - low, image_sizes.take([[1, 0]], axis=1)
    fits = (sides.compare("GREATER", least_side) & (low + sides / 2).compare("LESS", bounds)).reduce("REDUCE_ALL", 2)
    start = {"scores": _picked(scores, order), "rows": rows, "boxes": boxes, "most_overlap": most_overlap}
    choice = _suppress(site, fits, _drop_overlapping, limit=_limit(after, least=1), **start)
    rows, scores = _listed(choice.is_chosen, choice.rows, choice.scores)
    return [scores, boxes.take(rows), rows.apply("FLOOR_DIV", count)]


@rewrites(SELECT_DETECTIONS, targets=FILES)
def _select_detections(site: Site) -> Replacement:
    if any(x.tensor.value is None for x in site.given[2:6]):  # they decide the outputs' shapes
        return None
    site.check()
    builder, (by_class, limit, each) = site.builder, detection_limits(site.node)
    threshold, most_overlap, counts_background = (x.reshape() for x in site.given[6:])
    scores, boxes = site[0].crop((0, 0, 1), (0, 0, 0)), site[1].reshape(-1, 4)
    images, anchors, classes = (_size(scores, axis) for axis in range(3))
    table, groups = scores.reduce("REDUCE_MAX", 2), _count_to(images)
    if by_class:
        table = scores.transpose(0, 2, 1).apply("RESHAPE", anchors * [0, 1] + [-1, 0])
        groups = _count_to(images * classes).apply("FLOOR_DIV", classes)
    rows = groups.reshape(-1, 1) * anchors + _count_to(anchors)
    start = {"scores": table, "rows": rows, "boxes": boxes, "most_overlap": most_overlap}
    most = builder.constant_value(each if by_class else limit)
    choice = _suppress(site, table.compare("GREATER", threshold), _drop_overlapping, limit=most, **start)

    slots = builder.constant_value(np.arange(limit if by_class else limit * each))
    if by_class:
        labels, choice = _best_of_each_image(choice, images, limit)
        places, found = slots.minimum(classes * anchors - 1), _counted(choice.is_chosen)
        rows, labels = choice.rows.take(places, axis=1), labels.take(places, axis=1)
    else:
        per_box = classes.minimum(each)
        rows = choice.rows.take(slots.apply("FLOOR_DIV", per_box).minimum(anchors - 1), axis=1)
        ranked = _ranking(scores.apply("RESHAPE", classes * [0, 1] + [-1, 0]), per_box).reshape(-1)
        labels, found = (
            ranked.take(rows * per_box + slots.apply("FLOOR_MOD", per_box)),
            _counted(choice.is_chosen) * per_box,
        )
    is_filled = slots.compare("LESS", found)
    return [
        scores.reshape(-1).take(rows * classes + labels).where(is_filled, 0),
        boxes.take(rows).where(is_filled.apply("EXPAND_DIMS", 2), 0),
        (labels + counts_background.cast(DType.INT32)).where(is_filled, 0),
        found.reshape(-1),
    ]
