"""Reads the 64-bit ELF object files that LLVM writes, and links the simplest of them."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_MAGIC = b"\x7fELF\2\1"  # 64 bits, little-endian
_X86_64 = 62
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # kinds of section
_WRITABLE, _IN_MEMORY = 1, 2  # flags of a section
_RELATIVE_32 = (2, 4)  # R_X86_64_PC32, and R_X86_64_PLT32, which is the same within one object
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_FIELD = struct.Struct("<i")


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # of a symbol table: its strings
    target: int  # of relocations: the section that they patch
    alignment: int


class _Object:
    def __init__(self, code: bytes) -> None:
        self._code = code
        self.machine, table, count = struct.unpack_from("<H20xQ12xH", code, 0x12)
        self.sections = list(map(_Section._make, _SECTION.iter_unpack(code[table : table + count * _SECTION.size])))

    def contents(self, section: _Section) -> bytes:
        return self._code[section.offset : section.offset + section.size]

    def records(self, kind: int, layout: struct.Struct) -> Iterator[tuple[_Section, tuple[Any, ...]]]:
        for section in self.sections:
            if section.kind == kind:
                yield from ((section, record) for record in layout.iter_unpack(self.contents(section)))

    def symbols(self) -> Iterator[tuple[str, int, int]]:
        """Name, section and offset. An undefined one has section 0."""
        for table, (name, section, offset) in self.records(_SYMBOL_TABLE, _SYMBOL):
            start = self.sections[table.link].offset + name
            yield self._code[start : self._code.index(0, start)].decode(), section, offset


def undefined_symbols(code: bytes) -> set[str]:
    """None are listed for another format. macOS, for one, has all that LLVM may call in its C library."""
    symbols = _Object(code).symbols() if code.startswith(_MAGIC) else ()
    return {name for name, section, _ in symbols if name and not section} - {"_GLOBAL_OFFSET_TABLE_"}


def link(code: bytes) -> tuple[bytearray, dict[str, int]] | None:
    """One block that runs at any page, and its symbols' offsets.

    None unless the code is for x86-64 and refers only to its own code and constants, as nearly all kernels do.
    """
    if not code.startswith(_MAGIC) or (file := _Object(code)).machine != _X86_64:
        return None
    block, starts = bytearray(), {}
    for number, section in enumerate(file.sections):
        if section.flags & (_IN_MEMORY | _WRITABLE) == _IN_MEMORY:
            block += bytes(-len(block) % max(section.alignment, 1))
            starts[number] = len(block)
            block += file.contents(section)
    symbols = [(name, starts[section] + at if section in starts else None) for name, section, at in file.symbols()]
    for section, (offset, kind, symbol, addend) in file.records(_RELOCATIONS, _RELOCATION):
        destination = symbols[symbol][1]
        if kind not in _RELATIVE_32 or destination is None or section.target not in starts:
            return None
        place = starts[section.target] + offset
        _FIELD.pack_into(block, place, destination + addend - place)
    return block, {name: offset for name, offset in symbols if offset is not None}
