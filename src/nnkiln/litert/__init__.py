"""LiteRT's Python interfaces on nnkiln. A program switches under `nnkiln python`, or by changing one import:

from nnkiln.litert import Interpreter   # was: from ai_edge_litert.interpreter import Interpreter
"""

from nnkiln.litert.compiled_model import CompiledModel
from nnkiln.litert.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)
from nnkiln.litert.options import (
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    IntelOpenVinoOptions,
    Options,
    QualcommOptions,
)
from nnkiln.litert.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Delegate",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "IntelOpenVinoOptions",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "Options",
    "QualcommOptions",
    "SignatureRunner",
    "TensorBuffer",
    "load_delegate",
]
