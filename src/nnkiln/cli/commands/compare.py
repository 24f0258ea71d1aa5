"""`nnkiln compare`: where two back ends, or two models, part ways."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import typer

import nnkiln
from nnkiln.backends import BackendName
from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model
from nnkiln.graph import Array, Model

if TYPE_CHECKING:
    from collections.abc import Sequence

    from nnkiln.tools.compare.comparison import Comparison, Layer
    from nnkiln.tools.compare.differences import Difference

_MODEL_SUFFIXES = (".tflite", ".lite", ".circle", ".nnpackage", ".zip", ".litertlm", ".task")
_LONGEST_NAME = 40

Against: TypeAlias = Literal[BackendName, "litert", "litert-reference"]


@options.with_compiling("strict")
def compare(
    model_path: options.ModelPath,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OTHER_MODEL] [INPUT]...", help="A second model, if any; then inputs as for `run`."),
    ] = None,
    against: Annotated[
        Against | None,
        typer.Option(help="What runs the second side: by default the reference, or --backend if there are two models."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Exit with 1 if an error passes this share of its tensor's magnitude.")
    ] = None,
    save: Annotated[Path | None, typer.Option(readable=False, help="Write every tensor of both sides to .npz.")] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Find the first layer at which two back ends, or two models, differ."""
    from nnkiln.tools.bench.litert_peer import litert_outputs
    from nnkiln.tools.compare import comparison
    from nnkiln.tools.compare.sides import Runner, Side
    from nnkiln.tools.inputs import arrays
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.inputs.reading import paths_in

    if tolerance is not None and not tolerance >= 0:  # NaN passes the range check
        raise typer.BadParameter("it must be a number", param_hint="--tolerance")
    if save is not None and save.suffix.lower() != ".npz":
        raise typer.BadParameter("its suffix must be .npz", param_hint="--save")
    files = list(files or ())
    other_path = Path(files.pop(0)) if files and _is_model(Path(files[0])) else None
    backend = compiling.backend
    other_name = against or (backend if other_path else "reference")
    notes: list[str] = []

    def run_on(name: str, model: Model, inputs: "Sequence[Array]") -> list[Array]:
        if name.startswith("litert"):
            return litert_outputs(model, inputs, compiling.threads or 1, reference=name == "litert-reference")
        is_for_other = name != "opencl" and "opencl" in (backend, other_name)
        gpu: dict[str, Any] = {} if is_for_other else {"device": compiling.device, "precision": compiling.precision}
        network = nnkiln.compile(model, name, compiling.threads, **gpu)
        outputs = network.run(*inputs)
        notes.extend(display.fallback_notes(network, name))
        return outputs

    runners: dict[str, Runner] = {name: partial(run_on, name) for name in (backend, other_name)}
    model, model_files = load_model(model_path)
    other, other_files = load_model(other_path) if other_path else (model, [])
    first, second = (
        Side(f"{path.name} on {name}", loaded, ports_of(loaded, compiling.signature, rate), runners[name])
        for path, loaded, name in ((model_path, model, backend), (other_path or model_path, other, other_name))
    )
    ports = comparison.input_source(first, second).ports
    check_apart([save], [*model_files, *other_files, *paths_in(files, ports.inputs)])
    input_notes: list[str] = []
    windows = options.given_or_sampled(files, ports, mean, std, input_notes)
    compared = ((comparison.compare(first, second, window.arrays), window.seconds) for window in windows)
    result, seconds = max(compared, key=lambda entry: entry[0].largest_error)
    if seconds:
        input_notes.append(f"shown is the window with the largest error, from {seconds[0]:g} to {seconds[1]:g} s")
    if save is not None:
        arrays.save_arrays(save, list(result.tensors), list(result.tensors.values()))

    notes = list(dict.fromkeys([*input_notes, *notes]))
    if result.unmatched:
        notes.append(f"{result.unmatched} tensor(s) of {model_path.name} have no twin in the other model")
    errors = [(_name(layer), layer.accumulated) for layer in result.layers]
    errors += [(f"the output {output.name!r}", output.error) for output in result.outputs]
    too_far = next((name for name, error in errors if tolerance is not None and error.relative > tolerance), None)
    if as_json:
        culprit = result.first_different
        display.as_json(
            {
                "first": first.name,
                "second": second.name,
                "first_different": culprit and asdict(culprit),
                "first_past_tolerance": too_far,
                "layers": [asdict(layer) for layer in result.layers],
                "outputs": [asdict(output) for output in result.outputs],
                "notes": notes,
            }
        )
    else:
        display.notes(notes)
        display.line(f"{first.name} against {second.name}")
        display.line()
        _show(result)
    if too_far:
        display.error(f"{too_far} is the first that differs by more than the tolerance of {tolerance:g}")
        raise typer.Exit(1)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in _MODEL_SUFFIXES or path.is_dir() or path.parent.is_file()  # a bundle's part


def _name(layer: "Layer") -> str:
    return f"{layer.op} (operator {layer.index})"


def _shortened(name: str) -> str:
    """A converter joins the names of all that it has fused."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _cells(error: "Difference") -> tuple[str, str]:
    return f"{error.relative:.2e}" if error.relative else "0", "" if error.steps is None else f"{error.steps:g}"


def _in_words(error: "Difference") -> str:
    if not error.unequal:
        return "identical"
    steps = "" if error.steps is None else f", {error.steps:g} step(s)"
    largest = f"{error.absolute:.3g} ({error.relative:.2e} of the largest magnitude{steps})"
    return f"{100 * error.unequal:.3g}% of the elements differ, by up to {largest}"


def _show(result: "Comparison") -> None:
    culprit = result.first_different
    rows = (
        (
            layer.index,
            layer.op,
            _shortened(layer.tensor),
            f"{layer.dtype}{list(layer.shape)}",
            *_cells(layer.accumulated),
            *_cells(layer.own),
            "<- first" * (layer is culprit),
        )
        for layer in result.layers
    )
    display.table(["#>", "operator", "tensor", "type", "accumulated>", "steps>", "equal inputs>", "steps>", ""], rows)
    display.line()
    for output in result.outputs:
        display.line(f"output {output.name!r}: {_in_words(output.error)}")
    if culprit:
        error = culprit.own if result.differs(culprit.own) else culprit.accumulated
        display.line(
            f"first layer that differs: {_name(culprit)}, tensor {_shortened(culprit.tensor)!r}: {_in_words(error)}"
        )
        worst = max(result.layers, key=lambda layer: layer.own.relative)
        if worst is not culprit and result.differs(worst.own):
            display.line(f"largest error given equal inputs: {_name(worst)}: {_in_words(worst.own)}")
    elif any(result.differs(output.error) for output in result.outputs):
        display.line("no layer differs, but the outputs do: look at layers that are fused, or that have no twin")
    else:
        is_exact = not any(layer.accumulated.unequal for layer in result.layers)
        display.line(
            "no layer differs" if is_exact else f"no layer differs by more than {result.rounding:g} of its magnitude"
        )
