"""Joins the compiler's half of the back end to the half that runs its result."""

from pathlib import Path
from typing import TYPE_CHECKING

from nnkiln.backends.cpu.host.cores import cache_bytes, default_threads
from nnkiln.backends.cpu.host.executable import CpuExecutable
from nnkiln.backends.cpu.host.processor import host_cpu, host_identity
from nnkiln.backends.cpu.image import Description, General, Image
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.backends.elf import Linked
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.cache import DiskCache
from nnkiln.graph.cgroups import allowed_cores

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Program


class CpuBackend:
    name = "cpu"
    takes_run_time_sizes = True
    image_kinds = (Image, General, Description, Linked, KernelRecord, Allocation)

    def __init__(self, threads: int | None = None, cache_dir: Path | None = None) -> None:
        self._cache_dir = cache_dir
        self.isa = chosen_isa().on(host_cpu())
        self.threads = min(threads, allowed_cores()) if threads else default_threads()  # more could only take turns
        self.bits_by_bytes = self.isa.bits_by_bytes
        self.identity = self.isa.name, self.threads, host_identity()

    def compile(self, program: "Program") -> Image:
        from nnkiln.backends.cpu.codegen import compile_program  # a run from the cache does without

        kernels = DiskCache(self.isa.name, host_identity(), folder=self._cache_dir, of_kernels=True)
        return compile_program(program, self.isa, self.threads, kernel_cache=kernels, cache_bytes=cache_bytes())

    def load(self, image: Image) -> CpuExecutable:
        return CpuExecutable(image, self.threads)
