"""Has LLVM turn a module into an object file for another machine, and measures the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from nnkiln.backends.elf import undefined_symbols
from nnkiln.backends.firmware import webassembly
from nnkiln.backends.firmware.cycles import costs_of
from nnkiln.backends.firmware.firmware import Cost
from nnkiln.backends.firmware.linking import flash_bytes, for_bare_metal
from nnkiln.backends.firmware.stack import stack_bytes
from nnkiln.backends.firmware.targets import Target
from nnkiln.backends.llvm_switches import switched_off
from nnkiln.codegen.llvm.halves import HALF_CONVERSIONS, half_conversions
from nnkiln.graph import BackendError
from nnkiln.graph.frozen import frozen

_STACK_ALIGNMENT = 16
_SCHEDULERS = ("enable-misched", "pre-RA-sched")  # which would reorder a register tile until it spills
_ARM_NAMES = {"__extendhfsf2": "__aeabi_h2f", "__truncsfhf2": "__aeabi_f2h", "__truncdfhf2": "__aeabi_d2h"}


@frozen
class Built:
    code: bytes
    flash_bytes: int
    stack_bytes: int
    uses_fpu: bool
    helpers: tuple[str, ...]
    costs: Mapping[str, Cost]  # of each function, on a microcontroller


def build(parts: Sequence[str], target: Target, fpu: bool, optimises: bool) -> Built:
    """`parts` are the module's definitions and declarations."""
    fpu = fpu and bool(target.native_floats)
    undefined = webassembly.imported_functions if target.is_web else undefined_symbols
    code, assembly = _emit(parts, target, fpu, optimises)
    if {*HALF_CONVERSIONS, *_ARM_NAMES.values()} & undefined(code):  # only recent versions of libgcc have them
        names, half = _ARM_NAMES if target.is_cortex else {}, "i16" if target.is_web else "half"
        conversions = half_conversions("weak hidden", "#0", names, half)
        code, assembly = _emit([*parts, *conversions], target, fpu, optimises)
    helpers = tuple(sorted(undefined(code)))
    if foreign := [name for name in helpers if target.is_web or not name.startswith("__")]:
        raise BackendError(
            f"the code for {target.name} would need {', '.join(foreign)} of a C library; use the target c"
        )
    if target.is_web:
        return Built(code, len(code), webassembly.stack_bytes(assembly), False, (), {})
    costs = costs_of(assembly, target.timings) if target.timings else {}
    stack = stack_bytes(assembly, helpers, 8 if target.triple.startswith("x86") else 0)
    stack = -(-stack // _STACK_ALIGNMENT) * _STACK_ALIGNMENT
    return Built(code if target.is_linux else for_bare_metal(code), flash_bytes(code), stack, fpu, helpers, costs)


def _emit(parts: Sequence[str], target: Target, fpu: bool, optimises: bool) -> tuple[bytes, str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(filter(None, (target.features, "" if fpu else target.without_fpu)))
    # The listing states frame sizes for the sake of unwinding tables. Arm's does so anyway, and there a table would
    # make firmware link the C++ unwinder.
    unwinding = "" if target.is_cortex else "uwtable"
    attributes = f'attributes #0 = {{ nounwind {unwinding} noredzone "no-builtins" "no-realign-stack" }}'
    source = "\n\n".join([*dict.fromkeys(parts), attributes])
    relocation = "pic" if target.is_linux else "static"
    with (
        switched_off(_SCHEDULERS if target.core.keeps_order else ()),
        llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, features, opt=2, reloc=relocation, codemodel="small", abiname=target.abi
        ) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{source}', context) as module,
    ):
        machine.set_asm_verbosity(True)
        module.triple = target.triple
        module.verify()  # code generation would abort the process on what this raises for
        if optimises:
            _optimise(module, machine)
        # Generating code changes a module, and a copy may get other code than its original: so two copies.
        with module.clone() as first, module.clone() as second:
            return bytes(machine.emit_object(first)), str(machine.emit_assembly(second))


def _optimise(module: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as tuning:
        tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = tuning.slp_vectorization = False
        with llvm.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
