"""The CPU back end: machine code from LLVM, for this model and this processor, run in this process."""

from nnkiln.backends.cpu.backend import CpuBackend
from nnkiln.backends.cpu.isa.choice import runnable_isas

__all__ = ["CpuBackend", "runnable_isas"]
