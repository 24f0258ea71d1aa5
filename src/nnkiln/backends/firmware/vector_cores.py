"""Exports for x86-64, Arm64 and WebAssembly, which take the CPU back end's passes and kernels."""

from nnkiln.backends.cpu import codegen
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.backends.firmware.webassembly import Simd128
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.compiler.ir import Expr, Kernel, Program


class VectorCore:
    alignment = ALIGNMENT
    writes_in_order = False
    needs_optimising = False  # the kernels are written to need no passes

    def __init__(self, isa: str) -> None:
        self.isa = Simd128() if isa == Simd128.name else ISAS[isa]

    def prepare(self, program: Program) -> Program:
        return codegen.prepare(program, self.isa)

    def generate(self, kernel: Kernel, row: Expr | None) -> tuple[KernelCode, int]:
        return codegen.generate_kernel(kernel, self.isa), 1
