"""`nnkiln convert`: write a model in another format, and optionally show that it still computes the same."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import nnkiln
from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model
from nnkiln.graph import Error, ExecutionError


def convert(
    model_path: options.ModelPath,
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="Its suffix is the format: .tflite, .circle, .nnpackage or .zip.")
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Run both models on seeded inputs, and write OUT only if they agree.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Convert between TFLite, Circle and nnpackage. Operators that stock LiteRT lacks become its builtins."""
    from nnkiln import formats
    from nnkiln.formats import converting
    from nnkiln.formats.nnpackage import MANIFEST, MODEL_FILE
    from nnkiln.graph.model import flaws_of
    from nnkiln.tools.compare.forms import differences

    format = formats.format_of(output_path)
    model, model_files = load_model(model_path)
    is_folder = output_path.suffix.lower() == ".nnpackage"
    check_apart([output_path / MODEL_FILE, output_path / MANIFEST] if is_folder else [output_path], model_files)
    converted = converting.convert(model, format)
    found = []
    if check:
        written = nnkiln.load(formats.serialize(converted.model, format))
        try:
            found = differences(model, written)
        except Error as error:
            raise type(error)(f"{error}\nso it cannot be checked; convert it without --check") from None
    agrees = all(difference.is_acceptable for difference in found)
    if agrees:
        formats.save(converted.model, output_path)
    result = {
        "output": str(output_path),
        "written": agrees,
        "rewritten": dict(converted.rewritten),
        "lacking_in_litert": list(converted.lacking),
        "differences": [asdict(difference) for difference in found] if check else None,
        "notes": [*flaws_of(model), *filter(None, [converted.problem])],
    }
    (display.as_json if as_json else _show)(result)
    if not agrees:
        raise ExecutionError(f"the converted model gives other results, so {str(output_path)!r} was not written")


def _show(result: dict[str, Any]) -> None:
    display.notes(result["notes"])
    if result["rewritten"]:
        display.line("rewrote " + ", ".join(f"{count} {name}" for name, count in result["rewritten"].items()))
    if result["differences"]:
        rows = [
            (entry["output"], f"{entry['largest']:.3g}", f"{entry['allowed']:.3g}") for entry in result["differences"]
        ]
        display.table(["output", "largest difference>", "allowed>"], rows)
    if result["written"]:
        display.line(f"wrote {result['output']}")
