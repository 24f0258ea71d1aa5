"""A box whose place is known is a view. One that data places is a copy, from a start that is checked."""

from collections.abc import Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import known_or_input
from nnkiln.graph.sizes import same
from nnkiln.ops import Node
from nnkiln.ops.families.slicing import Cut, parts, strided_cuts

_OUT_OF_RANGE = "the slice is out of range"


def _take(lowering: Lowering, cuts: Sequence[Cut], starts: Sequence[Expr]) -> None:
    source = lowering.input(0)
    safe = []
    for cut, start, extent in zip(cuts, starts, source.shape, strict=True):
        first, last = cut.starts(extent)
        is_inside = start.is_number and first <= start.attr <= last
        safe.append(
            start.cast(Type.I32)
            if is_inside
            else ir.checked_index(start - first, last - first + 1, _OUT_OF_RANGE) + first
        )
    if all(start.is_number for start in safe):
        for axis, (cut, start) in enumerate(zip(cuts, safe, strict=True)):
            source = source.sliced(axis, start.attr, cut.count, cut.step)
        lowering.bind(source)
    else:
        lowering.map(
            lowering.output(shape=[cut.count for cut in cuts]),
            lambda *at: source[[start + i * cut.step for start, i, cut in zip(safe, at, cuts, strict=True)]],
        )


@lowers("SLICE")
def _slice(node: Node, lowering: Lowering) -> None:
    if node.input(1).sizes is None:
        begin = known_or_input(node, lowering, 1)
        starts = [begin[axis] for axis in range(begin.size)]
    else:
        starts = list(map(ir.const, node.value(1)))
    _take(lowering, [Cut(count) for count in node.output.shape], starts)


@lowers("STRIDED_SLICE")
def _strided_slice(node: Node, lowering: Lowering) -> None:
    cuts, begin = strided_cuts(node)[0], known_or_input(node, lowering, 1)

    def start_of(cut: Cut, extent: int) -> Expr:
        if cut.begin_entry is None:
            return ir.const(cut.start)
        index, backward = ir.clamp(begin[cut.begin_entry], -extent - 1, extent).cast(Type.I32), int(cut.step < 0)
        return ir.clamp(ir.select(index < 0, index + extent, index), -backward, extent - backward)

    _take(lowering, cuts, list(map(start_of, cuts, node.input(0).shape)))


@lowers("SPLIT", "SPLIT_V", "UNPACK")
def _split(node: Node, lowering: Lowering) -> None:
    split = parts(node)
    source = lowering.input(split.position)
    for position, (start, size) in enumerate(zip(split.starts, split.sizes, strict=True)):
        lowering.bind(source.sliced(split.axis, start, size), position)


@lowers("DYNAMIC_UPDATE_SLICE")
def _update_slice(node: Node, lowering: Lowering) -> None:
    source, update, begin = lowering.input(0), lowering.input(1), known_or_input(node, lowering, 2)
    room = [extent - size for extent, size in zip(source.shape, update.shape, strict=True)]
    starts = [
        ir.clamp(begin[axis], 0, most).cast(Type.I32) if not same(most, 0) else ir.const(0)
        for axis, most in enumerate(room)
    ]

    if not all(same(most, 0) for most in room):
        lowering.store_at(lowering.copy(lowering.output(), source), starts, update)
    else:
        lowering.bind(update)
