"""Which code each kernel gets on a microcontroller."""

from nnkiln.backends.firmware.bare_metal import BareMetal
from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.firmware import WORD_BYTES, as_scalar_code, for_microcontrollers
from nnkiln.backends.firmware.kernels import dsp, helium
from nnkiln.backends.firmware.kernels.frame import Frame
from nnkiln.backends.firmware.kernels.operands import has_fast_kernel
from nnkiln.backends.firmware.targets import Kernels, Target
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.codegen.llvm.maps import generate_map
from nnkiln.codegen.llvm.routines import generate_routine
from nnkiln.compiler.ir import Depthwise, Filter, Kernel, Program, Routine

_FAMILIES: dict[Kernels, tuple[type[Frame], type[Frame]]] = {
    Kernels.DSP: (dsp.Convolution, dsp.Depthwise),
    Kernels.HELIUM: (helium.Convolution, helium.Depthwise),
}


class Microcontroller:
    alignment = WORD_BYTES
    writes_in_order = True
    needs_optimising = True

    def __init__(self, target: Target, fpu: bool, stored_bits: int) -> None:
        self.isa = BareMetal(target.native_floats if fpu or not target.without_fpu else ())
        self._family, self._narrow = _FAMILIES.get(target.kernels), Narrower(stored_bits)

    def prepare(self, program: Program) -> Program:
        return for_microcontrollers(program)

    def generate(self, kernel: Kernel) -> KernelCode:
        if self._family and isinstance(kernel, Filter) and self._is_for_fast_code(kernel):
            convolution, depthwise = self._family
            return (depthwise if isinstance(kernel, Depthwise) else convolution)(
                kernel, self._narrow, self.isa
            ).generate()
        scalar = as_scalar_code(kernel, self._narrow)
        return generate_routine(scalar, self.isa) if isinstance(scalar, Routine) else generate_map(scalar, self.isa)

    def _is_for_fast_code(self, kernel: Filter) -> bool:
        return has_fast_kernel(kernel) and not self._narrow.packed_bits(kernel.weights.buffer)  # it takes a byte each
