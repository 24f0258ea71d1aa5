"""A binary heap of indices that settles ties just as the GNU C++ library's does.

LiteRT ranks boxes and classes with that library's heaps, and quantised scores tie often. Which index wins shows in the
outputs, so the steps matter and not only the result.
"""

from collections.abc import Callable
from typing import TypeAlias

Order: TypeAlias = Callable[[int, int], object]


class Heap:
    """No item is above one that it is `less` than."""

    def __init__(self, less: Order) -> None:
        self.items: list[int] = []
        self._less = less

    def push(self, item: int) -> None:
        self.items.append(item)
        self._rise(len(self.items) - 1, 0, item)

    def pop(self) -> int:
        top, last = self.items[0], self.items.pop()
        if self.items:
            self.replace(0, last)
        return top

    def replace(self, root: int, item: int) -> None:
        """The hole at `root` sinks to a leaf along the greater children, and `item` rises from there."""
        items, hole = self.items, root
        while (child := 2 * hole + 1) < len(items):
            if child + 1 < len(items) and not self._less(items[child + 1], items[child]):
                child += 1
            items[hole], hole = items[child], child
        self._rise(hole, root, item)

    def _rise(self, hole: int, root: int, item: int) -> None:
        items = self.items
        while hole > root and self._less(items[parent := (hole - 1) // 2], item):
            items[hole], hole = items[parent], parent
        items[hole] = item


def first_in_order(count: int, total: int, precedes: Order) -> list[int]:
    """The first `count` of the indices below `total`, as `std::partial_sort` gives them."""
    heap = Heap(precedes)
    heap.items = list(range(count))
    for root in reversed(range(count // 2)):
        heap.replace(root, heap.items[root])
    for index in range(count, total):
        if precedes(index, heap.items[0]):
            heap.replace(0, index)
    return [heap.pop() for _ in range(count)][::-1]
