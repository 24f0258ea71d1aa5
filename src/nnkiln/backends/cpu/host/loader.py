"""Makes an object file's functions callable in this process.

Code that `elf.link` can link is simply copied into executable pages, so a run from the disk cache never loads LLVM.
Any other goes to LLVM's own loader.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

from nnkiln.backends.cpu import elf
from nnkiln.backends.locks import COMPILING


class LoadedCode:
    """The functions stay for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        self.address = _in_own_pages(code) or _through_llvm(code)  # of a function, by its name


@cache
def _mprotect() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("mprotect", ctypes.CDLL(None)))


def _in_own_pages(code: bytes) -> Callable[[str], int] | None:
    if (linked := elf.link(code)) is None:
        return None
    block, offsets = linked
    pages = mmap.mmap(-1, len(block), mmap.MAP_PRIVATE)
    pages.write(block)
    start = ctypes.c_char.from_buffer(pages)  # keeps them mapped
    if _mprotect()(ctypes.addressof(start), len(block), mmap.PROT_READ | mmap.PROT_EXEC):
        return None  # the other loader says why
    return lambda symbol: ctypes.addressof(start) + offsets[symbol]


def _through_llvm(code: bytes) -> Callable[[str], int]:
    with COMPILING:
        from nnkiln.backends.cpu.machine import Engine

        return Engine(code).address
