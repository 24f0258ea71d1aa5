"""`nnkiln python`: this process becomes a Python whose imports of LiteRT, and its children's, reach nnkiln."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")  # noqa: PTH100, PTH118, PTH120 (start-up)


def defeating_option(arguments: Sequence[str]) -> str | None:
    """The first of Python's own options with which it would not read `sitecustomize` from PYTHONPATH."""
    words = iter(arguments)
    for word in words:
        if word in ("-", "--") or not word.startswith("-"):
            break
        if word == "--check-hash-based-pycs":
            next(words, None)
        for position, letter in enumerate("" if word.startswith("--") else word[1:], 2):
            if letter in "EIS":
                return f"-{letter}"
            if letter in "cm":
                return None
            if letter in "WX":
                if position == len(word):
                    next(words, None)
                break
    return None


def become_python(arguments: Sequence[str]) -> NoReturn:
    if option := defeating_option(arguments):
        print(f"error: with {option}, Python would skip the switch to nnkiln. Leave it out.", file=sys.stderr)
        sys.exit(2)
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    if sys.platform == "win32":  # whose exec does not wait
        import signal
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the program too, which decides
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
