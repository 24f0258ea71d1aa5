"""For each target, the stock compiler that builds a program around an export, and the emulator that runs it."""

import platform
import shutil
from dataclasses import dataclass, field

from nnkiln.backends.firmware.targets import Target
from nnkiln.graph import BackendError

_LINKER_SCRIPT = """
MEMORY {{ code (rx) : ORIGIN = {code:#x}, LENGTH = {code_bytes:#x}  data (rw) : ORIGIN = {data:#x}, LENGTH = 16M }}
SECTIONS {{
  .text : {{ KEEP(*(.vectors)) *(.text*) }} > code
  .ARM.exidx : {{ *(.ARM.exidx*) }} > code
  .data : {{ *(.rodata* .srodata* .eh_frame .data* .sdata*) }} > data
  .bss : {{ *(.sbss* .bss* COMMON) . = ALIGN(16) + 4096; stack_end = .; }} > data
}}
"""
_WARNINGS = ("-Wall", "-Wextra", "-Werror")
_BARE_METAL = ("-ffreestanding", "-nostdlib", "-fno-tree-loop-distribute-patterns", "-T", "board.ld")
_QEMU = ("-display", "none", "-monitor", "none", "-serial", "none", "-semihosting", "-icount", "shift=0", "-kernel")
_PACKAGES = {
    "arm-none-eabi-gcc": "gcc-arm-none-eabi",
    "qemu-system-arm": "qemu-system-arm",
    "riscv64-unknown-elf-gcc": "gcc-riscv64-unknown-elf",
    "qemu-system-riscv32": "qemu-system-misc",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    "x86_64-linux-gnu-gcc": "gcc-x86-64-linux-gnu libc6-dev-amd64-cross",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
    "cc": "gcc",
    "node": "nodejs",
}


@dataclass(frozen=True)
class Board:
    name: str
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()  # the program's file comes last
    support: str = "hosted.c"
    libraries: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)

    def missing_tools(self) -> list[str]:
        return [tool for tool in (*self.compiler[:1], *self.emulator[:1]) if not shutil.which(tool)]

    def check_installed(self) -> None:
        if missing := self.missing_tools():
            packages = " ".join(_PACKAGES[tool] for tool in missing)
            raise BackendError(
                f"verifying needs {' and '.join(missing)}, which could not be found. "
                f"On Debian or Ubuntu: sudo apt-get install {packages}"
            )


# QEMU's board, its clock in MHz, where it starts, and where it has 16 MB of RAM. QEMU lacks a Cortex-M85, and its only
# Cortex-M0 has 16 KB, so those run on the nearest core that has all their instructions.
_MPS = {
    "cortex-m0plus": ("mps2-an385", 25, 0, 0x2100_0000),
    "cortex-m4": ("mps2-an386", 25, 0, 0x2100_0000),
    "cortex-m7": ("mps2-an500", 25, 0, 0x6000_0000),
    "cortex-m33": ("mps2-an505", 20, 0x1000_0000, 0x8000_0000),
    "cortex-m55": ("mps3-an547", 32, 0, 0x6000_0000),
    "cortex-m85": ("mps3-an547", 32, 0, 0x6000_0000),
}


def board_for(target: Target, float_abi: str = "soft") -> Board:
    """`float_abi` is that of the program around an Arm export, as GCC's -mfloat-abi takes it."""
    if not target.triple:
        flags = ("-std=c99", "-pedantic", *_WARNINGS, "-DPORTABLE_C")
        return Board("this machine", ("cc", *flags), libraries=("-lm",))
    if target.is_web:
        return Board("Node", (), ("node",), "check.mjs")
    if target.is_linux:
        machine = target.triple.split("-")[0]
        if platform.machine() == machine and platform.system() == "Linux" and target.cpu != "x86-64-v3":
            return Board("this machine", ("cc", *_WARNINGS))
        emulator: tuple[str, ...] = (f"qemu-{machine}", "-cpu", "cortex-a53" if machine == "aarch64" else "max")
        return Board(emulator[0], (f"{machine}-linux-gnu-gcc", "-static", *_WARNINGS), emulator)
    if target.cpu in _MPS:
        name, megahertz, code, data = _MPS[target.cpu]
        cpu = "cortex-m55" if target.cpu == "cortex-m85" else target.cpu  # older compilers know no M85
        compiler: tuple[str, ...] = ("arm-none-eabi-gcc", f"-mcpu={cpu}", "-mthumb", f"-mfloat-abi={float_abi}")
        compiler, emulator = (*compiler, f"-DCLOCK_MHZ={megahertz}"), ("qemu-system-arm", "-M", name)
    else:
        name, code, data = "virt", 0x8000_0000, 0x8100_0000
        architecture = "rv32imafc" if target.abi == "ilp32f" else "rv32imac"
        compiler = ("riscv64-unknown-elf-gcc", f"-march={architecture}", f"-mabi={target.abi}")
        emulator = ("qemu-system-riscv32", "-M", name, "-bios", "none")
        emulator += ("-cpu", "rv32,v=true,vlen=128,vext_spec=v1.0") if target.core.lanes > 1 else ()
    script = _LINKER_SCRIPT.format(code=code, code_bytes=(512 if name == "mps3-an547" else 4096) << 10, data=data)
    compiler = (*compiler, *_BARE_METAL, *_WARNINGS)
    return Board(f"QEMU's {name}", compiler, (*emulator, *_QEMU), "bare_metal.c", ("-lgcc",), {"board.ld": script})
