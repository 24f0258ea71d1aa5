"""Switches x86 between IEEE's subnormal numbers, which cost a multiplication some 150 cycles, and zeros in their place.

A run sets the mode before each kernel that needs another one, and gives the caller its own back. The mode of the moment
is in the context, where a worker finds it. Arm's cores take subnormal numbers at full speed, and are left alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from nnkiln.codegen.llvm.builder import Builder, Value, constant


class Mode(IntEnum):
    """MXCSR for each of `ir.Subnormals`. The flags are raised already, as raising one stalls the core."""

    KEPT = 0x1FBF
    NOT_MADE = 0x9FBF
    ZERO = 0x9FFF


def has_modes(architecture: str) -> bool:
    return architecture == "x86_64"


def declarations(architecture: str) -> list[str]:
    return [f"declare void @llvm.x86.sse.{verb}mxcsr(ptr)" for verb in ("ld", "st") if has_modes(architecture)]


def adopt(b: Builder, mode: Value) -> None:
    """The one that `mode` points to."""
    b.call("llvm.x86.sse.ldmxcsr", "void", 1, mode)


def switch(b: Builder, place: Value, mode: Mode) -> None:
    b.store(place, constant("i32", mode))
    adopt(b, place)


@contextmanager
def restored_after(b: Builder, architecture: str, place: Value | None = None) -> Iterator[None]:
    """What is written within starts in IEEE's mode, which `place` then holds."""
    if has_modes(architecture):
        b.call("llvm.x86.sse.stmxcsr", "void", 1, before := b.local("i32"))
        switch(b, place or b.local("i32"), Mode.KEPT)
    yield
    if has_modes(architecture):
        adopt(b, before)
