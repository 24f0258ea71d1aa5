"""A fixed shuffle is one copy, whose loops run over the split axes so that no index needs a division."""

from functools import reduce
from itertools import chain

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import known_or_input
from nnkiln.ops import Node
from nnkiln.ops.families.rearranging import Shuffle, blocks, depth_shuffle, sequence_axes
from nnkiln.ops.movement import stored_zero


@lowers("TILE")
def _tile(node: Node, lowering: Lowering) -> None:
    source = lowering.input(0)
    spaced = lowering.reshape(source, list(chain.from_iterable((1, size) for size in source.shape)))
    repeated = chain.from_iterable(zip(node.value(1).tolist(), source.shape, strict=True))
    lowering.bind(spaced.broadcast_to(list(repeated)))


@lowers("REVERSE_V2")
def _reverse(node: Node, lowering: Lowering) -> None:
    source, axes = lowering.input(0), known_or_input(node, lowering, 1)
    rank, listed = len(source.shape), lowering.reshape(axes, [axes.size])
    named = [ir.checked_index(listed[k] + rank, 2 * rank, "an axis is out of range") for k in range(axes.size)]
    flipped = [
        reduce(Expr.__or__, (name.equals(axis) | name.equals(axis + rank) for name in named), ir.const(False))
        for axis in range(rank)
    ]

    def element(*at: Expr) -> Expr:
        return source[[ir.select(f, size - 1 - i, i) for f, size, i in zip(flipped, source.shape, at, strict=True)]]

    if any(flag.op is not Op.CONST for flag in flipped):
        lowering.map(lowering.output(), element)
        return
    for axis, size in enumerate(source.shape):
        source = source.sliced(axis, size - 1, size, -1) if flipped[axis].attr else source
    lowering.bind(source)


@lowers("REVERSE_SEQUENCE")
def _reverse_sequence(node: Node, lowering: Lowering) -> None:
    source, lengths, (along, batch) = lowering.input(0), lowering.input(1), sequence_axes(node)

    def element(*at: Expr) -> Expr:
        length = ir.checked_index(lengths[at[batch]], source.shape[along] + 1, "a length is out of range")
        index = ir.select(at[along] < length, ir.maximum(length - 1 - at[along], 0), at[along])
        return source[(*at[:along], index, *at[along + 1 :])]

    lowering.map(lowering.output(), element)


def _shuffled(lowering: Lowering, shuffle: Shuffle) -> View:
    return lowering.reshape(lowering.reshape(lowering.input(0), shuffle.split).transposed(shuffle.axes), shuffle.merged)


@lowers("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _shuffle_depth(node: Node, lowering: Lowering) -> None:
    lowering.bind(_shuffled(lowering, depth_shuffle(node)))


@lowers("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node, lowering: Lowering) -> None:
    layout = blocks(node)
    view = _shuffled(lowering, layout.to_space())
    for axis, (start, size) in enumerate(zip(layout.before, node.output.shape, strict=True)):
        view = view.sliced(axis, start, size)
    lowering.bind(view)


@lowers("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node, lowering: Lowering) -> None:
    source, layout = lowering.input(0), blocks(node)
    axes = len(layout.block)

    def element(*at: Expr) -> Expr:
        batch, counts, channels = at[axes], at[axes + 1 : 2 * axes + 1], at[2 * axes + 1 :]
        place = [counts[k] * layout.block[k] + at[k] - layout.before[k + 1] for k in range(axes)]
        return source.get([batch, *place, *channels], stored_zero(node.output))

    lowering.map(lowering.output(shape=layout.as_batches), element)
