"""The list of commands, and the one place where an error becomes a message and an exit status."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import nnkiln
from nnkiln.backends.progress import reported_to
from nnkiln.cli import display
from nnkiln.cli.commands import (
    batch,
    bench,
    chat,
    compare,
    convert,
    export,
    inspect,
    libraries,
    profile,
    quantize,
    run,
    switch,
)
from nnkiln.graph import Error
from nnkiln.graph.errors import filtered_warnings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    chat.chat,
    inspect.inspect,
    bench.bench,
    profile.profile,
    compare.compare,
    batch.batch,
    convert.convert,
    quantize.quantize,
    export.export,
    switch.switch,
    libraries.tflite_lib,
    libraries.nnapi_lib,
):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})(switch.python)


def _show_version(wanted: bool) -> None:
    if wanted:
        display.line(f"nnkiln {nnkiln.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile and run TFLite and Circle models."""
    # Each command reports the operators that fell back in its own way.
    context.with_resource(filtered_warnings("ignore", nnkiln.FallbackWarning))
    context.with_resource(reported_to(display.CompileProgress()))


def run_command(arguments: Sequence[str] | None) -> None:
    """Always ends in SystemExit."""
    try:
        app(arguments, prog_name="nnkiln")
    except Error as error:
        display.error(str(error))
        sys.exit(1)
    except OSError as error:  # even asking whether a path exists can fail
        display.error(f"cannot use {error.filename!r}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
    except MemoryError:
        display.error("there is not enough memory for this model and these inputs")
        sys.exit(1)
