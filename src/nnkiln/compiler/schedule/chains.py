"""The schedule that runs several kernels a piece at a time, so that what lies between them stays in a thread's scratch.

Rows through rings, attention by heads and Winograd's blocks are all such chains. Each says what its pieces are, and
one driver in a back end serves them all.
"""

from collections.abc import Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Map, View
from nnkiln.compiler.ir.kernels import Schedule, origins_of
from nnkiln.graph.frozen import frozen

ROW_ALIGNMENT = 64


@frozen
class Ring(View):
    """An image of which only `slots` rows exist at a time."""

    slots: int = 1
    first_row: int = 0  # counted from the top of the halo

    def offset_of(self, indices: Sequence[ir.Value]) -> Expr:
        _, y, x, channel = indices
        return super().offset_of((0, 0, x, channel)) + (ir.const(y) + self.first_row) % self.slots * self.strides[1]


@frozen(eq=False)
class Span:
    """What a piece takes of a stage, whose work is `images` × `rows` equal parts in order. By default, all of it."""

    images: int = 1
    image: ir.Value = 0
    rows: int = 1
    begin: ir.Value = 0
    end: ir.Value = 1


@frozen(eq=False, kw_only=True)
class Chain(Schedule):
    """Threads share the pieces out. For each, the stages run in order, each over its span.

    A stage that writes a `Ring` runs instead whenever its reader lacks a row. The scratch then starts with a word for
    each stage, and a piece may go on from the rows that the one before it left.
    """

    name: str
    stages: tuple[Map, ...]
    piece: Expr  # a loop index, on which the spans depend
    spans: tuple[Span, ...]
    scratch_bytes: int
    repeats: int = 1  # how often the stages' whole work is done

    def kernel(self) -> Map:
        """The one that takes the place of the stages."""
        last, origins = self.stages[-1], origins_of(self.stages)
        return Map(output=last.output, indices=last.indices, value=last.value, origins=origins, schedule=self)

    def reads(self, kernel: Map) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.reads()]

    def multiply_adds(self, defined: int) -> int:
        return sum(stage.multiply_adds for stage in self.stages) * self.repeats


def is_balanced(pieces: int, threads: int) -> bool:
    """Equal pieces of work leave no thread idle for long."""
    return pieces % threads == 0 or pieces >= 8 * threads
