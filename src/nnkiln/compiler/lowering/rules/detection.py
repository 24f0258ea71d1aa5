"""Non-max suppression as a routine. Candidates wait in a heap, so only those that come up are ever compared."""

from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, RoutineBuilder, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.heap import Heap, first_in_order, greatest_first, in_order_as_integer
from nnkiln.compiler.lowering.movement import only_element
from nnkiln.compiler.lowering.numerics.double_exp import double_exp
from nnkiln.graph import DType, Tensor
from nnkiln.graph.sizes import smaller
from nnkiln.ops import Node
from nnkiln.ops.custom_options import flex_options
from nnkiln.ops.families.detection import POST_PROCESS, PostProcess, real_values

Box = Sequence[Expr]
_BLOCK_BITS = 4
_BLOCK = 1 << _BLOCK_BITS


def _overlap(a: Box, b: Box) -> Expr:
    height, width = (ir.maximum(ir.minimum(a[k + 2], b[k + 2]) - ir.maximum(a[k], b[k]), 0) for k in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return ir.select((first <= 0) | (second <= 0), 0, height * width / (first + second - height * width))


def _zeroed_outputs(node: Node, lowering: Lowering) -> list[View]:
    return [lowering.map(lowering.output(position), lambda *_: 0) for position in range(len(node.outputs))]


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppression(node: Node, lowering: Lowering) -> None:
    boxes, scores, is_soft = lowering.input(0), lowering.input(1), len(node.inputs) == 6
    too_much, too_low = only_element(node, lowering, 3), only_element(node, lowering, 4)
    sigma = only_element(node, lowering, 5) if is_soft else ir.const(0.0)
    chosen, *chosen_scores, total = _zeroed_outputs(node, lowering)
    if not (scores.size and chosen.size):
        return

    most = smaller(chosen.size, scores.size)
    current, compared = lowering.temporary(DType.FLOAT32, scores.shape), lowering.temporary(DType.INT32, scores.shape)
    # The corners of the chosen boxes, in blocks that a candidate is compared with at once.
    kept = lowering.map(lowering.temporary(DType.FLOAT32, [-(-most // _BLOCK), 4, _BLOCK]), lambda *_: 0)
    overlaps = lowering.temporary(DType.FLOAT32, [_BLOCK])

    def lessen(routine: RoutineBuilder, score: Expr, scale: Expr, is_new: Callable[[Expr], Expr]) -> None:
        """By the overlaps of one block, the last first. Most are zero, whose factor is one."""
        with routine.loop(_BLOCK) as back:
            exponent = scale * overlaps[_BLOCK - 1 - back] * overlaps[_BLOCK - 1 - back]
            with routine.when(is_new(_BLOCK - 1 - back) & ~exponent.equals(0) & (score > too_low)):
                routine.assign(score, score * double_exp(exponent).cast(Type.F32))

    with lowering.routine() as routine:
        sigma = routine.local(ir.require(~(sigma < 0), sigma, "the sigma is negative"))
        scale = routine.local(-0.5 / sigma)
        # An item has the score above the box's number, which spares each comparison two loads.
        queue = Heap(routine, lowering.temporary(DType.INT64, scores.shape), None, lambda a, b: a >> 32 < b >> 32)

        def enqueue(box: Expr, score: Expr) -> None:
            routine.store(current, [box], score)
            queue.push(routine.local((in_order_as_integer(score).cast(Type.I64) << 32) + box.cast(Type.I64)))

        with routine.loop(scores.size) as box, routine.when(scores[box] > too_low):
            routine.store(compared, [box], 0)
            enqueue(box, scores[box])
        wanted, count = routine.local(ir.minimum(queue.size, chosen.size)), routine.local(0)
        with routine.repeat_while((count < wanted) & (queue.size > 0)):
            box = ir.clamp(queue.pop().cast(Type.I32), 0, scores.size - 1)
            ends = ((choose, boxes[box, k], boxes[box, k + 2]) for choose in (ir.minimum, ir.maximum) for k in range(2))
            corners = [routine.local(choose(first, second)) for choose, first, second in ends]
            score, seen = routine.local(current[box]), routine.local(compared[box])
            survives, earlier = routine.local(seen >= 0), routine.local((count - 1) >> _BLOCK_BITS)
            block = ir.clamp(earlier, 0, kept.shape[0] - 1)

            def is_new(lane: Expr) -> Expr:
                return (block * _BLOCK + lane >= seen) & (block * _BLOCK + lane < count)

            with routine.repeat_while(survives & (earlier >= seen >> _BLOCK_BITS)):
                with routine.loop(_BLOCK) as lane:
                    routine.store(overlaps, [lane], _overlap(corners, [kept[block, k, lane] for k in range(4)]))
                excess = ir.reduce(Op.MAX, [_BLOCK], lambda lane: is_new(lane) & (overlaps[lane] >= too_much))
                routine.assign(survives, ~excess)
                if is_soft:
                    with routine.when(survives & (sigma > 0)):
                        lessen(routine, score, scale, is_new)
                routine.assign(earlier, earlier - 1)
            with routine.when(survives & (score > too_low)):
                routine.store(compared, [box], count)
                with routine.when(score.equals(current[box])):
                    for output, value in zip((chosen, *chosen_scores), (box, score), strict=False):
                        routine.store(output, [ir.clamp(count, 0, chosen.size - 1)], value)
                    place = ir.clamp(count >> _BLOCK_BITS, 0, kept.shape[0] - 1)
                    for k, corner in enumerate(corners):
                        routine.store(kept, [place, k, count & _BLOCK - 1], corner)
                    with routine.when(_overlap(corners, corners) >= too_much):  # it queues again only to keep the order
                        routine.store(compared, [box], -1)
                    routine.assign(count, count + 1)
                enqueue(box, score)
        routine.store(total, [], count)


def _real(stored: Expr, tensor: Tensor) -> Expr:
    return stored if tensor.dtype.is_float else (stored - tensor.zero_point).cast(Type.F32) * tensor.scale


class _Detector:
    """Fills `ranks` with what boxes are sorted by: [classes, boxes] for the regular kind, else [1, boxes]."""

    def __init__(self, node: Node, lowering: Lowering) -> None:
        self.node, self.lowering, self.options = node, lowering, flex_options(node, PostProcess)
        self.encodings, scores, self.anchors = lowering.input(0).at(0, 0), lowering.input(1).at(0, 0), lowering.input(2)
        (self.boxes, columns), classes = scores.shape, self.options.num_classes
        self.scores = scores.sliced(1, columns - classes, classes)
        groups = classes if self.options.use_regular_nms else 1
        self.ranks = lowering.reshape(
            lowering.compute(DType.FLOAT32, (groups, self.boxes), self._rank), [groups * self.boxes]
        )

    def _rank(self, group: Expr, box: Expr) -> Expr:
        if self.options.use_regular_nms:
            return self._score(box, group)
        best = ir.reduce(Op.MAX, [self.options.num_classes], lambda label: self.scores[box, label])
        return _real(best, self.node.input(1))

    def _score(self, box: Expr, label: Expr) -> Expr:
        return _real(self.scores[box, label], self.node.input(1))

    def _growth(self, stored: Expr, scale: float) -> Expr:
        tensor = self.node.input(0)
        if tensor.dtype.is_float:
            return double_exp(stored.cast(Type.F64) / scale)
        least, greatest = tensor.dtype.limits
        with np.errstate(all="ignore"):
            table = np.exp(real_values(np.arange(least, greatest + 1), tensor).astype(np.float64) / scale)
        return View.constant(table)[stored - least]

    def _decoded(self, box: Expr) -> Box:
        centres, halves, scales = [], [], self.options.box_scales.tolist()
        for k in range(2):
            centre, size = (_real(self.anchors[box, at], self.node.input(2)).cast(Type.F64) for at in (k, k + 2))
            move = _real(self.encodings[box, k], self.node.input(0)).cast(Type.F64) / scales[k]
            centres.append((move * size + centre).cast(Type.F32))
            halves.append((self._growth(self.encodings[box, k + 2], scales[k + 2]) * 0.5 * size).cast(Type.F32))
        return [centres[0] - halves[0], centres[1] - halves[1], centres[0] + halves[0], centres[1] + halves[1]]

    def _row(self, detection: Expr) -> Expr:
        return ir.clamp(detection, 0, self.options.max_detections - 1) * self.options.pitch

    def select(self, routine: RoutineBuilder, outputs: Sequence[View]) -> None:
        options, ranks = self.options, self.ranks
        precedes = greatest_first(ranks.__getitem__)
        queue = Heap(
            routine, self.lowering.temporary(DType.INT32, ranks.shape), ranks.size, lambda a, b: precedes(b, a)
        )
        with routine.loop(ranks.size) as candidate, routine.when(ranks[candidate] >= options.least_score):
            queue.push(candidate)
        count = routine.local(0)
        with routine.repeat_while((count < options.max_detections) & (queue.size > 0)):
            group, box = ir.unravel(queue.pop(), (ranks.size // self.boxes, self.boxes))
            corners = [routine.local(corner) for corner in self._decoded(box)]
            with routine.when(self._survives(routine, outputs, count, group, corners)):
                self._report(routine, outputs, count, group, box, corners)
                routine.assign(count, count + 1)
        routine.store(outputs[3], [0], count.cast(Type.F32))

    def _survives(self, routine: RoutineBuilder, outputs: Sequence[View], count: Expr, group: Expr, box: Box) -> Expr:
        """Compare `box` with the detections so far, which the outputs hold."""
        earlier, rivals, survives = routine.local(0), routine.local(0), routine.local(True)
        is_regular, row = self.options.use_regular_nms, self._row(earlier)
        with routine.repeat_while(survives & (earlier < count)):
            with routine.when(outputs[1][0, row].equals(group.cast(Type.F32)) | (not is_regular)):
                overlap = _overlap([outputs[0][0, row, k] for k in range(4)], box)
                routine.assign(survives, ~(overlap > self.options.nms_iou_threshold))
                routine.assign(rivals, rivals + 1)
            routine.assign(earlier, earlier + 1)
        return survives & (rivals < self.options.detections_per_class) if is_regular else survives

    def _report(
        self, routine: RoutineBuilder, outputs: Sequence[View], count: Expr, group: Expr, box: Expr, corners: Box
    ) -> None:
        def write(row: Expr, label: Expr) -> None:
            for k, corner in enumerate(corners):
                routine.store(outputs[0], [0, row, k], corner)
            routine.store(outputs[1], [0, row], label.cast(Type.F32))
            routine.store(outputs[2], [0, row], self._score(box, label))

        if self.options.use_regular_nms:
            write(self._row(count), group)
            return
        slots = self.lowering.temporary(DType.INT32, [self.options.labels])
        best = first_in_order(
            routine, slots, self.options.num_classes, lambda a, b: self._score(box, a) > self._score(box, b)
        )
        with routine.loop(slots.size) as rank:
            write(self._row(count) + rank, best(rank))


@lowers(POST_PROCESS)
def _post_process(node: Node, lowering: Lowering) -> None:
    outputs = _zeroed_outputs(node, lowering)
    if node.input(2).size and node.output.size:
        detector = _Detector(node, lowering)
        with lowering.routine() as routine:
            detector.select(routine, outputs)
