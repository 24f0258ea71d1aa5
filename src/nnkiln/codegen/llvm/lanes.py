"""Which element each lane of a vector holds."""

from functools import cached_property

from nnkiln.compiler.ir import Expr, loop_index
from nnkiln.graph.frozen import frozen


@frozen
class Lanes:
    """Lane k holds the element for which `index` is order[k]. Lanes past the extent of `index` are idle.

    The order is not always the natural one, because x86 packs and interleaves within each 128 bits: giving channels to
    lanes in the matching order saves the shuffles that would undo it.
    """

    index: Expr
    order: tuple[int, ...]

    @staticmethod
    def natural(active: int) -> "Lanes":
        """For `active` elements, at least two, in the narrowest vector that holds them."""
        return Lanes(loop_index(active), tuple(range(max(4, 1 << (active - 1).bit_length()))))

    @property
    def count(self) -> int:
        return len(self.order)

    @property
    def active(self) -> int:
        return self.index.extent

    @cached_property
    def from_memory(self) -> list[int]:
        """The shuffle that spreads consecutive elements over the lanes."""
        return [element if element < self.active else -1 for element in self.order]

    @cached_property
    def to_memory(self) -> list[int]:
        """The shuffle that collects the active lanes in the order of their elements."""
        return [self.order.index(element) for element in range(self.active)]
