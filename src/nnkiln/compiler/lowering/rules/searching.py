"""A bucket is found by halving, and an element seen before by hashing.

WHERE and UNIQUE have a last output here, for the number of rows that they have filled: see `transform.pauses`.
"""

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, View
from nnkiln.compiler.ir.views import dense_strides
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import count_up_to
from nnkiln.compiler.lowering.top_k import greatest_of
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.searching import boundaries

_BLOCK, _GROUP = 32, 4  # WHERE passes over so many elements at once, and over so many such blocks
_GOLDEN = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio, which scatters keys that step evenly


@lowers("TOPK_V2")
def _top_k(node: Node, lowering: Lowering) -> None:
    length, count = node.input(0).shape[-1], node.output.shape[-1]
    rows = node.output.size // count
    source = lowering.reshape(lowering.input(0), (rows, length))
    values, indices = lowering.output(0, (rows, count)), lowering.output(1, (rows, count))
    with lowering.routine() as routine, routine.loop(rows) as row:
        ranked = greatest_of(lowering, routine, lambda index: source[row, index], length, count)
        with routine.loop(count) as rank:
            routine.store(values, [row, rank], source[row, ranked(rank)])
            routine.store(indices, [row, rank], ranked(rank).cast(indices.type))


@lowers("WHERE")
def _where(node: Node, lowering: Lowering) -> None:
    source, points, total = lowering.input(0), lowering.output(0), lowering.output(1)
    if not source.size:
        lowering.map(total, lambda: 0)
        return
    groups, last = -(-source.size // (_GROUP * _BLOCK)), source.size - 1
    flags = lowering.temporary(DType.UINT8, [groups, _GROUP * _BLOCK])
    lowering.map(flags.at(0, groups - 1), lambda _: 0)
    inside = View(flags.buffer, source.shape, dense_strides(source.shape))
    lowering.map(inside, lambda *at: source[at].cast(Type.BOOL).cast(Type.I32))
    bits = View.constant((1 << np.arange(_BLOCK)[::-1]).astype(np.int32))  # the first element has the top one
    with lowering.routine() as routine:
        count = routine.local(0)
        with (
            routine.loop(groups) as group,
            routine.when(ir.reduce(Op.MAX, [_GROUP * _BLOCK], lambda at: flags[group, at]) > 0),
            routine.loop(_GROUP) as block,
        ):
            mask = routine.local(ir.reduce(Op.ADD, [_BLOCK], lambda at: -flags[group, block * _BLOCK + at] & bits[at]))
            with routine.repeat_while(~mask.equals(0)):
                first = ir.minimum(ir.leading_zeros(mask), _BLOCK - 1)
                flat = ir.minimum((group * _GROUP + block) * _BLOCK + first, last)
                for axis, index in enumerate(ir.unravel(flat, source.shape)):
                    routine.store(points, [ir.clamp(count, 0, last), axis], index.cast(Type.I64))
                routine.assign(mask, mask ^ bits[first])
                routine.assign(count, count + 1)
        routine.store(total, [], count)


def _key(x: Expr) -> Expr:
    """The same for equal elements: for both zeros, and for all NaNs."""
    return (ir.select(x.equals(x), (x + 0.0).bitcast(Type.I32), -1) if x.type.is_float else x).cast(Type.I64)


@lowers("UNIQUE")
def _unique(node: Node, lowering: Lowering) -> None:
    source, distinct, ranks, total = lowering.input(0), *map(lowering.output, range(3))
    if not source.size:
        lowering.map(total, lambda: 0)
        return
    room, last = 2 * source.size, source.size - 1
    table = lowering.map(lowering.temporary(DType.INT32, [room]), lambda _: -1)  # of ranks, by open addressing
    with lowering.routine() as routine:
        count = routine.local(0)
        with routine.loop(source.size) as at:
            key = routine.local(_key(source[at]))
            scattered = (key * _GOLDEN >> 32) & 0xFFFFFFFF
            slot = routine.local((scattered * ir.const(room, Type.I64) >> 32).cast(Type.I32))
            place = ir.clamp(slot, 0, room - 1)
            rank = ir.clamp(table[place], 0, last)
            with routine.repeat_while((table[place] >= 0) & ~_key(distinct[rank]).equals(key)):
                routine.assign(slot, ir.select(slot < room - 1, slot + 1, 0))
            with routine.when(table[place] < 0):
                routine.store(table, [place], count)
                routine.store(distinct, [rank], source[at])
                routine.assign(count, count + 1)
            routine.store(ranks, [at], rank.cast(ranks.type))
        routine.store(total, [], count)


@lowers("BUCKETIZE")
def _bucketize(node: Node, lowering: Lowering) -> None:
    limits = View.constant(boundaries(node))
    lowering.elementwise(lambda x: count_up_to(x.cast(limits.type), limits.__getitem__, limits.size), lowering.input(0))
