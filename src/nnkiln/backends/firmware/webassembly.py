"""WebAssembly with 128-bit SIMD: an instruction set for the CPU's kernels, and the linking of one object file.

LLVM's object file is a valid module whose addresses are already right. It imports just its memory and stack pointer.
"""

import re
from collections.abc import Iterator

from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import DType

_HEADER_BYTES = 8
_IMPORT, _TABLE, _MEMORY, _GLOBAL, _EXPORT = 2, 4, 5, 6, 7
_ORDER = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 10, 11)  # of sections
_PAGE_BYTES = 1 << 16
_FRAME = re.compile(r"global\.get\t__stack_pointer\s+(?:local\.\w+\t\d+\s+)*i32\.const\t(\d+)")
GUARD_BYTES = 256  # on both sides of the arena, which a verification watches


class _PairsOfWords(Dot):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.binary("add", total, b.call("llvm.wasm.dot", "i32", 4, inputs, weights))


class Simd128(Isa):
    name = "simd128"
    architecture = "wasm32"
    # V8 does all the loads of a block first. So for x86's registers a block is one step of a small tile.
    registers = 12
    unrolls = False
    rescales_in_doubles = True
    word_dot = _PairsOfWords(DType.INT16, DType.INT16, depth=2, temporaries=1, latency=1)
    has_rounding_multiply = True

    def pack(self, b: Builder, low: Value, high: Value, *, signed: bool) -> Value:
        return b.call(f"llvm.wasm.narrow.{'' if signed else 'un'}signed.v8i16.v4i32", "i16", 8, low, high)

    def rounding_multiply(self, b: Builder, x: Value, multiplier: Value) -> Value:
        """From the upper halves of four times the products. Its callers keep |x| below 2^29."""
        x, uppers = b.binary("shl", x, 2), []
        for half in ((0, 1), (2, 3)):
            first, second = (b.convert("sext", b.shuffle(value, half), "i64") for value in (x, multiplier))
            uppers.append(b.bitcast(b.binary("mul", first, second), "i32"))
        return b.binary("ashr", b.binary("add", b.shuffle(uppers[0], (1, 3, 5, 7), uppers[1]), 1), 1)

    def rounding_shift(self, b: Builder, x: Value, amount: Value) -> Value:
        """All lanes shift by one amount. So where theirs differ, they multiply by a power of two instead."""
        if not amount.text.startswith("%"):
            right = b.binary("sub", constant("i32", 0, x.lanes), amount)
            half = b.binary("lshr", b.binary("shl", constant("i32", 1, x.lanes), right), 1)
            return b.binary("ashr", b.binary("add", x, half), right)
        power = b.convert("fptosi", b.bitcast(b.binary("shl", b.binary("add", amount, 127 + 31), 23), "float"), "i32")
        is_zero = b.compare("eq", amount, 0)
        return b.select(is_zero, x, self.rounding_multiply(b, x, b.select(is_zero, amount, power)))


def stack_bytes(assembly: str) -> int:
    """No function calls itself, so all frames together are enough."""
    return sum(map(int, _FRAME.findall(assembly)))


class _Reader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def number(self) -> int:
        value = shift = 0
        while True:
            byte, self.at = self.data[self.at], self.at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    def sized(self) -> bytes:
        length = self.number()
        self.at += length
        return self.data[self.at - length : self.at]


def _number(value: int) -> bytes:
    """In five bytes, which read the same as a signed and as an unsigned number."""
    return bytes(value >> 7 * at & 0x7F | 0x80 * (at < 4) for at in range(5))


def _sections(code: bytes) -> dict[int, bytes]:
    reader, found = _Reader(code, _HEADER_BYTES), {}
    while reader.at < len(code):
        kind = reader.number()
        found[kind] = reader.sized()
    return found


def _imports(code: bytes) -> Iterator[tuple[str, int, int]]:
    """The name of each, its kind, and the least pages of a memory."""
    reader = _Reader(_sections(code).get(_IMPORT, b"\0"))
    for _ in range(reader.number()):
        _, name, kind = reader.sized(), reader.sized().decode(), reader.number()
        yield name, kind, [reader.number() for _ in range((1, 3, 2, 2)[kind])][-1]


def imported_functions(code: bytes) -> set[str]:
    return {name for name, kind, _ in _imports(code) if kind == 0}


def linked(code: bytes, stack: int, arena_bytes: int) -> tuple[bytes, int]:
    """A module that imports nothing, and the address of its arena. That lies above the constants and the stack."""
    sections, imports = _sections(code), {kind: last for _, kind, last in _imports(code)}
    top = imports[2] * _PAGE_BYTES + -(-stack // GUARD_BYTES) * GUARD_BYTES
    pages = -(-(top + arena_bytes + 2 * GUARD_BYTES) // _PAGE_BYTES)
    exports = _Reader(sections[_EXPORT])
    sections[_EXPORT] = _number(exports.number() + 1) + exports.data[exports.at :] + b"\x06memory\x02\x00"
    sections[_MEMORY] = b"\x01\x00" + _number(pages)
    sections[_GLOBAL] = b"\x01\x7f\x01\x41" + _number(top) + b"\x0b"  # a mutable i32 that starts as a constant
    sections[_TABLE] = b"\x01\x70\x00" + _number(imports.get(1, 0))
    kept = (
        bytes([kind]) + _number(len(sections[kind])) + sections[kind]
        for kind in _ORDER
        if kind in sections and kind != _IMPORT
    )
    return code[:_HEADER_BYTES] + b"".join(kept), top + GUARD_BYTES
