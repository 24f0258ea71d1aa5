"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class BackendName(StrEnum):
    cpu = "cpu"
    reference = "reference"


ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", readable=False, help="A .tflite or .circle file, or an nnpackage folder or zip."),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="An image or .npy file for each input, in order or as NAME=FILE; or one .npz file for all.",
    ),
]
Backend = Annotated[BackendName, typer.Option(help="What runs the model.")]
Threads = Annotated[int, typer.Option(min=1, help="How many threads one inference uses.")]
Signature = Annotated[str | None, typer.Option(metavar="KEY", help="Which of the model's signatures to use.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse the model rather than fall back to the reference.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
