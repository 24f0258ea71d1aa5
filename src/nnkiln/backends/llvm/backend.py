"""Joins the compiler's half of the back end to the half that runs its result."""

from nnkiln.backends.llvm.codegen import compile_program
from nnkiln.backends.llvm.cores import usable_cores
from nnkiln.backends.llvm.executable import CpuExecutable
from nnkiln.backends.llvm.isa.choice import chosen_isa
from nnkiln.compiler.ir import Program


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        self.isa = chosen_isa()
        self.threads = threads or usable_cores()

    def build(self, program: Program) -> CpuExecutable:
        return CpuExecutable(compile_program(program, self.isa), self.threads)
