"""`nnkiln nnapi-lib`: the C library for programs that were written for Android's NNAPI."""

from pathlib import Path
from typing import Annotated

import typer

from nnkiln.cli import display, options


def nnapi_lib(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    as_json: options.AsJson = False,
) -> None:
    """Build libneuralnetworks.so and NeuralNetworks.h. The library uses this Python environment."""
    from nnkiln.nnapi.c.build import build_library

    library, header = build_library(output)
    if as_json:
        display.as_json({"library": str(library), "header": str(header)})
    else:
        display.line(f"wrote {library} and {header}")
