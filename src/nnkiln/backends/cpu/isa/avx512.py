"""AVX-512 without VNNI: AVX2's instructions, on twice as many registers of twice the width."""

from collections.abc import Mapping
from types import MappingProxyType

from nnkiln.backends.cpu.isa.avx2 import Avx2
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.isa import Dot
from nnkiln.graph import Array


class Avx512(Avx2):
    name = "avx512"
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes = 16
    registers = 30  # of 32: LLVM spills from a tile that leaves it fewer to spare
    microkernels: Mapping[str, Dot] = MappingProxyType({"small_pairs": Avx2.microkernels["small_pairs"]})
    lookup_lanes = 32

    def arrange_table(self, table: Array) -> Array:
        """`vpermi2w` picks among 64 words. So each word holds two bytes, 128 apart."""
        return table.reshape(2, 128).T

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        wide = b.convert("zext", indices, "i16")
        rows = [b.load(b.advance(table, 64 * row), "i16", 32) for row in range(4)]
        low, high = (b.call("llvm.x86.avx512.vpermi2var.hi.512", "i16", 32, rows[k], wide, rows[k + 1]) for k in (0, 2))
        is_high, is_far = (b.compare("ne", b.binary("and", wide, bit), 0) for bit in (64, 128))
        words = b.select(is_high, high, low)
        return b.convert("trunc", b.select(is_far, b.binary("lshr", words, 8), words), "i8")
