"""The `nnkiln` command: argument parsing and display only. Each command imports what it needs when it runs."""

import sys

__all__ = ["main"]

_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 on refused input, with 2 on bad usage, or with 130 after Ctrl-C."""
    try:
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _run(arguments: list[str] | None) -> None:
    """It imports all that it needs itself, so that Ctrl-C is caught from the start."""
    words = sys.argv[1:] if arguments is None else arguments
    if words[:1] == ["python"] and words[1:] not in (
        ["-h"],
        ["--help"],
    ):  # spares the program the time to load the rest
        from nnkiln.switching.launching import become_python

        become_python(words[1:])
    if arguments is None and (finder := sys.modules.get("nnkiln.switching.finder")):
        finder.uninstall()  # `--against litert` means the real one

    import signal

    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    if is_process := arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        from nnkiln.cli.app import run_command

        if not is_interrupted:
            run_command(arguments)
    finally:
        if is_process:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing is left to tidy up
        if is_interrupted:  # a module that was loading may have swallowed it, or raised an error of its own instead
            raise KeyboardInterrupt
