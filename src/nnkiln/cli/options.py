"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class BackendName(StrEnum):
    cpu = "cpu"
    opencl = "opencl"
    reference = "reference"


class PrecisionName(StrEnum):
    float32 = "float32"
    float16 = "float16"


MODEL_ARGUMENT = typer.Argument(
    metavar="MODEL", readable=False, help="A .tflite or .circle file, or an nnpackage folder or zip."
)
ModelPath = Annotated[Path, MODEL_ARGUMENT]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="An image or .npy file for each input, in order or as NAME=FILE; or one .npz file for all.",
    ),
]
Backend = Annotated[BackendName, typer.Option(help="What runs the model.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="For opencl: a device's number, or a part of its name.")
]
Precision = Annotated[PrecisionName, typer.Option(help="For opencl: float16 allows half precision.")]
Threads = Annotated[int, typer.Option(min=1, help="How many threads one inference uses.")]
Signature = Annotated[str | None, typer.Option(metavar="KEY", help="Which of the model's signatures to use.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse the model rather than fall back to another back end.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
