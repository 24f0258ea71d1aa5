"""Arrays that end at an unmapped page, so that code which runs past one fails at once."""

import ctypes
import mmap

import numpy as np

from nnkiln.backends.cpu.memory import ALIGNMENT, aligned_zeros

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array):
    """A copy of `array` whose last byte is the last that may be touched."""
    if array.dtype.hasobject:
        return array.copy()
    usable = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    # Private, as a real arena is: by default, forked processes would all work in the same pages.
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    assert _mprotect(pages.ctypes.data + usable, mmap.PAGESIZE, 0) == 0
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
