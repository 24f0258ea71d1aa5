"""Reads the sizes and symbols of a little-endian object file, and fits an Arm one to the stock GNU toolchain."""

import struct
from dataclasses import dataclass

_SYMBOLS, _ARM_ATTRIBUTES = 2, 0x70000003  # types of section
_ALLOCATED = 2  # a flag of a section
# Tag_ABI_VFP_args = 3: no float crosses the interface, so it suits both calling conventions.
_EITHER_FLOAT_ABI = bytes([28, 3])


@dataclass(frozen=True)
class _Section:
    header: int  # where in the file
    name: int
    type: int
    flags: int
    offset: int
    size: int
    link: int
    alignment: int


class ObjectFile:
    def __init__(self, contents: bytes) -> None:
        self._contents, self._is_64 = contents, contents[4] == 2
        layout = ("<40xQ10x3H", "<IIQ8xQQI4xQ") if self._is_64 else ("<32xI10x3H", "<III4xIII4xI")
        table, size, count, self._names = struct.unpack_from(layout[0], contents)
        headers = range(table, table + count * size, size)
        self._sections = [_Section(at, *struct.unpack_from(layout[1], contents, at)) for at in headers]

    def _data(self, section: _Section) -> bytes:
        return self._contents[section.offset : section.offset + section.size]

    def _string(self, table: int, start: int) -> str:
        return self._data(self._sections[table])[start:].partition(b"\0")[0].decode()

    @property
    def flash_bytes(self) -> int:
        """With the most padding that a linker may put before each section."""
        loaded = (section for section in self._sections if section.flags & _ALLOCATED and section.size)
        return sum(section.size + max(section.alignment - 1, 0) for section in loaded)

    @property
    def undefined(self) -> list[str]:
        (table,) = (section for section in self._sections if section.type == _SYMBOLS)
        symbols = struct.iter_unpack("<I2xH16x" if self._is_64 else "<I10xH", self._data(table))
        return sorted(self._string(table.link, name) for name, section in symbols if name and not section)

    def for_bare_metal(self) -> bytes:
        """Of a 32-bit file."""
        contents = bytearray(self._contents)
        for section in self._sections:
            if self._string(self._names, section.name) == ".note.GNU-stack":
                # Where one object has this note, the linker warns of each that lacks it. It goes by the name.
                struct.pack_into("<I", contents, section.header, section.name + 1)
            if section.type == _ARM_ATTRIBUTES and contents[18] == 40:  # RISC-V uses the same type
                attributes = bytearray(self._data(section) + _EITHER_FLOAT_ABI)
                for length_at, start in ((1, 1), (12, 11)):  # of the vendor's part, and of the file's tags within it
                    struct.pack_into("<I", attributes, length_at, len(attributes) - start)
                struct.pack_into("<II", contents, section.header + 16, len(contents), len(attributes))
                contents += attributes
        return bytes(contents)
