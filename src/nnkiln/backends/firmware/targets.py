"""The machines that a model can be exported for."""

from enum import Enum, auto

from nnkiln.graph import InputError
from nnkiln.graph.frozen import frozen


class Kernels(Enum):
    SCALAR = auto()
    DSP = auto()  # Arm's two 16-bit multiply-adds in one instruction
    HELIUM = auto()
    VECTOR = auto()  # those of the cpu back end


@frozen
class Target:
    name: str
    kernels: Kernels
    triple: str = ""  # empty for C source
    cpu: str = ""
    features: str = ""
    without_fpu: str = ""  # the features that turn off an FPU which not every such chip has, or has enabled
    abi: str = ""
    native_floats: tuple[str, ...] = ()  # the operations on float32 that the FPU does, besides plain arithmetic
    isa: str = ""  # of the cpu back end

    @property
    def is_linux(self) -> bool:
        return "-linux-" in self.triple

    @property
    def is_32_bit(self) -> bool:
        return self.triple.startswith(("thumb", "riscv32"))

    @property
    def is_cortex(self) -> bool:
        return self.triple.startswith("thumb")


_V4, _V5 = ("sqrt",), ("sqrt", "floor", "ceil", "trunc", "rint")
_NO_FPU = "-vfp2sp,-fpregs"
_HELIUM = "-mve.fp,-fp64"  # what every Helium chip with an FPU has


def _cortex(
    model: str, kernels: Kernels, architecture: str, features: str, off: str, native: tuple[str, ...]
) -> Target:
    name = f"cortex-{model}"
    return Target(name, kernels, f"thumb{architecture}-unknown-none-eabi", name, features, off, native_floats=native)


TARGETS = {
    target.name: target
    for target in (
        _cortex("m0plus", Kernels.SCALAR, "v6m", "+strict-align", "", ()),
        _cortex("m4", Kernels.DSP, "v7em", "", _NO_FPU, _V4),
        _cortex("m7", Kernels.DSP, "v7em", "-fp64", _NO_FPU, _V5),
        _cortex("m33", Kernels.DSP, "v8m.main", "", _NO_FPU, _V5),
        _cortex("m55", Kernels.HELIUM, "v8.1m.main", _HELIUM, "-vfp2sp", _V5),
        _cortex("m85", Kernels.HELIUM, "v8.1m.main", _HELIUM, "-vfp2sp", _V5),
        Target("rv32", Kernels.SCALAR, "riscv32-unknown-none-elf", "generic-rv32", "+m,+c", abi="ilp32"),
        Target("rv32f", Kernels.SCALAR, "riscv32-unknown-none-elf", "generic-rv32", "+m,+c,+f", "", "ilp32f", _V4),
        Target("aarch64", Kernels.VECTOR, "aarch64-unknown-linux-gnu", "generic", "+neon", isa="neon"),
        Target("x86-64", Kernels.VECTOR, "x86_64-unknown-linux-gnu", "x86-64-v2", isa="portable"),
        Target("x86-64-v3", Kernels.VECTOR, "x86_64-unknown-linux-gnu", "x86-64-v3", isa="avx2"),
        Target("c", Kernels.SCALAR),
    )
}
_SPELLINGS = {"cortex-m0+": "cortex-m0plus", "cortex-m0": "cortex-m0plus", "riscv32": "rv32", "arm64": "aarch64"}


def find_target(name: str) -> Target:
    plain = name.lower().replace("_", "-").removesuffix("-linux")
    for candidate in (plain, f"cortex-{plain}"):
        if target := TARGETS.get(_SPELLINGS.get(candidate, candidate)):
            return target
    raise InputError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
