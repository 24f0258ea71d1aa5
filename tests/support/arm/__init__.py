"""Runs the CPU back end's Arm64 code under QEMU, and counts its instructions."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import nnkiln
from nnkiln.backends.cpu import CpuBackend, backend
from nnkiln.backends.cpu.codegen import compile_program
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.codegen.llvm.context import Header, Slot


class Core(NamedTuple):
    isa: str  # the best that it has. A newer instruction would trap.
    qemu: str
    part: int  # in /proc/cpuinfo


# By LLVM's names. QEMU has no Neoverse N2, but its own core with 128-bit vectors and no SME has the same instructions.
CORES = {
    "cortex-a53": Core("neon", "cortex-a53", 0xD03),
    "cortex-a72": Core("neon", "cortex-a72", 0xD08),
    "cortex-a76": Core("dotprod", "cortex-a76", 0xD0B),
    "neoverse-n2": Core("i8mm", "max,sme=off,sve-max-vq=1,pauth=off", 0xD49),
}
TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64", "cc")
_HERE = Path(__file__).parent


class Block(NamedTuple):
    """Instructions without a jump among them."""

    address: int
    runs: int
    words: list[int]


def blocks_in(printed):
    """By the plugin in count.c."""
    rows = ([int(word, 16) for word in line.split()[1:]] for line in printed.splitlines() if line.startswith("block "))
    blocks, following = [], {}
    for address, runs, *words in sorted(rows):
        if first := following.pop((address, runs), None):  # QEMU also ends a block with its page
            first.words.extend(words)
        else:
            blocks.append(first := Block(address, runs, words))
        if words[-1] >> 26 & 7 != 5:  # not a branch
            following[address + 4 * len(words), runs] = first
    return blocks


def instructions_in(blocks):
    return sum(block.runs * len(block.words) for block in blocks)


def missing_tools():
    return [tool for tool in TOOLS if shutil.which(tool) is None]


@dataclass
class Emulator:
    folder: Path

    def __post_init__(self):
        slots = [f"-D{slot.name}={slot.value}" for slot in (*Slot, *Header)]
        self._call(TOOLS[0], "-O1", "-c", *slots, _HERE / "harness.c")
        major = int(self._call(TOOLS[1], "--version").split()[2].split(".")[0])
        self.plugin, version = self.folder / "count.so", f"-DPLUGIN_VERSION={1 if major < 9 else 2}"
        self._call("cc", "-O2", "-shared", "-fPIC", version, _HERE / "count.c", "-o", self.plugin)
        self._programs = 0

    def compile(self, model, core):
        """A network with the code that this core would get, which computes under QEMU and adds to `blocks`."""
        self.blocks, isa = [], ISAS[CORES[core].isa].on(core)
        stand_ins = {
            "compile": lambda _, program: compile_program(program, isa),
            "load": lambda _, image: self._executable(image, self._linked(image), core),
        }
        host = {"chosen_isa": lambda: isa, "host_cpu": lambda: core}
        with mock.patch.multiple(backend, **host), mock.patch.multiple(CpuBackend, **stand_ins):
            return nnkiln.compile(model, threads=1, strict=True)

    def _call(self, *command):
        return subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def _linked(self, image):
        self._programs += 1
        (self.folder / "model.o").write_bytes(image.code)
        program = f"program{self._programs}"
        self._call(TOOLS[0], "-static", "-Wl,-z,noexecstack", "harness.o", "model.o", "-lm", "-o", program)
        return program

    def _executable(self, image, program, core):
        def execute(arguments):
            bases = [np.full(image.arena_bytes, 0xFF, np.uint8), *arguments, *image.constants]
            counts, scratch = (
                np.array([len(bases), len(arguments)], np.int64),
                np.full(64 + image.scratch_bytes, 0xFF, np.uint8),
            )
            regions = (np.int64(a.nbytes).tobytes() + a.tobytes() for a in (counts, image.places, scratch, *bases))
            (self.folder / "regions").write_bytes(b"".join(regions))
            printed = self._call(TOOLS[1], "-cpu", CORES[core].qemu, "-plugin", self.plugin, program, "regions")
            self.blocks += blocks_in(printed)
            with (self.folder / "regions").open("rb") as results:
                for array in arguments:
                    contents = np.frombuffer(results.read(array.nbytes), array.dtype).reshape(array.shape)
                    if array.flags.writeable:
                        array[...] = contents

        execute.arena_bytes, execute.backend_name, execute.home = image.arena_bytes, "cpu", None
        execute.at = lambda symbols: self._executable(image.at(symbols, threads=1), program, core)
        return execute
