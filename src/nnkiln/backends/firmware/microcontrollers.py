"""Which code each kernel gets on a microcontroller."""

from dataclasses import replace

from nnkiln.backends.firmware.bare_metal import BareMetal
from nnkiln.backends.firmware.choosing import Chooser
from nnkiln.backends.firmware.firmware import Job, for_microcontrollers
from nnkiln.backends.firmware.kernels import dsp, helium
from nnkiln.backends.firmware.kernels.frame import Frame
from nnkiln.backends.firmware.kernels.operands import has_fast_kernel
from nnkiln.backends.firmware.targets import Kernels, Target
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.codegen.llvm.maps import generate_map
from nnkiln.codegen.llvm.routines import generate_routine
from nnkiln.compiler.ir import Contraction, Depthwise, Expr, Filter, Kernel, Op, Program, Routine, load, select
from nnkiln.compiler.ir.rewrite import rewrite
from nnkiln.compiler.schedule.lines import WORD_BYTES

_FRAMES: dict[tuple[Kernels, type], type[Frame]] = {
    (Kernels.DSP, Contraction): dsp.Convolution,
    (Kernels.HELIUM, Contraction): helium.Convolution,
    (Kernels.HELIUM, Depthwise): helium.Depthwise,
}


class Microcontroller:
    alignment = WORD_BYTES
    writes_in_order = True
    needs_optimising = True

    def __init__(self, job: Job, target: Target, fpu: bool) -> None:
        fpu = bool(target.native_floats) and (fpu or not target.without_fpu)
        self.isa = BareMetal(target.native_floats if fpu else ())
        core = target.core if fpu else replace(target.core, float_sums=2, float_lanes=1, sparse_floats=0.9)
        self._kernels, self._chooser = target.kernels, Chooser(job, core)

    def prepare(self, program: Program) -> Program:
        return for_microcontrollers(program)

    def generate(self, kernel: Kernel, row: Expr | None) -> tuple[KernelCode, int]:
        kernel = kernel if row is None else kernel.rewritten(lambda value: rewrite(value, _unread))
        frame, chooser = _FRAMES.get((self._kernels, type(kernel))), self._chooser
        if (
            frame
            and isinstance(kernel, Filter)
            and has_fast_kernel(kernel, chooser.narrow)
            and not chooser.is_sparse(kernel)
        ):
            frame = dsp.Patches if frame is dsp.Convolution and dsp.Patches.suits(kernel, chooser.narrow) else frame
            return frame(kernel, row, chooser.narrow, self.isa).generate(), 1
        chosen = chooser.choose(kernel, row)
        if not isinstance(chosen.kernel, Routine):
            return generate_map(chosen.kernel, self.isa), 1
        code = generate_routine(chosen.kernel, self.isa, chosen.lanes)
        return replace(code, name=chosen.name or code.name), chosen.pixels_at_once


def _unread(node: Expr) -> Expr | None:
    """A guarded load would read its buffer's first element instead, which a chain may have given up."""
    if node.op is not Op.LOAD or len(node.args) == 1 or node.attr.source is not None:
        return None
    return select(node.args[1], load(node.attr, node.args[0]), 0, is_rare=True)
