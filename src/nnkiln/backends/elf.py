"""Reads the little-endian ELF object files that LLVM writes, and links the simplest of them."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nnkiln.graph.frozen import frozen

IN_MEMORY, _WRITABLE = 2, 1  # flags of a section
MAGIC = b"\x7fELF"
_X86_64 = 62
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # kinds of section
_RELATIVE_32 = (2, 4)  # R_X86_64_PC32, and R_X86_64_PLT32, which is the same within one object
_RELOCATION = "<QIIq"  # offset, kind, symbol, addend
_FIELD = struct.Struct("<i")


class Section(NamedTuple):
    header: int  # where in the file
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # of a symbol table: its strings
    target: int  # of relocations: the section that they patch
    alignment: int


class ObjectFile:
    def __init__(self, code: bytes) -> None:
        self.code, self._is_64 = code, code[4] == 2
        file, section = ("<18xH20xQ10x3H", "<IIQ8xQQIIQ") if self._is_64 else ("<18xH12xI10x3H", "<III4x5I")
        self.machine, table, size, count, self._section_names = struct.unpack_from(file, code)
        headers = range(table, table + count * size, size)
        self.sections = [Section(at, *struct.unpack_from(section, code, at)) for at in headers]

    def contents(self, section: Section) -> bytes:
        return self.code[section.offset : section.offset + section.size]

    def name_of(self, section: Section) -> str:
        return self._string(self._section_names, section.name)

    def records(self, kind: int, layout: str) -> Iterator[tuple[Section, tuple[Any, ...]]]:
        for section in self.sections:
            if section.kind == kind:
                yield from ((section, record) for record in struct.iter_unpack(layout, self.contents(section)))

    def symbols(self) -> Iterator[tuple[str, int, int]]:
        """Name, section and offset. An undefined one has section 0."""
        for table, (name, *place) in self.records(_SYMBOL_TABLE, "<I2xHQ8x" if self._is_64 else "<II6xH"):
            section, offset = place if self._is_64 else place[::-1]
            yield self._string(table.link, name), section, offset

    def _string(self, table: int, offset: int) -> str:
        start = self.sections[table].offset + offset
        return self.code[start : self.code.index(0, start)].decode()


def undefined_symbols(code: bytes) -> set[str]:
    symbols = ObjectFile(code).symbols()
    return {name for name, section, _ in symbols if name and not section} - {"_GLOBAL_OFFSET_TABLE_"}


@frozen
class Linked:
    block: bytes  # runs at any page
    offsets: dict[str, int]


def link(objects: Iterable[bytes], wanted: Iterable[str] | None = None) -> Linked | None:
    """One block, with the offsets of the `wanted` symbols or of all.

    None unless each object is for x86-64 and refers only to its own code and constants, as nearly all kernels do.
    """
    block, offsets = bytearray(), dict[str, int]()
    for code in objects:
        if not code.startswith(MAGIC) or (file := ObjectFile(code)).machine != _X86_64:
            return None
        starts = {}
        for number, section in enumerate(file.sections):
            if section.flags & (IN_MEMORY | _WRITABLE) == IN_MEMORY:
                block += bytes(-len(block) % max(section.alignment, 1))
                starts[number] = len(block)
                block += file.contents(section)
        symbols = [(name, starts[number] + at if number in starts else None) for name, number, at in file.symbols()]
        for section, (offset, kind, symbol, addend) in file.records(_RELOCATIONS, _RELOCATION):
            destination = symbols[symbol][1]
            if kind not in _RELATIVE_32 or destination is None or section.target not in starts:
                return None
            place = starts[section.target] + offset
            _FIELD.pack_into(block, place, destination + addend - place)
        offsets |= {name: offset for name, offset in symbols if offset is not None}
    return Linked(bytes(block), offsets if wanted is None else {name: offsets[name] for name in wanted})
