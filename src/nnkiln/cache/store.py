"""A folder of entries, each a list of byte arrays. Entries hold machine code, so only the user's own are believed.

    name (64 hex digits) | count (u64) | sizes (u64 each) | the arrays, each at a multiple of 64 bytes | CRC-32 (u32)

An entry appears whole, by a rename, and never changes. So processes need no lock: two that make the same entry both
write it, and one that finds an entry gone or damaged makes it again. No failure of the disk is an error here.
"""

import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnkiln.formats.files import read_stream
from nnkiln.graph import Array

MOST_ENTRIES = 2048  # each write lists them all
_ALIGNMENT = 64
_WORD = np.dtype("<u8")
_CHECKSUM_BYTES = 4
_USER = os.geteuid() if hasattr(os, "geteuid") else None  # Windows keeps a user's folders private by other means


class Store:
    def __init__(self, parent: Path, most_bytes: int) -> None:
        # A folder of its own, so that users can share `parent`, and trimming never touches another file.
        self.folder = parent / f"user-{_USER or 0}"
        self._most_bytes = most_bytes

    def read(self, name: str) -> list[Array] | None:
        """Copied rather than mapped: the code of a running network must not depend on what happens to a file."""
        path = self.folder / name
        try:
            with open(path, "rb", opener=_open_plainly) as stream:
                status = os.fstat(stream.fileno())
                if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= self._most_bytes):
                    return None
                blobs = _unpacked(name, read_stream(stream))
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # the entries that were used longest ago go first
        return blobs

    def write(self, name: str, blobs: Sequence[Array]) -> None:
        pieces = list(_packed(name, blobs))
        if sum(map(len, pieces)) + _CHECKSUM_BYTES > self._most_bytes:
            return
        draft = self.folder / f"{os.urandom(8).hex()}.tmp"
        with suppress(OSError):
            if not self._make_folder():
                return
            try:
                with open(draft, "xb", opener=_open_plainly) as stream:
                    checksum = 0
                    for piece in pieces:
                        stream.write(piece)
                        checksum = zlib.crc32(piece, checksum)
                    stream.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
                draft.replace(self.folder / name)  # with no fsync: the checksum tells if power failed
            finally:
                draft.unlink(missing_ok=True)
            self._trim()

    def _make_folder(self) -> bool:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or _USER not in (None, status.st_uid):
            return False
        if not _is_private(status):
            self.folder.chmod(stat.S_IMODE(status.st_mode) & 0o700)
        return True

    def _trim(self) -> None:
        """Drafts count too, so those of a killed process go in their turn."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(OSError):  # another process is trimming
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
        total = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            total += size
            if total > self._most_bytes or count > MOST_ENTRIES:
                with suppress(OSError):
                    Path(path).unlink()


def _open_plainly(path: str | os.PathLike[str], flags: int) -> int:
    """Follows no link, waits for no pipe, and creates files that only the user can read."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0), 0o600)


def _is_private(status: os.stat_result) -> bool:
    return _USER is None or (status.st_uid == _USER and not status.st_mode & 0o077)


def _packed(name: str, blobs: Sequence[Array]) -> Iterator[bytes | memoryview]:
    header = name.encode() + np.array([len(blobs), *map(len, blobs)], _WORD).tobytes()
    for piece in (memoryview(header), *(blob.data for blob in blobs)):
        yield piece
        yield bytes(-len(piece) % _ALIGNMENT)


def _unpacked(name: str, data: Array) -> list[Array] | None:
    body, checksum = data[:-_CHECKSUM_BYTES], int.from_bytes(data[-_CHECKSUM_BYTES:].tobytes(), "little")
    if body[: len(name)].tobytes() != name.encode() or zlib.crc32(body.data) != checksum:
        return None
    words = body[len(name) :].view(_WORD)
    sizes = words[1:][: words[0]].tolist()
    blobs, end = [], len(name) + (1 + len(sizes)) * _WORD.itemsize
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        blobs.append(body[start:end])
    return blobs
