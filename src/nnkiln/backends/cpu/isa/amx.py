"""Intel's matrix unit, beside AVX-512 with VNNI. One instruction multiplies 16 rows of 64 bytes by 16 channels."""

import ctypes
import sys
from functools import cache

from nnkiln.backends.cpu.isa.vnni import Avx512Vnni

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class Amx(Avx512Vnni):
    name = "amx"
    features = (*Avx512Vnni.features, "amx-tile", "amx-int8")
    has_matrix_unit = True


@cache
def is_amx_permitted() -> bool:
    """Linux wants to be asked, as signals then need a larger stack. It refuses if a thread's is too small."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)
