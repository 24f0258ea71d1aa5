"""Back ends: each turns a planned program into something that runs. Private."""

from importlib.util import find_spec
from typing import Literal, TypeAlias

BackendName: TypeAlias = Literal["cpu", "opencl", "reference"]
Precision: TypeAlias = Literal["float32", "float16"]

NO_LLVM = "llvmlite, which generates machine code, is not installed"
FORBIDDEN = 'this system forbids running generated code; use backend="reference"'


def has_llvm() -> bool:
    """False where llvmlite has no wheel, and so was not installed."""
    return find_spec("llvmlite") is not None
