"""All that touches LLVM itself: turning IR into an object file, and loading one into this process."""

import ctypes
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from nnkiln.backends import FORBIDDEN
from nnkiln.backends.cpu.host.processor import host_architecture, host_cpu, host_features
from nnkiln.backends.cpu.host.symbols import undefined_symbols
from nnkiln.backends.llvm_switches import switched_off
from nnkiln.codegen.llvm.halves import HALF_CONVERSIONS, half_conversions
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph import BackendError

ALLOWS_THREADS = sys.platform == "linux"  # where llvmlite's LLVM is known to be built for threads

# All that portable code may use beyond its architecture's baseline. Any more would have to pass a trial first.
_TRUSTED = {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_LIBRARIES = ("ucrtbase", "ntdll", "kernel32") if sys.platform == "win32" else (None, "libm.so.6", "libgcc_s.so.1")

# Passes that take much of the compile time and find nothing in explicit vector code. x86 cores schedule for themselves,
# and the machine combiner reorders a tile's sums until they spill.
_IDLE = ("disable-lsr",)
# Arm's kernels use every register, in an order that is written for the core. The first scheduler would make them spill.
_IDLE_ON_ARM = (*_IDLE, "enable-misched")
_IDLE_ON_X86 = (
    *_IDLE, "disable-post-ra", "disable-constant-hoisting", "disable-early-taildup", "disable-tail-duplicate",
    "disable-postra-machine-licm", "disable-postra-machine-sink", "x86-machine-combiner", "x86-cmov-converter",
)  # fmt: skip


def target_machine(isa: Isa) -> Any:
    is_host = isa.architecture in ("", host_architecture())
    if is_host:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple() if is_host else f"{isa.architecture}-unknown-linux-gnu"
    if triple.startswith("x86_64") and "windows" in triple:
        triple += "-elf"  # the calling convention stays; LLVM's loader overflows some of COFF's relocations
    features = ",".join(f"+{name}" for name in isa.features or sorted(host_features() & _TRUSTED))
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


def kernel_attributes(isa: Isa) -> str:
    width = 32 * isa.lanes
    core = isa.core or (host_cpu() if isa.architecture in ("", host_architecture()) else "")
    tuning = f'"tune-cpu"="{core}"' if core else ""
    return f'attributes #0 = {{ nounwind {tuning} "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'


def without_idle_passes(isa: Isa) -> AbstractContextManager[None]:
    return switched_off({"x86_64": _IDLE_ON_X86, "aarch64": _IDLE_ON_ARM}.get(isa.architecture, _IDLE))


@contextmanager
def parsed(source: str, target: Any) -> Iterator[Any]:
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"\n'
    # `Engine` reserves writable memory only for an object that has some, yet needs it for calls to a library.
    header += "@room_for_the_loader = internal global i64 0\n"
    with (
        llvm.create_context() as context,  # the global one would keep every type and constant for good
        llvm.parse_assembly(header + source, context) as module,
    ):
        module.verify()  # code generation would abort the process on what this raises for
        yield module


class Output:
    """An object file in LLVM's memory."""

    def __init__(self, buffer: Any, error: bytes | None) -> None:
        self._buffer, self._error = buffer, error or b""
        if buffer:
            weakref.finalize(self, ffi.lib.LLVMPY_DisposeMemoryBuffer, buffer).atexit = False

    def contents(self) -> bytes:
        if not (buffer := self._buffer):
            raise BackendError(f"LLVM could not generate code: {self._error.decode(errors='replace')}")
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))


def generate(target: Any, module: Any) -> Output:
    """LLVM allows threads that each have a context and a target machine, so this call goes round llvmlite's lock."""
    emit, error = ffi.lib.LLVMPY_TargetMachineEmitToMemory, ctypes.c_char_p()
    return Output((emit._cfn if ALLOWS_THREADS else emit)(target, module, 1, ctypes.byref(error)), error.value)


def emit_object(source: str, isa: Isa) -> bytes:
    with without_idle_passes(isa), target_machine(isa) as target, parsed(source, target) as module:
        return generate(target, module).contents()


def emit_assembly(source: str, isa: Isa) -> str:
    with without_idle_passes(isa), target_machine(isa) as target, parsed(source, target) as module:
        return str(target.emit_assembly(module))


@cache
def _half_conversions() -> bytes:
    return emit_object("\n".join(half_conversions()), Isa())


def _with_support(objects: Sequence[bytes]) -> list[bytes]:
    """All that must be loaded. LLVM would abort the process over a function that it cannot find."""
    try:
        llvm.check_jit_execution()
    except OSError:
        raise BackendError(FORBIDDEN) from None
    wanted = {name for code in objects for name in undefined_symbols(code)}
    missing = sorted(name for name in wanted - HALF_CONVERSIONS if not _find_in_libraries(name))
    if missing:
        raise BackendError(
            f'the code for this CPU calls {", ".join(missing)}, which the C library lacks; use backend="reference"'
        )
    return [*objects, _half_conversions()] if wanted & HALF_CONVERSIONS else list(objects)


@cache
def _find_in_libraries(name: str) -> bool:
    """Tells LLVM where the function is. Python need not have been linked with the mathematical library."""
    for library in _LIBRARIES:
        with suppress(OSError, AttributeError):
            llvm.add_symbol(name, ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value)
            return True
    return False


class Engine:
    """Object files in LLVM's loader. Their functions are callable for as long as this object lives."""

    def __init__(self, *given: bytes) -> None:
        objects = _with_support(given)
        with ExitStack() as stack:  # the engine goes before the context that its module lives in
            module = llvm.parse_assembly("", stack.enter_context(llvm.create_context()))
            # llvmlite's memory manager keeps code and constants together, as the small code model needs. LLVM's own
            # may put them more than 2 GB apart in a large process.
            self._engine = stack.enter_context(llvm.create_mcjit_compiler(module, target_machine(Isa()), use_lmm=True))
            for contents in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(contents))
            self._engine.finalize_object()
            weakref.finalize(self, stack.pop_all().close).atexit = False  # a daemon thread may still be running it

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))
