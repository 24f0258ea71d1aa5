"""A program's distinct kernels as LLVM modules: one in all, or pieces that are compiled while the rest is written.

No piece refers to another. The entry point finds the kernels of other pieces in a table that the loader fills.
"""

from collections.abc import Callable, Iterable

from nnkiln.codegen.llvm.function import KernelCode, definition

_LINES_IN_A_PIECE = 1500  # some tens of milliseconds of LLVM's time, against a few to set it up


class Pieces:
    def __init__(self, attributes: str, send: Callable[[str], None] | None, lines: int | None = None) -> None:
        self.sent: list[tuple[str, ...]] = []  # the symbols of each piece
        self._attributes, self._send, self._lines = attributes, send, lines or _LINES_IN_A_PIECE
        self._symbols: dict[str, str] = {}  # of each distinct body
        self._waiting: dict[str, KernelCode] = {}
        self._waiting_lines = 0

    def symbol_of(self, code: KernelCode, proposal: str) -> str:
        if code.body not in self._symbols:
            self._symbols[code.body], self._waiting[proposal] = proposal, code
            self._waiting_lines += sum(text.count("\n") for text in (code.body, *code.declarations))
        if self._send and self._waiting_lines >= self._lines:
            self._send(self._module((), is_internal=False))
            self.sent.append(tuple(self._waiting))
            self._waiting, self._waiting_lines = {}, 0
        return self._symbols[code.body]

    def last(self, entry_points: Iterable[str]) -> str:
        return self._module(entry_points, is_internal=True)

    def _module(self, functions: Iterable[str], *, is_internal: bool) -> str:
        kernels = [definition(symbol, code.body, is_internal=is_internal) for symbol, code in self._waiting.items()]
        declarations = dict.fromkeys(line for code in self._waiting.values() for line in code.declarations)
        return "\n\n".join([*kernels, *functions, *declarations, self._attributes])
