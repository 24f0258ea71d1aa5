"""Back ends: each turns a planned program into something that runs. Private."""

from typing import Literal, TypeAlias

BackendName: TypeAlias = Literal["cpu", "c", "opencl", "reference"]
Precision: TypeAlias = Literal["float32", "float16"]

_LLVMLITES = ("0.46", "0.47", "0.48", "0.49", "0.50")  # as in pyproject.toml
FORBIDDEN = 'this system forbids running generated code; use backend="reference"'


def why_no_llvm() -> str:
    """Empty if a release that works is installed. Another, which Numba may need, counts as absent."""
    try:
        from llvmlite import __version__ as version
    except ImportError:
        return "llvmlite, which generates machine code, is not installed"
    if any(version.startswith(f"{release}.") for release in _LLVMLITES):
        return ""
    return f"llvmlite, which generates machine code, must be {_LLVMLITES[0]} to {_LLVMLITES[-1]}, but is {version}"
