"""Large files in memory without a copy, and without depending on what later happens to them.

A mapped file costs only the pages in use, and processes share those. But it faults once it is truncated, and changes
when it is written to. So a file is mapped only under a Linux lease: whoever then opens it for writing waits, while a
thread of ours moves a copy to the same address. Deleting, renaming and replacing a file never disturb a mapping.

The kernel waits for that thread for 45 s (`fs.lease-break-time`). A file that is written to while the whole process is
stopped for longer is lost, and `check_files` says so.
"""

import ctypes
import mmap
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from nnkiln.graph.dtypes import Array
from nnkiln.graph.errors import ExecutionError

FEWEST_BYTES = 8 << 20  # a smaller file is not worth the thread
LOST: set[int] = set()  # addresses; nearly always empty, so look here before a `check_files`

_CHUNK_BYTES = 2 << 20
_MAPPED: "dict[int, weakref.ref[MappedFile]]" = {}  # by address
_WATCHERS: dict[int, threading.Thread] = {}  # by process
_TMPFS, _COARSEST_TICK = 0x1021994, 3
# ext4, XFS, Btrfs, ZFS, F2FS, tmpfs, overlayfs, SquashFS, EROFS. Another machine may write to others, unannounced.
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, _TMPFS, 0x794C7630, 0x73717368, 0xE0F5E1E2)
_SIGURG = 23  # ignored by default, so it does no harm if it goes astray
_F_SETSIG, _F_SETOWN_EX, _F_SETLEASE, _F_GETLEASE, _F_RDLCK, _F_UNLCK = 10, 15, 1024, 1025, 0, 2
_MAP_FIXED, _MREMAP_TO_ADDRESS = 0x10, 3


def mapped(descriptor: int, size: int) -> Array | None:
    """The bytes of an open file, read-only. None if it is small, or if there is no lease to be had."""
    if size < FEWEST_BYTES or sys.platform != "linux" or os.uname().machine not in ("x86_64", "aarch64"):
        return None
    try:
        return np.asarray(MappedFile(descriptor, size))
    except (OSError, RuntimeError):  # another user's file, one that is being written, or no thread may start
        return None


def byte_bounds(array: Array) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    home: Any = np.lib.array_utils if hasattr(np.lib, "array_utils") else np  # where NumPy 1 has it
    start, end = home.byte_bounds(array)
    return start, end


def release(array: Array) -> None:
    """Gives back the pages of `array` if it is mapped. They return when they are next read."""
    if _MAPPED and (file := _file_of(array)):
        start, end = byte_bounds(array)
        # A fault maps the pages around it too.
        start, end = max(start - start % _CHUNK_BYTES, file.address), min(end + -end % _CHUNK_BYTES, file.end)
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def passing_over(data: Array) -> Iterator[memoryview]:
    """Flat bytes in parts, for one reading that leaves none of a mapped file resident."""
    if data.size < mmap.PAGESIZE:
        yield data.data
        return
    for start in range(0, data.size, _CHUNK_BYTES):
        yield (part := data[start : start + _CHUNK_BYTES]).data
        release(part)


def stamp_of(data: Array) -> tuple[int, ...] | None:
    """For flat bytes of a mapped file: numbers that any change to the file would change, where there are such."""
    file = _file_of(data)
    return (*file.stamp, data.ctypes.data - file.address, data.size) if file and file.stamp and not LOST else None


def check_files(arrays: Iterable[object]) -> None:
    files = (_file_of(array) for array in arrays if isinstance(array, np.ndarray))
    if any(file and file.address in LOST for file in files):
        raise ExecutionError(
            "the model's file, or its file in the disk cache, was overwritten while this process could not take a "
            "copy; load and compile the model again"
        )


def _file_of(array: Array) -> "MappedFile | None":
    address = array.ctypes.data
    return next((file for file in _files() if file.address <= address < file.end), None)


def _files() -> list["MappedFile"]:
    return [file for reference in list(_MAPPED.values()) if (file := reference())]


class MappedFile:
    """The owner of an array's memory."""

    def __init__(self, descriptor: int, size: int) -> None:
        system = (ctypes.c_long * 32)()
        if _libc().fstatfs(descriptor, system) or system[0] not in _LOCAL:
            raise OSError("the file is not on a local disk")
        self._size, self._leases = size, [_leased(descriptor)]  # one, until the pages are our own
        try:
            if (status := os.fstat(self._leases[0])).st_size != size:
                raise OSError("the file has just changed")
            self.address = _map(0, size, mmap.PROT_READ, self._leases[0])
        except OSError:
            os.close(self._leases[0])
            raise
        self.end = self.address + size
        # A further change within one tick of the file system's clock, or through a mapping of tmpfs, leaves no trace.
        is_settled = system[0] != _TMPFS and time.time() - status.st_ctime > _COARSEST_TICK
        self.stamp = (status.st_dev, status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns) * is_settled
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self.address, True), "version": 3}
        weakref.finalize(self, _unmap, self.address, size, self._leases).atexit = False  # a daemon may still read it
        _MAPPED[self.address] = weakref.ref(self)
        _wake_watcher()  # a writer may have come already

    def yield_to_any_writer(self) -> None:
        for descriptor in list(self._leases):
            if not _is_unchallenged(descriptor):
                is_whole = self._take_a_copy()
                # Only a lease that is still in force can be ended, and so that tells whether the writer has waited.
                if not (_end_lease(descriptor) and is_whole):
                    LOST.add(self.address)
                _close(self._leases.pop())

    def renew_in_a_child(self) -> None:
        """The lease is the parent's, which may give it up at any time."""
        for inherited in list(self._leases):
            is_renewed = False
            with suppress(OSError, RuntimeError):
                self._leases.append(own := _leased(inherited))
                is_renewed = _is_unchallenged(inherited) and bool(_map(self.address, self._size, mmap.PROT_READ, own))
            if not (is_renewed or (self._take_a_copy() and _is_unchallenged(inherited))):
                LOST.add(self.address)
            for _ in range(1 if is_renewed else len(self._leases)):
                _close(self._leases.pop(0))

    def _take_a_copy(self) -> bool:
        """By reading the file, which cannot fault; to shared pages, which `release` leaves be. False if it is short."""
        size, done = self._size, 0
        try:
            copy = _map(0, size, mmap.PROT_READ | mmap.PROT_WRITE)
        except OSError:
            _libc().mmap(self.address, size, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
            return False
        view = memoryview((ctypes.c_char * size).from_address(copy))
        with suppress(OSError):
            while done < size and (count := os.preadv(self._leases[0], [view[done:]], done)):
                done += count
        moved = _libc().mremap(*map(ctypes.c_void_p, (copy, size, size, _MREMAP_TO_ADDRESS, self.address)))
        return bool(moved == self.address and done == size)


@cache
def _libc() -> ctypes.CDLL:
    library, word, number = ctypes.CDLL(None, use_errno=True), ctypes.c_ssize_t, ctypes.c_int
    library.mmap.argtypes, library.munmap.argtypes = (word, word, number, number, number, word), (word, word)
    library.mmap.restype = library.mremap.restype = word
    return library


def _map(address: int, size: int, access: int, descriptor: int = -1) -> int:
    flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0) | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    if (start := _libc().mmap(address, size, access, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), "cannot map the file")
    return int(start)


def _unmap(address: int, size: int, descriptors: list[int]) -> None:
    _MAPPED.pop(address, None)
    LOST.discard(address)
    _libc().munmap(address, size)
    for descriptor in descriptors:
        _close(descriptor)


def _close(descriptor: int) -> None:
    with suppress(OSError):  # the program has closed all that it did not know
        os.close(descriptor)


def _is_unchallenged(descriptor: int) -> bool:
    return bool(_libc().fcntl(descriptor, _F_GETLEASE) == _F_RDLCK)


def _end_lease(descriptor: int) -> bool:
    return not _libc().fcntl(descriptor, _F_SETLEASE, _F_UNLCK)


def _leased(descriptor: int) -> int:
    """The same file, opened anew, so that the lease is this process's alone. Only the watcher hears of a writer."""
    owner = struct.pack("ii", 0, _watcher().native_id)
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    for command in ((_F_SETSIG, _SIGURG), (_F_SETOWN_EX, owner), (_F_SETLEASE, _F_RDLCK)):
        if _libc().fcntl(own, *command):
            os.close(own)
            raise OSError(ctypes.get_errno(), "cannot lease the file")
    return own


def _watcher() -> threading.Thread:
    if os.getpid() not in _WATCHERS:
        (thread := threading.Thread(target=_watch, name="nnkiln files", daemon=True)).start()
        _WATCHERS.setdefault(os.getpid(), thread)
    return _WATCHERS[os.getpid()]


def _wake_watcher() -> None:
    _libc().pthread_kill(ctypes.c_ulong(_watcher().ident or 0), _SIGURG)


def _watch() -> None:
    signals = (ctypes.c_uint64 * 16)(1 << _SIGURG - 1)
    _libc().pthread_sigmask(0, signals, None)  # blocks it, so that it waits to be taken
    while True:
        if _WATCHERS.get(os.getpid(), threading.current_thread()) is not threading.current_thread():
            return  # two were started at once
        any(map(MappedFile.yield_to_any_writer, _files()))
        _libc().sigwaitinfo(signals, None)


def _renew_all() -> None:
    _WATCHERS.clear()
    for file in _files():
        file.renew_in_a_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
