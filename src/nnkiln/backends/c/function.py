"""Prints one kernel as a function that returns nonzero if its data is wrong or the run is to stop.

Loops count their lines as they go, and poll every few dozen million. A short loop leaves that to the one around it,
which lets the C compiler turn it into vectors.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nnkiln.codegen.c import Printer
from nnkiln.codegen.c.c99 import C99
from nnkiln.compiler.ir import Buffer, Expr, Map
from nnkiln.compiler.passes.loops import merge_loops

LINES_BETWEEN_POLLS = 1 << 27
_WORTH_COUNTING = 1 << 12


class Function(Printer):
    def __init__(self, dialect: C99) -> None:
        super().__init__(dialect)
        self.buffers: dict[Buffer, str] = {}
        self.problems: dict[str, None] = {}
        self.uncounted = 0  # lines that have run, in the innermost loop, since they were last counted

    def pointer(self, buffer: Buffer, *, writes: bool = False) -> str:
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    def failure(self, problem: str) -> str:
        self.problems[problem] = None
        return "failed = 1;"

    def line(self, text: str) -> None:
        self.uncounted += 1
        super().line(text)

    def count(self) -> None:
        self.line(f"COUNT({min(self.uncounted + 1, LINES_BETWEEN_POLLS)});")
        self.uncounted = 0

    @contextmanager
    def loop(self, index: Expr | int) -> Iterator[Expr]:
        before, self.uncounted = self.uncounted, 0
        with super().loop(index) as counter:
            yield counter
            if self.uncounted >= _WORTH_COUNTING or self.uncounted * counter.extent > LINES_BETWEEN_POLLS:
                self.count()
        self.uncounted = before + self.uncounted * counter.extent

    @contextmanager
    def repeating(self) -> Iterator[None]:
        with super().repeating():
            yield
            self.count()

    def map(self, kernel: Map) -> None:
        kernel = merge_loops(kernel)
        with ExitStack() as loops:
            for index in kernel.indices:
                self.hoist_reductions(kernel.value)
                loops.enter_context(self.loop(index))
            self.store(kernel.output.buffer, kernel.offset, kernel.value)

    def definition(self) -> str:
        """All that follows its name. No two of a kernel's buffers overlap, unless it only reads them."""
        self.count()
        pointers = (f"{self.dialect.element_name(each.dtype)} *restrict {name}" for each, name in self.buffers.items())
        body = "\n".join(["  int failed = 0;", *self.lines, "  return failed;"])
        return f"({', '.join(['struct clock *restrict clock', *pointers])}) {{\n{body}\n}}"
