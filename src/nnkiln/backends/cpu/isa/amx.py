"""Intel's matrix unit, beside AVX-512 with VNNI. One instruction multiplies 16 rows of 64 bytes by 16 channels."""

import ctypes
import sys
from functools import cache

from nnkiln.backends.cpu.isa.vnni import Avx512Vnni
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.graph import Array

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class Amx(Avx512Vnni):
    name = "amx"
    features = (*Avx512Vnni.features, "amx-tile", "amx-int8", "avx512vbmi")
    has_matrix_unit = True

    def arrange_table(self, table: Array) -> Array:
        return table

    def look_up(self, b: Builder, table: Value, indices: Value) -> Value:
        """`vpermi2b` picks among 128 bytes. It takes a whole register as soon as half of one."""
        rows, wide = (
            [b.load(b.advance(table, 64 * row), "i8", 64) for row in range(4)],
            b.shuffle(indices, [*range(32), *[-1] * 32]),
        )
        low, high = (b.call("llvm.x86.avx512.vpermi2var.qi.512", "i8", 64, rows[k], wide, rows[k + 1]) for k in (0, 2))
        return b.shuffle(b.select(b.compare("slt", wide, 0), high, low), range(32))


@cache
def is_amx_permitted() -> bool:
    """Linux wants to be asked, as signals then need a larger stack. It refuses if a thread's is too small."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)
