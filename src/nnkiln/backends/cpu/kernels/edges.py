"""Covers a line of pixels with tiles. The last overlaps the one before it, so no tile needs a mask.

A line whose length comes at run time may be shorter than a tile, or leave little for the last. It has lower tiles too.
"""

from collections.abc import Callable, Sequence

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.compiler.ir import Expr, loop_index, minimum
from nnkiln.graph.sizes import at_most, is_symbolic


def emit_tile(
    scope: Evaluator, number: Expr, line: int, heights: Sequence[int], emit: Callable[[Evaluator, Expr, int], None]
) -> None:
    """Calls `emit` with the first pixel and the height of whatever covers tile `number`. `heights` fall to one."""
    b, tallest = scope.b, heights[0]
    if not is_symbolic(line):
        emit(scope, minimum(number * tallest, line - tallest), tallest)
        return
    first, end = scope.index(number * tallest), b.number(line)
    left = b.intrinsic("umin", b.binary("sub", end, first), tallest)

    def emit_from(position: Value, height: int) -> None:
        start = loop_index(line - height + 1)
        emit(scope.scope({start: b.intrinsic("umin", position, b.binary("sub", end, height))}), start, height)

    def emit_all(height: int) -> None:
        if height == tallest:
            emit_from(first, height)
        else:
            count = b.binary("udiv", b.binary("add", left, height - 1), height)
            b.for_each(0, count, lambda k: emit_from(b.binary("add", first, b.binary("mul", k, height)), height))

    def choose(height: int, *lower: int) -> None:
        if not lower or (at_most(height, line) and len(heights) == 2):
            emit_all(height)
        else:
            suits = b.binary("and", b.compare("uge", end, height), b.compare("ugt", left, lower[0]))
            b.when(suits, lambda: emit_all(height), lambda: choose(*lower))

    choose(*heights)
