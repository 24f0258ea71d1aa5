"""The machines that a model can be exported for."""

from dataclasses import replace
from enum import Enum, auto

from nnkiln.backends.firmware.timings import CORTEX_M0PLUS, CORTEX_M4, CORTEX_M55, CV32E40P, Timings
from nnkiln.graph import InputError
from nnkiln.graph.frozen import frozen


class Kernels(Enum):
    SCALAR = auto()
    DSP = auto()  # Arm's two 16-bit multiply-adds in one instruction
    HELIUM = auto()
    VECTOR = auto()  # those of the cpu back end


class Multiply(Enum):
    """How a core comes by the upper half of a 64-bit product."""

    ROUNDED = auto()  # in one instruction, which can round it
    UPPER = auto()
    HALVES = auto()  # from products of 16 bits


@frozen
class Core:
    """What register tiles need to know. The defaults suit any core with about 14 registers."""

    sums: int = 6  # that stay in registers beside their factors
    most_pixels: int = 3
    depthwise_pixels: int = 5
    float_sums: int = 8
    unrolled_products: int = 12  # in a round of a convolution's inner loop
    depthwise_products: int = 54  # at most, for a whole tile to be unrolled
    rectified_sums: int = 8  # of one pixel whose zeros are skipped; none if that does not pay
    rectified_products: int = 32
    multiply: Multiply = Multiply.UPPER
    loads_unsigned: bool = False  # bytes, more quickly than signed ones
    lanes: int = 1  # of integer sums in a vector
    float_lanes: int = 1
    vector_sums: int = 4  # in registers of four lanes
    keeps_order: bool = True  # of a tile's instructions, as the core gains little from another
    sparse: float = 0.35  # the part of the weights that may be other than zero, for skipping the rest to be quicker
    sparse_floats: float = 0.3


@frozen
class Target:
    name: str
    kernels: Kernels
    core: Core = Core()
    triple: str = ""  # empty for C source
    cpu: str = ""
    features: str = ""
    without_fpu: str = ""  # the features that turn off an FPU which not every such chip has, or has enabled
    abi: str = ""
    native_floats: tuple[str, ...] = ()  # the operations on float32 that the FPU does, besides plain arithmetic
    isa: str = ""  # of the cpu back end

    @property
    def is_web(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def timings(self) -> Timings | None:
        if self.is_cortex:
            return {Kernels.SCALAR: CORTEX_M0PLUS, Kernels.DSP: CORTEX_M4}.get(self.kernels, CORTEX_M55)
        return CV32E40P if self.triple.startswith("riscv") else None

    @property
    def is_linux(self) -> bool:
        return "-linux-" in self.triple

    @property
    def is_32_bit(self) -> bool:
        return self.triple.startswith(("thumb", "riscv32", "wasm32"))

    @property
    def is_cortex(self) -> bool:
        return self.triple.startswith("thumb")


_V4, _V5 = ("sqrt",), ("sqrt", "floor", "ceil", "trunc", "rint")
_NO_FPU = "-vfp2sp,-fpregs"
_HELIUM = "-mve.fp,-fp64"  # what every Helium chip with an FPU has


_THUMB1 = Core(4, 1, 5, unrolled_products=64, rectified_sums=4, multiply=Multiply.HALVES, loads_unsigned=True)
_DSP = Core(float_sums=16, unrolled_products=32, multiply=Multiply.ROUNDED, sparse=0.2)
_DUAL_ISSUE = replace(_DSP, keeps_order=False)
_MVE = replace(_DUAL_ISSUE, sparse=0.04)
_MVE_FLOAT = replace(_MVE, float_lanes=4, vector_sums=6, sparse_floats=0.1)
_RV32 = Core(16, 5, 6, 16, unrolled_products=32, rectified_sums=16, sparse=0.45)
_RVV = replace(_RV32, lanes=16, vector_sums=16, sparse=0.03)


def _cortex(
    model: str, kernels: Kernels, core: Core, architecture: str, features: str, off: str, native: tuple[str, ...]
) -> Target:
    triple, cpu = f"thumb{architecture}-unknown-none-eabi", f"cortex-{model.removesuffix('f')}"
    return Target(f"cortex-{model}", kernels, core, triple, cpu, features, off, native_floats=native)


def _riscv(name: str, core: Core, features: str, abi: str, native: tuple[str, ...] = ()) -> Target:
    return Target(name, Kernels.SCALAR, core, "riscv32-unknown-none-elf", "generic-rv32", features, "", abi, native)


def _hosted(name: str, triple: str, cpu: str, features: str, isa: str) -> Target:
    return Target(name, Kernels.VECTOR, Core(), triple, cpu, features, isa=isa)


TARGETS = {
    target.name: target
    for target in (
        _cortex("m0plus", Kernels.SCALAR, _THUMB1, "v6m", "+strict-align", "", ()),
        _cortex("m4", Kernels.DSP, _DSP, "v7em", "", _NO_FPU, _V4),
        _cortex("m7", Kernels.DSP, _DUAL_ISSUE, "v7em", "-fp64", _NO_FPU, _V5),
        _cortex("m33", Kernels.DSP, _DSP, "v8m.main", "", _NO_FPU, _V5),
        _cortex("m55", Kernels.HELIUM, _MVE, "v8.1m.main", _HELIUM, "-vfp2sp", _V5),
        _cortex("m55f", Kernels.HELIUM, _MVE_FLOAT, "v8.1m.main", "-fp64", "-vfp2sp", _V5),
        _cortex("m85", Kernels.HELIUM, _MVE, "v8.1m.main", _HELIUM, "-vfp2sp", _V5),
        _cortex("m85f", Kernels.HELIUM, _MVE_FLOAT, "v8.1m.main", "-fp64", "-vfp2sp", _V5),
        _riscv("rv32", _RV32, "+m,+c", "ilp32"),
        _riscv("rv32f", _RV32, "+m,+c,+f", "ilp32f", _V4),
        _riscv("rv32v", _RVV, "+m,+c,+zve32x,+zvl128b", "ilp32"),
        _hosted("aarch64", "aarch64-unknown-linux-gnu", "generic", "+neon", "neon"),
        _hosted("x86-64", "x86_64-unknown-linux-gnu", "x86-64-v2", "", "portable"),
        _hosted("x86-64-v3", "x86_64-unknown-linux-gnu", "x86-64-v3", "", "avx2"),
        _hosted("wasm32", "wasm32-unknown-unknown", "mvp", "+simd128,+sign-ext,+nontrapping-fptoint", "simd128"),
        Target("c", Kernels.SCALAR),
    )
}
_SPELLINGS = {"cortex-m0+": "cortex-m0plus", "cortex-m0": "cortex-m0plus", "riscv32": "rv32", "arm64": "aarch64"}
_SPELLINGS["wasm"] = "wasm32"


def find_target(name: str) -> Target:
    plain = name.lower().replace("_", "-").removesuffix("-linux")
    for candidate in (plain, f"cortex-{plain}"):
        if target := TARGETS.get(_SPELLINGS.get(candidate, candidate)):
            return target
    raise InputError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
