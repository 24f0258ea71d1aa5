"""Writes a static library of one object file, with the index of symbols that linkers insist on."""

import struct
from collections.abc import Sequence

_MAGIC = b"!<arch>\n"


def _member(name: str, contents: bytes) -> bytes:
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(contents):<10}`\n"
    return header.encode() + contents + b"\n" * (len(contents) % 2)


def static_library(code: bytes, symbols: Sequence[str]) -> bytes:
    def index(offset: int) -> bytes:
        table = struct.pack(f">{len(symbols) + 1}I", len(symbols), *[offset] * len(symbols))
        return _member("/", table + b"".join(symbol.encode() + b"\0" for symbol in symbols))

    return _MAGIC + index(len(_MAGIC + index(0))) + _member("model.o/", code)
