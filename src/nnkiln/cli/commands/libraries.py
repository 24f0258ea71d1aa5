"""`nnkiln tflite-lib` and `nnkiln nnapi-lib`: the C libraries, for programs that were written for those interfaces."""

from pathlib import Path
from typing import Annotated

import typer

from nnkiln.cli import display, options

_Folder = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")]


def tflite_lib(output: _Folder, as_json: options.AsJson = False) -> None:
    """Build libtensorflowlite_c.so and its header. The library uses this Python environment."""
    from nnkiln.litert.c.build import build_library

    _show(*build_library(output), as_json)


def nnapi_lib(output: _Folder, as_json: options.AsJson = False) -> None:
    """Build libneuralnetworks.so and NeuralNetworks.h. The library uses this Python environment."""
    from nnkiln.nnapi.c.build import build_library

    _show(*build_library(output), as_json)


def _show(library: Path, header: Path, as_json: bool) -> None:
    if as_json:
        display.as_json({"library": str(library), "header": str(header)})
    else:
        display.line(f"wrote {library} and {header}")
