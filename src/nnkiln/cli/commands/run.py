"""`nnkiln run`: a model on the user's files."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model
from nnkiln.graph import Array
from nnkiln.graph.entries import readable

if TYPE_CHECKING:
    from nnkiln.tools.outputs.objects import Objects
    from nnkiln.tools.outputs.readings import Reading

_JSON_VALUES = 1 << 16  # larger outputs are for -o
_SHOWN_VALUES = 64
_SHOWN_NAMES = 10


@options.with_compiling()
def run(
    model_path: options.ModelPath,
    input_files: options.InputFiles = None,
    labels: options.Labels = None,
    top: options.Top = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", readable=False, help="Write the raw outputs to .npy or .npz.")
    ] = None,
    draw: Annotated[
        Path | None,
        typer.Option(readable=False, help="Write the image with the boxes, masks or poses that were found."),
    ] = None,
    threshold: options.Threshold = None,
    iou: options.Iou = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Run a model, and show its best classes, the objects that it finds, or its outputs."""
    from nnkiln.runtime import engine_of
    from nnkiln.tools.inputs import arrays
    from nnkiln.tools.inputs.files import writing
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.inputs.reading import paths_in, read_inputs
    from nnkiln.tools.outputs import drawing
    from nnkiln.tools.outputs.objects import Limits
    from nnkiln.tools.outputs.readings import LabelFile, read_outputs, read_whole

    scaling = options.scaling(mean, std)
    if draw is not None:
        drawing.check_destination(draw)
    model, model_files = load_model(model_path)
    ports = ports_of(model, compiling.signature, rate)
    check_apart([output, draw], [*model_files, *paths_in(input_files or [], ports.inputs), labels])
    network = compiling.compile(model)
    if output is not None:
        arrays.check_destination(output, len(ports.outputs))
    label_file = LabelFile.read(labels) if labels else None
    notes = list(ports.notes)
    given = read_inputs(input_files or [], ports, scaling, notes)
    windows = [replace(window, arrays=network.run(*window.arrays)) for window in given]
    files, frame, limits = readable(model.files), windows[0].frame, Limits(threshold, iou)
    read = partial(
        read_outputs, ports=ports.outputs, files=files, labels=label_file, top=top, frame=frame, limits=limits
    )
    each = [read(window.arrays)[0] for window in windows]
    timed = [(window.seconds, readings) for window, readings in zip(windows, each, strict=True) if window.seconds]
    readings = read_whole(windows, lambda means: read(means)[0], each) if timed else each[0]
    if timed and engine_of(network).survey.is_stateful:
        notes.append("the model's state is carried from each window to the next")
    notes += [*read(windows[0].arrays)[1], *display.fallback_notes(network, compiling.backend)]
    if output is not None:
        arrays.save_windows(output, [port.name for port in ports.outputs], windows)
    if draw is not None:
        picture, note = drawing.draw(frame, readings, limits)
        with writing(draw) as stream:
            stream.write(drawing.encoded(picture, draw))
        notes.append(f"{draw.name}: {note}")

    if as_json:
        whole = [_to_json(reading) for reading in readings]
        if timed:  # the values are the windows' alone
            whole = [
                entry | {"shape": one.values.shape, "values": None} for entry, one in zip(whole, each[0], strict=True)
            ]
        parts = [{"start": start, "end": end, "outputs": list(map(_to_json, part))} for (start, end), part in timed]
        display.as_json({"outputs": whole, "windows": parts, "notes": notes})
        return
    display.notes(notes)
    sections = [(f"{start:.3f} to {end:.3f} s", part) for (start, end), part in timed]
    if ranked := [reading for reading in readings if reading.top and timed]:
        sections.append((f"the whole recording, by the mean score of its {len(timed):,} windows", ranked))
    for title, part in sections or [("", readings)]:
        if title:
            display.line(title)
        for reading in part:
            if not (reading.is_decoded or (reading.objects and len(readings) == 1)):
                _show(reading, alone=len(readings) == 1)
        for objects in (reading.objects for reading in part if reading.objects):
            _list(objects)


def _list(objects: "Objects") -> None:
    if not objects.found:
        display.line(f"nothing has a score of at least {objects.threshold:g}")
    for found in objects.found:
        name = f"{found.label} (class {found.index})" if found.label else f"class {found.index}"
        place = "from ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*found.box)
        if found.corners is not None:
            place = "with corners " + ", ".join(f"({x:.0f}, {y:.0f})" for x, y in found.corners)
        mask = f", with a mask of {found.mask.cut()[2].sum():,} pixels" if found.mask else ""
        display.line(f"{found.score:7.3f}  {name} {place}{mask}")
        for number, (x, y, score) in enumerate(() if found.key_points is None else found.key_points):
            display.line(f"{score:14.3f}  key point {number} at ({x:.0f}, {y:.0f})")


def _show(reading: "Reading", alone: bool) -> None:
    from nnkiln.tools.inputs.scaling import is_quantized

    values, tensor = reading.values, reading.port.tensor
    indent = "" if alone and len(reading.top) == 1 else "  "
    if indent:
        dequantised = ", dequantised" if is_quantized(tensor) and values.dtype != tensor.dtype.numpy else ""
        display.line(f"{reading.port.name}: {tensor.dtype}{list(values.shape)}{dequantised}")
    for item, classes in enumerate(reading.top):
        if len(reading.top) > 1:
            display.line(f"  item {item}")
        for entry in classes:
            name = f"{entry.label} (class {entry.index})" if entry.label else f"class {entry.index}"
            display.line(f"{indent}{entry.score:7.3f}  {name}")
    for entry in reading.shares:
        display.line(f"  {entry.score:6.1%} of the map  {entry.label or f'class {entry.index}'}")
    if not (reading.top or reading.shares):
        for text in _preview(values).split("\n"):
            display.line(f"  {text}")
    if reading.names:
        more = ", ..." if len(reading.names) > _SHOWN_NAMES else ""
        display.line(f"  {', '.join(name or '?' for name in reading.names[:_SHOWN_NAMES])}{more}")


def _preview(values: Array) -> str:
    if values.size > _SHOWN_VALUES and values.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            return f"least {values.min():.6g}, mean {values.mean(dtype=np.float64):.6g}, greatest {values.max():.6g}"
    return np.array2string(values, max_line_width=116, precision=5, threshold=_SHOWN_VALUES)


def _to_json(reading: "Reading") -> dict[str, Any]:
    from nnkiln.tools.outputs.readings import plain_values

    values = reading.values
    return {
        "name": reading.port.name,
        "dtype": str(reading.port.tensor.dtype),
        "shape": values.shape,
        "top": [[asdict(entry) for entry in classes] for classes in reading.top],
        "shares": [asdict(entry) for entry in reading.shares],
        "names": reading.names,
        "objects": reading.objects and [found.plain() for found in reading.objects.found],
        "values": None if values.size > _JSON_VALUES else plain_values(values),
    }
