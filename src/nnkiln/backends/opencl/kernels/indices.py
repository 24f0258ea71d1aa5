"""Index arithmetic that is written the same way for any extents, so that layers can share a function (`sharing.py`).

Plain expressions would drop a test or a factor wherever their intervals allow. Each result here still knows its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from nnkiln.backends.opencl.writer import KernelWriter
from nnkiln.compiler.ir import Expr, Filter, Op, Type, const, loop_index
from nnkiln.graph.sizes import smaller


class Indices:
    """Extents may be sizes, and no index is negative but those of `window`."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer = writer

    def sum(self, first: Expr, *terms: tuple[Expr, int], may_reach: int = 0) -> Expr:
        """`first` plus multiples. With `may_reach`, a test against that or less is never left out."""
        terms = tuple(term for term in terms if self.writer.value(term[0]) != "0")
        text = "".join(f" + {self.writer.value(index)} * {self._number(factor)}" for index, factor in terms)
        greatest = first.span[1] + sum(index.span[1] * factor for index, factor in terms)
        name = self.writer.value(first)
        return self._index(name + text, 0, greatest + may_reach) if text or may_reach else first

    def clamped(self, index: Expr, last: int) -> Expr:
        return self._index(
            self.writer.dialect.extremum(Op.MIN, Type.I32, self.writer.value(index), self._number(last)), 0, last
        )

    def below(self, index: Expr, extent: int) -> Expr:
        return self.writer.variable(Type.BOOL, f"{self.writer.value(index)} < {self._number(extent)}")

    def divided(self, index: Expr, divisor: int) -> tuple[Expr, Expr]:
        """The quotient and the remainder."""
        quotient = self._index(self.writer.quotient(index, divisor), 0, index.span[1] // divisor)
        text = f"{self.writer.value(index)} - {self.writer.value(quotient)} * {self._number(divisor)}"
        return quotient, self._index(text, 0, divisor - 1)

    def unravel(self, index: Expr, shape: Sequence[int]) -> list[Expr]:
        """Of an index that is below the shape's size."""
        parts: list[Expr] = []
        for extent in reversed(shape[1:]):
            index, rest = self.divided(index, extent)
            parts.append(rest)
        return [self.writer.named(Type.I32, self.writer.value(index), (0, shape[0] - 1)), *reversed(parts)]

    def window(self, kernel: Filter, axis: int, output: Expr, tap: Expr) -> Expr:
        """The row or the column of the input that a tap reads, which may be off the image on either side."""
        window = kernel.window
        stride, dilation = window.stride[axis], window.dilation[axis]
        padding, extent = window.padding[axis], kernel.input.shape[1 + axis]
        text = (
            f"{self.writer.value(output)} * {stride} + {self.writer.value(tap)} * {dilation} - {self._number(padding)}"
        )
        reach = output.span[1] * stride + tap.span[1] * dilation
        return self._index(text, smaller(-padding, -1), reach - padding + extent)

    @contextmanager
    def loop(self, count: int, unrolled: int = 1) -> Iterator[Expr]:
        writer, index, name = self.writer, loop_index(count), self.writer.fresh_name()
        limit = writer.declare(Type.I32, self._number(count))
        if writer.device.is_gpu:
            writer.line(f"#pragma unroll {unrolled}")
        with writer.block(f"for (int {name} = 0; {name} < {limit}; ++{name})"), writer.repeated(count):
            writer.known[index] = name
            yield index

    def repeating(self, count: int, is_short: bool) -> AbstractContextManager[Expr]:
        """Unrolled only if its body `is_short`."""
        return self.writer.unrolled(count) if is_short or count == 1 else self.loop(count)

    def _number(self, number: int) -> str:
        return self.writer.value(const(number))

    def _index(self, text: str, least: int, greatest: int) -> Expr:
        return self.writer.variable(Type.I32, text, (least, greatest))
