"""Armv8.2's `sdot`, as on a Raspberry Pi 5 or an Apple M1: four exact products of int8 in each lane."""

from nnkiln.backends.cpu.isa.neon import ByLane, Neon
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.graph import DType


class SignedDot(ByLane):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", 4, total, weights, inputs)


class DotProduct(Neon):
    name = "dotprod"
    features = (*Neon.features, "dotprod")
    byte_dot = SignedDot(DType.INT8, DType.INT8, depth=4, latency=2)
    pair_dot = stored_byte_dot = nibble_dot = None
