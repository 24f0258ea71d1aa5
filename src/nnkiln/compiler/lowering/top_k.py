"""The greatest elements of a row, in order. Of equal ones the earlier comes first, and NaN ranks as minus infinity.

An element and its index make one integer, a *ticket*, so that one comparison settles both.
"""

import math
from collections.abc import Callable

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, RoutineBuilder, Type, View
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.compiler.lowering.heap import Heap, first_in_order, greatest_first, in_order_as_integer
from nnkiln.graph import DType
from nnkiln.graph.sizes import interval, is_symbolic

_BLOCK = 64  # elements that are passed over at once
_MOST_SCANNED = 256  # elements of a row that is read once for each rank


def greatest_of(
    emitter: Emitter, routine: RoutineBuilder, element: Callable[[Expr], Expr], length: int, count: int
) -> Callable[[Expr], Expr]:
    """Returns the function from a rank below `count` to its index."""

    def key(index: Expr) -> Expr:
        x = element(index)
        return ir.maximum(-math.inf, x) if x.type.is_float else x

    sample, index_bits = key(ir.loop_index(length)), (interval(length)[1] - 1).bit_length()
    if sample.type is Type.I64:
        return first_in_order(routine, emitter.temporary(DType.INT32, [count]), length, greatest_first(key))
    is_narrow = sample.type.is_integer and max(map(abs, sample.bounds)) << index_bits < 1 << 30
    type, last = Type.I32 if is_narrow else Type.I64, (1 << index_bits) - 1

    def grade(x: Expr) -> Expr:
        return (in_order_as_integer(x) if x.type.is_float else x).cast(type)

    def ticket(index: Expr) -> Expr:
        return grade(key(index)) * (1 << index_bits) + (last - index).cast(type)

    slots = emitter.temporary(DType.of(type.numpy), [count])
    if not is_symbolic(length, count) and length <= _MOST_SCANNED:
        _scan(routine, slots, ticket, length)
    else:

        def may_beat(first: Expr, worst: Expr) -> Expr:
            return grade(ir.reduce(Op.MAX, [_BLOCK], lambda at: element(first + at))) > worst >> index_bits

        _sift(routine, slots, ticket, may_beat, length)
    return lambda rank: ir.clamp(last - (slots[rank] & last).cast(Type.I32), 0, length - 1)


def _scan(routine: RoutineBuilder, slots: View, ticket: Callable[[Expr], Expr], length: int) -> None:
    """One pass for each rank, with no branch to mispredict."""
    previous = routine.local(ir.reduce(Op.MAX, [length], ticket))
    routine.store(slots, [0], previous)

    def remaining(index: Expr) -> Expr:
        return ir.select(ticket(index) < previous, ticket(index), previous.type.limits[0])

    if slots.size > 1:
        with routine.loop(slots.size - 1) as rank:
            routine.assign(previous, ir.reduce(Op.MAX, [length], remaining))
            routine.store(slots, [rank + 1], previous)


def _sift(
    routine: RoutineBuilder,
    slots: View,
    ticket: Callable[[Expr], Expr],
    may_beat: Callable[[Expr, Expr], Expr],
    length: int,
) -> None:
    """A heap has the best so far, with the worst of them on top."""
    heap, count = Heap(routine, slots, None, lambda a, b: a > b), slots.size
    with routine.loop(count) as index:
        heap.push(ticket(index))
    worst = routine.local(heap.item(0))

    def offer(first: Expr | int, number: int) -> None:
        with routine.loop(number) as step, routine.when(ticket(first + step) > worst):
            heap.replace(ir.const(0), ticket(first + step))
            routine.assign(worst, heap.item(0))

    blocks = 0 if is_symbolic(length, count) else (length - count) // _BLOCK
    if blocks:
        with routine.loop(blocks) as block, routine.when(may_beat(count + block * _BLOCK, worst)):
            offer(count + block * _BLOCK, _BLOCK)
    if length > (done := count + blocks * _BLOCK):
        offer(done, length - done)
    if count > 1:
        with routine.loop(count - 1):
            top = heap.pop()
            heap.put(heap.size, top)
