"""Zip archives, read within limits and written the same way every time. Nothing is ever unpacked onto the disk."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import numpy as np

from nnkiln.graph import Array, ModelError, memory
from nnkiln.graph.limits import MAX_EMBEDDED_BYTES, MAX_PACKAGE_RATIO

# All that `zipfile` lets through from a damaged archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)
_LENGTHS_AT = 26  # in a member's header: those of its name and its extra field, which come before its data


class _InPlace(io.RawIOBase):
    """BytesIO would copy a whole model, to read the few labels at its end."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < 0 and whence == io.SEEK_SET:
            raise ValueError("an offset lies before the start")
        self._position = max((0, self._position, len(self._view))[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = bytes(self._view[self._position :][: None if size < 0 else size])
        self._position += len(part)
        return part


class Archive:
    def __init__(self, data: Array) -> None:
        with _damage_reported():
            self._zip = zipfile.ZipFile(_InPlace(data.data))
        self._data = data
        self._allowance = max(MAX_EMBEDDED_BYTES, MAX_PACKAGE_RATIO * data.size)
        self.names = dict.fromkeys(name for name in self._zip.namelist() if not name.endswith("/")).keys()

    def size(self, name: str) -> int:
        return self._zip.getinfo(name).file_size

    def view(self, name: str) -> Array:
        """A member where it lies, if it is stored as it is. Its checksum, which would read it all, is left."""
        member = self._zip.getinfo(name)
        if member.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(self.read(name), np.uint8)
        with _damage_reported(), self._zip.open(member):  # which checks the member's own header
            lengths = self._data[member.header_offset :][_LENGTHS_AT : _LENGTHS_AT + 4]
            start = member.header_offset + _LENGTHS_AT + 4 + sum(struct.unpack("<2H", lengths.data))
            if start + member.file_size > self._data.size:
                raise EOFError(f"{name!r} reaches past the end")
        return self._data[start : start + member.file_size]

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise ModelError(f"it names the file {name!r}, which is missing")
        member = self._zip.getinfo(name)
        self._allowance -= member.file_size
        if self._allowance < 0:
            raise ModelError(
                f"its zip archive unpacks past the limit of {MAX_EMBEDDED_BYTES >> 30} GiB "
                f"or {MAX_PACKAGE_RATIO} times its own size"
            )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others unpack without a bound
            raise ModelError(f"its zip archive packs {name!r} in an unusual way; zip it again with the defaults")
        memory.require(member.file_size, f"{name!r}, unzipped")
        with _damage_reported(), self._zip.open(member) as stream:
            return stream.read(member.file_size)


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ModelError(f"its zip archive is truncated, damaged or encrypted ({error})") from None


def write_archive(files: Mapping[str, bytes], stream: IO[bytes]) -> None:
    """Append an archive to `stream`: uncompressed, since on-device readers use the members in place."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)  # dated 1980
            member.create_system, member.external_attr = 3, 0o100644 << 16  # a plain Unix file, wherever it is written
            archive.writestr(member, data)
