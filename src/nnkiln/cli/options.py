"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer

import nnkiln
from nnkiln.backends import BackendName, Precision
from nnkiln.graph import Array, Model

if TYPE_CHECKING:
    from nnkiln.tools.inputs.feeding import Window
    from nnkiln.tools.inputs.ports import Ports
    from nnkiln.tools.inputs.scaling import Scaling

_Command: TypeAlias = Callable[..., None]

MODEL_ARGUMENT = typer.Argument(
    metavar="MODEL", readable=False, help="A .tflite or .circle file, an nnpackage, or a .litertlm or .task bundle."
)
ModelPath = Annotated[Path, MODEL_ARGUMENT]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="An image, a sound or an .npy file for each input, in order or as NAME=FILE; or one .npz file for all.",
    ),
]
Signature = Annotated[str | None, typer.Option(metavar="KEY", help="Which of the model's signatures to use.")]
Backend = Annotated[BackendName, typer.Option(help="What runs the model.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="For opencl: a device's number, or a part of its name.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
Labels = Annotated[
    Path | None,
    typer.Option(readable=False, help="Class names, as lines, CSV, JSON or YAML; by default, the model's own."),
]
Top = Annotated[
    int | None, typer.Option(min=1, help="How many classes or objects to give; 5 classes where there are labels.")
]
Threshold = Annotated[
    float | None, typer.Option(metavar="SCORE", help="The least score of an object; 0.25 for YOLO and poses, else 0.5.")
]
Iou = Annotated[
    float | None, typer.Option(min=0, max=1, help="For YOLO: the most that two objects of a class overlap; 0.7.")
]
Mean = Annotated[str | None, typer.Option(metavar="M[,M,M]", help="Feed the model (x - mean) / std.")]
Std = Annotated[str | None, typer.Option(metavar="S[,S,S]", help="See --mean.")]
Rate = Annotated[int | None, typer.Option(min=1, max=10**6, metavar="HZ", help="The model's sample rate.")]


@dataclass(frozen=True)
class Compiling:
    """The arguments of `nnkiln.compile`, as options."""

    backend: Backend = "cpu"
    device: Device = None
    precision: Annotated[Precision, typer.Option(help="For opencl: float16 allows half precision.")] = "float32"
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for one inference; by default one a core, but in `batch` 1.")
    ] = None
    signature: Signature = None
    strict: Annotated[
        bool, typer.Option("--strict", help="Refuse the model rather than fall back to another back end.")
    ] = False

    def compile(self, model: Model) -> "nnkiln.Network":
        return nnkiln.compile(model, **asdict(self))


def with_compiling(*left_out: str) -> Callable[[_Command], _Command]:
    """Shows Typer the fields of `Compiling` in the place of a command's parameter `compiling`."""
    fields = {name: field for name, field in inspect.signature(Compiling).parameters.items() if name not in left_out}

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def gathering(**given: Any) -> None:
            compiling = Compiling(**{name: given.pop(name) for name in fields})
            command(**given, compiling=compiling)

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for each in (fields.values() if own.name == "compiling" else [own])
        ]
        vars(gathering)["__signature__"] = inspect.Signature(parameters)
        gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathering

    return decorate


def scaling(mean: str | None, std: str | None) -> "Scaling | None":
    from nnkiln.tools.inputs.scaling import Scaling

    if mean is None and std is None:
        return None
    return Scaling(_numbers(mean or "0", "--mean"), _numbers(std or "1", "--std"), "from --mean and --std")


def given_or_sampled(
    files: list[str] | None, ports: "Ports", mean: str | None, std: str | None, notes: list[str]
) -> Iterator["Window"]:
    """The inputs in `files`, or else seeded random ones. `notes` gets what was done to the files."""
    from nnkiln.tools.bench.samples import sample_inputs
    from nnkiln.tools.inputs.feeding import Window
    from nnkiln.tools.inputs.reading import read_inputs

    if files:
        return read_inputs(files, ports, scaling(mean, std), notes)
    return iter([Window(sample_inputs(port.tensor for port in ports.inputs))])


def inputs_to_time(
    files: list[str] | None, ports: "Ports", mean: str | None, std: str | None
) -> tuple[list[Array], list[str]]:
    """Those of one run, and notes."""
    notes: list[str] = []
    first, *more = islice(given_or_sampled(files, ports, mean, std, notes), 2)
    if first.seconds and more:
        notes.append(f"the times are those of one window of the recording: its first {first.seconds[1]:g} s")
    return first.arrays, notes


def _numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number, or numbers between commas", param_hint=option) from None
