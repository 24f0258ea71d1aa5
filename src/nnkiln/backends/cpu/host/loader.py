"""Makes the functions of object files callable in this process.

Code that `elf.link` can link is simply copied into executable pages, so a run from the disk cache never loads LLVM.
Any other goes to LLVM's own loader.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

from nnkiln.backends import FORBIDDEN, elf
from nnkiln.backends.locks import before_any_fork
from nnkiln.graph import BackendError


class LoadedCode:
    """The functions stay for as long as this object lives."""

    def __init__(self, code: bytes | tuple[bytes, ...] | elf.Linked) -> None:
        code = (elf.link([code]) or (code,)) if isinstance(code, bytes) else code
        self.address = _in_own_pages(code) if isinstance(code, elf.Linked) else _through_llvm(code)  # by a name


@cache
def _mprotect() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("mprotect", ctypes.CDLL(None)))


def _in_own_pages(code: elf.Linked) -> Callable[[str], int]:
    pages, offsets = mmap.mmap(-1, len(code.block), mmap.MAP_PRIVATE), code.offsets
    pages.write(code.block)
    start = ctypes.c_char.from_buffer(pages)  # keeps them mapped
    if _mprotect()(ctypes.addressof(start), len(pages), mmap.PROT_READ | mmap.PROT_EXEC):
        raise BackendError(FORBIDDEN)
    return lambda symbol: ctypes.addressof(start) + offsets[symbol]


def _through_llvm(objects: tuple[bytes, ...]) -> Callable[[str], int]:
    with before_any_fork():
        from nnkiln.backends.cpu.machine import Engine

        return Engine(*objects).address
