"""Runs an image in this process. Each call in progress has a context and an arena of its own."""

import copy
import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkiln.backends.cpu.host.clock import system_clock
from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.host.pool import pool_code, pool_of
from nnkiln.backends.cpu.image import Image
from nnkiln.backends.cpu.memory import ALIGNMENT, aligned_zeros
from nnkiln.backends.interface import Timer
from nnkiln.backends.interrupts import Interrupts
from nnkiln.codegen.llvm.context import ARENA_BASE, FIRST_ARGUMENT_BASE, Header, Slot
from nnkiln.graph import Array, OutOfMemory, memory
from nnkiln.graph.mapping import LOST, check_files

_PYTHON = {
    Slot.RELEASE_GIL: "PyEval_SaveThread",
    Slot.TAKE_GIL: "PyEval_RestoreThread",
    Slot.MAKE_INTEGER: "PyLong_FromSsize_t",
}
_FLOAT_MODE_AT_START = 0x1F80  # x86's own. The pool adopts it for portable code, which sets none.
_NAME, _METH_O = ctypes.c_char_p(b"run"), 8
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_BETWEEN_THREADS = 256  # bytes of scratch: room for the pool's word and a header; no two cores prefetch one cache line


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class Context:
    def __init__(self, image: Image, threads: int, kernels: Array, check: int, entry: int) -> None:
        self.image: Image | None = None  # at the sizes that it is ready for
        self._threads, self._check = threads, check
        self._arena_bytes = self._scratch_bytes = -1
        first_constant = FIRST_ARGUMENT_BASE + image.argument_count
        self.bases = np.zeros(first_constant + len(image.constants), np.uintp)
        self.bases[first_constant:] = [constant.ctypes.data for constant in image.constants]
        self.slots = np.zeros(len(Slot) + 4, np.uintp)  # and a PyMethodDef, which must last as long as its function
        self.slots[len(Slot) :] = _address(_NAME), entry, _METH_O, 0
        self.slots[list(_PYTHON)] = [_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON.values()]
        self.slots[Slot.BASES] = self.bases.ctypes.data
        self.slots[Slot.FLOAT_MODE] = _FLOAT_MODE_AT_START
        self.slots[Slot.KERNELS] = kernels.ctypes.data
        self.interrupts = Interrupts()
        self.slots[Slot.POLL] = self.interrupts.address
        self.slots[Slot.CLOCK], self.slots[Slot.CLOCK_ID] = system_clock()
        self.address = self.slots.ctypes.data
        self.run: Callable[[tuple[Array, ...]], int] = _new_function(self.address + 8 * len(Slot), self.slots, None)

    def fit(self, image: Image) -> None:
        """The arena and the scratch only ever grow, so that sizes can take turns for nothing."""
        self.image = None
        threads = self._threads if image.uses_threads or image.general else 1
        stride = image.scratch_bytes + _BETWEEN_THREADS
        grows_arena, grows_scratch = image.arena_bytes > self._arena_bytes, image.scratch_bytes > self._scratch_bytes
        memory.require(grows_arena * image.arena_bytes + grows_scratch * threads * stride, "the arena of a run")
        try:
            if grows_arena:
                self._arena, self._arena_bytes = aligned_zeros([image.arena_bytes]), image.arena_bytes
                self.bases[ARENA_BASE] = self._arena.ctypes.data
            if grows_scratch:
                self._scratch, self._scratch_bytes = aligned_zeros([ALIGNMENT + threads * stride]), image.scratch_bytes
                self.slots[Slot.SCRATCH], self.slots[Slot.SCRATCH_BYTES] = self._scratch.ctypes.data + ALIGNMENT, stride
                for start in range(ALIGNMENT, ALIGNMENT + threads * stride, stride):
                    words = self._scratch[:start].view(np.uintp)
                    words[Header.SPENT], words[Header.CHECK], words[Header.CONTEXT] = 0, self._check, self.address
        except MemoryError:
            raise OutOfMemory(f"there is no memory for an arena of {image.arena_bytes:,} bytes") from None
        if image.uses_threads:
            self.slots[Slot.POOL], self.slots[Slot.SHARE] = pool_of(threads).addresses
        self.slots[Slot.PLACES] = image.places.ctypes.data
        self.image = image


class CpuExecutable:
    backend_name = "cpu"
    home = None

    def __init__(self, image: Image, threads: int) -> None:
        self.raw_image, self.threads = image, threads
        self._symbols: Sequence[int] = ()
        self._general: CpuExecutable | None = None  # kept alive, as the one that is told of a fork
        self._code = LoadedCode(image.code)
        self._pieces = LoadedCode(image.pieces) if image.piece_symbols else self._code
        self._kernels = np.array([self._pieces.address(name) for name in image.piece_symbols], np.uintp)
        self.address = self._code.address
        self._idle: list[Context] = []
        system_clock()  # on Windows that is compiled too
        if threads > 1 and (image.uses_threads or image.general):
            _THREADED.add(self)
            pool_code()  # so that a run has nothing left to compile

    def at(self, symbols: Sequence[int]) -> "CpuExecutable":
        """It shares this one's contexts too."""
        bound = copy.copy(self)
        bound.raw_image, bound._symbols, bound._general = self.raw_image.at(symbols, self.threads), symbols, self
        return bound

    @property
    def image(self) -> Image:
        return self.raw_image.described(self._symbols)

    @property
    def arena_bytes(self) -> int:
        return self.raw_image.arena_bytes

    def __call__(self, arguments: tuple[Array, ...], /) -> None:
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.new_context()
        if context.image is not self.raw_image:
            context.fit(self.raw_image)
        if status := context.run(arguments):
            raise self.error(status, context)
        self._idle.append(context)
        if LOST:
            check_files(self.image.constants)

    def timer(self) -> Timer:
        context, totals = self.new_context(), np.zeros((len(self.raw_image.kernels), 2), np.int64)
        context.fit(self.raw_image)
        context.slots[Slot.PROFILE] = totals.ctypes.data

        def timed(arguments: tuple[Array, ...]) -> Array:
            totals.fill(0)
            if status := context.run(arguments):
                raise self.error(status, context)
            return totals.copy()

        return timed

    def new_context(self) -> Context:
        return Context(self.raw_image, self.threads, self._kernels, *map(self.address, ("check", "run_from_python")))

    def error(self, status: int, context: Context) -> BaseException:
        if context.interrupts.raised:
            return context.interrupts.raised.pop()
        return self.raw_image.kernels[status - 1].error()


_THREADED: weakref.WeakSet[CpuExecutable] = weakref.WeakSet()


def _drop_contexts() -> None:
    """In a forked child, they point to a pool whose workers are gone."""
    for executable in _THREADED:
        executable._idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_contexts)
