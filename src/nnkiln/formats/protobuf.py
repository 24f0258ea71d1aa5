"""Reads a protocol buffer without its schema: the caller says what each numbered field is."""

import struct
from collections.abc import Iterator
from typing import NoReturn

from nnkiln.graph import ModelError

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class Message:
    """A field that is absent reads as zero or empty, and of a repeated one the last counts."""

    def __init__(self, data: bytes = b"") -> None:
        self._fields: dict[int, list[int | bytes]] = {}
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            value: int | bytes
            if key & 7 == _VARINT:
                value, at = _varint(data, at)
            else:
                size, at = _varint(data, at) if key & 7 == _DELIMITED else (_FIXED_BYTES.get(key & 7, -1), at)
                if not 0 <= size <= len(data) - at:
                    _damaged()
                value, at = data[at : at + size], at + size
            self._fields.setdefault(key >> 3, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integers(self, number: int) -> list[int]:
        values = self._fields.get(number, ())
        return [each for value in values for each in ([value] if isinstance(value, int) else _packed(value))]

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def real(self, number: int) -> float:
        data = (self._strings(number) or [bytes(4)])[-1]
        return float(struct.unpack("<f", data)[0]) if len(data) == 4 else _damaged()

    def texts(self, number: int) -> list[str]:
        return [data.decode(errors="replace") for data in self._strings(number)]

    def text(self, number: int) -> str:
        return (self.texts(number) or [""])[-1]

    def messages(self, number: int) -> list["Message"]:
        return list(map(Message, self._strings(number)))

    def message(self, number: int) -> "Message":
        return Message(b"".join(self._strings(number)))

    def _strings(self, number: int) -> list[bytes]:
        return [value if isinstance(value, bytes) else _damaged() for value in self._fields.get(number, ())]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A signed number of 64 bits, and where the next thing starts."""
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return (number + (1 << 63)) % (1 << 64) - (1 << 63), at + count + 1
    return _damaged()


def _packed(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = _varint(data, at)
        yield number


def _damaged() -> NoReturn:
    raise ModelError("its settings are truncated or damaged")
