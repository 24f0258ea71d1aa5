"""Arrays that end at an unmapped page, so that code which runs past one fails at once."""

import ctypes
import mmap
import sys

import numpy as np

from nnkiln.backends.cpu.memory import ALIGNMENT, aligned_zeros

_LIBRARY = None if sys.platform == "win32" else ctypes.CDLL(None)


def _forbid(page):
    place = ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*place, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert _LIBRARY.mprotect(*place, 0) == 0


def guarded(array):
    """A copy of `array` whose last byte is the last that may be touched."""
    if array.dtype.hasobject:
        return array.copy()
    usable = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    # Private, as a real arena is: by default, forked processes would all work in the same pages.
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, access=mmap.ACCESS_COPY), np.uint8)
    _forbid(pages.ctypes.data + usable)
    copy = pages[usable - array.nbytes : usable].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded_garbage(like):
    """Room for `like`, filled with something else."""
    room = guarded(like)
    if like.dtype == np.bool_:
        np.logical_not(room, out=room)
    elif not like.dtype.hasobject:
        room.reshape(-1).view(np.uint8)[...] ^= 0x55
    return room


def hostile_arena(shape):
    """In place of the CPU back end's arenas and scratch areas: full of garbage, and ending at an unmapped page."""
    [size] = shape
    if size > 1 << 28:  # the tests of running out of memory
        return aligned_zeros(shape)
    return guarded(np.full(size + -size % ALIGNMENT, 0xFF, np.uint8))
