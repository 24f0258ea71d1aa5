"""Long float32 sums. Added one by one, n like terms drift by up to n × 2^-26 of their sum, and stop adding at 2^24.

So a back end adds them in blocks wherever it would otherwise keep one running total for too long.
"""

import math
from collections.abc import Sequence

from nnkiln.compiler.ir.expr import Expr, Op, Type, loop_index
from nnkiln.compiler.ir.functions import reduction
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.graph.sizes import is_symbolic

LONGEST_RUNNING_SUM = 512
_BLOCK = 32  # of like terms, so many drift no more than a convolution's sum


def is_long_sum(combine: Op, indices: Sequence[Expr], body: Expr) -> bool:
    count = math.prod(index.extent for index in indices)
    return combine is Op.ADD and body.type is Type.F32 and (is_symbolic(count) or count > LONGEST_RUNNING_SUM)


def in_blocks(indices: Sequence[Expr], body: Expr) -> Expr:
    """A long sum as a tree of short ones. One of any length is kept in float64."""
    if is_symbolic(*(index.extent for index in indices)):
        return reduction(Op.ADD, tuple(indices), body.cast(Type.F64)).cast(Type.F32)
    if math.prod(index.extent for index in indices) <= _BLOCK:
        return reduction(Op.ADD, tuple(indices), body)
    outer, inner, room = list(indices), list[Expr](), _BLOCK
    while outer[-1].extent <= room:
        room //= outer[-1].extent
        inner.insert(0, outer.pop())
    if room == 1:
        return in_blocks(outer, reduction(Op.ADD, tuple(inner), body))
    split = outer.pop()
    size = next((size for size in range(room, room // 2, -1) if split.extent % size == 0), room)
    count, rest = divmod(split.extent, size)

    def blocks(count: int, size: int, start: int) -> Expr:
        block, step = loop_index(count), loop_index(size)
        part = substitute(body, {split: start + block * size + step})
        return in_blocks((*outer, block), reduction(Op.ADD, (step, *inner), part))

    whole = blocks(count, size, 0)
    return whole + blocks(1, rest, count * size) if rest else whole
