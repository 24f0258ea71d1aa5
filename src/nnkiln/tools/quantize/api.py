"""`nnkiln.quantize`, and the steps that the command shares with it."""

import json
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nnkiln.formats import Source, load
from nnkiln.formats.files import replacing
from nnkiln.graph import DType, InputError, Model
from nnkiln.graph.errors import filtered_warnings
from nnkiln.runtime import FallbackWarning
from nnkiln.tools.batch.sources import open_source
from nnkiln.tools.inputs.ports import ports_of
from nnkiln.tools.outputs.plain import finite
from nnkiln.tools.quantize.report import Report, layers_of, report_on
from nnkiln.tools.quantize.samples import from_files
from nnkiln.tools.quantize.search import raised_for
from nnkiln.tools.quantize.session import Ends, Progress, Session
from nnkiln.transform.quantizing.kinds import Scheme
from nnkiln.transform.quantizing.plans import CHOSEN_REASONS, Raised

MOST_FILES = 1000


class QuantizationWarning(UserWarning):
    """The samples are weak, or some operators stay float."""


def quantize(
    model: Model | Source,
    samples: Any = None,
    scheme: Scheme = "int8",
    *,
    io: Ends = "float32",
    max_error: float | None = None,
    uniform: bool = False,
    signature: str | None = None,
    report: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """A smaller form of a float or float16 model.

    `scheme` is "int8" or "int16x8", which need samples, or "dynamic", "int4" or "float16". `samples` yields what `run`
    takes, with a tuple or a dict for several inputs; or it is a path that `nnkiln batch` could read. They are for
    `signature`, unless they are a dict from signatures' keys to such samples. A fifth is held back from calibration.

    `io` is the type of the inputs and outputs. With `max_error`, such as 0.02, layers keep more bits until each
    output's error is within it. With `uniform`, none gets more bits unasked. `report` names an .html or .json file to
    write. `progress` is called with a stage's name, its finished steps, and their total or 0.
    """
    model = model if isinstance(model, Model) else load(model)
    if report is not None:
        check_report(Path(report))
    with (
        filtered_warnings("ignore", FallbackWarning),
        Session(model, scheme, io, uniform, threads, progress) as session,
    ):
        by_signature = samples if isinstance(samples, Mapping) else {} if samples is None else {signature: samples}
        given = {key: _iterable(each, session, key) for key, each in by_signature.items()}
        result, raised = quantized(session, given, max_error)
        if report is not None:
            write_report(report_on(session, result, raised), Path(report), Path(report).stem)
        notes = [*session.notes, *floats_left(session, raised)]
    for note in notes:
        warnings.warn(note, QuantizationWarning, stacklevel=2)
    return result


def floats_left(session: Session, raised: Raised) -> list[str]:
    """A note, if any operator cannot be quantised."""
    layers = layers_of(session, raised, with_costs=False)
    kept = Counter(layer.operator for layer in layers if layer.reason and layer.reason not in CHOSEN_REASONS)
    listed = ", ".join(f"{count} {name}" for name, count in kept.items())
    return [f"these operators stay float: {listed}"] if kept else []


def _iterable(samples: Any, session: Session, signature: str | None) -> Iterable[Any]:
    if isinstance(samples, str | os.PathLike):
        source, ports = open_source([os.fspath(samples)], ()), ports_of(session.model, signature)
        return from_files(source, ports, None, MOST_FILES, session.notes)
    try:
        iter(samples)
    except TypeError:
        raise InputError(
            f"`samples` must yield the model's inputs, or be a path, and {samples!r:.60} does not"
        ) from None
    return samples


def quantized(
    session: Session, given: Mapping[str | None, Iterable[Any]], max_error: float | None
) -> tuple[Model, Raised]:
    scheme = session.quantizer.scheme
    if max_error is not None and not (isinstance(max_error, int | float) and 0 < max_error < math.inf):
        raise InputError(f"the greatest error must be a positive number, such as 0.02 for 2%, not {max_error!r}")
    if max_error is not None and not given:
        raise InputError("a greatest error needs samples to measure it on")
    session.calibrate(given)
    raised = {} if max_error is None else raised_for(session, max_error)
    result = session.quantized(raised)
    if not raised and all(bits == "float32" for plan in session.quantizer.plans({}) for bits in plan.precisions):
        session.notes.append(f"the model has nothing that {scheme} would make smaller")
    if session.quantizer.ends is not DType.FLOAT32:
        graphs = [result.subgraphs[index] for index in sorted({0, *(each.subgraph for each in result.signatures)})]
        left = (g.tensors[n] for g in graphs for n in (*g.inputs, *g.outputs) if g.tensors[n].dtype is DType.FLOAT32)
        session.notes += [f"{tensor} stays float, as it has no range" for tensor in left]
    return result, raised


def check_report(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".json"):
        raise InputError(f"cannot write a report to {str(path)!r}: its suffix must be .html or .json")


def write_report(report: Report, path: Path, title: str) -> None:
    from nnkiln.tools.quantize.page import html_page

    text = (
        html_page(report, title) if path.suffix.lower() == ".html" else json.dumps(finite(report.as_dict()), indent=2)
    )
    with replacing(path) as stream:
        stream.write(text.encode())
