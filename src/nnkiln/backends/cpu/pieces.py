"""A program's distinct kernels as LLVM modules: one in all, or pieces that are compiled while the rest is written.

No piece refers to another. The entry point finds the kernels of other pieces in a table that the loader fills. A kernel
is named by the digest of its text, so the disk cache serves it to any model, size or thread count that writes it again.
"""

import hashlib
from collections.abc import Iterable

from nnkiln.backends import elf
from nnkiln.backends.cpu.parallel import ParallelEmitter
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.function import KernelCode, definition

_LINES_IN_A_PIECE = 800  # some tens of milliseconds of LLVM's time, against two to start on a module


class OneModule:
    def __init__(self, attributes: str) -> None:
        self.elsewhere: list[str] = []  # the symbols that the last module does not define
        self._attributes = attributes
        self._symbols: dict[bytes, str] = {}  # by the digest of each distinct text
        self._waiting: dict[str, KernelCode] = {}

    def symbol_of(self, code: KernelCode, proposal: str) -> str:
        digest = hashlib.sha256("\n".join((code.body, *code.declarations)).encode()).digest()
        if digest not in self._symbols:
            self._symbols[digest] = self._add(code, proposal, digest)
        return self._symbols[digest]

    def close(self) -> list[str]:
        """Gives `elsewhere`, once there are no more kernels."""
        return self.elsewhere

    def last(self, entry_points: Iterable[str]) -> str:
        return self._module(entry_points, is_internal=True)

    def _add(self, code: KernelCode, symbol: str, digest: bytes) -> str:
        self._waiting[symbol] = code
        return symbol

    def _module(self, functions: Iterable[str], *, is_internal: bool) -> str:
        kernels = [definition(symbol, code.body, is_internal=is_internal) for symbol, code in self._waiting.items()]
        declarations = dict.fromkeys(line for code in self._waiting.values() for line in code.declarations)
        return "\n\n".join([*kernels, *functions, *declarations, self._attributes])


class Pieces(OneModule):
    def __init__(self, attributes: str, emitter: ParallelEmitter, disk: DiskCache) -> None:
        super().__init__(attributes)
        self._emitter, self._disk = emitter, disk
        self._cached: list[bytes] = []
        self._sent: list[list[str]] = []  # the symbols of each piece
        self._waiting_lines = 0

    def close(self) -> list[str]:
        if self._waiting and self._disk.is_on:  # with the entry points, no other program could use them
            self._send()
        return self.elsewhere

    def finish(self, last_source: str) -> tuple[bytes, elf.Linked | tuple[bytes, ...]]:
        """The object file of the last module, and the code of the symbols `elsewhere`."""
        *objects, last = self._emitter.finish(last_source)
        by_piece = zip(self._sent, objects, strict=True)
        self._disk.write_all({self._disk.name(symbol): code for symbols, code in by_piece for symbol in symbols})
        objects = list(dict.fromkeys([*self._cached, *objects]))
        return last, elf.link(objects, self.elsewhere) or tuple(objects)

    def _add(self, code: KernelCode, symbol: str, digest: bytes) -> str:
        symbol = f"kernel_{digest[:16].hex()}"
        if cached := self._disk.read(self._disk.name(symbol)):
            self._cached.append(cached)
            self.elsewhere.append(symbol)
            return symbol
        self._waiting[symbol] = code
        self._waiting_lines += sum(text.count("\n") for text in (code.body, *code.declarations))
        if self._waiting_lines >= _LINES_IN_A_PIECE:
            self._send()
        return symbol

    def _send(self) -> None:
        self._emitter.submit(self._module((), is_internal=False))
        self._sent.append(list(self._waiting))
        self.elsewhere += self._waiting
        self._waiting, self._waiting_lines = {}, 0
