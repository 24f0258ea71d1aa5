"""Runs the CPU back end's Arm64 code under QEMU, and counts its instructions."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

import nnkiln
from nnkiln.backends.cpu import CpuBackend
from nnkiln.backends.cpu.codegen import compile_program
from nnkiln.backends.cpu.isa.choice import ISAS
from nnkiln.codegen.llvm.context import Header, Slot

# Each is the oldest CPU with the instruction set, so that a newer instruction would trap.
QEMU_CPUS = {"neon": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max"}
TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64", "cc")
_HERE = Path(__file__).parent


def missing_tools():
    return [tool for tool in TOOLS if shutil.which(tool) is None]


@dataclass
class Emulator:
    folder: Path

    def __post_init__(self):
        slots = [f"-D{slot.name}={slot.value}" for slot in (*Slot, *Header)]
        subprocess.run([TOOLS[0], "-O1", "-c", *slots, _HERE / "harness.c"], cwd=self.folder, check=True)
        major = int(subprocess.check_output([TOOLS[1], "--version"], text=True).split()[2].split(".")[0])
        version = f"-DPLUGIN_VERSION={1 if major < 9 else 2}"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", version, _HERE / "count.c", "-o", "count.so"], cwd=self.folder, check=True
        )

    def compile(self, model, isa):
        """A network that computes under QEMU. `instructions()` then counts those of its last run."""

        def compile_for_arm(_, program):
            return compile_program(program, ISAS[isa])

        with mock.patch.multiple(CpuBackend, compile=compile_for_arm, load=lambda _, image: self._link(image, isa)):
            return nnkiln.compile(model, threads=1, strict=True)

    def instructions(self):
        return self._count(runs=1) - self._count(runs=0)

    def _link(self, image, isa):
        (self.folder / "model.o").write_bytes(image.code)
        subprocess.run(
            [TOOLS[0], "-static", "-Wl,-z,noexecstack", "harness.o", "model.o", "-lm"], cwd=self.folder, check=True
        )
        self._cpu = QEMU_CPUS[isa]
        return self._executable(image)

    def _executable(self, image):
        def execute(arguments):
            bases = [np.full(image.arena_bytes, 0xFF, np.uint8), *arguments, *image.constants]
            counts, scratch = (
                np.array([len(bases), len(arguments)], np.int64),
                np.full(64 + image.scratch_bytes, 0xFF, np.uint8),
            )
            self._regions = b"".join(
                np.int64(a.nbytes).tobytes() + a.tobytes() for a in (counts, image.places, scratch, *bases)
            )
            self._start(runs=1)
            with (self.folder / "regions").open("rb") as results:
                for array in arguments:
                    contents = np.frombuffer(results.read(array.nbytes), array.dtype).reshape(array.shape)
                    if array.flags.writeable:
                        array[...] = contents

        execute.arena_bytes, execute.backend_name, execute.home = image.arena_bytes, "cpu", None
        execute.at = lambda symbols: self._executable(image.at(symbols, threads=1))
        return execute

    def _start(self, runs, *options):
        (self.folder / "regions").write_bytes(self._regions)
        command = [TOOLS[1], "-cpu", self._cpu, *options, "./a.out", "regions", str(runs)]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True)

    def _count(self, runs):
        return int(self._start(runs, "-plugin", "./count.so").stderr.split()[-1])
