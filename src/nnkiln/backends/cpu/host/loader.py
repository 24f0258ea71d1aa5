"""Makes the functions of object files callable in this process.

Code that `elf.link` can link is simply copied into executable pages, so a run from the disk cache never loads LLVM.
Any other goes to LLVM's own loader.
"""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from functools import cache

from nnkiln.backends import FORBIDDEN, elf
from nnkiln.backends.locks import before_any_fork
from nnkiln.graph import BackendError

_COMMIT, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 4, 0x20  # Windows'


class LoadedCode:
    """The functions stay for as long as this object lives."""

    def __init__(self, code: bytes | tuple[bytes, ...] | elf.Linked) -> None:
        code = (elf.link([code]) or (code,)) if isinstance(code, bytes) else code
        self.address = _in_own_pages(code) if isinstance(code, elf.Linked) else _through_llvm(code)  # by a name


@cache
def _system() -> ctypes.CDLL:
    if sys.platform != "win32":
        return ctypes.CDLL(None)
    library = ctypes.CDLL("kernel32")
    library.VirtualAlloc.restype = ctypes.c_void_p
    return library


class _Pages:
    """They are never writable and executable at once."""

    def __init__(self, block: bytes) -> None:
        size = ctypes.c_size_t(len(block))
        if sys.platform == "win32":  # which lets no mapping become executable later
            start = ctypes.c_void_p(_system().VirtualAlloc(None, size, _COMMIT, _READ_WRITE))
            if not start:
                raise MemoryError
            weakref.finalize(self, _system().VirtualFree, start, ctypes.c_size_t(0), _RELEASE).atexit = False
            ctypes.memmove(start, block, len(block))
            is_allowed = _system().VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32()))
        else:
            pages = mmap.mmap(-1, len(block), mmap.MAP_PRIVATE)
            pages.write(block)
            self._first = ctypes.c_char.from_buffer(pages)  # keeps them mapped
            start = ctypes.c_void_p(ctypes.addressof(self._first))
            is_allowed = not _system().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC)
        if not is_allowed:
            raise BackendError(FORBIDDEN)
        self.start = start.value or 0


def _in_own_pages(code: elf.Linked) -> Callable[[str], int]:
    pages, offsets = _Pages(code.block), code.offsets
    return lambda symbol: pages.start + offsets[symbol]


def _through_llvm(objects: tuple[bytes, ...]) -> Callable[[str], int]:
    with before_any_fork():
        from nnkiln.backends.cpu.machine import Engine

        return Engine(*objects).address
