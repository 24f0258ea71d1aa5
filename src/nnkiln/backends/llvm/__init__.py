"""The CPU back end: machine code from LLVM, for this model and this processor, run in this process."""

from nnkiln.backends.llvm.backend import CpuBackend
from nnkiln.backends.llvm.isa.choice import runnable_isas

__all__ = ["CpuBackend", "runnable_isas"]
