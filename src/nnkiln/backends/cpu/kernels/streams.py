"""Arm's loads of up to four registers at once, which also move their pointer on."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import TypeVar

from nnkiln.codegen.llvm.builder import Builder, Value, element_bits

REGISTER_BYTES = 16
_Loaded = TypeVar("_Loaded")


class Stream:
    def __init__(self, b: Builder, pointer: Value, element: str) -> None:
        self.b, self.pointer, self.element = b, pointer, element
        self.lanes = 8 * REGISTER_BYTES // element_bits(element)

    def take(self, count: int, onward: int | Value) -> list[Value]:
        """`count` registers. The pointer then goes `onward` bytes on."""
        b, element, lanes = self.b, self.element, self.lanes
        if count == 1:
            registers = [b.load(self.pointer, element, lanes)]
        else:
            kind = Value(element, lanes, "")
            name, types = f"llvm.aarch64.neon.ld1x{count}.{kind.suffix}.p0", f"{{{', '.join([kind.type] * count)}}}"
            loaded = b.call(name, types, 1, self.pointer)
            registers = [b.emit(element, lanes, f"extractvalue {loaded}, {k}") for k in range(count)]
        self.pointer = b.opaque(b.advance(self.pointer, onward))  # or LLVM would add each step to the first pointer
        return registers

    def read(self, nbytes: int, at_once: int, onward: int) -> Iterator[Value]:
        """Registers, each loaded only when it is due. The last may be short. `onward` counts from the start."""
        b, done = self.b, 0
        while at_once > 2 and (count := min((nbytes - done) // REGISTER_BYTES, at_once)) > 1:
            yield from self.take(count, count * REGISTER_BYTES)
            done += count * REGISTER_BYTES
        for start in range(done, nbytes, REGISTER_BYTES):  # LLVM pairs these
            lanes = min(nbytes - start, REGISTER_BYTES) * self.lanes // REGISTER_BYTES
            yield b.load(b.advance(self.pointer, start - done), self.element, lanes)
        self.pointer = b.advance(self.pointer, onward - done)


def one_ahead(loads: Iterator[_Loaded]) -> Iterator[_Loaded]:
    """Each is loaded before the one before it is used, so that an in-order core need not wait for it."""
    return (loaded for loaded, _ in pairwise(chain(loads, [None])) if loaded is not None)


def copies(b: Builder, pointer: Value, element: str, registers: int, count: int) -> list[Value]:
    """The same registers `count` times. Loading them again takes fewer instructions than copying, on idle pipes."""
    loaded = []
    for _ in range(count):
        pointer = b.opaque(pointer)
        loaded += [b.load(b.advance(pointer, k * REGISTER_BYTES), element, 4) for k in range(registers)]
    return loaded
