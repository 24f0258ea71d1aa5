"""Has LLVM turn a module into an object file for another machine, and measures the result."""

from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from nnkiln.backends.cpu.elf import undefined_symbols
from nnkiln.backends.cpu.machine import switched_off
from nnkiln.backends.cpu.support_code import HALF_CONVERSIONS, half_conversions
from nnkiln.backends.firmware.linking import flash_bytes, for_bare_metal
from nnkiln.backends.firmware.mathematics import with_own_mathematics
from nnkiln.backends.firmware.stack import stack_bytes
from nnkiln.backends.firmware.targets import Target
from nnkiln.graph import BackendError

_STACK_ALIGNMENT = 16
_ARM_NAMES = {"__extendhfsf2": "__aeabi_h2f", "__truncsfhf2": "__aeabi_f2h", "__truncdfhf2": "__aeabi_d2h"}


@dataclass(frozen=True)
class Built:
    code: bytes
    flash_bytes: int
    stack_bytes: int
    uses_fpu: bool
    helpers: tuple[str, ...]


def build(source: str, target: Target, fpu: bool) -> Built:
    fpu = fpu and bool(target.native_floats)
    if not target.is_hosted:
        source = with_own_mathematics(source, target.native_floats if fpu or not target.without_fpu else ())
    code, assembly = _emit(source, target, fpu)
    if {*HALF_CONVERSIONS, *_ARM_NAMES.values()} & undefined_symbols(code):
        code, assembly = _emit(_with_half_conversions(source, target), target, fpu)
    helpers = tuple(sorted(undefined_symbols(code)))
    if foreign := [name for name in helpers if not name.startswith("__")]:
        raise BackendError(
            f"the code for {target.name} would need {', '.join(foreign)} of a C library; use the target c"
        )
    stack = stack_bytes(assembly, helpers, 8 if target.triple.startswith("x86") else 0)
    stack = -(-stack // _STACK_ALIGNMENT) * _STACK_ALIGNMENT
    return Built(code if target.is_hosted else for_bare_metal(code), flash_bytes(code), stack, fpu, helpers)


def _with_half_conversions(source: str, target: Target) -> str:
    """libgcc has them under other names, or only in recent versions."""
    conversions = half_conversions().replace("define ", "define weak hidden ").replace("nounwind", "#0")
    for name, arm_name in _ARM_NAMES.items() if target.is_cortex else ():
        conversions = conversions.replace(name, arm_name)
    lines = (line for line in conversions.splitlines() if not (line.startswith("declare") and line in source))
    return "\n".join([source, *lines])


def _emit(source: str, target: Target, fpu: bool) -> tuple[bytes, str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(filter(None, (target.features, "" if fpu else target.without_fpu)))
    # The listing states frame sizes for the sake of unwinding tables. Arm's does so anyway, and there a table would
    # make firmware link the C++ unwinder.
    unwinding = "" if target.is_cortex else "uwtable"
    source += f'\nattributes #0 = {{ nounwind {unwinding} noredzone "no-builtins" "no-realign-stack" }}'
    relocation = "pic" if target.is_hosted else "static"
    with (
        switched_off(),  # none, whatever another thread compiles
        llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, features, opt=2, reloc=relocation, codemodel="small", abiname=target.abi
        ) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{source}', context) as module,
    ):
        module.triple = target.triple
        module.verify()  # code generation would abort the process on what this raises for
        if not target.is_hosted:  # the desktop kernels are written to need no passes
            _optimise(module, machine)
        # Generating code changes a module, and a copy may get other code than its original: so two copies.
        with module.clone() as first, module.clone() as second:
            return bytes(machine.emit_object(first)), str(machine.emit_assembly(second))


def _optimise(module: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as tuning:
        tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = tuning.slp_vectorization = False
        with llvm.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
