"""All that touches LLVM itself: turning IR into an object file, and loading one into this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from nnkiln.backends.llvm.isa.base import Isa


@cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot tell on this system
        return frozenset()


def host_cpu() -> str:
    return str(llvm.get_host_cpu_name())


def host_architecture() -> str:
    return str(llvm.get_process_triple()).split("-")[0].replace("arm64", "aarch64")


def _target_machine(isa: Isa) -> Any:
    is_host = isa.architecture in ("", host_architecture())
    if is_host:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple() if is_host else f"{isa.architecture}-unknown-linux-gnu"
    features = ",".join(f"+{name}" for name in isa.features or sorted(host_features()))
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


def kernel_attributes(isa: Isa) -> str:
    width = 32 * isa.lanes
    tuning = f'"tune-cpu"="{host_cpu()}"' if isa.architecture in ("", host_architecture()) else ""
    return f'attributes #0 = {{ nounwind {tuning} "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'


def _parse(source: str, target: Any, context: Any) -> Any:
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"\n'
    module = llvm.parse_assembly(header + source, context)
    module.verify()  # code generation would abort the process on what this raises for
    return module


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """That pass takes a third of the compile time and finds nothing. The switch is global, and Numba may share it."""
    llvm.set_option("nnkiln", "-disable-lsr=true")
    try:
        yield
    finally:
        llvm.set_option("nnkiln", "-disable-lsr=false")


def emit_object(source: str, isa: Isa) -> bytes:
    # The global context would keep every type and constant for good.
    with _target_machine(isa) as target, llvm.create_context() as context, _parse(source, target, context) as module:
        with _without_strength_reduction():
            return bytes(target.emit_object(module))


def emit_assembly(source: str, isa: Isa) -> str:
    with _target_machine(isa) as target, llvm.create_context() as context, _parse(source, target, context) as module:
        with _without_strength_reduction():
            return str(target.emit_assembly(module))


class LoadedCode:
    """An object file's functions, callable for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        target = _target_machine(Isa())
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))
