"""`nnkiln quantize`: a smaller model from a float one, and what that costs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model
from nnkiln.graph import InputError

if TYPE_CHECKING:
    from nnkiln.tools.quantize.report import Report


def quantize(
    model_path: options.ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", readable=False, help="A .tflite, .circle, .nnpackage or .zip to write.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SAMPLES", help="Folders, files or quoted patterns; or one .npy file with a row for each."
        ),
    ] = None,
    scheme: Annotated[
        Literal["int8", "int16x8", "dynamic", "int4", "float16"], typer.Option(help="The last three need no samples.")
    ] = "int8",
    io: Annotated[
        Literal["float32", "int8", "uint8", "int16"], typer.Option(help="The type of the inputs and outputs.")
    ] = "float32",
    max_error: Annotated[
        str | None, typer.Option(metavar="E", help="Give layers more bits until the error is within this: 0.02 or 2%.")
    ] = None,
    uniform: Annotated[bool, typer.Option("--uniform", help="Give no layer more bits unasked.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Write the report as a page.")
    ] = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Only write the model, which is quicker.")] = False,
    limit: Annotated[int, typer.Option(min=4, metavar="N", help="The most samples to use.")] = 1000,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    signature: options.Signature = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for one inference; by default one a core.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Quantise a float model, and report its size, speed and error."""
    from nnkiln import formats
    from nnkiln.formats import converting
    from nnkiln.formats.files import replacing
    from nnkiln.formats.nnpackage import MANIFEST, MODEL_FILE
    from nnkiln.tools.batch.sources import open_source
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.quantize.api import floats_left, quantized
    from nnkiln.tools.quantize.page import html_page
    from nnkiln.tools.quantize.report import report_on
    from nnkiln.tools.quantize.samples import from_files
    from nnkiln.tools.quantize.session import Session

    if no_report and html:
        raise typer.BadParameter("it does not go with --no-report", param_hint="--html")
    format, scaling, greatest = formats.format_of(output), options.scaling(mean, std), _share(max_error)
    (model, model_files), source = load_model(model_path), open_source(inputs, ()) if inputs else None
    written = [output / MODEL_FILE, output / MANIFEST] if output.suffix.lower() == ".nnpackage" else [output]
    check_apart([*written, html], chain(model_files, source.paths if source else ()))
    for path in filter(None, (output, html)):
        if not path.parent.is_dir():
            raise InputError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
    with _stages() as progress, Session(model, scheme, io, uniform, threads, progress) as session:
        ports = ports_of(model, signature, rate)
        given = {signature: from_files(source, ports, scaling, limit, session.notes)} if source else {}
        result, raised = quantized(session, given, greatest)
        report = None if no_report else report_on(session, result, raised)
        notes = report.notes if report else [*session.notes, *floats_left(session, raised)]
    conversion = converting.convert(result, format)
    notes = [*notes, *filter(None, [conversion.problem])]
    formats.save(conversion.model, output)
    if report:  # the file's format may have rewritten operators
        report = replace(
            report, bytes_after=output.stat().st_size if output.is_file() else report.bytes_after, notes=notes
        )
    if report and html:
        with replacing(html) as stream:
            stream.write(html_page(report, output.name).encode())
    if as_json:
        display.as_json({"output": str(output), **(report.as_dict() if report else {"notes": notes})})
    else:
        _show(report, notes, [output, html])


def _show(report: "Report | None", notes: list[str], written: list[Path | None]) -> None:
    display.notes(notes)
    for title, table in (("", report.summary()), *report.sections()) if report else ():
        if title:
            display.line(title)
        display.table(*table)
        display.line()
    display.line(f"wrote {' and '.join(str(path) for path in written if path)}")


def _share(text: str | None) -> float | None:
    try:
        return None if text is None else float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is no number, such as 0.02 or 2%", param_hint="--max-error") from None


@contextmanager
def _stages() -> Iterator[Callable[[str, int, int], None]]:
    """One bar after another."""
    current: tuple[str, int, Callable[[int, Iterable[str]], None]] | None = None

    def show(stage: str, done: int, total: int) -> None:
        nonlocal current
        if not current or current[0] != stage or current[1] > done:
            bars.close()
            current = stage, 0, bars.enter_context(display.progress(0, total, stage))
        current[2](done - current[1], ())
        current = stage, done, current[2]

    with ExitStack() as bars:
        yield show
