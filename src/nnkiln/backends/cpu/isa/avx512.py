"""AVX-512 without VNNI: AVX2's instructions, on twice as many registers of twice the width."""

from nnkiln.backends.cpu.isa.avx2 import Avx2


class Avx512(Avx2):
    name = "avx512"
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes = 16
    registers = 30  # of 32: LLVM spills from a tile that leaves it fewer to spare
    paired_dot = None
