"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnkiln.graph import Array

if TYPE_CHECKING:
    from nnkiln.data.ports import Ports
    from nnkiln.data.values import Scaling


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
        help="An image, WAV or .npy file for each input, in order or as NAME=FILE; or one .npz file for all.",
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
Labels = Annotated[
    Path | None, typer.Option(readable=False, help="A text file of class names; by default, the model's own.")
]
Top = Annotated[int | None, typer.Option(min=1, help="How many classes to give; 5 where there are labels.")]
Mean = Annotated[str | None, typer.Option(metavar="M[,M,M]", help="Feed the model (x - mean) / std.")]
Std = Annotated[str | None, typer.Option(metavar="S[,S,S]", help="See --mean.")]
Rate = Annotated[int | None, typer.Option(min=1, max=10**6, metavar="HZ", help="Resample WAV files to this rate.")]


def scaling(mean: str | None, std: str | None) -> "Scaling | None":
    from nnkiln.data.values import Scaling

    if mean is None and std is None:
        return None
    return Scaling(_numbers(mean or "0", "--mean"), _numbers(std or "1", "--std"), "from --mean and --std")


def given_or_sampled(
    files: list[str] | None, ports: "Ports", mean: str | None = None, std: str | None = None
) -> tuple[list[Array], list[str]]:
    """The inputs in `files` with notes on them, or else seeded random ones."""
    from nnkiln.data.inputs import read_inputs
    from nnkiln.measure.samples import sample_inputs

    if files:
        return read_inputs(files, ports.inputs, scaling(mean, std))
    return sample_inputs(port.tensor for port in ports.inputs), []


def _numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number, or numbers between commas", param_hint=option) from None
