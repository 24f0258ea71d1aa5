"""A folder of entries, each a list of byte arrays. Entries hold machine code, so only the user's own are believed.

    name (64 hex digits) | count (u64) | sizes (u64 each) | the arrays, each at a multiple of 64 bytes | CRC-32 (u32)

An entry appears whole, by a rename, and never changes. So processes need no lock: two that make the same entry both
write it, and one that finds an entry gone or damaged makes it again. No failure of the disk is an error here.
"""

import os
import stat
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnkiln.formats.files import read_stream
from nnkiln.graph import Array, mapping

MOST_ENTRIES = 4096  # each write lists them all
_STAMP = ".used"  # of an empty file that has the time at which a large entry was last read
_ALIGNMENT = 64
_WORD = np.dtype("<u8")
_CHECKSUM_BYTES = 4
_USER = os.geteuid() if hasattr(os, "geteuid") else None  # Windows keeps a user's folders private by other means


class Store:
    def __init__(self, parent: Path, most_bytes: int, shelf: str = "") -> None:
        """A `shelf` is a subfolder with limits of its own."""
        # A folder of its own, so that users can share `parent`, and trimming never touches another file.
        self._home = parent / f"user-{_USER or 0}"
        self.folder = self._home / shelf
        self._most_bytes = most_bytes

    def read(self, name: str) -> list[Array] | None:
        """What later happens to the file does not change the arrays."""
        path = self.folder / name
        try:
            with open(path, "rb", opener=_open_plainly) as stream:
                status = os.fstat(stream.fileno())
                if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= self._most_bytes):
                    return None
                blobs = _unpacked(name, read_stream(stream))
        except OSError:
            return None
        with suppress(OSError):  # the entries that were used longest ago go first
            if status.st_size >= mapping.FEWEST_BYTES:  # a container would copy the file out of its image to stamp it
                path = path.with_suffix(_STAMP)
                os.close(_open_plainly(path, os.O_CREAT | os.O_WRONLY))
            os.utime(path)
        return blobs

    def write(self, entries: Mapping[str, Sequence[Array]]) -> None:
        packed = {name: list(_packed(name, blobs)) for name, blobs in entries.items()}
        fitting = [name for name in packed if sum(map(len, packed[name])) + _CHECKSUM_BYTES <= self._most_bytes]
        with suppress(OSError):
            if fitting and all(map(_make_private, dict.fromkeys((self._home, self.folder)))):
                for name in fitting:
                    self._write(name, packed[name])
                self._trim()

    def _write(self, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        draft = self.folder / f"{os.urandom(8).hex()}.tmp"
        try:
            with open(draft, "xb", opener=_open_plainly) as stream:
                checksum = 0
                for piece in pieces:
                    stream.write(piece)
                    checksum = zlib.crc32(piece, checksum)
                stream.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
            draft.replace(self.folder / name)  # with no fsync: the checksum tells if power failed
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def _trim(self) -> None:
        """Drafts count too, so those of a killed process go in their turn."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(OSError):  # another process is trimming
                    status = entry.stat(follow_symlinks=False)
                    if not stat.S_ISDIR(status.st_mode):
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        stamps = {path.removesuffix(_STAMP): time for time, _, path in files if path.endswith(_STAMP)}
        files = [(max(time, stamps.get(path, 0)), size, path) for time, size, path in files]
        total = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            total += size
            if total > self._most_bytes or count > MOST_ENTRIES:
                with suppress(OSError):
                    Path(path).unlink()


def _make_private(folder: Path) -> bool:
    for each in (folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or _USER not in (None, status.st_uid):
        return False
    if not _is_private(status):
        folder.chmod(stat.S_IMODE(status.st_mode) & 0o700)
    return True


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
    found = 0
    for part in mapping.passing_over(body):
        found = zlib.crc32(part, found)
    if found != checksum or body[: len(name)].tobytes() != name.encode():
        return None
    words = body[len(name) :].view(_WORD)
    sizes = words[1:][: words[0]].tolist()
    blobs, end = [], len(name) + (1 + len(sizes)) * _WORD.itemsize
    for size in sizes:
        start = end + -end % _ALIGNMENT
        end = start + size
        blobs.append(body[start:end])
    return blobs
