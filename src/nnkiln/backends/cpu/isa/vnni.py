"""VNNI in both widths. `vpdpbusd` sums four exact products of uint8 and int8, so activations stay in 8 bits."""

from nnkiln.backends.cpu.isa.avx2 import Avx2
from nnkiln.backends.cpu.isa.avx512 import Avx512
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import DType


class VnniDot(Dot):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        name = f"llvm.x86.avx512.{'vpdpbusd' if self.depth == 4 else 'vpdpwssd'}.{32 * total.lanes}"
        # As LLVM 20 declares it, which later releases still read.
        return b.call(name, "i32", total.lanes, total, b.bitcast(inputs, "i32"), b.bitcast(weights, "i32"))


_WORD_DOT = VnniDot(DType.INT16, DType.INT16, depth=2)
_BYTE_DOT = VnniDot(DType.UINT8, DType.INT8, depth=4)


class AvxVnni(Avx2):
    name = "avxvnni"
    features = (*Avx2.features, "avxvnni")
    word_dot = _WORD_DOT
    byte_dot = _BYTE_DOT
    microkernels = Isa.microkernels


class Avx512Vnni(Avx512):
    name = "avx512vnni"
    features = (*Avx512.features, "avx512vnni")
    word_dot = _WORD_DOT
    byte_dot = _BYTE_DOT
    microkernels = Isa.microkernels
