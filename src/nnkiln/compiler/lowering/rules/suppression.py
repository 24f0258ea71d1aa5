"""NNAPI's choices among boxes, as routines. They keep candidates in the reference's order, so that ties go alike.

Those that give lists have a last output here, for the length: see `transform.pauses`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, RoutineBuilder, Type, Value, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.heap import Heap, first_in_order, greatest_first, in_order_as_integer
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.compiler.lowering.numerics.double_exp import double_exp
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.suppression import (
    BOX_WITH_NMS_LIMIT,
    GAUSSIAN,
    HARD,
    LINEAR,
    SELECT_DETECTIONS,
    SELECT_PROPOSALS,
    detection_limits,
)


class _Line:
    """Candidates below `total`, in a row."""

    def __init__(self, routine: RoutineBuilder, slots: View, total: int) -> None:
        self._routine, self._slots, self._total, self.end = routine, slots, total, routine.local(0)

    def __getitem__(self, position: Expr) -> Expr:
        return ir.clamp(self._slots[_within(position, self._slots)], 0, self._total - 1)

    def append(self, candidate: Expr) -> None:
        self._put(self.end, candidate)
        self._routine.assign(self.end, self.end + 1)

    def suppress(
        self,
        score: Callable[[Expr], Expr],
        box: Callable[[Expr, int], Expr],
        limit: Value,
        drops: Callable[[Expr, Expr], Expr],
    ) -> Expr:
        """Bring the chosen to the front, the best first, and return how many they are. A negative limit is none.

        `drops` takes a candidate and its overlap with the chosen one, and may change its score.
        """
        routine, end, count = self._routine, self.end, self._routine.local(0)
        with routine.repeat_while((count < end) & ~count.equals(limit)):
            best, at = routine.local(count), routine.local(count + 1)
            with routine.repeat_while(at < end):
                ours, theirs = score(self[at]), score(self[best])  # NaN wins, as in NumPy's argmax
                routine.assign(best, ir.select(theirs.equals(theirs) & ~(ours <= theirs), at, best))
                routine.assign(at, at + 1)
            chosen = routine.local(self[best], (0, self._total - 1))
            self._put(best, self[count])
            self._put(count, chosen)
            routine.assign(count, count + 1)
            routine.assign(at, count)
            with routine.repeat_while(at < end):
                overlap = routine.local(_overlap(*([box(each, k) for k in range(4)] for each in (chosen, self[at]))))
                is_dropped = routine.local(drops(self[at], overlap))
                with routine.when(is_dropped):
                    routine.assign(end, end - 1)
                    self._put(at, self[end])
                routine.assign(at, at + ir.select(is_dropped, 0, 1))
        return count

    def _put(self, position: Expr, candidate: Expr) -> None:
        self._routine.store(self._slots, [_within(position, self._slots)], candidate)


def _within(position: Expr, view: View) -> Expr:
    return ir.clamp(position, 0, view.shape[0] - 1)


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    height, width = (ir.maximum(ir.minimum(a[k + 2], b[k + 2]) - ir.maximum(a[k], b[k]), 0) for k in range(2))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return height * width / (areas[0] + areas[1] - height * width)


@contextmanager
def _counting(routine: RoutineBuilder, start: Value, stop: Expr) -> Iterator[Expr]:
    at = routine.local(start)
    with routine.repeat_while(at < stop):
        yield at
        routine.assign(at, at + 1)


def _best_on_top(routine: RoutineBuilder, slots: View, total: int, score: Callable[[Expr], Expr]) -> Heap:
    """Of equal scores the earlier comes first, and NaN last."""

    def key(index: Expr) -> Expr:
        return ir.select(score(index).equals(score(index)), in_order_as_integer(score(index)), Type.I32.limits[0])

    return Heap(routine, slots, total, lambda a, b: greatest_first(key)(b, a))


def _add_to_lists(routine: RoutineBuilder, lists: Sequence[View], length: Expr, row: Sequence[Expr]) -> None:
    """`row` is a score, four corners, and the numbers for the other lists."""
    scores, boxes, *others = lists
    for output, value in zip((scores, *others), (row[0], *row[5:]), strict=True):
        routine.store(output, [_within(length, output)], value)
    for k in range(4):
        routine.store(boxes, [_within(length, boxes), k], row[1 + k])
    routine.assign(length, length + 1)


@lowers(BOX_WITH_NMS_LIMIT)
def _box_with_nms_limit(node: Node, lowering: Lowering) -> None:
    *lists, total = map(lowering.output, range(5))
    threshold, limit, kernel, most_overlap, sigma, least = (only_element(node, lowering, at) for at in range(3, 9))
    is_known = (kernel >= HARD) & (kernel <= GAUSSIAN)
    lowering.map(
        total, lambda: ir.require(is_known, ir.const(0), "the kernel must be 0 (hard), 1 (linear) or 2 (Gaussian)")
    )
    (rows, classes), images, entries = node.input(0).shape, lowering.input(2), lists[0].size
    if not rows:
        return
    scores = lowering.copy(lowering.temporary(DType.FLOAT32, [rows, classes]), lowering.input(0))
    boxes = lowering.reshape(lowering.input(1), [rows, classes, 4])
    in_line = lowering.temporary(DType.INT32, [rows])
    found_rows, found_labels, ranks, *heaps = (lowering.temporary(DType.INT32, [entries]) for _ in range(5))

    def place(entry: Expr) -> tuple[Expr, Expr]:
        return _within(found_rows[entry], images), ir.clamp(found_labels[entry], 0, classes - 1)

    def penalised(routine: RoutineBuilder, row: Expr, label: Expr, overlap: Expr) -> Expr:
        score = routine.local(scores[row, label])
        with routine.when(kernel.equals(GAUSSIAN)):
            routine.assign(score, score * double_exp(-overlap * overlap / sigma).cast(Type.F32))
        with routine.when(~kernel.equals(GAUSSIAN) & ~(overlap < most_overlap)):
            routine.assign(score, ir.select(kernel.equals(LINEAR), score * (1 - overlap), 0))
        routine.store(scores, [row, label], score)
        return score

    with lowering.routine() as routine:
        length, start = routine.local(0), routine.local(0)
        with routine.repeat_while(start < rows):
            image, end, found = routine.local(images[_within(start, images)]), routine.local(start), routine.local(0)
            with routine.repeat_while((end < rows) & images[_within(end, images)].equals(image)):
                routine.assign(end, end + 1)
            best = _best_on_top(routine, heaps[0], entries, lambda entry: scores[place(entry)])
            with routine.loop(classes - 1) as index:
                label, line = index + 1, _Line(routine, in_line, rows)
                with (
                    _counting(routine, start, end) as row,
                    routine.when(scores[_within(row, images), label] > threshold),
                ):
                    line.append(row)
                count = line.suppress(
                    lambda row: scores[row, label],
                    lambda row, k: boxes[row, label, k],
                    limit,
                    lambda row, overlap: penalised(routine, row, label, overlap) < least,
                )
                with _counting(routine, 0, count) as at:
                    routine.store(found_rows, [_within(found, ranks)], line[at])
                    routine.store(found_labels, [_within(found, ranks)], label)
                    best.push(_within(found, ranks))
                    routine.assign(found, found + 1)
            by_class = Heap(
                routine,
                heaps[1],
                entries,
                lambda a, b: ir.select(
                    found_labels[a].equals(found_labels[b]), ranks[a] > ranks[b], found_labels[a] > found_labels[b]
                ),
            )
            with routine.repeat_while((best.size > 0) & ~by_class.size.equals(limit)):
                entry = best.pop()
                routine.store(ranks, [entry], by_class.size)
                by_class.push(entry)
            with routine.repeat_while(by_class.size > 0):
                row, label = place(by_class.pop())
                corners = [boxes[row, label, k] for k in range(4)]
                _add_to_lists(routine, lists, length, [scores[row, label], *corners, label, image])
            routine.assign(start, end)
        routine.store(total, [], length)


@lowers(SELECT_PROPOSALS)
def _select_proposals(node: Node, lowering: Lowering) -> None:
    *lists, total = map(lowering.output, range(4))
    scores, boxes, image_sizes = map(lowering.input, range(3))
    before, after, most_overlap, least_side = (only_element(node, lowering, at) for at in range(3, 7))
    if not scores.size:
        lowering.map(total, lambda: 0)
        return
    images, anchors = scores.shape
    in_line, in_heap = (lowering.temporary(DType.INT32, [anchors]) for _ in range(2))
    with lowering.routine() as routine:
        length, is_sorted = routine.local(0), routine.local((before > 0) & (before < anchors))
        with routine.loop(images) as image:
            line, best = (
                _Line(routine, in_line, anchors),
                _best_on_top(routine, in_heap, anchors, lambda at: scores[image, at]),
            )
            with routine.when(is_sorted), routine.loop(anchors) as anchor:
                best.push(anchor)
            with _counting(routine, 0, ir.select(is_sorted, before, anchors)) as at:
                anchor = routine.local(_within(at, in_line), (0, anchors - 1))
                with routine.when(is_sorted):
                    routine.assign(anchor, best.pop())
                fits = ir.const(True)
                for k in range(2):
                    side = boxes[image, anchor, k + 2] - boxes[image, anchor, k]
                    fits &= (side > least_side) & (boxes[image, anchor, k] + side * 0.5 < image_sizes[image, 1 - k])
                with routine.when(fits):
                    line.append(anchor)
            count = line.suppress(
                lambda at: scores[image, at],
                lambda at, k: boxes[image, at, k],
                ir.select(after > 0, after, -1),
                lambda _, overlap: overlap >= most_overlap,
            )
            with _counting(routine, 0, count) as at:
                corners = [boxes[image, line[at], k] for k in range(4)]
                _add_to_lists(routine, lists, length, [scores[image, line[at]], *corners, image])
        routine.store(total, [], length)


class _Selector:
    def __init__(self, node: Node, lowering: Lowering) -> None:
        self.lowering, self.scores, self.boxes = lowering, lowering.input(0), lowering.input(1)
        self.images, self.anchors, self.classes = self.scores.shape
        self.by_class, self.limit, self.each = detection_limits(node)
        self.threshold, self.most_overlap, counts_background = (only_element(node, lowering, at) for at in (6, 7, 8))
        self.first_label = ir.select(counts_background, 1, 0)
        self.outputs = [lowering.map(lowering.output(position), lambda *_: 0) for position in range(4)]
        self.in_line = lowering.temporary(DType.INT32, [self.anchors])

    def _place(self, position: Expr) -> Expr:
        return _within(position, self.in_line)

    def _suppress(
        self, routine: RoutineBuilder, image: Expr, score: Callable[[Expr], Expr], limit: int
    ) -> tuple[_Line, Expr]:
        """The chosen anchors, the best first, and how many they are."""
        line = _Line(routine, self.in_line, self.anchors)
        with routine.loop(self.anchors) as anchor, routine.when(score(anchor) > self.threshold):
            line.append(anchor)
        return line, line.suppress(
            score, lambda at, k: self.boxes[image, at, k], limit, lambda _, overlap: overlap >= self.most_overlap
        )

    def _report(self, routine: RoutineBuilder, image: Expr, anchor: Expr, label: Expr) -> None:
        """Add a detection. Here label 0 is the first class after the background."""
        scores, boxes, labels, counts = self.outputs
        slot = ir.clamp(counts[image], 0, scores.shape[1] - 1)
        routine.store(scores, [image, slot], self.scores[image, anchor, label + 1])
        for k in range(4):
            routine.store(boxes, [image, slot, k], self.boxes[image, anchor, k])
        routine.store(labels, [image, slot], label + self.first_label)
        routine.store(counts, [image], slot + 1)

    def select_by_class(self) -> None:
        labels, room = self.classes - 1, min(self.each, self.anchors)
        kept = self.lowering.temporary(DType.INT32, [labels * room])  # anchors, and -1 in the places left over
        order = self.lowering.temporary(DType.INT32, [min(self.limit, kept.size)])
        with self.lowering.routine() as routine, routine.loop(self.images) as image:
            with routine.loop(labels) as label:
                line, count = self._suppress(routine, image, lambda anchor: self.scores[image, anchor, label + 1], room)
                with routine.loop(room) as at:
                    routine.store(kept, [label * room + at], ir.select(at < count, line[at], -1))

            def score(entry: Expr) -> Expr:
                found = self.scores[image, self._place(kept[entry]), entry // room + 1]
                return ir.select(kept[entry] >= 0, found, float("-inf"))

            best = first_in_order(routine, order, kept.size, greatest_first(score))
            with routine.loop(order.size) as rank, routine.when(kept[best(rank)] >= 0):
                self._report(routine, image, self._place(kept[best(rank)]), best(rank) // room)

    def select_by_box(self) -> None:
        labels = self.classes - 1
        top = self.lowering.compute(
            DType.FLOAT32,
            (self.images, self.anchors),
            lambda image, anchor: ir.reduce(Op.MAX, [labels], lambda label: self.scores[image, anchor, label + 1]),
        )
        order = self.lowering.temporary(DType.INT32, [min(self.each, labels)])
        with self.lowering.routine() as routine, routine.loop(self.images) as image:
            line, count = self._suppress(routine, image, lambda anchor: top[image, anchor], self.limit)
            with routine.loop(min(self.limit, self.anchors)) as at, routine.when(at < count):
                anchor, scores = line[at], self.scores.sliced(2, 1, labels)
                best = first_in_order(
                    routine, order, labels, greatest_first(lambda label: scores[image, anchor, label])
                )
                with routine.loop(order.size) as rank:
                    self._report(routine, image, anchor, best(rank))


@lowers(SELECT_DETECTIONS)
def _select_detections(node: Node, lowering: Lowering) -> None:
    selector = _Selector(node, lowering)
    if selector.by_class:
        selector.select_by_class()
    else:
        selector.select_by_box()
