"""What an object file leaves undefined, in any system's format: ELF, the COFF of Windows on Arm, or Apple's Mach-O."""

import struct
from collections.abc import Iterator

from nnkiln.backends import elf

_MACH_O, _MACH_O_SYMBOL_TABLE, _MACH_O_UNDEFINED = b"\xcf\xfa\xed\xfe", 2, 1
_COFF_SYMBOL, _COFF_EXTERNAL = struct.Struct("<8sIh2xBB"), 2


def undefined_symbols(code: bytes) -> set[str]:
    """By their names in C."""
    if code.startswith(elf.MAGIC):
        return elf.undefined_symbols(code)
    if code.startswith(_MACH_O):
        return {name.removeprefix("_") for name in _of_mach_o(code)}
    return set(_of_coff(code)) - {"_fltused"}  # a mere mark on code that has floats


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _of_mach_o(code: bytes) -> Iterator[str]:
    (commands,), at = struct.unpack_from("<I", code, 16), 32
    for _ in range(commands):
        kind, size, table, count, strings = struct.unpack_from("<5I", code, at)
        if kind == _MACH_O_SYMBOL_TABLE:
            symbols = struct.iter_unpack("<IB11x", code[table : table + 16 * count])
            yield from (_string(code, strings + name) for name, type in symbols if type == _MACH_O_UNDEFINED)
        at += size


def _of_coff(code: bytes) -> Iterator[str]:
    at, count = struct.unpack_from("<II", code, 8)
    strings = at + count * _COFF_SYMBOL.size
    while at < strings:
        name, value, section, storage, extra_records = _COFF_SYMBOL.unpack_from(code, at)
        if storage == _COFF_EXTERNAL and not section and not value:
            is_short, offset = any(name[:4]), int.from_bytes(name[4:], "little")
            yield (name.rstrip(b"\0").decode() if is_short else _string(code, strings + offset))
        at += (1 + extra_records) * _COFF_SYMBOL.size
