"""NNAPI's choice of detections, as a routine. It keeps candidates in the reference's order, so that ties go alike."""

from collections.abc import Callable

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, RoutineBuilder
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.heap import first_in_order, greatest_first
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.suppression import SELECT_DETECTIONS, detection_limits


class _Selector:
    def __init__(self, node: Node, lowering: Lowering) -> None:
        self.lowering, self.scores, self.boxes = lowering, lowering.input(0), lowering.input(1)
        self.images, self.anchors, self.classes = self.scores.shape
        self.by_class, self.limit, self.each = detection_limits(node)
        self.threshold, self.most_overlap, counts_background = (only_element(node, lowering, at) for at in (6, 7, 8))
        self.first_label = ir.select(counts_background, 1, 0)
        self.outputs = [lowering.map(lowering.output(position), lambda *_: 0) for position in range(4)]
        self.line = lowering.temporary(DType.INT32, [self.anchors])

    def _place(self, position: Expr) -> Expr:
        return ir.clamp(position, 0, self.anchors - 1)

    def _anchor(self, position: Expr) -> Expr:
        return self._place(self.line[self._place(position)])

    def _overlap(self, image: Expr, first: Expr, second: Expr) -> Expr:
        a, b = ([self.boxes[image, anchor, k] for k in range(4)] for anchor in (first, second))
        height, width = (ir.maximum(ir.minimum(a[k + 2], b[k + 2]) - ir.maximum(a[k], b[k]), 0) for k in range(2))
        areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
        return height * width / (areas[0] + areas[1] - height * width)

    def _suppress(self, routine: RoutineBuilder, image: Expr, score: Callable[[Expr], Expr], limit: int) -> Expr:
        """Bring the chosen anchors to the front of the line, the best first. Returns how many they are."""
        count, end = routine.local(0), routine.local(0)
        with routine.loop(self.anchors) as anchor, routine.when(score(anchor) > self.threshold):
            routine.store(self.line, [self._place(end)], anchor)
            routine.assign(end, end + 1)
        with routine.repeat_while((count < end) & (count < limit)):
            best, at = routine.local(count), routine.local(count + 1)
            with routine.repeat_while(at < end):
                routine.assign(best, ir.select(score(self._anchor(at)) > score(self._anchor(best)), at, best))
                routine.assign(at, at + 1)
            chosen = routine.local(self._anchor(best), (0, self.anchors - 1))
            routine.store(self.line, [self._place(best)], self._anchor(count))
            routine.store(self.line, [self._place(count)], chosen)
            routine.assign(count, count + 1)
            routine.assign(at, count)
            with routine.repeat_while(at < end):
                is_dropped = routine.local(self._overlap(image, chosen, self._anchor(at)) >= self.most_overlap)
                with routine.when(is_dropped):
                    routine.assign(end, end - 1)
                    routine.store(self.line, [self._place(at)], self._anchor(end))
                routine.assign(at, at + ir.select(is_dropped, 0, 1))
        return count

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
                count = self._suppress(routine, image, lambda anchor: self.scores[image, anchor, label + 1], room)
                with routine.loop(room) as at:
                    routine.store(kept, [label * room + at], ir.select(at < count, self._anchor(at), -1))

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
            count = self._suppress(routine, image, lambda anchor: top[image, anchor], self.limit)
            with routine.loop(min(self.limit, self.anchors)) as at, routine.when(at < count):
                anchor, scores = self._anchor(at), self.scores.sliced(2, 1, labels)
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
