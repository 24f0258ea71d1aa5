"""The statements of `nnkiln.ops.heap`, which settles ties in a way that compiled code must follow step by step."""

from collections.abc import Callable
from typing import TypeAlias

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, RoutineBuilder, Type, Value, View

Order: TypeAlias = Callable[[Expr, Expr], Expr]


class Heap:
    """Holds indices below `total` in `slots`, or any integers. The caller never overfills it or pops it empty."""

    def __init__(self, routine: RoutineBuilder, slots: View, total: int | None, less: Order) -> None:
        self._routine, self._slots, self._total, self._less = routine, slots, total, less
        self.size = routine.local(0)

    def item(self, place: Value) -> Expr:
        """Safe to use even where the slot holds garbage, since both sides of a condition are evaluated."""
        item = self._slots[self._slot(place)]
        return item if self._total is None else ir.clamp(item, 0, self._total - 1)

    def put(self, place: Value, item: Expr) -> None:
        self._routine.store(self._slots, [self._slot(place)], item)

    def push(self, item: Expr) -> None:
        self._rise(self._routine.local(self.size), ir.const(0), item)
        self._routine.assign(self.size, self.size + 1)

    def pop(self) -> Expr:
        top = self._kept(self.item(0))
        self._routine.assign(self.size, self.size - 1)
        self.replace(ir.const(0), self.item(self.size))
        return top

    def replace(self, root: Expr, item: Expr) -> None:
        routine = self._routine
        item, hole = self._kept(item), routine.local(root)
        left, right = 2 * hole + 1, 2 * hole + 2
        with routine.repeat_while(hole < self.size >> 1):
            goes_right = (right < self.size) & ~self._less(self.item(right), self.item(left))
            child = routine.local(ir.select(goes_right, right, left))
            self.put(hole, self.item(child))
            routine.assign(hole, child)
        self._rise(hole, root, item)

    def _rise(self, hole: Expr, root: Expr, item: Expr) -> None:
        parent = (hole - 1) >> 1
        with self._routine.repeat_while((hole > root) & self._less(self.item(parent), item)):
            self.put(hole, self.item(parent))
            self._routine.assign(hole, parent)
        self.put(hole, item)

    def _slot(self, place: Value) -> Expr:
        return ir.clamp(ir.const(place), 0, self._slots.size - 1)

    def _kept(self, item: Expr) -> Expr:
        return self._routine.local(item, None if self._total is None else (0, self._total - 1))


def first_in_order(routine: RoutineBuilder, slots: View, total: int, precedes: Order) -> Callable[[Expr], Expr]:
    """Sort the first indices below `total` into `slots`. Returns the function from a rank to its index."""
    heap, count = Heap(routine, slots, total, precedes), slots.size
    with routine.loop(count) as index:
        heap.put(index, index)
    routine.assign(heap.size, count)
    if count > 1:
        with routine.loop(count // 2) as step:
            root = count // 2 - 1 - step
            heap.replace(root, heap.item(root))
    if total > count:
        with routine.loop(total - count) as step, routine.when(precedes(count + step, heap.item(0))):
            heap.replace(ir.const(0), count + step)
    if count > 1:
        with routine.loop(count - 1):
            last = heap.pop()
            heap.put(heap.size, last)
    return heap.item


def in_order_as_integer(x: Expr) -> Expr:
    """An int32 that compares as the float32 does, unless that is NaN."""
    bits = (x + 0.0).bitcast(Type.I32)
    return bits ^ (bits >> 31) & 0x7FFFFFFF


def greatest_first(key: Callable[[Expr], Expr]) -> Order:
    """Of indices with equal keys, the earlier precedes."""
    return lambda a, b: (key(a) > key(b)) | (key(a).equals(key(b)) & (a < b))
