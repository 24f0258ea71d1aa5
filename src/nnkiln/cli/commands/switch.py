"""`nnkiln python` and `nnkiln switch`: programs that import LiteRT, on nnkiln."""

import sys
from typing import Annotated

import typer

from nnkiln.cli import display, options


def python(
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Python's own: a script, -m MODULE or -c CODE, and its arguments.")
    ] = None,
) -> None:
    """Run a Python program, unedited, with nnkiln in LiteRT's place. Its worker processes follow."""
    from nnkiln.switching.launching import become_python

    become_python(arguments or [])


def switch(
    back: Annotated[bool, typer.Option("--back", help="Undo the switch.")] = False,
    system: Annotated[bool, typer.Option("--system", help="Allow a Python that is no virtual environment.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Put nnkiln in LiteRT's place for every program of this virtual environment."""
    from nnkiln.switching.lasting import switch_back, switch_file, switch_over

    if back:
        switch_back()
    else:
        switch_over(system)
    if as_json:
        display.as_json({"environment": sys.prefix, "switched": not back, "file": str(switch_file())})
    elif back:
        display.line(f"programs that start in {sys.prefix} no longer get nnkiln in LiteRT's place")
    else:
        display.line(f"programs that start in {sys.prefix} now get nnkiln in LiteRT's place; undo it with --back")
