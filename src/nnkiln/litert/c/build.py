"""Builds libtensorflowlite_c.so. It holds nothing of nnkiln itself, so it follows an upgrade of the package."""

from importlib import resources
from pathlib import Path

from nnkiln.embedding.building import compile_library, startup_source, workshop
from nnkiln.litert.c.structures import LAYOUT

LIBRARY, HEADER = "libtensorflowlite_c.so", "tensorflow/lite/c/c_api.h"
_EXPORTS = "VERS_1.0 { global: TfLite*; local: *; };\n"  # a program that was linked with the real one asks for that


def build_library(folder: Path) -> tuple[Path, Path]:
    """Write the library and its header into `folder`, and return their paths."""
    header, functions = (resources.files(__package__).joinpath(n).read_text("utf-8") for n in ("c_api.h", "library.c"))
    start = f"#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n#include <stdbool.h>\n#define LAYOUT {LAYOUT}\n"
    with workshop(folder) as work:
        (work / "c_api.h").write_text(header, "utf-8")
        (work / "library.c").write_text(start + startup_source(LIBRARY, "tflite-lib") + functions, "utf-8")
        built = compile_library(work / "library.c", LIBRARY, _EXPORTS)
        (folder / HEADER).parent.mkdir(parents=True, exist_ok=True)
        return built.replace(folder / LIBRARY), (work / "c_api.h").replace(folder / HEADER)
