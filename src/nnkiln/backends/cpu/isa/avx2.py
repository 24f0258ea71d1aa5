"""AVX2 with FMA. Integer sums use `vpmaddwd` on int16, and `vpmaddubsw` only on inputs that cannot saturate it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from nnkiln.codegen.llvm.builder import Builder, Value, constant, constant_vector
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.graph import Array, DType

_PREFIXES = {4: "llvm.x86.sse2.{}", 8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}


def _pairs_of_words(b: Builder, inputs: Value, weights: Value) -> Value:
    name = _PREFIXES[inputs.lanes // 2].format("pmaddw.d" if inputs.lanes == 32 else "pmadd.wd")
    return b.call(name, "i32", inputs.lanes // 2, inputs, weights)


class MultiplyAddWords(Dot):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.binary("add", total, _pairs_of_words(b, inputs, weights))


def _pairs_of_bytes(b: Builder, inputs: Value, weights: Value) -> Value:
    name = _PREFIXES[inputs.lanes // 4].format("pmaddubs.w" if inputs.lanes == 64 else "pmadd.ub.sw")
    return b.call(name, "i16", inputs.lanes // 2, inputs, weights)


class MultiplyAddBytes(Dot):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        pairs = _pairs_of_bytes(b, inputs, weights)
        return b.binary("add", total, _pairs_of_words(b, pairs, constant("i16", 1, pairs.lanes)))


class MultiplyAddNibbles(Dot):
    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.binary("add", total, _pairs_of_bytes(b, inputs, weights))

    def widened(self, b: Builder, total: Value) -> Value:
        return _pairs_of_words(b, total, constant("i16", 1, total.lanes))


class Avx2(Isa):
    name = "avx2"
    architecture = "x86_64"
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi2")
    lanes = 8
    float_dot = Dot(DType.FLOAT32, DType.FLOAT32)
    word_dot: Dot = MultiplyAddWords(DType.INT16, DType.INT16, depth=2, temporaries=1, latency=1)
    microkernels: Mapping[str, Dot] = MappingProxyType(
        {
            "paired": replace(word_dot, temporaries=2),  # there are more adders than multipliers
            "small_pairs": MultiplyAddBytes(DType.UINT8, DType.INT8, depth=4, temporaries=3, latency=1),
        }
    )
    nibble_dot = MultiplyAddNibbles(DType.UINT8, DType.INT8, depth=4, temporaries=1, latency=1, short_steps=8)
    converts_halves = True
    lookup_lanes = 16
    has_masked_loads = True
    sums_bytes = True
    multiplies_even_lanes = True
    fits_rescales = True

    def multiply_small(self, b: Builder, x: Value, byte: Value) -> Value:
        return _pairs_of_words(b, b.bitcast(x, "i16"), b.bitcast(byte, "i16"))  # an unsigned byte's upper word is 0

    def with_sign(self, b: Builder, magnitude: Value, x: Value) -> Value:
        if x.lanes != 8:  # AVX-512 has masks instead
            return super().with_sign(b, magnitude, x)
        return b.call("llvm.x86.avx2.psign.d", "i32", 8, magnitude, x)

    def sum_bytes(self, b: Builder, codes: Value) -> Value:
        name, zeros = _PREFIXES[codes.lanes // 4].format("psad.bw"), constant("i8", 0, codes.lanes)
        return b.bitcast(b.call(name, "i64", codes.lanes // 8, codes, zeros), "i32")

    def pack_order(self) -> Sequence[int]:
        # Packing and unpacking work within each 128 bits.
        return [lane // 4 * 8 + half * 4 + lane % 4 for half in range(2) for lane in range(self.lanes)]

    def pack(self, b: Builder, low: Value, high: Value, *, signed: bool) -> Value:
        name = _PREFIXES[self.lanes].format("packssdw" if signed else "packusdw")
        return b.call(name, "i16", 2 * self.lanes, low, high)

    def arrange_table(self, table: Array) -> Array:
        """`vpshufb` picks among 16 bytes, and gives zero for a negative index. So each half of the table becomes the
        differences of its eight rows, and a byte is the XOR of the rows up to its own."""
        rows = table.reshape(2, 8, 16).copy()
        rows[:, 1:] ^= table.reshape(2, 8, 16)[:, :-1]
        return rows.transpose(1, 0, 2)

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        both = b.binary("xor", b.concatenate([indices, indices]), constant_vector("i8", [0] * 16 + [-128] * 16))
        found = constant("i8", 0, 32)
        for row in range(8):
            picked = b.call("llvm.x86.avx2.pshuf.b", "i8", 32, b.load(b.advance(table, 32 * row), "i8", 32), both)
            found, both = b.binary("xor", found, picked), b.intrinsic("ssub.sat", both, 16)
        return b.binary("or", *b.split(found, 16))
