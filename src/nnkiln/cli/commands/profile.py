"""`nnkiln profile`: where the time of one inference goes."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model

if TYPE_CHECKING:
    from nnkiln.runtime.profile import Row


@options.with_compiling()
def profile(
    model_path: options.ModelPath,
    input_files: options.InputFiles = None,
    trace: Annotated[Path | None, typer.Option(readable=False, help="Write a .json trace, for Perfetto.")] = None,
    html: Annotated[Path | None, typer.Option(readable=False, help="Write an .html page with charts.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="How many runs to time; by default, half a second's.")] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Time each kernel of a model, on the given inputs or on seeded random ones."""
    from nnkiln.runtime.profile import HEADINGS, table_of
    from nnkiln.tools.inputs.files import write_text
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.inputs.reading import paths_in
    from nnkiln.tools.report.page import html_page
    from nnkiln.tools.report.trace import chrome_trace

    for option, path, suffixes in (("--trace", trace, (".json",)), ("--html", html, (".html", ".htm"))):
        if path is not None and path.suffix.lower() not in suffixes:  # it may be an input, taken for the option's value
            raise typer.BadParameter(f"its suffix must be {' or '.join(suffixes)}", param_hint=option)
    model, model_files = load_model(model_path)
    ports = ports_of(model, compiling.signature, rate)
    check_apart([trace, html], [*model_files, *paths_in(input_files or [], ports.inputs)])
    inputs, notes = options.inputs_to_time(input_files, ports, mean, std)
    network = compiling.compile(model)
    result = network.profile(*inputs, runs=runs)
    for path, render in ((trace, chrome_trace), (html, html_page)):
        if path is not None:
            write_text(path, render(result, model_path.name))
    notes += display.fallback_notes(network, compiling.backend)
    if as_json:
        summary = {name: getattr(result, name) for name in ("seconds", "runs", "threads", "arena_bytes")}
        summary["device"] = result.device or None  # as `bench` gives it
        display.as_json({"backend": compiling.backend, **summary, "rows": list(map(_to_json, result)), "notes": notes})
    else:
        display.notes(notes)
        display.table(HEADINGS, table_of(result))


def _to_json(row: "Row") -> dict[str, Any]:
    operators = [operator._asdict() for operator in row.operators]
    return asdict(row) | {"operators": operators, "multiply_adds_per_second": row.multiply_adds_per_second}
