"""Loads a compiled library and runs it. Each call in progress has a context and an arena of its own."""

import _ctypes
import ctypes
import os
import tempfile
import weakref

import numpy as np

from nnkiln.backends.interface import Timer
from nnkiln.backends.interrupts import Interrupts
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.graph import Array, BackendError, OutOfMemory, memory
from nnkiln.graph.frozen import frozen
from nnkiln.graph.mapping import LOST, check_files

ALIGNMENT = 64
# Takes the addresses of the arena, the arguments and the constants; the function to poll; and the profile, or null.
_Run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@frozen(eq=False)
class Image:
    library: bytes
    constants: tuple[Array, ...]
    argument_count: int
    arena_bytes: int
    kernels: tuple[KernelRecord, ...]
    allocations: tuple[Allocation, ...]


class _Context:
    def __init__(self, image: Image) -> None:
        memory.require(image.arena_bytes, "the arena of a run")
        try:
            self._arena = np.zeros(image.arena_bytes + ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemory(f"there is no memory for an arena of {image.arena_bytes:,} bytes") from None
        arena = self._arena.ctypes.data + -self._arena.ctypes.data % ALIGNMENT
        addresses = [arena, *[0] * image.argument_count, *(constant.ctypes.data for constant in image.constants)]
        self.bases, self.interrupts = (ctypes.c_void_p * len(addresses))(*addresses), Interrupts()


class CExecutable:
    backend_name = "c"
    home = None

    def __init__(self, image: Image) -> None:
        self.image, self.arena_bytes = image, image.arena_bytes
        try:
            with tempfile.NamedTemporaryFile(prefix="nnkiln", suffix=".so") as file:  # the loader takes only a file
                file.write(image.library)
                file.flush()
                handle = _ctypes.dlopen(file.name, os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            raise BackendError(f"cannot load compiled C ({error}); TMPDIR must allow writing and running") from None
        weakref.finalize(self, _ctypes.dlclose, handle).atexit = False  # a daemon thread may still run it
        self._entry = _Run(_ctypes.dlsym(handle, "run"))
        self._idle: list[_Context] = []

    def __call__(self, arguments: tuple[Array, ...], /) -> None:
        self._run(arguments, None)

    def timer(self) -> Timer:
        def timed(arguments: tuple[Array, ...]) -> Array:
            totals = np.zeros((len(self.image.kernels), 2), np.int64)
            self._run(arguments, totals.ctypes.data)
            return totals

        return timed

    def _run(self, arguments: tuple[Array, ...], profile: int | None) -> None:
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(self.image)
        context.bases[1 : 1 + len(arguments)] = [array.ctypes.data for array in arguments]
        if status := self._entry(context.bases, context.interrupts.address, profile):
            raised = context.interrupts.raised
            raise raised.pop() if raised else self.image.kernels[status - 1].error()
        self._idle.append(context)
        if LOST:
            check_files(self.image.constants)
