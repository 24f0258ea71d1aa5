"""Joins the toolchain, the source's generator and the loader."""

import warnings
from functools import cache
from typing import TYPE_CHECKING

from nnkiln import debug
from nnkiln.backends.c.executable import CExecutable, Image
from nnkiln.backends.c.toolchain import Toolchain, toolchains
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.cache import DiskCache
from nnkiln.graph import BackendError

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Program


class CBackend:
    name = "c"
    takes_run_time_sizes = False
    bits_by_bytes = None
    threads = 1
    image_kinds = (Image, KernelRecord, Allocation)

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self.identity = toolchain.command, toolchain.stamp

    def compile(self, program: "Program") -> Image:
        from nnkiln.backends.c.source import compile_program  # a run from the cache does without

        return compile_program(program, self._toolchain)

    def load(self, image: Image) -> CExecutable:
        return CExecutable(image)


def c_backend() -> CBackend:
    """With the best toolchain that gives known answers. Raises BackendError if there is none."""
    return _first_sound(tuple(toolchains()))


@cache
def _first_sound(candidates: tuple[Toolchain, ...]) -> CBackend:
    try:
        return _checked(CBackend(candidates[0]))
    except BackendError as error:
        if len(candidates) == 1:
            raise
        backend = _first_sound(candidates[1:])
        warnings.warn(f"compiling without the CPU's best vector instructions, as {error}", RuntimeWarning, stacklevel=1)
        return backend


def _checked(backend: CBackend) -> CBackend:
    """Only a pass is kept: what a compiler lacks, such as its headers, may be installed at any time."""

    def check() -> bool:
        from nnkiln.backends.known_answers import first_wrong_operator

        with debug.silenced():
            if wrong := first_wrong_operator(lambda program: backend.load(backend.compile(program))):
                raise BackendError(f"the C compiler's code gave a wrong result for {wrong} in a known-answer check")
        return True

    verdicts = DiskCache(backend.name, backend.identity)
    verdicts.remember(verdicts.name("known answers"), check)
    return backend
