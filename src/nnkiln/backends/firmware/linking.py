"""What a linker will make of an object file, and the changes that fit one to the stock GNU toolchain."""

import struct

from nnkiln.backends.elf import IN_MEMORY, ObjectFile

_ARM = 40
_ARM_ATTRIBUTES = 0x70000003  # a kind of section, whose number RISC-V uses too
# Tag_ABI_VFP_args = 3: no float crosses the interface, so it suits both calling conventions.
_EITHER_FLOAT_ABI = bytes([28, 3])


def flash_bytes(code: bytes) -> int:
    """With the most padding that a linker may put before each section."""
    loaded = (section for section in ObjectFile(code).sections if section.flags & IN_MEMORY and section.size)
    return sum(section.size + max(section.alignment - 1, 0) for section in loaded)


def for_bare_metal(code: bytes) -> bytes:
    """Of a 32-bit file."""
    file, changed = ObjectFile(code), bytearray(code)
    for section in file.sections:
        if file.name_of(section) == ".note.GNU-stack":
            # Where one object has this note, the linker warns of each that lacks it. It goes by the name.
            struct.pack_into("<I", changed, section.header, section.name + 1)
        if (file.machine, section.kind) == (_ARM, _ARM_ATTRIBUTES):
            attributes = bytearray(file.contents(section) + _EITHER_FLOAT_ABI)
            for length_at, start in ((1, 1), (12, 11)):  # of the vendor's part, and of the file's tags within it
                struct.pack_into("<I", attributes, length_at, len(attributes) - start)
            struct.pack_into("<II", changed, section.header + 16, len(changed), len(attributes))
            changed += attributes
    return bytes(changed)
